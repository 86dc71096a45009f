"""Noticing a loss that is a mean over something else than samples, in a module without `batch_weight`.

The first step's autograd graph tells what each mean was divided by. Nothing is run again, so no bit of the run changes.
"""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from lightning import Callback

from samestep.collectives import gather

log = logging.getLogger(__name__)
MEAN = 1  # among torch's reductions
BETWEEN_LOSSES = ("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Where")
FIX = 'Define batch_weight(self, batch) to return that count, such as (batch["labels"] != -100).sum()'


class Divisor(NamedTuple):
    count: Any  # what a sum was divided by
    terms: int | None = None  # how many it had, if some of those may not count


class MeanLossWatch(Callback):
    """It listens to the micro-batches of this process's first step, and then leaves the Trainer."""

    def __init__(self) -> None:
        self.measured: list[tuple[int, list[Divisor]]] = []  # for each micro-batch, with its number of samples

    def on_train_start(self, trainer: Any, task: Any) -> None:
        task.logged_values.loss_listener = self._note

    def _note(self, samples: int, loss: Any) -> None:
        if torch.is_tensor(loss) and loss.grad_fn is not None:
            self.measured.append((samples, list(_divisors(loss.grad_fn))))

    def on_train_batch_end(self, trainer: Any, task: Any, outputs: Any, *_: Any) -> None:
        if not outputs:
            return
        task.logged_values.loss_listener = None
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
        own = [(size, [each._replace(count=float(each.count)) for each in found]) for size, found in self.measured]
        measured = [micro for theirs in gather(own) for micro in theirs]
        step = f"{type(task.module).__name__}.training_step"
        if uneven := _uneven(measured):
            log.warning(
                f"warning: the loss of {step} is a mean over something else than samples, such as tokens: {uneven}. "
                f"Micro-batches are weighted by their samples, so the result depends on their number. {FIX}."
            )
        elif any(each.terms not in (None, each.count) for _, found in measured for each in found):
            log.info(
                f"note     the loss of {step} ignores or weighs some targets, so with more micro-batches or ranks it "
                f"can differ from the mean over the whole batch. {FIX}"
            )


def _uneven(measured: list[tuple[int, list[Divisor]]]) -> str:
    """In words, two micro-batches whose divisors are neither equal nor in the ratio of their samples."""
    for size, divisors in measured[1:]:
        first_size, first = measured[0]
        if len(divisors) != len(first):
            continue
        for one, other in zip(first, divisors, strict=True):
            if one.count != other.count and not math.isclose(one.count * size, other.count * first_size, rel_tol=1e-3):
                return f"it is divided by {one.count:g} for {first_size} samples, and by {other.count:g} for {size}"
    return ""


def _divisors(node: Any) -> Iterator[Divisor]:
    """Of the means from which a loss is put together."""
    waiting, seen = [node], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        name = node.name().partition("Backward")[0]
        if divisor := _divisor_of(node, name):
            yield divisor
        if name in BETWEEN_LOSSES:
            waiting += [earlier for earlier, _ in node.next_functions]


def _divisor_of(node: Any, name: str) -> Divisor | None:
    if name == "Mean":
        return Divisor(_saved(node, "self_sym_numel") or 1)
    if name == "Div" and node.next_functions[-1][0] is None:
        count = _saved(node, "other")
        return None if count is None else Divisor(count)
    if _saved(node, "reduction") != MEAN or (target := _saved(node, "target")) is None:
        return None
    count = _saved(node, "total_weight")
    return Divisor(target.numel()) if count is None else Divisor(count, target.numel())


def _saved(node: Any, name: str) -> Any:
    """What the node keeps for the backward pass, unless activation checkpointing would have to compute that again."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None):
        return None
    with contextlib.suppress(RuntimeError):  # The step has run the backward pass itself, which has freed it.
        return getattr(node, f"_saved_{name}", None)
    return None
