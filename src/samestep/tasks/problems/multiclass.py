"""`task.problem=multiclass`: a sample has one class, and its target is that class's index."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

from samestep.data.classes import FoundLabels, count_labels, label_names, named_labels
from samestep.data.extras import class_counts_of
from samestep.data.samples import Samples
from samestep.engine.step import Outcome
from samestep.errors import UserError
from samestep.metrics.classes import ClassScores, PresentAUROC
from samestep.tasks.problems.base import Problem


class MultiClass(Problem):
    name = "multiclass"
    hub_name = "single_label_classification"
    higher_is_better = {"accuracy": True, "f1_macro": True, "f1_weighted": True}  # noqa: RUF012

    def data_settings(self) -> Any:
        return self.config.data

    def targets_of(self, labels: list[str], source: object, names: list[str] | None) -> np.ndarray:
        """A run that began with numbers for labels goes on with them, whatever `names` there are."""
        keeps_numbers = self.resumed_card and "label_numbers" not in self.resumed_card
        if names and "labels" not in self.card and not keeps_numbers:
            label_names(named_labels(labels, names, source), source)  # It refuses a single class.
            self.card["labels"] = list(dict.fromkeys(names))
            self.card["label_numbers"] = names
        numbered = self.card.get("label_numbers")
        if names and (numbered or not set(labels) <= set(self.card.get("labels", labels))):
            labels = named_labels(labels, names, source)
        elif numbered and set(labels) <= {str(number) for number in range(len(numbered))}:
            labels = named_labels(labels, numbered, source)  # a split with the same numbers, and no metadata
        if "labels" not in self.card:
            self.card["labels"] = FoundLabels(labels, source, self.config.data).classes(self.resumed_card.get("labels"))
        return FoundLabels(self.task.respelt(labels), source, self.config.data).indices(self.card["labels"])

    def describe(self, train: Samples) -> Iterator[str]:
        counts = class_counts_of(train, len(self.card["labels"]))
        if counts is not None:
            yield f"classes  {count_labels(self.card['labels'], counts)}"
        columns = self.config.data.label_column
        if isinstance(columns, list) and len(columns) > 1:
            slip = "only one of data.label_column is read. For a label in each, set task.problem=multilabel."
            if not self.resumed_card:
                raise UserError(slip)
            yield f"warning: {slip}"

    def balanced_weights(self, train: Samples, dtype: torch.dtype) -> torch.Tensor:
        found = class_counts_of(train, len(self.card["labels"]))
        if found is None:
            raise UserError("task.class_weights needs each sample's class. Return Samples that have `classes`.")
        counts = torch.from_numpy(found).to(dtype)
        return counts.sum() / (len(counts) * counts.clamp(min=1))

    def for_mixing(self, targets: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.dtype]:
        return targets, dtype

    def measure(self, logits: torch.Tensor, targets: torch.Tensor, weights: Any, training: bool) -> Outcome:
        """In training, `targets` may also hold each sample's share of every class."""
        smoothing = self.config.task.label_smoothing if training else 0.0
        loss = F.cross_entropy(logits, targets, weights, reduction="sum", label_smoothing=smoothing)
        return Outcome(loss, self.task.weight_of(targets), logits.detach().double().softmax(1), targets)

    def metrics(self) -> dict[str, Metric]:
        count = len(self.card["labels"])
        metrics: dict[str, Metric] = {"classes": ClassScores(count)}
        if count >= 5:
            metrics["top5"] = MulticlassAccuracy(count, top_k=5, average="micro", validate_args=False)
        if self.config.task.auroc:
            metrics["auroc"] = PresentAUROC(count)
        return metrics

    def mistakes(self, outcome: Outcome) -> torch.Tensor:
        confidence, said = outcome.predictions.max(1)
        return torch.column_stack([confidence * (said != outcome.targets), said, outcome.targets])

    def predict(self, logits: torch.Tensor) -> dict[str, list[Any]]:
        probabilities = logits.softmax(1)
        confidence, best = probabilities.max(1)
        runners_up = self.ranked_columns(probabilities, first=2)
        return {"prediction": self._names(best), "confidence": confidence.tolist(), **runners_up}

    def answers(self, targets: torch.Tensor) -> dict[str, list[Any]]:
        return {"target": self._names(targets)}

    def mark(self, hub_config: Any) -> None:
        if getattr(hub_config, "problem_type", None):  # Without one, softmax is the default.
            super().mark(hub_config)

    def _names(self, classes: torch.Tensor) -> list[str]:
        return [self.card["labels"][index] for index in classes.tolist()]
