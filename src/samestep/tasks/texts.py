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

# A run keeps the rules that it began with, as card["text_rules"]. Under rules 1, data.max_length had a fixed default,
# rows without an answer were samples, and a mixture of experts had no balancing loss.
RULES = 2


class TextTask(Task):
    config: BuiltInConfig
    fixed_default_length: int  # under rules 1
    chose_length = False  # whether data.max_length was left to the model

    def __init__(self, config: BuiltInConfig, card: dict[str, Any] | None = None) -> None:
        super().__init__(config, card)
        self.card.setdefault("text_rules", 1 if card else RULES)

    def continue_from(self, card: dict[str, Any]) -> None:
        self.card["text_rules"] = card.get("text_rules", 1)
        if self.card["text_rules"] == 1 and self.config.data.max_length == "auto":
            self.config.data["max_length"] = self.fixed_default_length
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
