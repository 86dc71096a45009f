"""`self.all_gather` in a training step. Each micro-batch is to it what a rank is to DDP.

The step's loss is the weighted mean of its micro-batches' losses. Its gradient flows back through what was gathered,
so a loss that is computed from all samples has the value and the gradient that one process would find.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection

from samestep.adapter.meetings import Meetings
from samestep.batching.loader import Step
from samestep.collectives import Sum
from samestep.engine.step import at_least_float32
from samestep.engine.whole_batch import gradients_by, summable
from samestep.errors import UserError
from samestep.parallel.tally import LeafSum

GATHERED = (torch.Tensor, int, float, bool)


class Rows:
    """The meeting that stacks each micro-batch's tensors. A row is added only to zeros, which no order changes."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.tables: list[torch.Tensor] = []

    def join(self, position: int, own: list[torch.Tensor]) -> None:
        micro = self.step.micro_batches[position]
        if position == 0:
            self.tables = [each.new_zeros(self.step.leaves, *each.shape, dtype=summable(each.dtype)) for each in own]
        shapes = [list(table.shape[1:]) for table in self.tables], [list(each.shape) for each in own]
        if not micro.real:
            return
        if shapes[0] != shapes[1]:
            raise UserError(
                f"self.all_gather is given {shapes[0]} in one micro-batch and {shapes[1]} in another. As under DDP, "
                "the shapes must be equal. Pad them to a fixed length."
            )
        for table, tensor in zip(self.tables, own, strict=True):
            table[micro.number] += tensor.detach()

    def close(self) -> None:
        self.tables = [each.tensor() for each in [Sum(table) for table in self.tables]]


class RowGradients:
    """The meeting that adds up the micro-batches' gradients by what was gathered."""

    def __init__(self, step: Step, fixed_order: bool, tables: list[torch.Tensor]) -> None:
        self.sum = LeafSum(step, fixed_order)
        self.shapes = [table.shape for table in tables]

    def join(self, position: int, own: Any) -> None:
        self.sum.add(position, own())

    def close(self) -> None:
        *parts, counts = self.sum.finish().split([*(shape.numel() for shape in self.shapes), len(self.shapes)])
        self.gradients = [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]
        self.are_used = [count != 0 for count in counts.tolist()]


class Link(NamedTuple):
    """What one micro-batch has given, and the stack of all that it has got."""

    own: torch.Tensor
    table: torch.Tensor


class Gathering:
    def __init__(self, meetings: Meetings, device: torch.device) -> None:
        self.meetings = meetings
        self.device = device
        self.links: list[Link] = []  # of the micro-batch under way, for those with a gradient

    def all_gather(self, data: Any) -> Any:
        """As Lightning's on several ranks, but the gradient flows whatever `sync_grads` says, as it does on one."""
        own: list[torch.Tensor] = []
        apply_to_collection(data, GATHERED, lambda each: own.append(self._as_tensor(each)), allow_frozen=True)
        rows = self.meetings.meet(Rows, partial(Rows, self.meetings.step), own)
        stacks = iter([self._linked(each, table) for each, table in zip(own, rows.tables, strict=True)])
        return apply_to_collection(data, GATHERED, lambda _: next(stacks), allow_frozen=True)

    def completed(self, loss: torch.Tensor, factor: torch.Tensor | float, fixed_order: bool) -> torch.Tensor:
        """`loss` is a micro-batch's summed one. The result's gradient also has what the others' losses owe to it.

        `factor` keeps the gradient in float16's range meanwhile.
        """
        meetings, waiting = self.meetings, self.links
        while waiting and loss.requires_grad:
            ready, waiting = _last_of(waiting)
            tables = [link.table for link in ready]
            make = partial(RowGradients, meetings.step, fixed_order, tables)
            summed = meetings.meet(RowGradients, make, partial(_flat_gradient, loss, tables, factor))
            for link, gradient, is_used in zip(ready, summed.gradients, summed.are_used, strict=True):
                if is_used:
                    loss = loss + (at_least_float32(link.own) * gradient[meetings.micro.number]).sum()
        return loss

    def _as_tensor(self, value: Any) -> torch.Tensor:
        return torch.as_tensor(value, device=self.device)

    def _linked(self, own: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        """A copy, which the step may overwrite."""
        table = table.detach().to(own.dtype)
        if own.requires_grad and torch.is_grad_enabled():
            self.links.append(Link(own, table.requires_grad_()))
        return table.clone()


def _last_of(links: list[Link]) -> tuple[list[Link], list[Link]]:
    """Those whose stack feeds no other gather, and so has its whole gradient already. Then the rest."""
    if len(links) == 1:
        return links, []
    given = [link.own.sum() for link in links]
    fed = torch.autograd.grad(given, [link.table for link in links], retain_graph=True, allow_unused=True)
    ready = [link for link, gradient in zip(links, fed, strict=True) if gradient is None]
    return ready, [link for link, gradient in zip(links, fed, strict=True) if gradient is not None]


def _flat_gradient(loss: torch.Tensor, tables: list[torch.Tensor], factor: torch.Tensor | float) -> torch.Tensor:
    """It ends with a count for each table, of the losses that have used it."""
    found = gradients_by(tables, loss, factor)
    parts = [torch.zeros_like(table) if each is None else each for table, each in zip(tables, found, strict=True)]
    flat = torch.cat([at_least_float32(part).flatten() for part in parts])
    return torch.cat([flat, flat.new_tensor([each is not None for each in found])])
