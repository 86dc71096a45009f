"""Adding up tensors over this rank's micro-batches along the tree of `batching/tree.py`, and then over the ranks."""

import contextlib
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch

from samestep.batching.tree import tree_of
from samestep.collectives import rank, ranks
from samestep.parallel.exchange import Exchange

ALIGNMENT = 64  # bytes, as torch's allocator gives them. Some CPU kernels round by a tensor's alignment


class TreeSum:
    """For tensors of one dtype and device. Its buffers are made once, and used again in every step."""

    def __init__(
        self,
        like: Sequence[torch.Tensor],
        bucket_bytes: float,
        waiting: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
    ) -> None:
        """`waiting` is entered whenever this rank must wait for the others."""
        self.rank, self.ranks = rank(), ranks()
        self.exchange = Exchange(waiting)
        self.empty = like[0].new_empty(0)
        self.forms = [(each.shape, torch.empty_like(each, device="meta").stride()) for each in like]
        unit = ALIGNMENT // self.empty.element_size()
        self.offsets = [0, *accumulate(_round_up(each.numel(), unit) for each in like)]
        self.size = _round_up(self.offsets[-1], self.ranks)
        self.bucket = min(_round_up(max(int(bucket_bytes) // self.empty.element_size(), 1), self.ranks), self.size)
        self.stack: list[torch.Tensor] = []  # flat buffers. The first also takes the result
        self.views: list[list[torch.Tensor]] = []  # of each buffer, with the shapes and strides of `like`

    def begin(self, leaves: int) -> None:
        """On every rank, with the number of micro-batches over all ranks."""
        self.leaves = leaves
        self.share = tree_of(leaves, self.ranks).shares[self.rank]
        self.own_leaves = len(self.share.merges)
        while len(self.stack) < max(self.share.buffers, 1):
            flat = self.empty.new_zeros(self.size)
            self.stack.append(flat)
            self.views.append([flat.as_strided(*form, at) for form, at in zip(self.forms, self.offsets, strict=False)])
        self.depths = [0, *accumulate(1 - merges for merges in self.share.merges)]
        self.sent = 0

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
            self.exchange.start(self.leaves, [flat[self.sent : self.sent + self.bucket] for flat in self.stack])
            self.sent += self.bucket

    def finish(self) -> list[torch.Tensor]:
        """The sums, which hold until the next `begin`. Every rank must have sent all."""
        self.exchange.wait()
        return self.views[0]


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
