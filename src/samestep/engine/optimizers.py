"""Optimizers, and the learning rate as a function of the step."""

import inspect
import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from samestep import targets
from samestep.engine.fsdp import is_sharded, on_whole_tensors
from samestep.engine.settings import OptimizerSettings, SchedulerSettings
from samestep.errors import UserError, did_you_mean

NEED_WHOLE_TENSORS = ("Adafactor", "Muon", "Rprop")  # On slices, these fail or compute another update.
OURS = ("name", "_target_", "_partial_", "groups")  # the keys that are not the optimizer's arguments
# What the files of conf/optimizer set. They do not stand in the way of a `_target_` that has no such argument.
PRESET: dict[str, list[Any]] = {
    "momentum": [0.9],
    "nesterov": [False],
    "betas": [[0.9, 0.999]],
    "eps": [1e-8],
    "weight_decay": [1e-4, 0.01],
}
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
    kind, _ = _class_and_arguments(settings)
    for group in settings.get("groups") or ():
        patterns = group.get("pattern") if isinstance(group, dict) else None
        if not patterns or not isinstance(patterns, str | list):
            raise UserError(f"optimizer.groups holds {group}. Each entry is like {{pattern: 'fc.*', lr: 0.01}}.")
        for name in _unknown(kind, group.keys() - {"pattern"}):
            hint = did_you_mean(name, inspect.signature(kind).parameters)
            raise UserError(f"{kind.__name__} has no argument {name}, which optimizer.groups gives it.{hint}")


def no_weight_decay(network: nn.Module) -> list[str]:
    """Patterns for the weights that a timm model, or each one within `network`, wants spared by weight decay."""
    model: Any = network
    if callable(getattr(type(model), "no_weight_decay", None)):
        return sorted({*model.no_weight_decay(), "*.bias"})  # timm also spares a bias of several dimensions.
    return [f"{name}.{pattern}" for name, child in network.named_children() for pattern in no_weight_decay(child)]


def build_optimizer(
    model: nn.Module, settings: OptimizerSettings, network: nn.Module | None = None, spared: Sequence[str] = ()
) -> torch.optim.Optimizer:
    """`network` is the part of `model` by whose names the patterns of `optimizer.groups` and of `spared` go."""
    kind, options = _class_and_arguments(settings)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    fusable = kind in (torch.optim.Adam, torch.optim.AdamW) or not any(map(is_sharded, trained))
    if kind is torch.optim.Adagrad and not all(weight.is_cpu for weight in trained):
        fusable = False  # torch 2.9 has that kernel only for CPUs.
    if fusable and kind.__module__.startswith("torch.") and "fused" in inspect.signature(kind).parameters:
        options.setdefault("fused", not options.get("foreach"))
    if settings.get("_target_"):
        options = targets.build_arguments("optimizer", options)
    groups = _groups(trained, model if network is None else network, settings.get("groups") or [], spared)
    if kind.__name__ in NEED_WHOLE_TENSORS and any(map(is_sharded, trained)):
        kind = on_whole_tensors(kind)
    try:
        optimizer = kind(groups, **options)
    except (TypeError, ValueError) as error:
        raise UserError(f"the optimizer's settings are refused: {error}") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"optimizer._target_={settings._target_} gave a {type(optimizer).__name__}, not an optimizer.")
    for group in optimizer.param_groups if kind is torch.optim.SGD else ():
        # Fused SGD leaves this buffer uninitialised when the loss scaler skips the first step.
        for parameter in group["params"] if group["momentum"] else ():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _class_and_arguments(settings: OptimizerSettings) -> tuple[Any, dict[str, Any]]:
    target = settings.get("_target_")
    kind = targets.locate("optimizer", target) if target else optimizer_class(settings.name)
    options = {name: value for name, value in settings.plain().items() if name not in OURS}
    named = inspect.signature(kind).parameters
    if target:
        options = {name: value for name, value in options.items() if name in named or value not in PRESET.get(name, ())}
    for name in _unknown(kind, options):
        hint = did_you_mean(name, [*named, *OURS])
        raise UserError(f"{kind.__name__} has no argument {name}.{hint} To drop it, add '~optimizer.{name}'.")
    return kind, options


def _unknown(kind: Any, names: Any) -> list[str]:
    known = inspect.signature(kind).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in known.values())
    return [] if takes_any else [name for name in names if name not in known]


def _groups(
    trained: list[nn.Parameter], network: nn.Module, entries: list[dict[str, Any]], spared: Sequence[str]
) -> list[dict[str, Any]]:
    """The parameters that no pattern matches come first. Of several patterns that match one, the first counts.

    Weight decay spares `spared` and all of one dimension, which are norms and biases, unless their group sets its own.
    """
    left = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    exempt = {id(weight) for name, weight in left.items() if any(fnmatchcase(name, pattern) for pattern in spared)}
    exempt |= {id(weight) for weight in trained if weight.ndim <= 1}
    chosen = []
    for entry in entries:
        weights = []
        for pattern in [entry["pattern"]] if isinstance(entry["pattern"], str) else entry["pattern"]:
            names = [name for name in left if _matches(name, pattern)]
            if not names:
                everything = [name for name, _ in network.named_parameters()]
                if any(_matches(name, pattern) for name in everything):
                    raise UserError(f"optimizer.groups: all that {pattern} matches is frozen, or in an earlier group.")
                tops = ", ".join(list(dict.fromkeys(name.partition(".")[0] for name in everything))[:12])
                raise UserError(f"optimizer.groups: {pattern} matches no parameter. The names begin with {tops}.")
            weights += [left.pop(name) for name in names]
        chosen.append((weights, {name: value for name, value in entry.items() if name != "pattern"}))
    taken = {id(weight) for weights, _ in chosen for weight in weights}
    groups = []
    for weights, options in [([weight for weight in trained if id(weight) not in taken], {}), *chosen]:
        groups.append({"params": [weight for weight in weights if id(weight) not in exempt], **options})
        groups.append(
            {"params": [weight for weight in weights if id(weight) in exempt], "weight_decay": 0.0, **options}
        )
    return [group for group in groups if group["params"]]


def _matches(name: str, pattern: str) -> bool:
    """A module's name stands for all that it holds."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def rate_factor(scheduler: SchedulerSettings, step: int, total: int, per_epoch: int) -> float:
    """The share of the full learning rate for the step that follows `step` finished ones."""
    warmup = int(scheduler.warmup if scheduler.warmup >= 1 else scheduler.warmup * total)
    if step < warmup:
        return (step + 1) / warmup
    if scheduler.name == "step":
        return scheduler.factor ** (step // per_epoch // scheduler.every_n_epochs)
    return DECAYS[scheduler.name]((step - warmup) / max(total - warmup, 1))
