"""What the ranks add up beside the gradient: the losses, their weights, and the change in BatchNorm's statistics.

It lies in one float64 vector, which travels during the step's last backward pass.
"""

from typing import NamedTuple

import torch

from samestep.batching.loader import MicroBatch, Step
from samestep.batching.tree import push, tree_of
from samestep.collectives import Numbers, Sum, rank, ranks
from samestep.parallel.exchange import Exchange

COUNTS = 4  # the places before the losses


class Totals(NamedTuple):
    """Of one step, over all ranks."""

    weight: float
    micro_batches: int  # without fillers
    skipped: int  # samples that could not be read
    logged: bool  # whether any rank has called `self.log`
    losses: list[float]  # summed ones
    moved: torch.Tensor  # the micro-batches' changes to BatchNorm's statistics


class LeafSum:
    """Of one vector from each micro-batch of a step, over all ranks. A filler's counts for nothing."""

    def __init__(self, step: Step, fixed_order: bool) -> None:
        self.step = step
        self.merges = tree_of(step.leaves, ranks()).shares[rank()].merges if fixed_order else None
        self.nodes: list[torch.Tensor] = []

    def add(self, position: int, vector: torch.Tensor) -> None:
        """For each of this rank's micro-batches in turn. It may overwrite the vector."""
        if not self.step.micro_batches[position].real:
            vector = torch.zeros_like(vector)
        push(self.nodes, vector, self.merges[position] if self.merges else min(position, 1))

    def finish(self) -> torch.Tensor:
        """On every rank at once."""
        if self.merges is None:
            return Sum(self.nodes[0]).tensor()
        exchange = Exchange()
        exchange.start(self.step.leaves, self.nodes)
        exchange.wait()
        return self.nodes[0]


class Tally:
    """Each rank adds up its own micro-batches, and an all-reduce adds up the ranks. A loss's place is its rank."""

    def begin(self, step: Step, statistics: torch.Tensor) -> None:
        """`statistics` is BatchNorm's vector."""
        self.last_position = step.last_position
        self.vector = statistics.new_zeros(COUNTS + ranks() + len(statistics))
        parts = self.vector.split([1] * COUNTS + [ranks(), len(statistics)])
        self.weight, self.micro_batches, self.skipped, self.logged, self.losses, self.moved = parts
        self.skipped += step.skipped

    def add(
        self, micro: MicroBatch, loss: torch.Tensor, weight: float | torch.Tensor, moved: torch.Tensor | None
    ) -> None:
        """A micro-batch that is no filler."""
        self.weight += weight
        self.micro_batches += 1
        self.losses[rank()] += loss.detach()
        if moved is not None:
            self.moved += moved

    def close_micro_batch(self, position: int, logged: bool) -> None:
        """Between the forward and the backward pass of each, fillers too. `logged` says whether this rank has."""
        if position == self.last_position:
            self.logged += logged
            self.reduced = Sum(self.vector)

    def finish(self) -> Totals:
        weight, micro_batches, skipped, logged, *losses = self.reduced.numbers(COUNTS + ranks())
        return Totals(
            weight=weight,
            micro_batches=int(micro_batches),
            skipped=int(skipped),
            logged=bool(logged),
            losses=losses,
            moved=self.reduced.tensor()[COUNTS + ranks() :],
        )


class OrderedTally(Tally):
    """Each micro-batch is a leaf of the tree in `batching/tree.py`.

    Its loss and its weight have places of their own among the numbers. The all-reduce adds only zeros to them, which no
    order changes. BatchNorm's statistics are too long for that, and are added up as the gradient is.
    """

    def __init__(self) -> None:
        self.exchange = Exchange()

    def begin(self, step: Step, statistics: torch.Tensor) -> None:
        self.last_position = step.last_position
        self.leaves = step.leaves
        self.share = tree_of(step.leaves, ranks()).shares[rank()]
        self.merges = iter(self.share.merges)
        self.numbers = Numbers(2 + 2 * step.leaves, statistics.device)  # skipped, logged, the losses, the weights
        self.numbers.add(0, step.skipped)
        self.changes: list[torch.Tensor] = []  # to the statistics: this rank's nodes
        if not len(statistics):
            self.changes.append(statistics)
        elif not self.share.nodes:
            self.changes.append(torch.empty_like(statistics))

    def add(
        self, micro: MicroBatch, loss: torch.Tensor, weight: float | torch.Tensor, moved: torch.Tensor | None
    ) -> None:
        self.numbers.add(2 + micro.number, loss)
        self.numbers.add(2 + self.leaves + micro.number, weight)
        if moved is not None:
            push(self.changes, moved, next(self.merges))

    def close_micro_batch(self, position: int, logged: bool) -> None:
        if position == self.last_position:
            self.numbers.add(1, logged)
            self.numbers.send()
            self.exchange.start(self.leaves, self.changes)

    def finish(self) -> Totals:
        skipped, logged, *numbers = self.numbers.totals()
        losses, weights = numbers[: self.leaves], numbers[self.leaves :]
        total: list[float] = []
        for weight, merges in zip(weights, tree_of(self.leaves, 1).shares[0].merges, strict=True):
            push(total, weight, merges)
        self.exchange.wait()
        return Totals(
            weight=total[0],
            micro_batches=self.leaves,
            skipped=int(skipped),
            logged=bool(logged),
            losses=losses,
            moved=self.changes[0],
        )
