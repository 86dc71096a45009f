"""The gradient of a step in the fixed order. This takes the place of DDP, and of autograd's own accumulation."""

import contextlib
import logging
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.modules.batchnorm import _NormBase

from samestep.batching.loader import Step
from samestep.collectives import Sum, ranks
from samestep.errors import UserError
from samestep.parallel.clock import Clock
from samestep.parallel.gradients import scaled_loss
from samestep.parallel.tree_sum import TreeSum
from samestep.seeds import reseed

log = logging.getLogger(__name__)


class OrderedGradients:
    """Each micro-batch is a leaf of the tree in `batching/tree.py`. No sum depends on the rank count."""

    def __init__(self, task: Any, clock: Clock) -> None:
        self.task = task
        self.clock = clock
        self.bucket_bytes = task.config.strategy.bucket_cap_mb * 2**20
        self.buffers = BufferWatch(task)
        self.weights = dict(task.named_parameters())
        self.sums = ParameterSums(self._trained(), self.bucket_bytes, clock)

    def begin(self, step: Step) -> None:
        self.weights = dict(self.task.named_parameters())
        # A gradient that the user's code has not cleared is added at the end, as it would be by autograd.
        self.left_over = [(weight, weight.grad.clone()) for weight in self.weights.values() if weight.grad is not None]
        for weight, _ in self.left_over:
            weight.grad = None
        self._follow_freezing()
        self.sums.begin(step.leaves)  # Buffers that are made among a forward pass's activations raise the peak memory.
        self.buffers.begin()

    @contextlib.contextmanager
    def backward_pass(self, step: Step, position: int, loss: torch.Tensor) -> Iterator[torch.Tensor | None]:
        if position == 0 and self._follow_freezing():  # The forward pass has frozen or unfrozen some.
            self.sums.begin(step.leaves)
        if self.sums.own_leaves:
            with self.sums.leaf(position):
                yield scaled_loss(step, position, loss)
        else:  # A rank without a leaf has run a filler, and only joins the exchange.
            yield None
        torch.clear_autocast_cache()  # A cast that the next micro-batch reused would come later in its backward pass.

    def finish(self) -> None:
        self.clock.mark("compute")
        self.sums.finish()
        for weight, earlier in self.left_over:
            if weight.grad is None:
                weight.grad = earlier
            else:
                weight.grad.add_(earlier)
        self.left_over = []
        self.buffers.warn_of_change()
        # What an optimizer or a callback draws must not follow from this rank's last micro-batch.
        reseed(self.task.config.seed, "update", self.task.global_step, cuda=self.task.device.type != "cpu")

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.weights.items() if weight.requires_grad}

    def _follow_freezing(self) -> bool:
        """Whether other parameters are trained by now, which takes new sums."""
        trained = self._trained()
        if self.sums.are_for(trained):
            return False
        self.sums.close()
        self.sums = ParameterSums(trained, self.bucket_bytes, self.clock)
        return True


class ParameterSums:
    """Each backward pass starts without gradients, and what it leaves in `grad` is taken away as one leaf."""

    def __init__(self, trained: dict[str, nn.Parameter], bucket_bytes: float, clock: Clock) -> None:
        self.ids = [id(weight) for weight in trained.values()]
        # As a rule, the backward pass reaches the parameters in the reverse of their order.
        self.names = list(reversed(trained))
        self.names.sort(key=lambda name: str(trained[name].dtype))
        self.weights = [trained[name] for name in self.names]
        groups = [list(group) for _, group in groupby(self.weights, lambda weight: weight.dtype)]
        self.sums = [TreeSum(group, bucket_bytes, clock.waiting) for group in groups]
        self.places = [(each, index) for each in self.sums for index in range(len(each.forms))]
        self.position: int | None = None  # of the micro-batch whose backward pass is under way
        # The hooks are on autograd's nodes, as DDP's are, and so run after any that the user put on a parameter.
        self.nodes = [get_gradient_edge(weight).node for weight in self.weights] if ranks() > 1 else []
        self.hooks = [node.register_hook(partial(self._arrived, number)) for number, node in enumerate(self.nodes)]

    def are_for(self, trained: dict[str, nn.Parameter]) -> bool:
        return [id(weight) for weight in trained.values()] == self.ids

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()

    def begin(self, leaves: int) -> None:
        for each in self.sums:
            each.begin(leaves)
        self.own_leaves = self.sums[0].own_leaves
        self.dense = [False] * len(self.weights)  # whether this rank has had a gradient of that kind
        self.sparse = [False] * len(self.weights)
        self.complete = 0  # the parameters, counted from the first, for which this rank has no more to add

    @contextlib.contextmanager
    def leaf(self, position: int) -> Iterator[None]:
        """Around the backward pass of this rank's micro-batch at `position`. The last sends buckets as they fill."""
        self.position = position
        self.taken = [False] * len(self.weights)
        yield
        self.position = None
        for number, taken in enumerate(self.taken):
            if not taken:
                self._take(position, number)

    def finish(self) -> None:
        """On every rank at once."""
        for each, index in self.places[self.complete :]:
            each.send(index + 1)
        own = torch.tensor([self.dense, self.sparse], dtype=torch.int32)
        kinds = Sum(own.to(self.weights[0].device, non_blocking=True))
        totals = [total for each in self.sums for total in each.finish()]
        found = kinds.tensor()
        if not all(self.dense):  # Otherwise the other ranks change nothing, and a GPU need not be waited for.
            self.dense, self.sparse = found.tolist()
        for weight, total, is_dense, is_sparse in zip(self.weights, totals, self.dense, self.sparse, strict=True):
            if is_dense:
                weight.grad = total
            elif is_sparse:
                weight.grad = total.to_sparse(1)
            else:  # No micro-batch has used it.
                weight.grad = None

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
        weight = self.weights[number]
        gradient = weight.grad
        weight.grad = None
        self.taken[number] = True
        if gradient is not None and gradient.is_sparse:
            self.sparse[number] = True
            gradient = gradient.to_dense()
        elif gradient is not None:
            self.dense[number] = True
        each, index = self.places[number]
        each.add(position, index, gradient)
        if position == self.own_leaves - 1:
            self._send_complete()

    def _send_complete(self) -> None:
        """All ranks must start their collectives in one order, so a parameter waits for those before it."""
        while self.complete < len(self.weights) and self.taken[self.complete]:
            each, index = self.places[self.complete]
            self.complete += 1
            each.send(index + 1)


class BufferWatch:
    """Notices a forward pass that changes a buffer which is saved with the weights, but for BatchNorm's statistics."""

    def __init__(self, task: nn.Module) -> None:
        self.buffers: dict[str, tuple[nn.Module, str]] = {}  # by full name: the owner, and its own name for it
        for path, module in task.named_modules():
            if path == "average" or isinstance(module, _NormBase):
                continue
            for name, _ in module.named_buffers(recurse=False):
                if name not in module._non_persistent_buffers_set:
                    self.buffers[f"{path}.{name}".removeprefix(".")] = module, name

    def begin(self) -> None:
        self.versions = self._versions()

    def warn_of_change(self) -> None:
        for name, (old, before), (new, after) in zip(self.buffers, self.versions, self._versions(), strict=True):
            if old is not new or before != after:
                log.warning(
                    f"warning: the forward pass changes the buffer {name}, so the result depends on the layout. "
                    "Change it in on_train_batch_end, from values that all ranks share."
                )
                self.buffers = {}
                return

    def _versions(self) -> list[tuple[torch.Tensor, int]]:
        """Each tensor is kept, so that one which replaces it is told apart."""
        found = [getattr(module, name) for module, name in self.buffers.values()]
        return [(buffer, 0 if buffer is None or buffer.is_inference() else buffer._version) for buffer in found]
