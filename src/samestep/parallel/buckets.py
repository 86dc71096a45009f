"""The gradients of a few parameters, added up along the tree of `batching/tree.py`.

One operation serves a whole bucket, because a GPU would otherwise launch a kernel for each parameter. A node
without a gradient is sent as -0.0: adding that changes no bit of any number, whereas 0.0 would change -0.0.
"""

from itertools import accumulate
from typing import NamedTuple

import torch

from samestep import torch_private
from samestep.parallel.exchange import Exchange
from samestep.parallel.rows import mark_used, marked_anywhere, sparse_from, summed_by_row

ALIGNMENT = 64  # bytes, as torch's allocator gives them. Some CPU kernels round by a tensor's alignment

Node = list[torch.Tensor | None]  # a sum for each parameter, or None if no micro-batch in it has used that one


class Bucket:
    """On a single rank. It keeps autograd's own tensors, and adds in place."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        self.weights = weights
        self.stack: list[Node] = []

    def begin(self, nodes: int) -> None:
        """Before a step, at whose end this rank's stack will hold `nodes` sums."""
        self.stack = []

    @torch.no_grad()
    def take(self, merges: int, addresses: set[int]) -> None:
        """Pushes what is in `grad` as a leaf. All buckets of one backward pass share `addresses`."""
        node = [_take_gradient(weight) for weight in self.weights]
        for _ in range(merges):
            node = _add(self.stack.pop(), node)
        self.stack.append(self._keep(node, addresses))

    def _keep(self, node: Node, addresses: set[int]) -> Node:
        return [_unshared(gradient, addresses) for gradient in node]

    def send(self, exchange: Exchange, leaves: int) -> None:
        """After this rank's last leaf. All ranks send their buckets in one order."""

    def finish(self) -> None:
        """Once the exchange has ended, leaves the sums in `grad`."""
        for weight, total in zip(self.weights, self._totals(), strict=True):
            weight.grad = total
        self.stack = []

    def _totals(self) -> Node:
        return self.stack[0]


class Buffer(NamedTuple):
    """One node of a `FlatBucket`."""

    flat: torch.Tensor
    views: list[torch.Tensor]  # with the parameters' shapes and strides
    counts: torch.Tensor  # two rows: for each parameter, the nodes that have a gradient, and a dense one


class FlatBucket(Bucket):
    """On several ranks. The nodes that will be sent grow in flat buffers, which serve in every step."""

    def __init__(self, weights: list[torch.Tensor], most_bytes: float) -> None:
        super().__init__(weights)
        self.most_bytes = most_bytes
        self.buffers: list[Buffer] = []  # The first also takes the result.

    def begin(self, nodes: int) -> None:
        super().begin(nodes)
        while len(self.buffers) < max(nodes, 1):
            self.buffers.append(self._make_buffer())
        for weight, view in zip(self.weights, self.buffers[0].views, strict=True):
            kept = weight.grad
            if kept is not None and not kept.is_sparse and kept.data_ptr() == view.data_ptr():
                weight.grad = kept.clone()

    def _make_buffer(self) -> Buffer:
        unit = ALIGNMENT // self.weights[0].element_size()
        *offsets, end = accumulate((-(-weight.numel() // unit) * unit for weight in self.weights), initial=0)
        flat = self.weights[0].new_zeros(end + 2 * len(self.weights))
        views = []
        for weight, offset in zip(self.weights, offsets, strict=True):
            views.append(flat.as_strided(weight.shape, torch.empty_like(weight, device="meta").stride(), offset))
        return Buffer(flat=flat, views=views, counts=flat[end:].view(2, -1))

    def _keep(self, node: Node, addresses: set[int]) -> Node:
        if len(self.stack) >= len(self.buffers):
            return super()._keep(node, addresses)
        places, gradients = [], []
        for index, (view, gradient) in enumerate(zip(self.buffers[len(self.stack)].views, node, strict=True)):
            if _is_dense(gradient) and gradient is not view:
                places.append(view)
                gradients.append(gradient)
                node[index] = view
        if places:
            torch_private.foreach_copy_(places, gradients)  # type: ignore[arg-type]
        return node

    def send(self, exchange: Exchange, leaves: int) -> None:
        for buffer, node in zip(self.buffers, self.stack, strict=False):
            _complete(buffer, node)
        pieces = max(int(self.buffers[0].flat.nbytes // self.most_bytes), 1)  # One parameter can exceed the limit.
        for nodes in zip(*(buffer.flat.chunk(pieces) for buffer in self.buffers), strict=True):
            exchange.start(leaves, nodes)

    def _totals(self) -> Node:
        _, views, counts = self.buffers[0]
        if self.stack and all(any(map(_is_dense, sums)) for sums in zip(*self.stack, strict=True)):
            return list(views)  # The other ranks' counts change nothing, so a GPU need not be waited for.
        totals: Node = []
        for view, used, dense in zip(views, *counts.tolist(), strict=True):
            if dense:
                totals.append(view)
            elif used:
                totals.append(view.to_sparse(1))
            else:
                totals.append(None)
        return totals


class TableBucket(Bucket):
    """One embedding table on several ranks, which exchange only the rows that any of them has used."""

    def __init__(self, table: torch.Tensor) -> None:
        super().__init__([table])
        self.table = table

    def send(self, exchange: Exchange, leaves: int) -> None:
        """It waits for the other ranks."""
        gradients = [gradient for (gradient,) in self.stack]
        marks = self.table.new_zeros(len(self.table) + 2, dtype=torch.uint8)  # The last two are as a buffer's counts.
        for gradient in gradients:
            if gradient is not None:
                marks[:-2] |= mark_used(gradient)
                marks[-2] = 1
            if _is_dense(gradient):
                marks[-1] = 1
        with exchange.waiting():
            found = marked_anywhere(marks)
        self.is_used, self.is_dense = marks[-2:].bool().tolist()
        self.rows = found[: len(found) - self.is_used - self.is_dense]
        self.packed = [self._pack(gradient) for gradient in gradients or [None]]
        exchange.start(leaves, [node.view(-1) for node in self.packed])

    def _pack(self, gradient: torch.Tensor | None) -> torch.Tensor:
        if gradient is None:
            return self.table.new_zeros(len(self.rows), self.table.shape[1]).neg_()
        return gradient.index_select(0, self.rows).to_dense()

    def _totals(self) -> Node:
        values, self.packed = self.packed[0], []
        if not self.is_used:
            return [None]
        if not self.is_dense:
            return [sparse_from(self.rows, values, self.table.shape)]
        whole = next((own for (own,) in self.stack if _is_dense(own)), None)  # Its other rows are 0.0 already.
        if whole is None:
            whole = torch.zeros_like(self.table)
        return [whole.index_copy_(0, self.rows, values)]


def _is_dense(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and not gradient.is_sparse


def _take_gradient(weight: torch.Tensor) -> torch.Tensor | None:
    gradient = weight.grad
    weight.grad = None
    if gradient is not None and gradient.is_sparse:
        return summed_by_row(gradient)
    return gradient


def _unshared(gradient: torch.Tensor | None, addresses: set[int]) -> torch.Tensor | None:
    """Autograd can give parameters views of one tensor, as after `cat`, or after adding two reshaped ones."""
    if gradient is None or gradient.is_sparse:
        return gradient
    if gradient.storage_offset() or gradient.data_ptr() in addresses:
        return gradient.clone()
    addresses.add(gradient.data_ptr())
    return gradient


def _add(lefts: Node, rights: Node) -> Node:
    """It overwrites `lefts`."""
    sums, terms = [], []
    for index, (left, right) in enumerate(zip(lefts, rights, strict=True)):
        if left is None:
            lefts[index] = right
        elif right is None:
            continue
        elif left.is_sparse and right.is_sparse:
            lefts[index] = summed_by_row(left + right)
        elif left.is_sparse or right.is_sparse:  # The sparse one counts with its zeros, as it does between ranks.
            lefts[index] = left.to_dense() + right.to_dense()
        else:
            sums.append(left)
            terms.append(right)
    if sums:
        torch_private.foreach_add_(sums, terms)
    return lefts


def _complete(buffer: Buffer, node: Node) -> None:
    """Writes the counts, and all that is not a dense gradient."""
    dense = [_is_dense(gradient) for gradient in node]
    if all(dense):
        buffer.counts.fill_(1)
        return
    used = [gradient is not None for gradient in node]
    buffer.counts.copy_(torch.tensor([used, dense], dtype=buffer.counts.dtype), non_blocking=True)
    unused = []
    for view, gradient in zip(buffer.views, node, strict=True):
        if gradient is None:
            unused.append(view)
        elif gradient.is_sparse:
            view.zero_().add_(gradient)
    if unused:
        torch_private.foreach_zero_(unused)
        torch_private.foreach_neg_(unused)
