"""Fitting a checkpoint's optimizer state to this run's strategy and settings."""

import copy
import logging
from typing import Any

import torch
from lightning import Callback, Trainer
from torch.optim import Optimizer

from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.parallel.fsdp import is_sharded
from samestep.settings import is_within

log = logging.getLogger(__name__)
SETTINGS = ("optimizer", "scheduler", "model.options")  # A LightningModule has its rates among its options.
ALGORITHM = {"optimizer.name", "optimizer._target_"}
KERNELS = ("fused", "foreach", "capturable")  # They choose how the update is computed, which goes with the strategy.
STATE_OF = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg", "momentum": "momentum_buffer"}


class OptimizerState(Callback):
    """torch would replace all of an optimizer's settings with the saved ones, and keep each tensor's memory layout."""

    def __init__(self, changed: list[str], saved_sizes: list[list[int]], stretched: bool) -> None:
        """`changed` are the keys that differ on this resume. `saved_sizes` counts each saved group's parameters.

        `stretched` says that the saved schedulers were made for another length, or were never stepped.
        """
        self.changed, self.saved_sizes, self.stretched = changed, saved_sizes, stretched

    def on_fit_start(self, trainer: Trainer, task: Task) -> None:
        schedulers = task.stepper.schedule.schedulers
        planned = bool(schedulers) and not any(each.reduce_on_plateau for each in schedulers)
        self.anew = any(is_within(key, *SETTINGS) for key in self.changed) or (planned and self.stretched)
        self.unused = [copy.deepcopy(each.scheduler.state_dict()) for each in schedulers] if self.anew else []
        sizes = [[len(group["params"]) for group in optimizer.param_groups] for optimizer in trainer.optimizers]
        if sizes != self.saved_sizes:
            raise UserError(
                f"the checkpoint's optimizer trains groups of {self.saved_sizes} tensors, and this run's {sizes}. "
                "To train other weights, start a new run_dir with init_from."
            )
        for optimizer in trainer.optimizers:
            optimizer.register_load_state_dict_pre_hook(self._with_own_settings)
            optimizer.register_load_state_dict_post_hook(_complete)

    def on_train_start(self, trainer: Trainer, task: Task) -> None:
        """Schedulers hold the settings that they were made with, so new ones are brought to this step instead."""
        if self.unused:
            task.stepper.schedule.rebuild(task, self.unused, trainer.global_step)
            rate = task.stepper.schedule.rates()["train/lr"]
            log.info(f"note     the scheduler is rebuilt for these settings. The learning rate is now {rate:.3g}")

    def _with_own_settings(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        own = optimizer.state_dict()
        if ALGORITHM.intersection(self.changed):  # One's state means nothing to another.
            return own
        if self.anew:
            return saved | {"param_groups": own["param_groups"]}
        pairs = zip(saved["param_groups"], own["param_groups"], strict=True)
        groups = [old | {key: new[key] for key in KERNELS if key in new} for old, new in pairs]
        return saved | {"param_groups": groups}


def _complete(optimizer: Optimizer) -> None:
    """A fused kernel walks a weight and its state in memory order, and FSDP's weights are never channels-last."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            for key, value in state.items():
                alike = torch.is_tensor(value) and value.shape == weight.shape and not is_sharded(weight)
                if alike and value.stride() != weight.stride():
                    state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
            if state and type(optimizer).__module__.startswith("torch."):
                for option, key in STATE_OF.items():  # An option that was just turned on starts as on a first step.
                    if group.get(option) and key not in state:
                        state[key] = torch.zeros_like(weight)
