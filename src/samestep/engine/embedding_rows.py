"""DDP's exchange without the rows of an embedding table that no rank has touched."""

from collections import Counter

import torch
import torch.distributed as dist
from torch import nn

SMALLEST = 2**20  # weights. Below, one more collective costs more than it saves


def large_tables(model: nn.Module) -> set[torch.Tensor]:
    """Those that are trained and not tied to another layer, which would give every row a gradient."""
    uses = Counter[torch.Tensor](weight for part in model.modules() for weight in part.parameters(recurse=False))
    tables = (part.weight for part in model.modules() if type(part) is nn.Embedding and not part.sparse)
    return {table for table in tables if table.requires_grad and uses[table] == 1 and table.numel() >= SMALLEST}


def average_used_rows(tables: set[torch.Tensor], bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A communication hook that takes the ranks' mean, and leaves out the rows of `tables` that no rank has touched.

    A step reads a few hundred of a vocabulary's rows, and on a CPU sending the others' zeros costs as much as a small
    model's forward pass. Finding the rows makes the host wait, so a GPU is given no tables.
    """
    whole, share = bucket.buffer(), 1 / dist.get_world_size()
    if not tables or whole.is_sparse or tables.isdisjoint(bucket.parameters()):
        return dist.all_reduce(whole.mul_(share), async_op=True).get_future().then(lambda done: done.value()[0])
    sizes = [weight.numel() for weight in bucket.parameters()]
    places: list[tuple[torch.Tensor, torch.Tensor | slice]] = []
    for weight, gradient in zip(bucket.parameters(), whole.split(sizes), strict=True):
        if weight in tables:
            rows = gradient.view(weight.shape)
            used = rows.view(torch.uint8).amax(1)  # any bit, which is several times quicker than `any`
            dist.all_reduce(used, dist.ReduceOp.MAX)
            places.append((rows, used.nonzero()[:, 0]))
        else:
            places.append((gradient, slice(None)))
    parts = [gradient[chosen] for gradient, chosen in places]
    packed = torch.cat([part.flatten() for part in parts]).mul_(share)

    def unpack(done: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
        sums = done.value()[0].split([part.numel() for part in parts])
        for (gradient, chosen), part, total in zip(places, parts, sums, strict=True):
            gradient[chosen] = total.view(part.shape)
        return whole

    return dist.all_reduce(packed, async_op=True).get_future().then(unpack)
