"""Building the optimizer of the `optimizer` keys, and its groups of parameters."""

import inspect
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from samestep import targets
from samestep.engine.settings import OptimizerSettings
from samestep.errors import UserError, did_you_mean
from samestep.parallel.fsdp import is_sharded, on_whole_tensors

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


def check_optimizer(settings: OptimizerSettings) -> None:
    """Refuse a wrong class or argument before there is a model, which can take hours of reading data."""
    kind, _ = _class_and_arguments(settings)
    for group in settings.get("groups") or ():
        patterns = group.get("pattern") if isinstance(group, dict) else None
        if not patterns or not isinstance(patterns, str | list):
            raise UserError(f"optimizer.groups holds {group}. Each entry is like {{pattern: 'fc.*', lr: 0.01}}.")
        if name := unknown_argument(kind, group.keys() - {"pattern"}):
            hint = did_you_mean(name, inspect.signature(kind).parameters)
            raise UserError(f"{kind.__name__} has no argument {name}, which optimizer.groups gives it.{hint}")


def unknown_argument(kind: Any, names: Iterable[str]) -> str | None:
    """The first of `names` that the class does not take."""
    known = inspect.signature(kind).parameters
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in known.values()):
        return None
    return next((name for name in names if name not in known), None)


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
    sharded = any(map(is_sharded, trained))
    if _can_fuse(kind, sharded, on_cpu=all(weight.is_cpu for weight in trained)):
        options.setdefault("fused", not options.get("foreach"))
    if settings.get("_target_"):
        options = targets.build_arguments("optimizer", options)
    groups = _groups(trained, model if network is None else network, settings.get("groups") or [], spared)
    if kind.__name__ in NEED_WHOLE_TENSORS and sharded:
        kind = on_whole_tensors(kind)
    try:
        optimizer = kind(groups, **options)
    except (TypeError, ValueError) as error:
        raise UserError(f"the optimizer's settings are refused: {error}") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"optimizer._target_={settings._target_} gave a {type(optimizer).__name__}, not an optimizer.")
    if kind is torch.optim.SGD:
        _zero_momentum(optimizer)
    return optimizer


def _class_and_arguments(settings: OptimizerSettings) -> tuple[Any, dict[str, Any]]:
    target = settings.get("_target_")
    kind = targets.locate("optimizer", target) if target else _class_of_torch(settings.name)
    options = {name: value for name, value in settings.plain().items() if name not in OURS}
    named = inspect.signature(kind).parameters
    if target:
        options = {name: value for name, value in options.items() if name in named or value not in PRESET.get(name, ())}
    if unknown := unknown_argument(kind, options):
        hint = did_you_mean(unknown, [*named, *OURS])
        raise UserError(f"{kind.__name__} has no argument {unknown}.{hint} To drop it, add '~optimizer.{unknown}'.")
    return kind, options


def _class_of_torch(name: str) -> Any:
    known = {other.lower(): kind for other, kind in vars(torch.optim).items() if isinstance(kind, type)}
    del known["optimizer"]
    if name.lower() not in known:
        raise UserError(f"optimizer.name={name} is no class of torch.optim.{did_you_mean(name.lower(), known)}")
    if name.lower() == "lbfgs":
        raise UserError("optimizer.name=LBFGS computes the loss many times in a step. Choose another optimizer.")
    return known[name.lower()]


def _can_fuse(kind: Any, sharded: bool, on_cpu: bool) -> bool:
    if sharded:
        return kind in (torch.optim.Adam, torch.optim.AdamW)
    if kind is torch.optim.Adagrad and not on_cpu:  # torch 2.9 has that kernel only for CPUs.
        return False
    return kind.__module__.startswith("torch.") and "fused" in inspect.signature(kind).parameters


def _zero_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD leaves this buffer uninitialised when the loss scaler skips the first step."""
    for group in optimizer.param_groups:
        if group["momentum"]:
            for weight in group["params"]:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


def _groups(
    trained: list[nn.Parameter], network: nn.Module, entries: list[dict[str, Any]], spared: Sequence[str]
) -> list[dict[str, Any]]:
    """The parameters that no pattern matches come first. Of several patterns that match one, the first counts.

    Weight decay spares `spared` and all of one dimension, which are norms and biases, unless their group sets its own.
    """
    left = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    exempt = {weight for name, weight in left.items() if any(fnmatchcase(name, pattern) for pattern in spared)}
    exempt |= {weight for weight in trained if weight.ndim <= 1}
    chosen = []
    for entry in entries:
        options = dict(entry)
        patterns = options.pop("pattern")
        if isinstance(patterns, str):
            patterns = [patterns]
        weights = [weight for pattern in patterns for weight in _take_matches(pattern, left, network)]
        chosen.append((weights, options))
    taken = {weight for weights, _ in chosen for weight in weights}
    rest = [weight for weight in trained if weight not in taken]
    groups = []
    for weights, options in [(rest, {}), *chosen]:
        groups.append({"params": [weight for weight in weights if weight not in exempt], **options})
        groups.append({"params": [weight for weight in weights if weight in exempt], "weight_decay": 0.0, **options})
    return [group for group in groups if group["params"]]


def _take_matches(pattern: str, left: dict[str, nn.Parameter], network: nn.Module) -> list[nn.Parameter]:
    """Removes them from `left`. A module's name stands for all that it holds."""
    everything = [name for name, _ in network.named_parameters()]
    names = [name for name in everything if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
    if not names:
        tops = ", ".join(list(dict.fromkeys(name.partition(".")[0] for name in everything))[:12])
        raise UserError(f"optimizer.groups: {pattern} matches no parameter. The names begin with {tops}.")
    if left.keys().isdisjoint(names):
        raise UserError(f"optimizer.groups: all that {pattern} matches is frozen, or in an earlier group.")
    return [left.pop(name) for name in names if name in left]
