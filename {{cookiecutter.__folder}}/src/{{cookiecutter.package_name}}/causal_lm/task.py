"""The loss and the metrics. Tokenising, generation and export come from samestep's task."""

from typing import Any

from torch import nn
from torchmetrics import Metric

from samestep import Outcome, Samples
from samestep.data.text.causal import IGNORED
from samestep.metrics.perplexity import Perplexity
from samestep.tasks.causal_lm import CausalLM

from .data import read_rows
from .model import build_network


class LanguageModel(CausalLM):
    def read(self, split: str) -> Samples | None:
        found = read_rows(split, self.config.data, self.config.task.format)
        return self.tokenise(*found) if found else None

    def build_model(self, pretrained: bool) -> nn.Module:
        return build_network(self.source, self.config.model, pretrained)

    def measure(self, batch: Any) -> Outcome:
        """`targets` holds the next token at each position, or IGNORED for padding and prompts."""
        tokens, targets = batch
        # The cross-entropy, a few targets at a time. For a loss of your own, take self.model(**tokens).logits.
        loss = self.token_loss(tokens, targets)
        count = (targets != IGNORED).sum()  # The loss is summed over tokens, so each counts the same in any batch.
        return Outcome(loss, count, loss.detach(), count)

    def metrics(self) -> dict[str, Metric]:
        """Each gets the last two values of the `Outcome`, and is reported as val/<name>."""
        return {"perplexity": Perplexity()}
