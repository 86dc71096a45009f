"""Optimizers, and the learning rate as a function of the step."""

import inspect
import math
from typing import Any

import torch
from torch import nn

from samestep.engine.fsdp import is_sharded, on_whole_tensors
from samestep.engine.settings import OptimizerSettings, SchedulerSettings
from samestep.errors import UserError, did_you_mean

NEED_WHOLE_TENSORS = ("Adafactor", "Muon", "Rprop")  # On slices, these fail or compute another update.
DECAYS = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1.0,
}


def optimizer_class(name: str) -> Any:
    known = {
        other.lower(): kind
        for other, kind in vars(torch.optim).items()
        if isinstance(kind, type) and other != "Optimizer"
    }
    if name.lower() not in known:
        raise UserError(f"optimizer.name={name} is no class of torch.optim.{did_you_mean(name.lower(), known)}")
    if name.lower() == "lbfgs":
        raise UserError("optimizer.name=LBFGS computes the loss many times in a step. Choose another optimizer.")
    return known[name.lower()]


def check_optimizer(settings: OptimizerSettings) -> None:
    """Refuse a wrong class or argument before there is a model, which can take hours of reading data."""
    kind = optimizer_class(settings.name)
    known = ["name", *inspect.signature(kind).parameters]
    for name in settings:
        if name not in known:
            hint = did_you_mean(name, known)
            raise UserError(f"{kind.__name__} has no argument {name}.{hint} To drop it, add '~optimizer.{name}'.")


def build_optimizer(model: nn.Module, settings: OptimizerSettings) -> torch.optim.Optimizer:
    """Weight decay spares norms and biases, which are the parameters of one dimension."""
    options = settings.plain()
    kind = optimizer_class(options.pop("name"))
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


def rate_factor(scheduler: SchedulerSettings, step: int, total: int, per_epoch: int) -> float:
    """The share of the full learning rate for the step that follows `step` finished ones."""
    warmup = int(scheduler.warmup if scheduler.warmup >= 1 else scheduler.warmup * total)
    if step < warmup:
        return (step + 1) / warmup
    if scheduler.name == "step":
        return scheduler.factor ** (step // per_epoch // scheduler.every_n_epochs)
    return DECAYS[scheduler.name]((step - warmup) / max(total - warmup, 1))
