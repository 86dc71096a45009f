"""The two ways in which a step adds up its micro-batches: rank by rank, which is the default, or in the fixed order.

Beside the gradient they add up the tally, a vector that `engine/step.py` lays out.
"""

import contextlib
import logging
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase

from samestep.batching.loader import MicroBatch, Step
from samestep.batching.tree import bounds
from samestep.engine.collectives import Sum, rank, ranks
from samestep.engine.strategies import Replicated
from samestep.engine.tree_gradients import TreeGradients
from samestep.engine.tree_sum import TreeSum
from samestep.seeds import reseed

log = logging.getLogger(__name__)


class RankSums:
    """Each rank adds up its own micro-batches, and all-reduces add up the ranks."""

    def __init__(self, task: Any) -> None:
        self.task = task

    def begin(self, step: Step) -> int:
        """Returns how many places the tally needs for losses."""
        self.step = step
        return ranks()

    def place_of(self, micro: MicroBatch) -> int:
        return rank()

    def rank_at(self, place: int) -> int:
        return place

    def micro_batch(self, position: int) -> contextlib.AbstractContextManager:
        """Under DDP, only a step's last backward pass all-reduces. FSDP reduces each, to keep gradients sliced."""
        block = getattr(self.task.trainer.strategy, "block_backward_sync", None)
        return block() if block and not self._is_last(position) else contextlib.nullcontext()

    def add(self, position: int, tally: torch.Tensor, loss: torch.Tensor) -> None:
        """Runs the backward pass, of the summed `loss` divided by the step's divisor."""
        real = self.step.micro_batches[position].real
        loss = loss * (ranks() / self.step.divisor if real else 0.0)  # DDP divides by the ranks again.
        if self._is_last(position):
            self.tally = Sum(tally)  # It travels during the last backward pass.
            self.task.clock.mark_backward(loss, "compute")
        self._backward(loss)

    def finish(self, count: int) -> tuple[list[float], torch.Tensor]:
        """The tally's first `count` sums as numbers, and the others."""
        del self.step
        if isinstance(self.task.trainer.strategy, Replicated):
            self.task.trainer.strategy.note_buckets()
            self.task.trainer.strategy.average_unfrozen()
        return self.tally.numbers(count), self.tally.tensor()[count:]

    def _is_last(self, position: int) -> bool:
        return position == len(self.step.micro_batches) - 1

    def _backward(self, loss: torch.Tensor) -> None:
        with self.task.clock.labelled("backward"), torch.autocast(self.task.device.type, enabled=False):
            self.task.manual_backward(loss)


class TreeSums(RankSums):
    """Each micro-batch is a leaf of the tree in `batching/tree.py`. No sum depends on the rank count."""

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self.trained: list[int] = []
        self.tallies: dict[int, TreeSum] = {}  # by their length, which is less in a short last batch
        self.buffers = _other_buffers(task)

    def begin(self, step: Step) -> int:
        self.step, self.leaves = step, step.leaves
        self.weights = dict(self.task.named_parameters())
        # A gradient that the user's code has not cleared is added at the end, as it would be by autograd.
        self.left_over = [(weight, weight.grad.clone()) for weight in self.weights.values() if weight.grad is not None]
        for weight, _ in self.left_over:
            weight.grad = None
        self._begin_gradients()  # Buffers that are made among a forward pass's activations raise the peak memory.
        self.versions = self._versions()
        return step.leaves

    def place_of(self, micro: MicroBatch) -> int:
        return micro.number

    def rank_at(self, place: int) -> int:
        return bisect_right(bounds(self.leaves, ranks()), place) - 1

    def micro_batch(self, position: int) -> contextlib.AbstractContextManager:
        """A cast that is kept from an earlier micro-batch would be reached later in the backward pass."""
        torch.clear_autocast_cache()
        return contextlib.nullcontext()

    def add(self, position: int, tally: torch.Tensor, loss: torch.Tensor) -> None:
        """A rank without a leaf gets one filler, and only joins the exchange."""
        if not position:
            if list(map(id, self._trained().values())) != self.trained:  # The forward pass has frozen or unfrozen some.
                self._begin_gradients()
            if len(tally) not in self.tallies:
                self.tallies[len(tally)] = TreeSum([tally], tally.nbytes + 2**20, self._waiting)
            self.tally_sum = self.tallies[len(tally)]
            self.tally_sum.begin(self.step.leaves)
        if self.gradients.own:
            self.tally_sum.add(position, 0, tally)
            tally.zero_()
        if self._is_last(position):
            self.tally_sum.send(1)
        if self.gradients.own:
            real = self.step.micro_batches[position].real  # It is not if none of its samples could be read.
            with self.gradients.leaf(position):
                self._backward(loss * (1 / self.step.divisor if real else 0.0))

    def finish(self, count: int) -> tuple[list[float], torch.Tensor]:
        task = self.task
        task.clock.mark("compute")
        self.gradients.finish()
        for weight, earlier in self.left_over:
            weight.grad = earlier if weight.grad is None else weight.grad.add_(earlier)
        self.left_over = []
        (tally,) = self.tally_sum.finish()
        self._warn_of_changed_buffers()
        del self.step
        # What an optimizer or a callback draws must not follow from this rank's last micro-batch.
        reseed(task.config.seed, "update", task.global_step, cuda=task.device.type != "cpu")
        return tally[:count].tolist(), tally[count:]

    def _trained(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.weights.items() if weight.requires_grad}

    def _begin_gradients(self) -> None:
        trained = self._trained()
        if list(map(id, trained.values())) != self.trained:
            if self.trained:
                self.gradients.close()
            self.trained = list(map(id, trained.values()))
            size = self.task.config.strategy.bucket_cap_mb * 2**20
            self.gradients: TreeGradients = TreeGradients(trained, size, self._waiting)
        self.gradients.begin(self.leaves)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self.task.clock.mark("compute")
        yield
        self.task.clock.mark("waiting")

    def _versions(self) -> list[tuple[torch.Tensor, int]]:
        """Each tensor is kept, so that one which replaces it is told apart."""
        found = [getattr(module, name) for module, name in self.buffers.values()]
        return [(buffer, 0 if buffer is None or buffer.is_inference() else buffer._version) for buffer in found]

    def _warn_of_changed_buffers(self) -> None:
        for name, (old, before), (new, after) in zip(self.buffers, self.versions, self._versions(), strict=True):
            if old is not new or before != after:
                log.warning(
                    f"warning: the forward pass changes the buffer {name}, so the result depends on the layout. "
                    "Change it in on_train_batch_end, from values that all ranks share."
                )
                self.buffers = {}
                return


def _other_buffers(task: torch.nn.Module) -> dict[str, tuple[torch.nn.Module, str]]:
    """Those that are saved with the weights, but for BatchNorm's statistics."""
    return {
        f"{path}.{name}".removeprefix("."): (module, name)
        for path, module in task.named_modules()
        if path != "average" and not isinstance(module, _NormBase)
        for name, _ in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
