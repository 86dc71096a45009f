"""Multi-label scores as scikit-learn defines them. Each gets probabilities and flags of samples x labels.

A flag of NaN is unsure, and counts in no score.
"""

import torch
from torchmetrics import Metric

from samestep.engine.collectives import Sum
from samestep.metrics.base import TwoPassMetric, append_joined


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
        self.note_own(labels, probabilities[samples, labels], len(flags))
        if self.keeps:
            append_joined(self.kept, _known(probabilities, flags))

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

    def update_with_kept(self, kept: list[torch.Tensor]) -> None:
        for probabilities in kept:
            self.update_again(probabilities, None)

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
