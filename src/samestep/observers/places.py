"""Every place where a task, its model or a callback can keep something from one micro-batch to the next."""

import random
import sys
from collections import deque
from collections.abc import Mapping
from enum import Enum, auto
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric

from samestep import torch_private
from samestep.adapter.attributes import MOST_KEYS, own_attributes
from samestep.engine.ema import EMA

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
SEEDED = (torch.default_generator, np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]
NOT_ENTERED = (Metric, EMA, Dataset, DataLoader, LRScheduler, torch.Tensor, type, ModuleType, FunctionType, MethodType)
NOT_THE_USERS = ("samestep", "lightning", "pytorch_lightning", "torchmetrics", "omegaconf", "logging", "pathlib")
DEEPEST = 3  # containers and objects below a module


class Kind(Enum):
    SAVED = auto()  # a parameter, or a buffer of the state dict
    ATTRIBUTE = auto()  # of a module or a callback. The other buffers are among these.
    IN_OBJECT = auto()  # an attribute of any other object


class Place(NamedTuple):
    kind: Kind
    table: Any  # the dict or the sequence that holds it
    key: Any
    attribute: tuple[int, str]  # the id of the module or callback that it lies in, and the attribute's name there
    depth: int  # below that attribute

    @property
    def value(self) -> Any:
        if isinstance(self.table, dict):
            return dict.get(self.table, self.key)  # The config's own `get` would note the key as read.
        if self.key < len(self.table):
            return self.table[self.key]
        return None


def find_places(roots: Mapping[str, object]) -> dict[str, Place]:
    """By their dotted names."""
    return _Search(roots).places


def find_owners(roots: Mapping[str, object]) -> dict[str, object]:
    """The modules, callbacks and other objects that hold those places, by their dotted names."""
    return _Search(roots).owners


def moved_by_schedulers(places: Mapping[str, Place], paths: set[str]) -> set[str]:
    """The settings of the optimizers whose schedulers are among `paths`."""
    values = [places[path].value for path in paths & places.keys()]
    optimizers = {id(value.optimizer) for value in values if isinstance(value, LRScheduler)}
    return {path for path, place in places.items() if place.attribute[0] in optimizers}


class _Search:
    def __init__(self, roots: Mapping[str, object]) -> None:
        self.places: dict[str, Place] = {}
        self.owners: dict[str, object] = {}
        self.entered: set[int] = set()
        for path, root in roots.items():
            self.enter_holder(path, root)

    def enter_holder(self, path: str, holder: object) -> None:
        """A module, a callback or an optimizer."""
        if not self._is_new(holder) or isinstance(holder, NOT_ENTERED):
            return
        if isinstance(holder, torch.optim.Optimizer):
            for number, group in enumerate(holder.param_groups):
                for key in group.keys() - {"params"}:
                    self._add_own(f"{path}.param_groups.{number}", Kind.ATTRIBUTE, holder, group, key)
            return
        self.owners[path] = holder
        if isinstance(holder, nn.Module):
            self._enter_module(path, holder)
        for name, _ in list(own_attributes(holder)):
            self._add_own(path, Kind.ATTRIBUTE, holder, vars(holder), name)
        self._add_global_generators(holder)

    def _enter_module(self, path: str, module: nn.Module) -> None:
        parameters, buffers = torch_private.tensor_tables(module)
        for name in parameters:
            self._add_own(path, Kind.SAVED, module, parameters, name)
        if not isinstance(module, torch_private.NormWithStatistics):  # The step puts those back itself.
            for name in buffers:
                kind = Kind.SAVED if torch_private.is_saved(module, name) else Kind.ATTRIBUTE
                self._add_own(path, kind, module, buffers, name)
        for name, child in module.named_children():
            self.enter_holder(_joined(path, name), child)

    def _add_global_generators(self, holder: object) -> None:
        """Those of the file that defines its class."""
        file = sys.modules.get(type(holder).__module__)
        if file and self._is_new(file):
            for name, value in list(vars(file).items()):
                if issubclass(type(value), GENERATORS):
                    self._add_own(file.__name__, Kind.ATTRIBUTE, file, vars(file), name)

    def _add_own(self, path: str, kind: Kind, holder: object, table: Any, name: str) -> None:
        self._add(_joined(path, name), Place(kind=kind, table=table, key=name, attribute=(id(holder), name), depth=0))

    def _add(self, path: str, place: Place) -> None:
        value = place.value
        if any(value is generator for generator in SEEDED):
            return
        self.places[path] = place
        if isinstance(value, nn.Module | torch.optim.Optimizer):
            self.enter_holder(path, value)
            return
        if place.depth == DEEPEST or isinstance(value, (*NOT_ENTERED, *GENERATORS)):
            return
        inner = place._replace(table=value, depth=place.depth + 1)
        keys: Any = ()
        if isinstance(value, dict):
            keys = value
        elif isinstance(value, list | tuple | deque):
            keys = range(len(value))
        elif _is_users_object(value) and self._is_new(value):
            self.owners[path] = value
            keys = vars(value)
            inner = inner._replace(table=keys, kind=Kind.IN_OBJECT)
        for key in list(islice(keys, MOST_KEYS)):
            self._add(_joined(path, key), inner._replace(key=key))

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self.entered
        self.entered.add(id(value))
        return is_new


def _is_users_object(value: object) -> bool:
    return type(value).__module__.partition(".")[0] not in NOT_THE_USERS and hasattr(value, "__dict__")


def _joined(path: str, name: object) -> str:
    return f"{path}.{name}".removeprefix(".")
