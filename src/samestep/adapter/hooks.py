"""Calling the hooks of the user's callbacks and module, with their own module and batches as the arguments."""

import contextlib
from collections.abc import Callable
from functools import partial, partialmethod
from pathlib import Path
from typing import Any

from lightning import Callback

from samestep.adapter.refusals import defines
from samestep.engine.checkpoint import read_weights
from samestep.seeds import reseed

STAGES = ("validation", "test", "predict")
WITHOUT_ARGUMENTS = (
    *("on_fit_start", "on_fit_end", "on_sanity_check_start", "on_sanity_check_end", "on_train_start", "on_train_end"),
    *(f"on_{stage}_{moment}" for stage in STAGES for moment in ("start", "epoch_start", "epoch_end", "end")),
)


class Hooks(Callback):
    """As a callback it runs before the one that saves, which the task's own hooks would not.

    The task calls the hooks that belong to a micro-batch or to the gradient.
    """

    def __init__(self, task: Any) -> None:
        self.task = task
        self.callbacks: list[Any] = []
        self.found: dict[str, list[Callable[..., Any]]] = {}

    def add(self, callback: Any) -> None:
        self.callbacks.append(callback)
        self.found.clear()

    def receivers(self, hook: str) -> list[Callable[..., Any]]:
        if hook not in self.found:
            view, module = self.task.view, self.task.module
            self.found[hook] = [
                partial(getattr(callback, hook), view, module) for callback in self.callbacks if defines(callback, hook)
            ]
            if defines(module, hook) and hook != "setup":  # The task has set the module up.
                self.found[hook].append(getattr(module, hook))
        return self.found[hook]

    def call(self, hook: str, *arguments: Any) -> list[Any]:
        return [receiver(*arguments) for receiver in self.receivers(hook)]

    def call_seeded(self, hook: str, *arguments: Any) -> None:
        """A hook outside the micro-batches draws the same numbers on every rank, and again after a resume."""
        if self.receivers(hook):
            reseed(self.task.config.seed, hook, self.task.global_step, cuda=self.task.device.type != "cpu")
            self.call(hook, *arguments)

    def _forward(self, hook: str, trainer: Any, task: Any) -> None:
        if task.module.device != task.device:  # Lightning tells only the modules of its own package.
            task.module.to(task.device)
        if hook.endswith("_epoch_end"):
            task.collected.share(task.device)
        if hook in ("on_fit_start", "on_train_start") and trainer.global_step:
            self._call_again(hook, trainer)
        else:
            self.call_seeded(hook)

    def _call_again(self, hook: str, trainer: Any) -> None:
        """On a resume. An unbroken run would not call it now, so what it does to the weights and rates is undone."""
        if self.receivers(hook):
            settings = [dict(group) for group in trainer.optimizers[0].param_groups]
            self.call_seeded(hook)
            for group, before in zip(trainer.optimizers[0].param_groups, settings, strict=False):
                group.update({name: value for name, value in before.items() if name != "params"})
            read_weights(Path(trainer.ckpt_path), self.task, self.task.config.trust_checkpoint)

    def setup(self, trainer: Any, task: Any, stage: str) -> None:
        task.collected.exact = bool(trainer.datamodule.layout.fixed)
        self.call_seeded("setup", stage)
        task.set_up_again(stage)

    def teardown(self, trainer: Any, task: Any, stage: str) -> None:
        self.call("teardown", stage)

    def on_train_epoch_start(self, trainer: Any, task: Any) -> None:
        if trainer.global_step > trainer.current_epoch * task.steps_per_epoch:
            self._call_again("on_train_epoch_start", trainer)
        elif not trainer.datamodule.validation_owed:  # Otherwise the epoch has no step.
            self.call_seeded("on_train_epoch_start")

    def on_train_epoch_end(self, trainer: Any, task: Any) -> None:
        if task.logged_values.epoch.steps:
            self._forward("on_train_epoch_end", trainer, task)

    def on_train_batch_end(self, trainer: Any, task: Any, outputs: Any, *_: Any) -> None:
        if outputs:
            self.call_seeded("on_train_batch_end", *task.stepper.last_of_step(outputs["train/loss"]))

    def on_exception(self, trainer: Any, task: Any, exception: BaseException) -> None:
        with contextlib.suppress(Exception):  # The first error is the one to report.
            self.call("on_exception", exception)


for _hook in WITHOUT_ARGUMENTS:
    setattr(Hooks, _hook, partialmethod(Hooks._forward, _hook))
