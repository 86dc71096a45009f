"""Adding up the ranks' nodes along the tree of `batching/tree.py`.

A collective's own order of addition depends on the rank count and on the size of the message, so here collectives only
move data. Each bucket is cut into one slice for each rank. A rank receives its slice of every other rank's nodes, adds
them up, and hands the result to all.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samestep.batching.tree import tree_of
from samestep.collectives import rank, ranks


class Bucket(NamedTuple):
    """One whose slices are on their way."""

    slices: Sequence[torch.Tensor]  # of the result
    received: list[torch.Tensor]  # this rank's slice of each node, in the tree's order
    merges: list[int]
    works: list[Any]


class Exchange:
    def __init__(self, waiting: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext) -> None:
        """`waiting` is entered whenever this rank must wait for the others."""
        self.rank, self.ranks, self.waiting = rank(), ranks(), waiting
        self.underway: Bucket | None = None
        self.works: list[Any] = []

    def start(self, leaves: int, nodes: Sequence[torch.Tensor]) -> None:
        """On all ranks in one order, with flat tensors of one length. The total lands in the first."""
        if self.ranks == 1 or not len(nodes[0]):
            return
        earlier, self.underway = self.underway, self._scatter(leaves, [_real(node) for node in nodes])
        if earlier:  # It has had the time that this one took to fill.
            self._gather(earlier)

    def wait(self) -> None:
        if self.underway:
            self._gather(self.underway)
        self._wait(self.works)
        self.underway, self.works = None, []

    def _scatter(self, leaves: int, nodes: list[torch.Tensor]) -> Bucket:
        tree = tree_of(leaves, self.ranks)
        counts = [len(share.nodes) for share in tree.shares]
        slices = nodes[0].tensor_split(self.ranks)
        length = len(slices[self.rank])
        works = []
        received: dict[tuple[int, int], torch.Tensor] = {}  # by rank and level
        for level in range(max(counts)):
            senders = [other for other, count in enumerate(counts) if count > level]
            inbox = nodes[0].new_empty(len(senders), length)
            received |= {(other, level): part for other, part in zip(senders, inbox, strict=True)}
            mine = nodes[level] if self.rank in senders else nodes[0][:0]
            coming = [length * (count > level) for count in counts]
            going = [len(part) for part in mine.tensor_split(self.ranks)]
            works.append(dist.all_to_all_single(inbox.flatten(), mine, coming, going, async_op=True))
        return Bucket(slices, [received[key] for key in sorted(received)], tree.merges, works)

    def _gather(self, bucket: Bucket) -> None:
        self._wait(bucket.works)
        stack: list[torch.Tensor] = []
        for value, merges in zip(bucket.received, bucket.merges, strict=True):
            for _ in range(merges):
                value = stack.pop().add_(value)
            stack.append(value)
        bucket.slices[self.rank].copy_(stack[0])
        self.works += [dist.broadcast(part, owner, async_op=True) for owner, part in enumerate(bucket.slices)]

    def _wait(self, works: list[Any]) -> None:
        if works:
            with self.waiting():
                for work in works:
                    work.wait()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor).flatten() if tensor.is_complex() else tensor
