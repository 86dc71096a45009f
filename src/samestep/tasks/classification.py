"""What the classification tasks share: the loss, the metrics and the predictions."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

from samestep.data.labels import label_indices, label_names
from samestep.engine.task import Outcome, Task
from samestep.tasks.class_metrics import ClassScores, PresentAUROC


class Classification(Task):
    """A batch is (inputs, classes), and `forward` turns inputs into logits."""

    class_weights: torch.Tensor | None = None  # for the training loss

    def classes_of(self, labels: list[str], source: object) -> np.ndarray:
        """Each label's index. The first split to be read, which is the training split, fixes the names."""
        if "labels" not in self.card:
            self.card["labels"] = label_names(labels, source)
        return label_indices(labels, self.card["labels"], source)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.config.task.class_weights:
            samples = self.trainer.datamodule.splits["train"]  # type: ignore[attr-defined]
            counts = torch.from_numpy(samples.class_counts(len(self.card["labels"]))).to(next(self.parameters()).dtype)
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

    def mistakes(self, outcome: Outcome) -> torch.Tensor:
        confidence, said = outcome.predictions.max(1)
        return torch.column_stack([confidence * (said != outcome.targets), said, outcome.targets])

    def predict(self, batch: Any) -> dict[str, list[Any]]:
        confidence, best = self(batch[0]).double().softmax(1).max(1)
        names = [self.card["labels"][index] for index in best.tolist()]
        return {"prediction": names, "confidence": confidence.tolist()}
