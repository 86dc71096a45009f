"""All that a problem decides: how answers are read, the loss, the scores and the predictions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import nn
from torchmetrics import Metric

from samestep.data.samples import Samples
from samestep.data.tables.answers import answers_for
from samestep.engine.step import Outcome
from samestep.engine.task import Outputs
from samestep.errors import UserError
from samestep.tasks.settings import BuiltInConfig


class Problem(ABC):
    """The loss, metrics and predictions for one value of `task.problem`. A task gets it from `other_problem`.

    The model has one output for each of the task's `card["labels"]`.
    """

    name: ClassVar[str]  # the value of task.problem
    hub_name: ClassVar[str]  # transformers' `problem_type`
    higher_is_better: ClassVar[Mapping[str, bool]]  # by score
    predict_keys: tuple[str, ...] = ("top_k", "probabilities", "embeddings")

    def __init__(self, task: Any) -> None:
        self.task = task
        self.card = task.card

    @property
    def config(self) -> BuiltInConfig:
        return self.task.config

    @property
    def resumed_card(self) -> dict[str, Any]:
        """Empty in a new run."""
        return self.task.resumed_card or {}

    @abstractmethod
    def data_settings(self) -> Any:
        """`config.data` for the readers."""

    @abstractmethod
    def targets_of(self, labels: list[str], source: object, names: list[str] | None) -> Any:
        """A target for each of the distinct `labels`. The first split to be read fills the card."""

    @abstractmethod
    def describe(self, train: Samples) -> Iterable[str]:
        """Lines for the console."""

    def balanced_weights(self, train: Samples, dtype: torch.dtype) -> torch.Tensor | None:
        """For task.class_weights=true."""
        return None

    def start_from(self, model: nn.Module, from_file: bool) -> None:  # noqa: B027
        """For a new run with pretrained weights, or with those of `model.weights`."""

    @abstractmethod
    def for_mixing(self, targets: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.dtype]:
        """The targets as mixup takes them, and the type that its result should have. `dtype` is the model's."""

    @abstractmethod
    def measure(self, logits: torch.Tensor, targets: torch.Tensor, weights: Any, training: bool) -> Outcome:
        """Return the `Outcome` for a micro-batch's logits and targets.

        `weights` are the class weights, or None. `training` says whether to apply label smoothing.
        """

    @abstractmethod
    def metrics(self) -> dict[str, Metric]: ...

    def mistakes(self, outcome: Outcome) -> torch.Tensor | None:
        return None

    @abstractmethod
    def predict(self, logits: torch.Tensor) -> dict[str, list[Any]]: ...

    @abstractmethod
    def answers(self, targets: torch.Tensor) -> dict[str, list[Any]]:
        """The columns that stand beside the predictions of labelled samples."""

    def about(self) -> dict[str, Any]:
        """For the config.json of an image model's export."""
        return {}

    def mark(self, hub_config: Any) -> None:
        """For a text model's export. By this, transformers' pipeline chooses softmax, sigmoid or the plain output."""
        hub_config.problem_type = self.hub_name

    def export(self, model: nn.Module, probe: Callable[[], torch.Tensor], write: Callable[[], Outputs]) -> Outputs:
        """`probe` gives the model's logits for some inputs, and `write` exports it."""
        return write()

    def top_count(self) -> int:
        count, labels = self.config.predict.top_k or 0, self.card["labels"]
        if count > len(labels):
            raise UserError(f"predict.top_k={count} is more than the model's {len(labels)} labels. Lower it.")
        return count

    def ranked_columns(self, probabilities: torch.Tensor, first: int) -> dict[str, list[Any]]:
        """Those of predict.top_k, from the place `first` on, and of predict.probabilities."""
        labels, count = self.card["labels"], self.top_count()
        columns: dict[str, list[Any]] = {}
        if count:
            values, order = probabilities.sort(dim=1, descending=True, stable=True)
            for place in range(first, count + 1):
                columns[f"prediction_{place}"] = [labels[number] for number in order[:, place - 1].tolist()]
                columns[f"confidence_{place}"] = values[:, place - 1].tolist()
        if self.config.predict.probabilities:
            for label, column in zip(labels, probabilities.T.tolist(), strict=True):
                columns[f"probability_{label}"] = column
        return columns


class RowProblem(Problem):
    """One in which a sample's target is a row, with a number for each output."""

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self.card["problem"] = self.name

    def label_column(self) -> Any:
        """The `Answers` that the readers get in place of data.label_column."""
        numbers = map(str, range(len(self.card.get("label_numbers", ()))))
        return answers_for(self.name, self.config.data, [*self.card.get("labels", ()), *numbers])

    def data_settings(self) -> Any:
        return self.config.data.replace({"label_column": self.label_column()})

    def describe(self, train: Samples) -> Iterable[str]:
        if not self.config.task.auroc:
            yield f"warning: nothing reads task.auroc under task.problem={self.name}."

    def for_mixing(self, targets: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.dtype]:
        return targets.double(), torch.float64

    def about(self) -> dict[str, Any]:
        return {"problem": self.name}
