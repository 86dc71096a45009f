"""What a module keeps in ordinary attributes, such as its best score so far. A state dict holds none of it."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from lightning import LightningModule
from lightning_utilities import apply_to_collection
from torch import nn
from torchmetrics import Metric

from samestep import redact
from samestep.adapter.tracing import without_tracers
from samestep.engine.plain_values import NotPlain, from_plain, to_plain


@cache
def _lightnings_own() -> frozenset[str]:
    return frozenset({*vars(LightningModule()), "_hparams", "_hparams_initial", "_hparams_name", "log", "all_gather"})


def own_attributes(holder: object) -> Iterator[tuple[str, Any]]:
    internal = _lightnings_own()
    return ((name, value) for name, value in vars(holder).items() if name not in internal)


class Attributes:
    """Of each holder, those that have changed since it was added, if they are plain values."""

    def __init__(self) -> None:
        self.holders: dict[str, object] = {}
        self.first: dict[tuple[str, str], tuple[Any, Any]] = {}  # The value is kept so that its id stays its own.

    def add(self, key: str, holder: object) -> None:
        self.holders[key] = holder
        self.first |= {(key, name): (_signature(value), value) for name, value in own_attributes(holder)}

    def add_modules(self, module: nn.Module) -> None:
        for path, part in module.named_modules():
            if not (isinstance(part, Metric) or type(part).__module__.startswith("torchmetrics.")):
                self.add(path, part)

    def state_dict(self) -> dict[str, dict[str, Any]]:
        changed: dict[str, dict[str, Any]] = {}
        for key, holder in self.holders.items():
            for name, value in own_attributes(holder):
                is_new = (key, name) not in self.first or self.first[key, name][0] != _signature(value)
                if is_new and not _follows_the_weights(holder, value):
                    with contextlib.suppress(NotPlain):  # `samestep verify` tells if training depends on such a one.
                        plain = to_plain(without_tracers(value))
                        if redact.stored_data(plain) is plain:  # It holds no secret. A resume derives one again.
                            changed.setdefault(key, {})[name] = plain
        return changed

    def load_state_dict(self, saved: dict[str, dict[str, Any]], device: torch.device) -> None:
        for key in saved.keys() & self.holders.keys():
            values = vars(self.holders[key])
            for name, value in from_plain(saved[key], device).items():
                if isinstance(values.get(name), dict) and isinstance(value, dict):  # It may be a defaultdict.
                    values[name].clear()
                    values[name].update(value)
                else:
                    values[name] = value


def _follows_the_weights(holder: object, value: Any) -> bool:
    """A list of parameters, or what one of torch's layers derives from its own, must not be replaced by a copy."""
    if type(holder).__module__.startswith("torch.nn."):
        return not isinstance(value, bool | int | float | str)
    parameters: list[nn.Parameter] = []
    apply_to_collection(value, nn.Parameter, parameters.append, allow_frozen=True)
    return bool(parameters)


def _signature(value: Any) -> Any:
    """It differs once the value has changed, and costs no copy of a tensor."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return [(key, _signature(member)) for key, member in value.items()]
    if isinstance(value, list | tuple | set):
        return [_signature(member) for member in value]
    return id(value), torch.is_tensor(value) and not value.is_inference() and value._version
