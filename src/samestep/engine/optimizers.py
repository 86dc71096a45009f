"""Optimizers, and the learning rate as a function of the step."""

import inspect
import math
from typing import Any

import torch
from torch import nn

from samestep.engine.sharding import is_sharded, on_whole_tensors
from samestep.errors import UserError
from samestep.settings import Settings

NEED_WHOLE_TENSORS = ("Adafactor", "Muon", "Rprop")  # On slices, these fail or compute another update.
DECAYS = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1.0,
}


def build_optimizer(model: nn.Module, config: Settings) -> torch.optim.Optimizer:
    """Weight decay spares norms and biases, which are the parameters of one dimension."""
    options = config.plain()
    kind = getattr(torch.optim, options.pop("name"))
    if kind is torch.optim.LBFGS:
        raise UserError("optimizer.name=LBFGS computes the loss many times in a step. Choose another optimizer.")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    fusable = kind in (torch.optim.Adam, torch.optim.AdamW) or not any(map(is_sharded, trained))
    if fusable and "fused" in inspect.signature(kind).parameters:
        options.setdefault("fused", True)
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1]},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    if kind.__name__ in NEED_WHOLE_TENSORS and any(map(is_sharded, trained)):
        kind = on_whole_tensors(kind)
    try:
        optimizer = kind([group for group in groups if group["params"]], **options)
    except (TypeError, ValueError) as error:
        raise UserError(f"the optimizer's settings are refused: {error}") from error
    if kind is torch.optim.SGD and options.get("momentum"):
        # Fused SGD leaves this buffer uninitialised when the loss scaler skips the first step.
        for parameter in trained:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def rate_factor(scheduler: Settings, step: int, total: int, per_epoch: int) -> float:
    """The share of the full learning rate for the step that follows `step` finished ones."""
    warmup = int(scheduler.warmup if scheduler.warmup >= 1 else scheduler.warmup * total)
    if step < warmup:
        return (step + 1) / warmup
    if scheduler.name == "step":
        return scheduler.factor ** (step // per_epoch // scheduler.every_n_epochs)
    return DECAYS[scheduler.name]((step - warmup) / max(total - warmup, 1))
