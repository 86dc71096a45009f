"""Classification scores as scikit-learn defines them, in memory that grows with samples plus classes."""

from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from samestep.engine.collectives import Sum, gather
from samestep.scores.evaluation import TwoPassMetric
from samestep.scores.metric_order import append_joined

LARGEST_MATRIX = 2000  # classes. Beyond, the confusion matrix is given as a list of the cells that are not 0.
KEPT_SCORES = 2**24  # samples x classes. Beyond, AUROC sees the split a second time instead of keeping them.


class ClassScores(Metric):
    """All that follows from the confusion matrix, whose rows are true classes. It keeps each sample's cell."""

    is_order_free = True  # It only counts its cells, so they need no sorting.
    cells: list[torch.Tensor]

    def __init__(self, num_classes: int, validate_args: bool = False) -> None:
        """`validate_args` is torchmetrics' usual argument. There is no check for it to turn off."""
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
    probability for it. A tie counts half. So the first pass keeps only each sample's probability for its own class,
    and the second counts for every other probability how many of those lie above it.
    """

    higher_is_better = True

    def __init__(self, num_classes: int, average: None = None, validate_args: bool = False) -> None:
        """The last two are those of torchmetrics' AUROC, with the only values that apply."""
        super().__init__()
        self.classes = num_classes
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.targets: list[torch.Tensor] = []
        self.own: list[torch.Tensor] = []  # each sample's probability for its own class
        self.kept: list[tuple[torch.Tensor, torch.Tensor]] = []  # whole batches, while they are few
        self.samples, self.counting = 0, False

    def needs_second_pass(self, samples: int) -> bool:
        return samples * self.classes > KEPT_SCORES

    def update(self, probabilities: torch.Tensor, targets: torch.Tensor) -> None:
        append_joined(self.targets, targets)
        append_joined(self.own, probabilities.gather(1, targets[:, None])[:, 0])
        self.samples += len(targets)
        if self.needs_second_pass(self.samples):
            self.kept.clear()
        else:
            self.kept.append((probabilities, targets))

    def start_second_pass(self) -> None:
        """Sorts each class's own probabilities into a row. Classes of about one size share a table, padded with -1."""
        mine = [torch.cat(parts).cpu() for parts in (self.targets, self.own) if parts]
        classes, own = (torch.cat(parts) for parts in zip(*filter(None, gather(mine)), strict=True))
        self.support, self.sound = torch.bincount(classes, minlength=self.classes), bool(own.isfinite().all())
        own, ends = own[classes.argsort()], self.support.cumsum(0)
        sizes = self.support.double().log2().ceil()
        self.tables = []
        for size in sizes[self.support > 0].unique():
            members = (sizes == size).nonzero()[:, 0]
            back = torch.arange(1, int(self.support[members].max()) + 1)  # places, counted from a class's end
            rows = own[(ends[members, None] - back).clamp(min=0)].where(back <= self.support[members, None], -1.0)
            self.tables.append((members.to(self.device), rows.sort().values.to(self.device)))
        self.twice_won = torch.zeros(self.classes, dtype=torch.int64, device=self.device)
        self.counting = True
        self.kept.clear()

    def update_again(self, probabilities: torch.Tensor, targets: torch.Tensor) -> None:
        others = probabilities.scatter(1, targets[:, None], torch.inf).T  # Nothing lies above a sample's own class.
        for members, rows in self.tables:
            values = others[members].contiguous()
            below = torch.searchsorted(rows, values).sum(1) + torch.searchsorted(rows, values, right=True).sum(1)
            self.twice_won[members] += 2 * rows.shape[1] * len(targets) - below

    def compute(self) -> Any:
        if not self.counting:
            kept = list(self.kept)
            if not all(gather(not self.needs_second_pass(self.samples))):
                return {}  # Lightning's sanity check has stopped before the second pass.
            self.start_second_pass()
            for batch in kept:
                self.update_again(*batch)
        present = self.support > 0
        pairs = self.support * (self.support.sum() - self.support)
        areas = Sum(self.twice_won.clone()).tensor().cpu().double() / (2 * pairs)
        if present.sum() < 2:
            return {}
        return areas[present].mean() if self.sound else torch.tensor(torch.nan)
