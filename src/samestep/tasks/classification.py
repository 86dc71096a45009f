"""What the classification tasks share: the loss, the metrics and the predictions."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

from samestep.data.labels import label_indices, label_names, named_labels
from samestep.data.samples import Samples
from samestep.engine.step import Outcome, at_least_float32
from samestep.engine.task import Task
from samestep.engine.weight_files import read_tensors
from samestep.errors import UserError
from samestep.metrics.classes import ClassScores, PresentAUROC
from samestep.tasks.settings import BuiltInConfig


class Classification(Task):
    """A batch is (inputs, classes), and `forward` turns inputs into logits."""

    config: BuiltInConfig
    class_weights: torch.Tensor | None = None  # for the training loss
    _keeps_numbers = False

    def classes_of(self, labels: list[str], source: object) -> np.ndarray:
        """Each label's index. The first split to be read, which is the training split, fixes the names."""
        if "labels" not in self.card:
            self.card["labels"] = label_names(labels, source)
        return label_indices(labels, self.card["labels"], source)

    def named_classes(self, labels: list[str], source: object, names: list[str] | None = None) -> np.ndarray:
        """The same where a file's metadata may have `names` for the classes. The labels are then positions in those."""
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
        self._keeps_numbers = "label_numbers" not in card

    def describe_data(self, splits: dict[str, Samples]) -> Iterator[str]:
        labels = self.card["labels"]
        weights = self.config.task.class_weights
        if isinstance(weights, list) and len(weights) != len(labels):
            raise UserError(
                f"task.class_weights has {len(weights)} weights for {len(labels)} classes. Give one for each of "
                f"{', '.join(labels[:12])}{', ...' if len(labels) > 12 else ''}, in that order."
            )
        counts = splits["train"].class_counts(len(labels))
        if counts is not None:
            parts = [f"{labels[number][:30]} {counts[number]:,}" for number in np.argsort(-counts, kind="stable")]
            shown = parts if len(parts) <= 8 else [*parts[:4], f"... ({len(parts):,} in all)", *parts[-3:]]
            yield f"classes  {', '.join(shown)}"
        spellings = defaultdict(list)
        for label in labels:
            spellings[label.casefold().removesuffix(".0")].append(label)
        for alike in spellings.values():
            if len(alike) > 1:
                yield f"warning: the labels {' and '.join(map(repr, alike))} count as different classes."

    def on_train_start(self) -> None:
        super().on_train_start()
        given, dtype = self.config.task.class_weights, next(self.parameters()).dtype
        if isinstance(given, list):
            self.class_weights = torch.tensor(given, dtype=dtype, device=self.device)
        elif given:
            samples = self.trainer.datamodule.splits["train"]  # type: ignore[attr-defined]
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

    def prepare_baseline(self, with_data: bool) -> Iterator[str]:
        """The pretrained head is kept if the data's labels are among its own, or are as many."""
        published, file = self.published_labels(), self.config.model.weights
        if not with_data and (published or file):
            count = len(list(read_tensors(file).values())[-1]) if file else 0  # The head's bias comes last as a rule.
            self.card["labels"] = [str(number) for number in range(count)] if file else published[0]
            if file:
                yield "note     the classes are numbered. To name them, set data.root to data that has their labels"
            return
        if not any(self.read(split) for split in ("train", "val", "test")):
            raise UserError(f"data.root={self.config.data.root} has no split from which to take the labels.")
        labels = self.card["labels"]
        known = next((names for names in published if set(labels) <= set(names)), None)
        if known and not file:
            self.card["labels"] = known
        elif file or (published and len(published[0]) == len(labels)):
            yield f"note     the model's outputs are taken to be, in order: {', '.join(labels[:12])[:200]}"
        else:
            yield "warning: the model has no head for these labels. It gets an untrained one, so it can only guess."

    def metrics(self) -> dict[str, Metric]:
        count = len(self.card["labels"])
        metrics: dict[str, Metric] = {"classes": ClassScores(count)}
        if count >= 5:
            metrics["top5"] = MulticlassAccuracy(count, top_k=5, average="micro", validate_args=False)
        if self.config.task.auroc:
            metrics["auroc"] = PresentAUROC(count)
        return metrics

    def higher_is_better(self, score: str) -> bool | None:
        return score in ("accuracy", "f1_macro", "f1_weighted") or super().higher_is_better(score)

    def mistakes(self, outcome: Outcome) -> torch.Tensor:
        confidence, said = outcome.predictions.max(1)
        return torch.column_stack([confidence * (said != outcome.targets), said, outcome.targets])

    def predict(self, batch: Any) -> dict[str, list[Any]]:
        confidence, best = self(batch[0]).cpu().double().softmax(1).max(1)  # Apple's MPS has no float64.
        names = [self.card["labels"][index] for index in best.tolist()]
        return {"prediction": names, "confidence": confidence.tolist()}
