"""`task.problem=regression`: the model learns the target in standard units, and all else has it in the user's."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torchmetrics import Metric

from samestep.data.extras import target_rows_of
from samestep.data.samples import Samples
from samestep.data.tables.answers import Numbers
from samestep.engine.step import Outcome
from samestep.engine.task import Outputs
from samestep.errors import UserError
from samestep.metrics.regression import RegressionScores
from samestep.tasks.problems.base import RowProblem


class Regression(RowProblem):
    name = "regression"
    hub_name = "regression"
    predict_keys = ("embeddings",)
    higher_is_better = {"mae": False, "rmse": False, "pearson": True, "spearman": True}  # noqa: RUF012

    @property
    def scale(self) -> tuple[float, float]:
        """The target is output * deviation + mean. A pretrained head gives it as it is."""
        mean, deviation = self.card.get("scale", (0.0, 1.0))
        return mean, deviation

    def label_column(self) -> Numbers:
        """The training split settles the decimal mark for the others. A published head takes the point."""
        column = super().label_column()
        if column.decimal or not {"labels", "scale"} <= self.card.keys():
            return column
        return replace(column, decimal=self.card.get("decimal", "point"), reason="the training data has")

    def targets_of(self, labels: list[str], source: object, names: list[str] | None) -> np.ndarray:
        column = self.label_column()
        numbers, decimal = column.numbers(labels, source)
        values = np.array(numbers)
        if "labels" not in self.card:
            distinct = np.unique(values)
            if len(distinct) < 2:
                raise UserError(f"every target in {source} is {values[0]:g}. Check data.label_column.")
            self.card["labels"] = [*column.columns]
            self.card["decimal"] = decimal
            self.card["scale"] = self.resumed_card.get("scale") or [float(distinct.mean()), float(distinct.std())]
        return values[:, None]

    def describe(self, train: Samples) -> Iterator[str]:
        yield from super().describe(train)
        rows = target_rows_of(train)
        if rows:
            mean = np.average(rows.values[:, 0], weights=rows.counts)
            yield f"target   from {rows.values.min():,.6g} to {rows.values.max():,.6g}, with a mean of {mean:,.6g}"
        if self._keeps_a_head(bool(self.config.model.weights)) and not self.config.init_from:
            yield "note     the last layer starts from zero, because the target is learnt in standard units"
        for name in ("label_smoothing", "class_weights"):
            if self.config.task.get(name):
                yield f"warning: nothing reads task.{name} under task.problem=regression."

    @torch.no_grad()
    def start_from(self, model: nn.Module, from_file: bool) -> None:
        """A trained head has the units of its own target. At zero, it starts from the mean of this one."""
        if "scale" in self.card and self._keeps_a_head(from_file):
            for weight in (weight for head in _head(model) for weight in head.parameters()):
                weight.zero_()

    def _keeps_a_head(self, from_file: bool) -> bool:
        if from_file or not self.config.model.pretrained:
            return from_file
        head = self.task.published_head()
        return head is not None and head.size == 1

    def measure(self, logits: torch.Tensor, targets: torch.Tensor, weights: Any, training: bool) -> Outcome:
        """The squared error in standard units, so that one learning rate serves any scale."""
        mean, deviation = self.scale
        true = targets.double().flatten()
        loss = (logits[:, 0] - ((true - mean) / deviation).to(logits.dtype)).square().sum()
        return Outcome(loss, len(true), logits.detach().double()[:, 0] * deviation + mean, true)

    def metrics(self) -> dict[str, Metric]:
        return {"regression": RegressionScores()}

    def predict(self, logits: torch.Tensor) -> dict[str, list[Any]]:
        mean, deviation = self.scale
        return {"prediction": (logits[:, 0] * deviation + mean).tolist()}

    def answers(self, targets: torch.Tensor) -> dict[str, list[Any]]:
        return {"target": targets.flatten().tolist()}

    @torch.no_grad()
    def export(self, model: nn.Module, probe: Callable[[], torch.Tensor], write: Callable[[], Outputs]) -> Outputs:
        """The scale goes into the last layer, so that the files give the user's units. They are compared in ours."""
        mean, deviation = self.scale
        before = probe().double()
        for head in _head(model):
            head.weight.mul_(deviation)
            if head.bias is not None:
                head.bias.mul_(deviation).add_(mean)
        if not torch.allclose((probe().double() - mean) / deviation, before, rtol=1e-2, atol=1e-2):
            raise UserError(
                f"the model's last layer cannot take on the target's scale, output * {deviation:.9g} + {mean:.9g}. "
                "That needs a Linear layer with a bias, and float32's precision. Use samestep.load in its place."
            )
        expected, found = write()
        standard = {name: (outputs.double() - mean) / deviation for name, outputs in found.items()}
        return Outputs((expected.double() - mean) / deviation, standard)


def _head(model: nn.Module) -> list[Any]:
    """The last layer with one output, if there is one."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return [layer for layer in layers if len(layer.weight) == 1][-1:]
