"""Fitting a checkpoint's optimizer state to this run's strategy and settings."""

from typing import Any

import torch
from lightning import Callback, Trainer
from torch.optim import Optimizer

from samestep.engine.fsdp import is_sharded
from samestep.errors import UserError

KERNELS = ("fused", "foreach", "capturable")  # They choose how the update is computed, which goes with the strategy.
STATE_OF = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg", "momentum": "momentum_buffer"}


class OptimizerState(Callback):
    """torch would replace all of an optimizer's settings with the saved ones, and keep each tensor's memory layout."""

    def __init__(self, changed: list[str], saved_sizes: list[list[int]]) -> None:
        """`changed` are the keys that differ on this resume. `saved_sizes` counts each saved group's parameters."""
        self.changed, self.saved_sizes = changed, saved_sizes

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        sizes = [[len(group["params"]) for group in optimizer.param_groups] for optimizer in trainer.optimizers]
        if sizes != self.saved_sizes:
            raise UserError(
                f"the checkpoint's optimizer trains groups of {self.saved_sizes} tensors, and this run's {sizes}. "
                "To train other weights, start a new run_dir with init_from."
            )
        for optimizer in trainer.optimizers:
            optimizer.register_load_state_dict_pre_hook(self._with_own_settings)
            optimizer.register_load_state_dict_post_hook(_complete)

    def _with_own_settings(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        own = optimizer.state_dict()
        if "optimizer.name" in self.changed:  # One algorithm's state means nothing to another.
            return own
        if any(key.startswith("optimizer.") for key in self.changed):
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
