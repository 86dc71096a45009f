"""The gradient of a step in the fixed order. This takes the place of DDP, and of autograd's own accumulation."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from samestep.engine.collectives import Sum, ranks
from samestep.engine.tree_sum import TreeSum
from samestep.errors import UserError


class TreeGradients:
    """Each backward pass starts without gradients, and what it leaves in `grad` is taken away as one leaf."""

    def __init__(
        self,
        trained: dict[str, nn.Parameter],
        bucket_bytes: float,
        waiting: Callable[[], contextlib.AbstractContextManager],
    ) -> None:
        # As a rule, the backward pass reaches the parameters in the reverse of their order.
        ordered = list(reversed(trained.items()))
        ordered.sort(key=lambda item: str(item[1].dtype))
        self.names, self.weights = [name for name, _ in ordered], [weight for _, weight in ordered]
        groups = [list(group) for _, group in groupby(self.weights, lambda weight: weight.dtype)]
        self.sums = [TreeSum(group, bucket_bytes, waiting) for group in groups]
        self.places = [(each, index) for each in self.sums for index in range(len(each.forms))]
        self.position: int | None = None  # of the micro-batch whose backward pass is under way
        # The hooks are on autograd's nodes, as DDP's are, and so run after any that the user put on a parameter.
        self.nodes = [get_gradient_edge(weight).node for weight in self.weights] if ranks() > 1 else []
        self.hooks = [node.register_hook(partial(self._arrived, number)) for number, node in enumerate(self.nodes)]

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()

    def begin(self, leaves: int) -> None:
        for each in self.sums:
            each.begin(leaves)
        self.own = len(self.sums[0].share.merges)  # this rank's leaves
        self.dense, self.sparse = [False] * len(self.weights), [False] * len(self.weights)
        self.complete = 0  # the parameters, counted from the first, for which this rank has no more to add

    @contextlib.contextmanager
    def leaf(self, position: int) -> Iterator[None]:
        """Around the backward pass of this rank's micro-batch at `position`. The last sends buckets as they fill."""
        self.position, self.taken = position, [False] * len(self.weights)
        yield
        self.position = None
        for number, taken in enumerate(self.taken):
            if not taken:
                self._take(position, number)

    def finish(self) -> None:
        """On every rank at once. A parameter that no micro-batch has used stays without a gradient."""
        for each, index in self.places[self.complete :]:
            each.send(index + 1)
        own = torch.tensor([self.dense, self.sparse], dtype=torch.int32)
        kinds = Sum(own.to(self.weights[0].device, non_blocking=True))
        totals = [total for each in self.sums for total in each.finish()]
        found = kinds.tensor()
        dense, sparse = (self.dense, self.sparse) if all(self.dense) else found.tolist()  # A GPU is seldom waited for.
        for weight, total, is_dense, is_sparse in zip(self.weights, totals, dense, sparse, strict=True):
            weight.grad = total if is_dense else total.to_sparse(1) if is_sparse else None

    def _arrived(self, number: int, *_: Any) -> None:
        if self.position is None:  # The user's own step has called `backward`.
            return
        if self.taken[number]:
            raise UserError(
                f"one backward pass reached {self.names[number]} twice, which DDP cannot follow either. "
                "Give torch.utils.checkpoint use_reentrant=False."
            )
        self._take(self.position, number)

    @torch.no_grad()
    def _take(self, position: int, number: int) -> None:
        weight, (each, index) = self.weights[number], self.places[number]
        gradient, weight.grad, self.taken[number] = weight.grad, None, True
        if gradient is not None:
            (self.sparse if gradient.is_sparse else self.dense)[number] = True
            gradient = gradient.to_dense()
        each.add(position, index, gradient)
        # All ranks must start their collectives in one order, so a parameter waits for those before it.
        while position == self.own - 1 and self.complete < len(self.weights) and self.taken[self.complete]:
            each, index = self.places[self.complete]
            self.complete += 1
            each.send(index + 1)
