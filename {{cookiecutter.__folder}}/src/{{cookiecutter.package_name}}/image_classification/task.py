"""The loss and the metrics. Normalisation, prediction and export come from samestep's task."""

from typing import Any

import torch.nn.functional as F
from torch import nn
from torchmetrics import Metric
from torchmetrics.classification import MulticlassRecall

from samestep import Outcome, Samples, at_least_float32
from samestep.tasks.image_classification import ImageClassification

from .data import read_images
from .model import build_network


class ImageClassifier(ImageClassification):
    problems = ("multiclass", "multilabel", "regression")  # the values of task.problem that this code takes

    def read(self, split: str) -> Samples | None:
        return read_images(split, self.data_settings, self.preprocessing, self.named_classes)

    def build_model(self, pretrained: bool) -> nn.Module:
        return build_network(self.config.model, len(self.card["labels"]), self.preprocessing.size, pretrained)

    def measure(self, batch: Any) -> Outcome:
        """One micro-batch, in training and in evaluation. The loss is a sum: samestep divides it."""
        pixels, classes = self.mixed(batch)  # task.mixup and task.cutmix
        logits = at_least_float32(self(pixels))
        if self.other_problem:  # multi-label or regression: `classes` is a row of targets for each sample
            weights = self.class_weights if self.training else None
            return self.other_problem.measure(logits, classes, weights, self.training)
        if self.training:
            smoothing = self.config.task.label_smoothing
            loss = F.cross_entropy(logits, classes, self.class_weights, reduction="sum", label_smoothing=smoothing)
        else:
            loss = F.cross_entropy(logits, classes, reduction="sum")
        return Outcome(loss, self.weight_of(classes), logits.detach().double().softmax(1), classes)

    def metrics(self) -> dict[str, Metric]:
        """Each gets the probabilities and the classes, and is reported as val/<name>."""
        if self.other_problem:
            return super().metrics()
        count = len(self.card["labels"])
        return super().metrics() | {"recall_macro": MulticlassRecall(count, average="macro")}
