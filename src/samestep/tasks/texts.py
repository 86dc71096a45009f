"""What the tasks that truncate texts share: their length limit, and marking the inputs that exceed it."""

from typing import Any

from samestep.batching.loader import Step
from samestep.data.subsets import origin
from samestep.data.text.samples import Texts
from samestep.data.text.truncated import INPUT_TRUNCATED, are_truncated
from samestep.engine.task import Task
from samestep.models.lengths import length_limit
from samestep.models.text import TextModel
from samestep.tasks.settings import BuiltInConfig

# Entries of the card by which a run departs from the defaults. It keeps them when it is resumed.
KEPT = (
    "auto_length",  # what data.max_length=auto stands for
    "keeps_unanswered",  # Rows without an answer are samples.
    "balancing_loss",  # False: a mixture of experts gets none.
    "keeps_format",  # The rows are read in the card's format, whatever other columns they have.
    "date",  # what a chat template prints as today's
)


class TextTask(Task):
    config: BuiltInConfig
    chose_length = False  # whether data.max_length was left to the model

    def continue_from(self, card: dict[str, Any]) -> None:
        self.card |= {name: card[name] for name in KEPT if name in card}
        if "auto_length" in card and self.config.data.max_length == "auto":
            self.config.data["max_length"] = card["auto_length"]
        super().continue_from(card)

    def settle_length(self, source: TextModel) -> None:
        """Replace `auto` in the run's config, so that checkpoints record the number."""
        if self.config.data.max_length == "auto":
            self.config.data["max_length"] = length_limit(source.config, source.tokenizer, "auto")
            self.chose_length = True

    def predict_step(self, step: Step) -> dict[str, list[Any]]:
        columns = super().predict_step(step)
        samples = self.trainer.datamodule.splits["predict"]  # type: ignore[attr-defined]
        if columns and isinstance(origin(samples), Texts):  # A subclass may read its inputs in a way of its own.
            columns[INPUT_TRUNCATED] = are_truncated(samples, columns["id"]).tolist()
        return columns
