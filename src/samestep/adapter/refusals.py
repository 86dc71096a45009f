"""What a LightningModule may hold that could not keep the promises, or that nothing would call."""

import inspect
from collections.abc import Iterator
from typing import Any

from lightning import Callback

from samestep.callbacks.refused import refuse_callbacks
from samestep.engine.optimizers import PRESET
from samestep.engine.settings import DataSettings
from samestep.errors import UserError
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
    "LearningRateFinder": "it trains outside the plan. Sweep the rate with --multirun instead",
    "WeightAveraging": "it puts other weights in the checkpoint than those that train. Set model.ema_decay instead",
    "ModelPruning": "a resume could not load the parameters that it renames. Prune the trained model instead",
    "SpikeDetection": "it fails on a resume. A non-finite loss ends the run anyway",
    "BasePredictionWriter": "`samestep predict` gathers the predictions itself. Name their file with output=",
}
FOR_THE_TRAINER = ("Checkpoint", "EarlyStopping", "ModelSummary", "ProgressBar", "Timer")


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
    if not module.automatic_optimization:
        raise UserError(
            f"{name} uses manual optimization, and samestep takes the step itself. Return the loss from training_step, "
            "with one optimizer, or train this module with Lightning's own Trainer."
        )
    for old, new in REMOVED_HOOKS.items():
        if defines(module, old):
            raise UserError(f"{name} defines {old}, which Lightning 2 no longer calls. Move its work to {new}.")
    for step in ("training_step", "validation_step", "test_step", "predict_step"):
        asked = inspect.signature(getattr(module, step)).parameters
        if "dataloader_iter" in asked:
            raise UserError(f"{name}.{step} takes dataloader_iter, and the plan makes the batches. Take batch instead.")
        if "optimizer_idx" in asked:
            raise UserError(f"{name}.{step} takes optimizer_idx, and a step has one optimizer. Use parameter groups.")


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
        usual: dict[str, list[Any]] = PRESET | {"name": ["AdamW"], "lr": [1e-3]}
        unread += [f"optimizer.{name}" for name, value in config.optimizer.items() if value not in usual.get(name, ())]
    values = config.flat()
    options = [value for name, value in values.items() if is_within(name, "model.options", "data.options")]
    for name in unread:
        if values.get(name, name) not in options:
            yield f"warning: nothing reads {name}, which is up to your own classes. Set model.options or data.options."
