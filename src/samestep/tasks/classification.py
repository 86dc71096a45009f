"""What the classification tasks share: the loss, the metrics and the predictions."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

from samestep.data.labels import label_indices, label_names
from samestep.data.samples import Samples
from samestep.engine.step import Outcome
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.metrics.classes import ClassScores, PresentAUROC
from samestep.tasks.settings import BuiltInConfig


class Classification(Task):
    """A batch is (inputs, classes), and `forward` turns inputs into logits."""

    config: BuiltInConfig
    class_weights: torch.Tensor | None = None  # for the training loss

    def classes_of(self, labels: list[str], source: object) -> np.ndarray:
        """Each label's index. The first split to be read, which is the training split, fixes the names."""
        if "labels" not in self.card:
            self.card["labels"] = label_names(labels, source)
        return label_indices(labels, self.card["labels"], source)

    def describe_data(self, splits: dict[str, Samples]) -> Iterator[str]:
        labels = self.card["labels"]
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
        if self.config.task.class_weights:
            samples = self.trainer.datamodule.splits["train"]  # type: ignore[attr-defined]
            found = samples.class_counts(len(self.card["labels"]))
            if found is None:
                raise UserError("task.class_weights needs each sample's class. Return Samples that have `classes`.")
            counts = torch.from_numpy(found).to(next(self.parameters()).dtype)
            self.class_weights = (counts.sum() / (len(counts) * counts.clamp(min=1))).to(self.device)

    def measure(self, batch: Any) -> Outcome:
        """In training, `classes` may also hold each sample's share of every class."""
        inputs, classes = batch
        logits = self(inputs)
        smoothing, weights = (self.config.task.label_smoothing, self.class_weights) if self.training else (0.0, None)
        loss = F.cross_entropy(logits, classes, weights, reduction="sum", label_smoothing=smoothing)
        return Outcome(loss, len(classes), logits.detach().double().softmax(1), classes)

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
        confidence, best = self(batch[0]).double().softmax(1).max(1)
        names = [self.card["labels"][index] for index in best.tolist()]
        return {"prediction": names, "confidence": confidence.tolist()}
