"""How the gradients of a step's micro-batches meet, on one rank and across the ranks."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch

from samestep.batching.loader import Step
from samestep.collectives import Sum, gather, ranks
from samestep.parallel.clock import Clock


class Gradients(Protocol):
    """Every rank calls `begin`, then `backward_pass` for each of its micro-batches in turn, and then `finish`."""

    def begin(self, step: Step) -> None:
        """Before the step's first forward pass."""

    def backward_pass(
        self, step: Step, position: int, loss: torch.Tensor
    ) -> contextlib.AbstractContextManager[torch.Tensor | None]:
        """Takes a micro-batch's summed loss, and yields what to differentiate, or None if no pass is needed."""

    def finish(self) -> None:
        """Leaves in `grad` the gradient of all ranks' summed losses, divided by the step's divisor."""


def scaled_loss(step: Step, position: int, loss: torch.Tensor, factor: int = 1) -> torch.Tensor:
    """Divided by the step's divisor. That of a filler counts for nothing."""
    if step.micro_batches[position].real:
        return loss * (factor / step.divisor)
    return loss * 0.0


def add_over_ranks(weights: Sequence[torch.Tensor], divisor: int = 1) -> None:
    """On every rank at once, in no fixed order. It starts only after the backward pass."""
    if not weights:
        return
    everyone = gather({n: weight.grad.is_sparse for n, weight in enumerate(weights) if weight.grad is not None})
    sums = []
    for number, weight in enumerate(weights):
        are_sparse = [found[number] for found in everyone if number in found]
        if not are_sparse:  # No rank has used it.
            continue
        own = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        weight.grad = None
        sums.append((weight, Sum(own / divisor), all(are_sparse)))
    for weight, total, is_sparse in sums:
        weight.grad = total.tensor().to_sparse(1) if is_sparse else total.tensor()


class PlainGradients:
    """Autograd adds up this rank's own, and the ranks add theirs afterwards. It needs no wrapper around the model."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model

    def begin(self, step: Step) -> None:
        pass

    @contextlib.contextmanager
    def backward_pass(self, step: Step, position: int, loss: torch.Tensor) -> Iterator[torch.Tensor]:
        yield scaled_loss(step, position, loss)

    def finish(self) -> None:
        if ranks() > 1:
            add_over_ranks([weight for weight in self.model.parameters() if weight.requires_grad])


class AutogradGradients:
    """Autograd adds up this rank's own. On several ranks, the hooks of FSDP or of DDP take the mean."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def begin(self, step: Step) -> None:
        pass

    @contextlib.contextmanager
    def backward_pass(self, step: Step, position: int, loss: torch.Tensor) -> Iterator[torch.Tensor]:
        scaled = scaled_loss(step, position, loss, factor=ranks())  # The mean divides by the ranks again.
        if position == step.last_position:
            self.clock.mark_backward(scaled, "compute")
        yield scaled

    def finish(self) -> None:
        pass
