"""What the image and text tasks share. Their `Problem` has the loss, the metrics and the predictions."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric

from samestep.data.samples import Samples
from samestep.engine.head_names import HeadNames
from samestep.engine.step import Outcome, at_least_float32
from samestep.errors import UserError
from samestep.tasks.bases import NamedOutputs
from samestep.tasks.problems.base import Problem
from samestep.tasks.problems.multiclass import MultiClass
from samestep.tasks.problems.multilabel import MultiLabel
from samestep.tasks.problems.regression import Regression
from samestep.tasks.settings import BuiltInConfig

PROBLEMS: dict[str, type[Problem]] = {"multiclass": MultiClass, "multilabel": MultiLabel, "regression": Regression}


class Classification(NamedOutputs):
    """What `ImageClassification` and `TextClassification` share. Subclass one of those, and use these members.

    A batch is (inputs, targets), and `self(inputs)` returns logits. `self.card["labels"]` names the outputs.

    Attributes:
        problems: The values of `task.problem` that the class supports. A subclass that overrides `read` or `measure`
            supports only "multiclass", unless it sets this itself.
        class_weights: The tensor of class weights for the training loss, from `task.class_weights`, or None.
    """

    config: BuiltInConfig
    class_weights: torch.Tensor | None = None  # for the training loss

    def __init__(self, config: BuiltInConfig, card: dict[str, Any] | None = None) -> None:
        super().__init__(config, card)
        self.problem = self._choose_problem()

    def _choose_problem(self) -> Problem:
        """A subclass with its own `read` or `measure` lists in `problems` what it takes beside multiclass."""
        name = self.config.task.get("problem", "multiclass")
        owner = next(kind for kind in type(self).__mro__ if vars(kind).keys() & {"problems", "read", "measure"})
        if name not in vars(owner).get("problems", ("multiclass",)):
            raise UserError(
                f"{owner.__name__} does not take task.problem={name}. A task with its own read or measure lists those "
                'that it takes, as in problems = ("multiclass", "multilabel", "regression").'
            )
        trained = self.problem_name
        if "labels" in self.card and trained != name:
            raise UserError(f"the model was trained with task.problem={trained}, which cannot change. Leave it out.")
        return PROBLEMS.get(name, MultiClass)(self)  # A subclass may list a name of its own.

    @property
    def other_problem(self) -> Problem | None:
        """The `Problem` for multi-label data or regression, or None if `task.problem` is multiclass.

        A subclass that writes the multiclass loss itself can leave the other two to this object's `measure`.
        """
        return None if isinstance(self.problem, MultiClass) else self.problem

    @property
    def data_settings(self) -> Any:
        """The `data` section to pass to samestep's readers, set up to read the labels as `task.problem` needs."""
        return self.problem.data_settings()

    @property
    def predict_keys(self) -> tuple[str, ...]:
        if type(self).predict is not Classification.predict:
            return ("embeddings",)
        return self.problem.predict_keys

    def named_classes(self, labels: list[str], source: object, names: list[str] | None = None) -> np.ndarray:
        """Return the target for each of `labels`: a class number, or a row of numbers for multi-label and regression.

        The first call, which is for the training split, fixes `self.card["labels"]`.

        Args:
            labels: The distinct labels of a split, as text.
            source: Where they were found, for error messages.
            names: The names of the classes, if the labels are positions in such a list.
        """
        return self.problem.targets_of(labels, source, names)

    def describe_data(self, splits: dict[str, Samples]) -> Iterator[str]:
        labels = self.card["labels"]
        if "top_k" in self.predict_keys:
            self.problem.top_count()  # A fold predicts only after its training.
        weights = self.config.task.class_weights
        if isinstance(weights, list) and len(weights) != len(labels):
            raise UserError(
                f"task.class_weights has {len(weights)} weights for {len(labels)} classes. Give one for each of "
                f"{', '.join(labels[:12])}{', ...' if len(labels) > 12 else ''}, in that order."
            )
        yield from self.problem.describe(splits["train"])
        spellings = defaultdict(list)
        for label in labels:
            spellings[label.casefold().removesuffix(".0")].append(label)
        for alike in spellings.values():
            if len(alike) > 1:
                yield f"warning: the labels {' and '.join(map(repr, alike))} count as different classes."

    def adjust_first_weights(self, from_file: bool) -> None:
        if not self.has_trained_labels:
            self.problem.start_from(self.model, from_file)

    def on_train_start(self) -> None:
        super().on_train_start()
        given, dtype = self.config.task.class_weights, next(self.parameters()).dtype
        if isinstance(given, list):
            self.class_weights = torch.tensor(given, dtype=dtype, device=self.device)
        elif given:
            samples = self.trainer.datamodule.splits["train"]  # type: ignore[attr-defined]
            weights = self.problem.balanced_weights(samples, dtype)
            if weights is not None:
                self.class_weights = weights.to(self.device)

    def measure(self, batch: Any) -> Outcome:
        """Return the summed loss for `task.problem`, with the probabilities or predicted numbers and the targets."""
        inputs, targets = batch
        weights = self.class_weights if self.training else None
        return self.problem.measure(at_least_float32(self(inputs)), targets, weights, self.training)

    def weight_of(self, classes: torch.Tensor) -> float | torch.Tensor:
        """Return the `Outcome.weight` for a micro-batch with these targets.

        It is the number of samples. In training with a list in `task.class_weights`, it is the sum of their weights, as
        in torch's weighted mean.
        """
        is_listed = isinstance(self.config.task.class_weights, list)
        if self.training and is_listed and self.class_weights is not None and classes.ndim == 1:
            return self.class_weights[classes].sum()
        return len(classes)

    def published_head(self) -> HeadNames | None:
        return None

    def metrics(self) -> dict[str, Metric]:
        """Return the built-in metrics for `task.problem`. To add one, return `super().metrics() | {name: metric}`."""
        return self.problem.metrics()

    def higher_is_better(self, score: str) -> bool | None:
        if score in self.problem.higher_is_better:
            return self.problem.higher_is_better[score]
        return super().higher_is_better(score)

    def mistakes(self, outcome: Outcome) -> torch.Tensor | None:
        return self.problem.mistakes(outcome)

    def predict(self, batch: Any) -> dict[str, list[Any]]:
        return self.problem.predict(self(batch[0]).cpu().double())  # Apple's MPS has no float64.

    def answers(self, batch: Any) -> dict[str, list[Any]]:
        return self.problem.answers(batch[1])
