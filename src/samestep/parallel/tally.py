"""What the ranks add up beside the gradient: the losses, their weights, and the change in BatchNorm's statistics.

It all lies in one float64 vector, which travels during the step's last backward pass.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from samestep.batching.loader import MicroBatch, Step
from samestep.batching.tree import tree_of
from samestep.collectives import Sum, rank, ranks
from samestep.parallel.clock import Clock
from samestep.parallel.tree_sum import TreeSum

COUNTS = 4  # the places before the losses


class Totals(NamedTuple):
    """Of one step, over all ranks."""

    weight: float
    micro_batches: int  # without fillers
    skipped: int  # samples that could not be read
    logged: bool  # whether any rank has called `self.log`
    losses: list[float]  # summed ones
    holders: Sequence[int]  # the rank of each loss
    moved: torch.Tensor  # the micro-batches' changes to BatchNorm's statistics


class Tally:
    """Each rank adds up its own micro-batches, and an all-reduce adds up the ranks. A loss's place is its rank."""

    def begin(self, step: Step, statistics: torch.Tensor) -> None:
        """`statistics` is BatchNorm's vector."""
        self.last_position = step.last_position
        self.holders = self._holders(step)
        places = len(self.holders)
        self.vector = statistics.new_zeros(COUNTS + places + len(statistics))
        parts = self.vector.split([1] * COUNTS + [places, len(statistics)])
        self.weight, self.micro_batches, self.skipped, self.logged, self.losses, self.moved = parts
        self.skipped += step.skipped

    def add(
        self, micro: MicroBatch, loss: torch.Tensor, weight: float | torch.Tensor, moved: torch.Tensor | None
    ) -> None:
        """A micro-batch that is no filler."""
        self.weight += weight
        self.micro_batches += 1
        self.losses[self._place_of(micro)] += loss.detach()
        if moved is not None:
            self.moved += moved

    def close_micro_batch(self, position: int, logged: bool) -> None:
        """Between the forward and the backward pass of each, fillers too. `logged` says whether this rank has."""
        is_last = position == self.last_position
        if is_last:
            self.logged += logged
        self._hand_in(position, is_last)

    def finish(self) -> Totals:
        numbers, moved = self._sums(COUNTS + len(self.losses))
        weight, micro_batches, skipped, logged, *losses = numbers
        return Totals(
            weight=weight,
            micro_batches=int(micro_batches),
            skipped=int(skipped),
            logged=bool(logged),
            losses=losses,
            holders=self.holders,
            moved=moved,
        )

    def _holders(self, step: Step) -> Sequence[int]:
        """For each place among the losses, the rank that fills it."""
        return range(ranks())

    def _place_of(self, micro: MicroBatch) -> int:
        return rank()

    def _hand_in(self, position: int, is_last: bool) -> None:
        if is_last:
            self.reduced = Sum(self.vector)

    def _sums(self, count: int) -> tuple[list[float], torch.Tensor]:
        """The first `count` sums on the host, and the others on the device."""
        return self.reduced.numbers(count), self.reduced.tensor()[count:]


class OrderedTally(Tally):
    """Each micro-batch is a leaf of the tree in `batching/tree.py`. A loss's place is its leaf."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.sums: dict[int, TreeSum] = {}  # by the number of leaves, which is less in a short last batch

    def begin(self, step: Step, statistics: torch.Tensor) -> None:
        super().begin(step, statistics)
        if step.leaves not in self.sums:
            one_bucket = self.vector.nbytes + 2**20
            self.sums[step.leaves] = TreeSum([self.vector], one_bucket, self.clock.waiting)
        self.sum = self.sums[step.leaves]
        self.sum.begin(step.leaves)

    def _holders(self, step: Step) -> Sequence[int]:
        shares = tree_of(step.leaves, ranks()).shares
        return [holder for holder, share in enumerate(shares) for _ in share.merges]

    def _place_of(self, micro: MicroBatch) -> int:
        return micro.number

    def _hand_in(self, position: int, is_last: bool) -> None:
        if self.sum.own_leaves:
            self.sum.add(position, 0, self.vector)
            self.vector.zero_()
        if is_last:
            self.sum.send(1)

    def _sums(self, count: int) -> tuple[list[float], torch.Tensor]:
        (total,) = self.sum.finish()
        return total[:count].tolist(), total[count:]
