"""What the image and text tasks share: the loss, the metrics and the predictions.

It is written for one class for each sample. problems/ has what `task.problem` puts in its place.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

from samestep.data.classes import FoundLabels
from samestep.data.labels import count_labels, label_names, named_labels
from samestep.data.samples import Samples
from samestep.engine.head_names import HeadNames
from samestep.engine.step import Outcome, at_least_float32
from samestep.errors import UserError
from samestep.metrics.classes import ClassScores, PresentAUROC
from samestep.tasks.named_outputs import NamedOutputs
from samestep.tasks.problems.base import Problem
from samestep.tasks.problems.choice import choose_problem
from samestep.tasks.ranked import ranked_columns, top_count
from samestep.tasks.settings import BuiltInConfig

ALL_PROBLEMS = ("multiclass", "multilabel", "regression")


class Classification(NamedOutputs):
    """A batch is (inputs, classes), and `forward` turns inputs into logits."""

    config: BuiltInConfig
    class_weights: torch.Tensor | None = None  # for the training loss
    other_problem: Problem | None = None  # None under task.problem=multiclass
    _keeps_numbers = _is_resumed = False
    _resumed_labels: list[str] | None = None

    def __init__(self, config: BuiltInConfig, card: dict[str, Any] | None = None) -> None:
        """A subclass with its own `read` or `measure` lists in `problems` what it takes beside multiclass."""
        super().__init__(config, card)
        self.other_problem = choose_problem(self)

    @property
    def data_settings(self) -> Any:
        """`config.data` for the readers. Its label column is read as task.problem needs."""
        data, problem = self.config.data, self.other_problem
        return data.replace({"label_column": problem.label_column()}) if problem else data

    @property
    def predict_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        if type(self).predict is not Classification.predict:
            return ("embeddings",)
        return self.other_problem.predict_keys if self.other_problem else ("top_k", "probabilities", "embeddings")

    def classes_of(self, labels: list[str], source: object) -> np.ndarray:
        """Each label's index. The first split to be read, which is the training split, fixes the names."""
        if self.other_problem:
            return self.other_problem.targets_of(labels, source, None)
        if "labels" not in self.card:
            self.card["labels"] = FoundLabels(labels, source, self.config.data).classes(self._resumed_labels)
        return FoundLabels(self.respelt(labels), source, self.config.data).indices(self.card["labels"])

    def named_classes(self, labels: list[str], source: object, names: list[str] | None = None) -> np.ndarray:
        """The same where a file's metadata may have `names` for the classes. The labels are then positions in those."""
        if self.other_problem:
            return self.other_problem.targets_of(labels, source, names)
        if names and "labels" not in self.card and not self._keeps_numbers:
            label_names(named_labels(labels, names, source), source)  # It refuses a single class.
            self.card["labels"], self.card["label_numbers"] = list(dict.fromkeys(names)), names
        numbered = self.card.get("label_numbers")
        if names and (numbered or not set(labels) <= set(self.card.get("labels", labels))):
            labels = named_labels(labels, names, source)
        elif numbered and set(labels) <= {str(number) for number in range(len(numbered))}:
            labels = named_labels(labels, numbered, source)  # a split with the same numbers, and no metadata
        return self.classes_of(labels, source)

    def continue_from(self, card: dict[str, Any]) -> None:
        """A run that began with numbers for labels goes on with them, whatever names the metadata has."""
        self._keeps_numbers, self._is_resumed = "label_numbers" not in card, True
        self._resumed_labels = card.get("labels")
        if self.other_problem:
            self.other_problem.continue_from(card)

    def describe_data(self, splits: dict[str, Samples]) -> Iterator[str]:
        labels = self.card["labels"]
        if "top_k" in self.predict_keys:
            top_count(labels, self.config)  # A fold predicts only after its training.
        weights = self.config.task.class_weights
        if isinstance(weights, list) and len(weights) != len(labels):
            raise UserError(
                f"task.class_weights has {len(weights)} weights for {len(labels)} classes. Give one for each of "
                f"{', '.join(labels[:12])}{', ...' if len(labels) > 12 else ''}, in that order."
            )
        if self.other_problem:
            yield from self.other_problem.describe(splits["train"])
        elif (counts := splits["train"].class_counts(len(labels))) is not None:
            yield f"classes  {count_labels(labels, counts)}"
        if self.other_problem and not self.config.task.auroc:
            yield f"warning: nothing reads task.auroc under task.problem={self.card['problem']}."
        columns = self.config.data.label_column
        if not self.other_problem and isinstance(columns, list) and len(columns) > 1:
            slip = "only one of data.label_column is read. For a label in each, set task.problem=multilabel."
            if not self._is_resumed:
                raise UserError(slip)
            yield f"warning: {slip}"
        spellings = defaultdict(list)
        for label in labels:
            spellings[label.casefold().removesuffix(".0")].append(label)
        for alike in spellings.values():
            if len(alike) > 1:
                yield f"warning: the labels {' and '.join(map(repr, alike))} count as different classes."

    def adjust_first_weights(self, from_file: bool) -> None:
        if self.other_problem and not self.has_trained_labels:
            self.other_problem.start_from(self.model, from_file)

    def on_train_start(self) -> None:
        super().on_train_start()
        given, dtype = self.config.task.class_weights, next(self.parameters()).dtype
        if isinstance(given, list):
            self.class_weights = torch.tensor(given, dtype=dtype, device=self.device)
        elif given:
            samples = self.trainer.datamodule.splits["train"]  # type: ignore[attr-defined]
            if self.other_problem:
                weights = self.other_problem.balanced_weights(samples)
                self.class_weights = None if weights is None else torch.from_numpy(weights).to(self.device, dtype)
                return
            found = samples.class_counts(len(self.card["labels"]))
            if found is None:
                raise UserError("task.class_weights needs each sample's class. Return Samples that have `classes`.")
            counts = torch.from_numpy(found).to(dtype)
            self.class_weights = (counts.sum() / (len(counts) * counts.clamp(min=1))).to(self.device)

    def measure(self, batch: Any) -> Outcome:
        """In training, `classes` may also hold each sample's share of every class."""
        inputs, classes = batch
        logits = at_least_float32(self(inputs))
        smoothing, weights = (self.config.task.label_smoothing, self.class_weights) if self.training else (0.0, None)
        if self.other_problem:
            return self.other_problem.measure(logits, classes, weights, self.training)
        loss = F.cross_entropy(logits, classes, weights, reduction="sum", label_smoothing=smoothing)
        return Outcome(loss, self.weight_of(classes), logits.detach().double().softmax(1), classes)

    def weight_of(self, classes: torch.Tensor) -> float | torch.Tensor:
        """What the summed loss is divided by. With a list of class weights that is their sum, as in torch's mean."""
        if self.training and self.class_weights is not None and isinstance(self.config.task.class_weights, list):
            return len(classes) if classes.ndim > 1 else self.class_weights[classes].sum()
        return len(classes)

    def published_labels(self) -> list[list[str]]:
        """The names of the pretrained model's outputs, in each spelling that is known."""
        return []

    def published_head(self) -> HeadNames | None:
        return HeadNames.of(self.published_labels())

    def metrics(self) -> dict[str, Metric]:
        if self.other_problem:
            return self.other_problem.metrics()
        count = len(self.card["labels"])
        metrics: dict[str, Metric] = {"classes": ClassScores(count)}
        if count >= 5:
            metrics["top5"] = MulticlassAccuracy(count, top_k=5, average="micro", validate_args=False)
        if self.config.task.auroc:
            metrics["auroc"] = PresentAUROC(count)
        return metrics

    def higher_is_better(self, score: str) -> bool | None:
        if self.other_problem and score in self.other_problem.higher_is_better:
            return self.other_problem.higher_is_better[score]
        return score in ("accuracy", "f1_macro", "f1_weighted") or super().higher_is_better(score)

    def mistakes(self, outcome: Outcome) -> torch.Tensor | None:
        if self.other_problem:
            return None
        confidence, said = outcome.predictions.max(1)
        return torch.column_stack([confidence * (said != outcome.targets), said, outcome.targets])

    def predict(self, batch: Any) -> dict[str, list[Any]]:
        logits, labels = self(batch[0]).cpu().double(), self.card["labels"]  # Apple's MPS has no float64.
        if self.other_problem:
            return self.other_problem.predict(logits)
        probabilities = logits.softmax(1)
        confidence, best = probabilities.max(1)
        more = ranked_columns(probabilities, labels, self.config, first=2)
        return {"prediction": [labels[index] for index in best.tolist()], "confidence": confidence.tolist(), **more}

    def answers(self, batch: Any) -> dict[str, list[Any]]:
        if self.other_problem:
            return self.other_problem.target_columns(batch[1])
        return {"target": [self.card["labels"][index] for index in batch[1].tolist()]}
