"""Adding up tensors over micro-batches and ranks along the tree of `batching/tree.py`.

A collective's own order of addition depends on the rank count and on the size of the message, so here collectives only
move data. Each bucket is cut into one slice for each rank. A rank receives its slice of every other rank's nodes, adds
them up, and hands the result to all.
"""

import contextlib
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samestep.batching.tree import tree_of
from samestep.collectives import rank, ranks

ALIGNMENT = 64  # bytes, as torch's allocator gives them. Some CPU kernels round by a tensor's alignment


class Bucket(NamedTuple):
    """One whose slices are on their way."""

    result: torch.Tensor
    received: list[torch.Tensor]  # this rank's slice of each node, in the tree's order
    works: list[Any]


class TreeSum:
    """For tensors of one dtype and device. Its buffers are made once, and used again in every step."""

    def __init__(
        self,
        like: Sequence[torch.Tensor],
        bucket_bytes: float,
        waiting: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
    ) -> None:
        """`waiting` is entered whenever this rank must wait for the others."""
        self.rank, self.ranks, self.waiting = rank(), ranks(), waiting
        self.empty = like[0].new_empty(0)
        self.forms = [(each.shape, torch.empty_like(each, device="meta").stride()) for each in like]
        unit = ALIGNMENT // self.empty.element_size()
        self.offsets = [0, *accumulate(_round_up(each.numel(), unit) for each in like)]
        self.size = _round_up(self.offsets[-1], self.ranks)
        self.bucket = min(_round_up(max(int(bucket_bytes) // self.empty.element_size(), 1), self.ranks), self.size)
        self.stack: list[torch.Tensor] = []  # flat buffers. The first also takes the result
        self.views: list[list[torch.Tensor]] = []  # of each buffer, with the shapes and strides of `like`
        self.inboxes = [self.empty, self.empty]  # One is filled while the other's content is added up.

    def begin(self, leaves: int) -> None:
        """On every rank, with the number of micro-batches over all ranks."""
        self.tree = tree_of(leaves, self.ranks)
        self.share = self.tree.shares[self.rank]
        self.own_leaves = len(self.share.merges)
        while len(self.stack) < max(self.share.buffers, 1):
            flat = self.empty.new_zeros(self.size)
            self.stack.append(flat)
            self.views.append([flat.as_strided(*form, at) for form, at in zip(self.forms, self.offsets, strict=False)])
        self.depths = [0, *accumulate(1 - merges for merges in self.share.merges)]
        self.sent = 0
        self.underway: Bucket | None = None
        self.works: list[Any] = []

    def add(self, position: int, index: int, value: torch.Tensor | None) -> None:
        """The `index`-th tensor of this rank's micro-batch at `position`. None stands for one that adds nothing."""
        depth, merges = self.depths[position], self.share.merges[position]
        if merges and value is not None:
            self.views[depth - 1][index].add_(value)
        elif value is not None:
            self.views[depth][index].copy_(value)
        elif not merges:  # Adding -0.0 changes no bit of any number, whereas 0.0 would change -0.0.
            self.views[depth][index].zero_().neg_()
        for level in range(depth - 1, depth - merges, -1):
            self.views[level - 1][index].add_(self.views[level][index])

    def send(self, count: int) -> None:
        """This rank has added all that it has for the first `count` tensors. Starts the buckets that they fill."""
        ready = self.size if count == len(self.forms) else self.offsets[count]
        while self.ranks > 1 and self.sent < self.size and min(self.sent + self.bucket, self.size) <= ready:
            earlier, self.underway = self.underway, self._scatter(self.sent, self.sent + self.bucket)
            self.sent += self.bucket
            if earlier:  # It has had the time that this one took to fill.
                self._gather(earlier)

    def finish(self) -> list[torch.Tensor]:
        """The sums, which hold until the next `begin`. Every rank must have sent all."""
        if self.underway:
            self._gather(self.underway)
        self._wait(self.works)
        return self.views[0]

    def _scatter(self, start: int, end: int) -> Bucket:
        result, counts = self.stack[0][start:end], [len(share.nodes) for share in self.tree.shares]
        length = len(result) // self.ranks
        self.inboxes.reverse()
        if len(self.inboxes[0]) < sum(counts) * length:
            self.inboxes[0] = self.empty.new_empty(sum(counts) * length)
        works, used = [], 0
        received: dict[tuple[int, int], torch.Tensor] = {}  # by rank and level
        for level in range(max(counts)):
            senders = [other for other, count in enumerate(counts) if count > level]
            inbox = self.inboxes[0][used : used + len(senders) * length]
            used += len(inbox)
            received |= {(other, level): part for other, part in zip(senders, inbox.split(length), strict=True)}
            mine = self.stack[level][start:end] if self.rank in senders else self.empty
            coming, going = [length * (count > level) for count in counts], [len(mine) // self.ranks] * self.ranks
            works.append(dist.all_to_all_single(_real(inbox), _real(mine), coming, going, async_op=True))
        return Bucket(result, [received[key] for key in sorted(received)], works)

    def _gather(self, bucket: Bucket) -> None:
        self._wait(bucket.works)
        slices = bucket.result.chunk(self.ranks)
        stack: list[torch.Tensor] = []
        for value, merges in zip(bucket.received, self.tree.merges, strict=True):
            for _ in range(merges):
                left = stack.pop()
                value = torch.add(left, value, out=left if stack else slices[self.rank])
            stack.append(value)
        if len(bucket.received) == 1:
            slices[self.rank].copy_(stack[0])
        parts = [_real(part) for part in slices]
        if bucket.result.is_cpu:  # gloo's all-gather goes through two more copies, and takes three times as long.
            self.works += [dist.broadcast(part, owner, async_op=True) for owner, part in enumerate(parts)]
        else:
            self.works.append(dist.all_gather(parts, parts[self.rank], async_op=True))

    def _wait(self, works: list[Any]) -> None:
        if works:
            with self.waiting():
                for work in works:
                    work.wait()


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
