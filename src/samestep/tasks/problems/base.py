"""All that a problem decides: how answers are read, the loss, the scores and the predictions."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torchmetrics import Metric

from samestep.data.samples import Samples
from samestep.data.tables.answers import Answers, answers_for
from samestep.engine.step import Outcome
from samestep.engine.task import Outputs
from samestep.tasks.settings import BuiltInConfig


class Problem:
    """The model has an output for each of card["labels"], and a batch's targets are samples x outputs."""

    hub_name: str  # transformers' `problem_type`
    predict_keys: tuple[str, ...]
    higher_is_better: Mapping[str, bool]  # by score
    resumed_labels: list[str] | None = None

    def __init__(self, task: Any) -> None:
        self.task, self.card = task, task.card

    @property
    def config(self) -> BuiltInConfig:
        return self.task.config

    def continue_from(self, card: dict[str, Any]) -> None:
        """`card` is that of the run that is resumed."""
        self.resumed_labels = card.get("labels")

    def label_column(self) -> Answers:
        """What the readers get in place of data.label_column."""
        numbers = map(str, range(len(self.card.get("label_numbers", ()))))
        return answers_for(self.card["problem"], self.config.data, [*self.card.get("labels", ()), *numbers])

    def targets_of(self, labels: list[str], source: object, names: list[str] | None) -> Any:
        """An array or `LabelRows`: a row for each of the distinct `labels`. The first split read fills the card."""
        raise NotImplementedError

    def describe(self, train: Samples) -> Iterable[str]:
        raise NotImplementedError

    def balanced_weights(self, train: Samples) -> np.ndarray | None:
        """For task.class_weights=true."""
        return None

    def start_from(self, model: nn.Module, from_file: bool) -> None:
        """For a new run with pretrained weights, or with those of `model.weights`."""

    def measure(self, logits: torch.Tensor, targets: torch.Tensor, weights: Any, training: bool) -> Outcome:
        raise NotImplementedError

    def metrics(self) -> dict[str, Metric]:
        raise NotImplementedError

    def predict(self, logits: torch.Tensor) -> dict[str, list[Any]]:
        raise NotImplementedError

    def answers(self, targets: torch.Tensor) -> list[Any]:
        raise NotImplementedError

    def target_columns(self, targets: torch.Tensor) -> dict[str, list[Any]]:
        """What stands beside the predictions of labelled samples."""
        return {"target": self.answers(targets)}

    def about(self) -> dict[str, Any]:
        """For the config.json of an image model's export."""
        return {"problem": self.card["problem"]}

    def export(self, model: nn.Module, probe: Callable[[], torch.Tensor], write: Callable[[], Outputs]) -> Outputs:
        """`probe` gives the model's logits for some inputs, and `write` exports it."""
        return write()
