"""Multi-label scores as scikit-learn defines them. Each gets probabilities and flags of samples x labels.

A flag of NaN is unsure, and counts in no score.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from torchmetrics import Metric

from samestep.engine.collectives import Sum, gather
from samestep.metrics.classes import KEPT_SCORES
from samestep.scores.evaluation import TwoPassMetric
from samestep.scores.metric_order import append_joined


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


class _Block(NamedTuple):
    """Labels that about equally many samples have. One call searches all their rows, of which there can be 30,000."""

    labels: torch.Tensor
    rows: torch.Tensor  # padded with infinity
    support: torch.Tensor  # the length of each row, as a column
    starts: torch.Tensor  # where each label's counts begin, as a column


def _blocks(rows: list[torch.Tensor]) -> list[_Block]:
    """Of the labels that any sample has. Padding at most doubles a row."""
    support = torch.tensor([len(row) for row in rows])
    starts = (support + 1).cumsum(0) - (support + 1)
    alike = defaultdict(list)
    for label, row in enumerate(rows):
        if len(row):
            alike[len(row).bit_length()].append(label)
    blocks = []
    for labels in alike.values():
        padded = pad_sequence([rows[label] for label in labels], batch_first=True, padding_value=torch.inf)
        blocks.append(_Block(torch.tensor(labels), padded, support[labels][:, None], starts[labels][:, None]))
    return blocks


class AveragePrecision(TwoPassMetric):
    """Each label's, and their mean over the labels in the split.

    It is the mean, over the samples that have the label, of the precision among all samples that score at least as
    high. So the first pass keeps only the scores of those samples, and the second counts all scores between them.
    """

    higher_is_better = True

    def __init__(self, labels: int) -> None:
        super().__init__()
        self.labels = labels
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.own: list[torch.Tensor] = []  # a label and its probability, wherever a sample has the label
        self.kept: list[torch.Tensor] = []  # all probabilities, while they are few
        self.samples, self.counting = 0, False

    def needs_second_pass(self, samples: int) -> bool:
        return samples * self.labels > KEPT_SCORES

    def update(self, probabilities: torch.Tensor, flags: torch.Tensor) -> None:
        samples, labels = (flags > 0).nonzero().T
        append_joined(self.own, torch.column_stack([labels, probabilities[samples, labels].double()]))
        self.samples += len(flags)
        if self.needs_second_pass(self.samples):
            self.kept.clear()
        else:
            append_joined(self.kept, _known(probabilities, flags))

    def start_second_pass(self) -> None:
        labels, own = torch.cat([part for parts in gather([part.cpu() for part in self.own]) for part in parts]).T
        self.support = torch.bincount(labels.long(), minlength=self.labels).tolist()
        self.rows = [row.sort().values for row in own[labels.argsort()].split(self.support)]
        # For each label, how many samples score at least as high as 0, 1, 2 ... of its row, and no more.
        self.between = torch.zeros(len(own) + self.labels, dtype=torch.int64)
        self.blocks = _blocks(self.rows)
        self.counting = True

    def update_again(self, probabilities: torch.Tensor, flags: torch.Tensor | None = None) -> None:
        columns = _known(probabilities, flags).cpu().double().T
        for block in self.blocks:
            places = torch.searchsorted(block.rows, columns[block.labels].contiguous(), right=True)
            places = (places.minimum(block.support) + block.starts).flatten()
            self.between.index_add_(0, places, torch.ones_like(places))

    def compute(self) -> dict[str, torch.Tensor]:
        if not self.counting:
            if not all(gather(not self.needs_second_pass(self.samples))):
                return {}  # Lightning's sanity check has stopped before the second pass.
            self.start_second_pass()
            for probabilities in self.kept:
                self.update_again(probabilities)
        between = Sum(self.between.to(self.device, copy=True)).tensor().cpu()
        found = torch.full((self.labels,), torch.nan, dtype=torch.float64)
        for label, (row, counts) in enumerate(zip(self.rows, self._by_label(between), strict=True)):
            if len(row) and row.isfinite().all():
                said = counts.sum() - counts.cumsum(0)[:-1]
                found[label] = ((len(row) - torch.searchsorted(row, row)).double() / said).mean()
        return {"map": found[torch.tensor(self.support) > 0].mean(), "label_average_precision": found}

    def _by_label(self, counts: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return counts.split([support + 1 for support in self.support])
