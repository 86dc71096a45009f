"""What keeps the metrics' memory small on a large split."""

from typing import Any, NamedTuple

import torch
from torchmetrics import Metric

from samestep.collectives import gather

KEPT_SCORES = 2**24  # samples x outputs. Beyond, a metric sees the split a second time instead of keeping them.


def append_joined(parts: list[torch.Tensor], part: torch.Tensor) -> None:
    """Joins parts of like size, so that few are alive.

    A small tensor that is kept from every batch can pin that batch's freed probabilities in the allocator's heap.
    """
    while parts and len(parts[-1]) <= len(part) and parts[-1].device == part.device:
        part = torch.cat([parts.pop(), part])
    parts.append(part)


class Block(NamedTuple):
    """Outputs that about equally many samples have. One call searches all their rows, of which there can be 30,000."""

    outputs: torch.Tensor
    rows: torch.Tensor  # for each, the sorted probabilities of the samples that have it, padded with infinity
    support: torch.Tensor  # the length of each row, as a column

    def places(self, probabilities: torch.Tensor, right: bool) -> torch.Tensor:
        """For outputs x samples, how many of the output's row lie below. With `right`, an equal one counts too."""
        return torch.searchsorted(self.rows, probabilities, right=right).minimum(self.support)


class TwoPassMetric(Metric):
    """Ranks, for each output, the samples that have it among all others.

    The first pass keeps only the probabilities of the outputs that a sample has, and the second counts where all others
    fall between those. A small split is kept whole instead of being run twice. It has no torchmetrics states, and
    gathers what it needs from the other ranks itself.
    """

    higher_is_better = True

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.own: list[torch.Tensor] = []  # an output and its probability, wherever a sample has the output
        self.keeps = True  # all probabilities, because they are few
        self.kept: list[Any] = []
        self.samples = 0
        self.counting = False  # The second pass has begun.

    def needs_second_pass(self, samples: int) -> bool:
        return samples * self.outputs > KEPT_SCORES

    def expect(self, samples: int) -> None:
        """The split has at least that many. Batches that are kept only to be dropped would still enlarge the heap."""
        if self.needs_second_pass(samples):
            self.keeps = False
            self.kept.clear()

    def note(self, outputs: torch.Tensor, own: torch.Tensor, batch: tuple[torch.Tensor, Any]) -> None:
        """For each batch of the first pass. `batch` has the arguments that `update_again` would get."""
        append_joined(self.own, torch.column_stack([outputs, own.double()]))
        self.samples += len(batch[0])
        self.expect(self.samples)
        if self.keeps:
            self.kept.append(batch)

    def start_second_pass(self) -> None:
        """On every rank at once. Padding at most doubles a row."""
        everyone = gather([part.cpu() for part in self.own])
        outputs, own = torch.cat([part for parts in everyone for part in parts]).T
        self.support = torch.bincount(outputs.long(), minlength=self.outputs)
        own, ends = own[outputs.argsort()], self.support.cumsum(0)
        sizes = self.support.double().log2().ceil()
        self.counting = True
        self.kept = []
        self.blocks: list[Block] = []
        for size in sizes[self.support > 0].unique():
            members = (sizes == size).nonzero()[:, 0]
            support = self.support[members, None]
            back = torch.arange(1, int(support.max()) + 1)  # places, counted from an output's end
            rows = own[(ends[members, None] - back).clamp(min=0)].where(back <= support, torch.inf)
            self.blocks.append(Block(members, rows.sort().values, support))

    def update_again(self, predictions: Any, targets: Any) -> None:
        raise NotImplementedError

    def finish_passes(self) -> bool:
        """On every rank at once. False if Lightning's sanity check has stopped before a second pass that is needed."""
        if not self.counting:
            if not all(gather(self.keeps)):
                return False
            kept = self.kept
            self.start_second_pass()
            for batch in kept:
                self.update_again(*batch)
        return True
