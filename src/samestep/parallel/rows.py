"""The gradient of an embedding table, of which a step uses a few hundred rows."""

from collections import Counter

import torch
import torch.distributed as dist
from torch import nn

from samestep import torch_private

SMALLEST = 2**20  # weights. Below, one more collective costs more than it saves


def large_tables(model: nn.Module) -> set[torch.Tensor]:
    """Those with a dense gradient, on a CPU. Sending its zeros costs as much there as a small model's forward pass.

    Finding the used rows makes the host wait, which would cost a GPU more.
    """
    tables = {part.weight for part in model.modules() if type(part) is nn.Embedding and not part.sparse}
    return {table for table in tables & _untied(model) if table.is_cpu and table.numel() >= SMALLEST}


def sparse_tables(model: nn.Module) -> set[torch.Tensor]:
    layers = [part for part in model.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
    return {layer.weight for layer in layers if layer.sparse} & _untied(model)


def _untied(model: nn.Module) -> set[torch.Tensor]:
    """The trained parameters that one layer alone holds. Another layer would give every row a gradient."""
    uses = Counter[torch.Tensor](weight for part in model.modules() for weight in part.parameters(recurse=False))
    return {weight for weight, count in uses.items() if weight.requires_grad and count == 1}


def mark_used(gradient: torch.Tensor) -> torch.Tensor:
    """A byte for each row, which is 0 if it holds only 0.0. Such rows add up to 0.0, unlike those with -0.0."""
    if gradient.is_sparse:
        marks = torch.zeros(len(gradient), dtype=torch.uint8, device=gradient.device)
        return marks.index_fill_(0, gradient.indices()[0], 1)
    return gradient.contiguous().view(torch.uint8).amax(1)  # any bit, which is several times quicker than `any`


def marked_anywhere(marks: torch.Tensor) -> torch.Tensor:
    """On every rank at once: the places at which any has a mark."""
    dist.all_reduce(marks, dist.ReduceOp.MAX)
    return marks.nonzero()[:, 0]


def summed_by_row(gradient: torch.Tensor) -> torch.Tensor:
    """For a sparse one, the bits of `to_dense().to_sparse(1)`, without the memory of the whole table."""
    if gradient.sparse_dim() != 1:
        return gradient.to_dense().to_sparse(1)
    indices, values = torch_private.sparse_entries(gradient)
    rows, places = indices[0].unique(return_inverse=True)
    shape = len(rows), *gradient.shape[1:]
    packed = torch.sparse_coo_tensor(places[None], values, shape, check_invariants=False)
    return sparse_from(rows, packed.to_dense(), gradient.shape)


def sparse_from(rows: torch.Tensor, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """`rows` ascend. Those whose values are all zero are left out."""
    kept = values.to_sparse(1)
    return torch.sparse_coo_tensor(
        rows[kept.indices()], kept.values(), shape, check_invariants=False, is_coalesced=True
    )
