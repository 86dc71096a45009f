"""Scores of classes and of label sets, as scikit-learn defines them, in memory that grows with samples plus classes.

Those of label sets get probabilities and flags of samples x labels. A flag of NaN is unsure, and counts in no score.
"""

from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from samestep.collectives import Sum
from samestep.metrics.base import Block, TwoPassMetric, append_joined

LARGEST_MATRIX = 2000  # classes. Beyond, the confusion matrix is given as a list of the cells that are not 0.


class ClassScores(Metric):
    """All that follows from the confusion matrix, whose rows are true classes. It keeps each sample's cell."""

    is_order_free = True  # It only counts its cells, so they need no sorting.
    cells: list[torch.Tensor]

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.classes = num_classes
        self.add_state("cells", [], "cat")

    def update(self, probabilities: torch.Tensor, targets: torch.Tensor) -> None:
        said = probabilities.argmax(1) if probabilities.ndim > targets.ndim else probabilities
        append_joined(self.cells, (targets.long() * self.classes + said).flatten())

    def compute(self) -> dict[str, torch.Tensor]:
        cells, counts = dim_zero_cat(self.cells).cpu().unique(return_counts=True)
        true, said = cells // self.classes, cells % self.classes

        def by_class(classes: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
            return counts.new_zeros(self.classes).index_add_(0, classes, values)

        right = by_class(true, counts * (true == said)).double()
        support, predicted = by_class(true, counts), by_class(said, counts)
        f1 = 2 * right / (support + predicted).clamp(min=1)
        scores = {
            "accuracy": right.sum() / support.sum(),
            "f1_macro": f1[support + predicted > 0].mean(),
            "f1_weighted": (f1 * support).sum() / support.sum(),
            "class_precision": right / predicted.clamp(min=1),
            "class_recall": right / support.clamp(min=1),
            "class_f1": f1,
            "class_support": support,
        }
        if self.classes > LARGEST_MATRIX:
            return scores | {"confusion_cells": torch.column_stack([true, said, counts])}
        matrix = counts.new_zeros(self.classes, self.classes).index_put_((true, said), counts)
        return scores | {"confusion_matrix": matrix}


class PresentAUROC(TwoPassMetric):
    """One class against the rest, averaged over the classes in the split.

    A class's area is the share of pairs, of one of its samples and one other, in which its own sample has the higher
    probability for it. A tie counts half.
    """

    def update(self, probabilities: torch.Tensor, targets: torch.Tensor) -> None:
        self.note(targets, probabilities.gather(1, targets[:, None])[:, 0], (probabilities, targets))

    def start_second_pass(self) -> None:
        super().start_second_pass()
        finite = sum(int(block.rows.isfinite().sum()) for block in self.blocks)
        self.is_sound = finite == self.support.sum()
        self.blocks = [Block(*(part.to(self.device) for part in block)) for block in self.blocks]
        self.twice_won = torch.zeros(self.outputs, dtype=torch.int64, device=self.device)

    def update_again(self, probabilities: torch.Tensor, targets: torch.Tensor) -> None:
        others = probabilities.scatter(1, targets[:, None], torch.inf).T  # Nothing lies above a sample's own class.
        for block in self.blocks:
            values = others[block.outputs].contiguous()
            twice_lost = block.places(values, right=False).sum(1) + block.places(values, right=True).sum(1)
            self.twice_won[block.outputs] += 2 * block.support[:, 0] * len(targets) - twice_lost

    def compute(self) -> Any:
        if not self.finish_passes():
            return {}
        present = self.support > 0
        pairs = self.support * (self.support.sum() - self.support)
        areas = Sum(self.twice_won.clone()).tensor().cpu().double() / (2 * pairs)
        if present.sum() < 2:
            return {}
        return areas[present].mean() if self.is_sound else torch.tensor(torch.nan)


class LabelScores(Metric):
    """All that follows from saying the labels whose probability is above `threshold`."""

    is_order_free = True  # It only counts.
    counts: torch.Tensor

    def __init__(self, labels: int, threshold: float) -> None:
        super().__init__()
        self.threshold = threshold
        self.add_state("counts", torch.zeros(4, labels, dtype=torch.int64), "sum")

    def update(self, probabilities: torch.Tensor, flags: torch.Tensor) -> None:
        known, true = ~flags.isnan(), flags > 0
        said = known & (probabilities > self.threshold)
        self.counts += torch.stack([said & true, said, true, known]).sum(1)

    def compute(self) -> dict[str, torch.Tensor]:
        right, said, support, known = self.counts.cpu().double()
        f1 = 2 * right / (said + support).clamp(min=1)
        return {
            "f1_micro": 2 * right.sum() / (said + support).sum().clamp(min=1),
            "f1_macro": f1[known > 0].mean(),
            "label_precision": right / said.clamp(min=1),
            "label_recall": right / support.clamp(min=1),
            "label_f1": f1,
            "label_support": support.long(),
        }


def _known(probabilities: torch.Tensor, flags: torch.Tensor | None) -> torch.Tensor:
    """Where a flag is unsure, the sample ranks below all that have the label, and so changes no precision."""
    if flags is None or not flags.is_floating_point():
        return probabilities
    return probabilities.masked_fill(flags.isnan(), -torch.inf)


class AveragePrecision(TwoPassMetric):
    """Each label's, and their mean over the labels in the split.

    It is the mean, over the samples that have the label, of the precision among all samples that score at least as
    high.
    """

    def update(self, probabilities: torch.Tensor, flags: torch.Tensor) -> None:
        samples, labels = (flags > 0).nonzero().T
        self.note(labels, probabilities[samples, labels], (_known(probabilities, flags), None))

    def start_second_pass(self) -> None:
        super().start_second_pass()
        # For each label, how many samples score at least as high as 0, 1, 2 ... of its row, and no more.
        lengths = self.support + 1
        self.between = torch.zeros(int(lengths.sum()), dtype=torch.int64)
        self.starts = lengths.cumsum(0) - lengths

    def update_again(self, probabilities: torch.Tensor, flags: torch.Tensor | None) -> None:
        columns = _known(probabilities, flags).cpu().double().T
        for block in self.blocks:
            places = block.places(columns[block.outputs].contiguous(), right=True)
            places = (places + self.starts[block.outputs, None]).flatten()
            self.between.index_add_(0, places, torch.ones_like(places))

    def compute(self) -> dict[str, torch.Tensor]:
        if not self.finish_passes():
            return {}
        between = Sum(self.between.to(self.device, copy=True)).tensor().cpu().split((self.support + 1).tolist())
        found = torch.full((self.outputs,), torch.nan, dtype=torch.float64)
        for block in self.blocks:
            for label, padded in zip(block.outputs.tolist(), block.rows, strict=True):
                counts = between[label]
                row = padded[: len(counts) - 1]
                if row.isfinite().all():
                    said = counts.sum() - counts.cumsum(0)[:-1]
                    found[label] = ((len(row) - torch.searchsorted(row, row)).double() / said).mean()
        return {"map": found[self.support > 0].mean(), "label_average_precision": found}
