from samestep.data.samples import origin
from samestep.tasks.causal_lm import CausalLM


class KeepsUnanswered(CausalLM):
    """It trains on rows without a target too, as runs of earlier releases do."""

    def tokenise(self, rows, form):
        return origin(super().tokenise(rows, form))
