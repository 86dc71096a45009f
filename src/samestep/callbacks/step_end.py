"""The user's `on_train_batch_end`, of a task and of its callbacks, once for each step and before it is saved."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from samestep.seeds import reseed

HOOK = "on_train_batch_end"


class StepEnd(Callback):
    """Lightning would call a task's after the save, and all of them for the empty batch that can begin a resume."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self.callbacks = [each for each in callbacks if is_overridden(HOOK, each, Callback)]
        self.receivers: list[Callable[..., None]] = []

    def setup(self, trainer: Trainer, task: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self.receivers += [partial(_take_hook(callback), trainer, task) for callback in self.callbacks]
        if is_overridden(HOOK, task, LightningModule):
            self.receivers.append(_take_hook(task))

    def on_train_batch_end(self, trainer: Trainer, task: Any, outputs: Any, *others: Any) -> None:
        if outputs and self.receivers:
            reseed(task.config.seed, HOOK, task.global_step, cuda=task.device.type != "cpu")
            for receiver in self.receivers:
                receiver(outputs, *others)


def _take_hook(owner: Any) -> Callable[..., None]:
    hook = owner.on_train_batch_end
    owner.on_train_batch_end = _nothing
    return hook


def _nothing(*_: Any) -> None:
    """What Lightning calls instead."""
