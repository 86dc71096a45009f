"""The hooks of the user's module and callbacks: refusing some, and calling the others with their own batches."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from pathlib import Path
from typing import Any

from lightning import Callback

from samestep.callbacks.own import refuse_callbacks
from samestep.checkpoint.format import read_weights
from samestep.engine.optimizers import PRESET
from samestep.engine.settings import DataSettings
from samestep.errors import UserError
from samestep.seeds import reseed
from samestep.settings import is_within

LIGHTNING = ("lightning.", "pytorch_lightning.")  # Both packages have the same classes.
REMOVED_HOOKS = {  # Lightning 1's, and what takes their place
    "training_epoch_end": "on_train_epoch_end",
    "validation_epoch_end": "on_validation_epoch_end",
    "test_epoch_end": "on_test_epoch_end",
    "training_step_end": "training_step",
    "validation_step_end": "validation_step",
    "test_step_end": "test_step",
    "on_epoch_start": "on_train_epoch_start",
    "on_epoch_end": "on_train_epoch_end",
    "configure_sharded_model": "configure_model",
}
CALLBACKS = {
    "BatchSizeFinder": "the batch size defines the run. Set data.micro_batch_size to fit memory",
    "LearningRateFinder": "it takes training steps of its own. Sweep the rate with --multirun instead",
    "WeightAveraging": "it puts other weights in the checkpoint than those that train. Set model.ema_decay instead",
    "ModelPruning": "a resume could not load the parameters that it renames. Prune the trained model instead",
    "SpikeDetection": "it fails on a resume. Set trainer.skip_spikes instead",
    "BasePredictionWriter": "`samestep predict` gathers the predictions itself. Name their file with output=",
}
FOR_THE_TRAINER = ("Checkpoint", "EarlyStopping", "ModelSummary", "ProgressBar", "Timer")
STAGES = ("validation", "test", "predict")
WITHOUT_ARGUMENTS = (
    *("on_fit_start", "on_fit_end", "on_sanity_check_start", "on_sanity_check_end", "on_train_start", "on_train_end"),
    *(f"on_{stage}_{moment}" for stage in STAGES for moment in ("start", "epoch_start", "epoch_end", "end")),
)


def is_a(value: object, name: str) -> bool:
    """Whether it is an instance of Lightning's class of that name, from either package."""
    return any(kind.__name__ == name and kind.__module__.startswith(LIGHTNING) for kind in type(value).__mro__)


def defines(owner: object, hook: str) -> bool:
    """Whether the hook is more than that of Lightning's base class."""
    method = getattr(owner, hook, None)
    home = getattr(method, "__module__", None) or ""
    base = home.startswith(LIGHTNING) and (".core." in home or home.endswith(".callbacks.callback"))
    return callable(method) and not base


def check_module(module: Any) -> None:
    name = type(module).__name__
    for old, new in REMOVED_HOOKS.items():
        if defines(module, old):
            raise UserError(f"{name} defines {old}, which Lightning 2 no longer calls. Move its work to {new}.")
    for step in ("training_step", "validation_step", "test_step", "predict_step"):
        asked = inspect.signature(getattr(module, step)).parameters
        if "dataloader_iter" in asked:
            raise UserError(f"{name}.{step} takes dataloader_iter, and samestep makes the batches. Take batch instead.")
        if "optimizer_idx" in asked:
            raise UserError(f"{name}.{step} takes optimizer_idx, which Lightning 2 has dropped. Optimize manually.")


def check_callback(callback: Any) -> None:
    refuse_callbacks([callback])
    for kind, reason in CALLBACKS.items():
        if is_a(callback, kind):
            raise UserError(f"the callback {type(callback).__name__} is refused, because {reason}.")
    if not isinstance(callback, Callback) and any(is_a(callback, kind) for kind in FOR_THE_TRAINER):
        raise UserError(f"{type(callback).__name__} is pytorch_lightning's. Take it from lightning.pytorch.callbacks.")


def is_left_to_lightning(callback: Any) -> bool:
    """Whether it works on the Trainer, which must know it by its class, and has no use for the module."""
    return type(callback).__module__.startswith("samestep.") or any(is_a(callback, kind) for kind in FOR_THE_TRAINER)


def unread_settings(config: Any, own_optimizer: bool) -> Iterator[str]:
    """Warnings about the keys that other tasks read. An option that is set from such a key counts as reading it."""
    unread = [f"model.{name}" for name in ("name", "pretrained") if config.model[name]]
    unread += [f"data.{name}" for name in ("val_fraction", "split_seed") if config.data[name] != DataSettings({})[name]]
    if own_optimizer:
        rate = 5e-5 if config.model.get("weights") else 1e-3  # the default in conf/optimizer/adamw.yaml
        usual: dict[str, list[Any]] = PRESET | {"name": ["AdamW"], "lr": [rate]}
        unread += [f"optimizer.{name}" for name, value in config.optimizer.items() if value not in usual.get(name, ())]
    values = config.flat()
    options = [value for name, value in values.items() if is_within(name, "model.options", "data.options")]
    for name in unread:
        if values.get(name, name) not in options:
            yield f"warning: nothing reads {name}, which is up to your own classes. Set model.options or data.options."


class Hooks(Callback):
    """As a callback it runs before the one that saves, which the task's own hooks would not.

    The task calls the hooks that belong to a micro-batch or to the gradient.
    """

    def __init__(self, task: Any) -> None:
        self.task = task
        self.callbacks: list[Any] = []
        self.found: dict[str, list[Callable[..., Any]]] = {}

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
            schedule = self.task.stepper.schedule
            settings = [dict(group) for group in schedule.groups]
            self.call_seeded(hook)
            for group, before in zip(schedule.groups, settings, strict=False):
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
        if outputs and self.receivers("on_train_batch_end"):
            self.call_seeded("on_train_batch_end", *task.stepper.last_of_step(outputs["train/loss"]))

    def on_exception(self, trainer: Any, task: Any, exception: BaseException) -> None:
        with contextlib.suppress(Exception):  # The first error is the one to report.
            self.call("on_exception", exception)


for _hook in WITHOUT_ARGUMENTS:
    setattr(Hooks, _hook, partialmethod(Hooks._forward, _hook))
