"""The value in a place, kept so that it can be put back, or sent to another rank or into a checkpoint."""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from samestep.adapter.tracing import plain, without_tracers
from samestep.checkpoint.plain_values import from_plain, to_plain
from samestep.engine.guard import Skip, is_skipped
from samestep.observers.contents import contents_of, is_plain_tensor
from samestep.observers.places import Place

SEQUENCES = (list, tuple, deque)


class Kept:
    def __init__(self, place: Place, on_host: bool = False) -> None:
        self.place, self.value = place, place.value
        self.content: Any = None
        if is_plain_tensor(self.value):
            self.memory = self.value.data  # The step may give the tensor other memory, even another tensor's.
            self.content = self.memory.to("cpu" if on_host else self.memory.device, copy=True)
        elif isinstance(self.value, np.ndarray) and self.value.flags.writeable:
            self.content = self.value.copy()
        elif isinstance(self.value, list | deque):
            self.content = list(self.value)
        elif isinstance(self.value, LRScheduler):
            self.content = copy.deepcopy(self.value.state_dict())

    def put_back(self) -> None:
        value = self.value
        if torch.is_tensor(self.content):
            value.data = self.memory.copy_(self.content)
        elif isinstance(self.content, np.ndarray):
            value[...] = self.content
        elif isinstance(self.content, list):
            value.clear()
            value.extend(self.content)
        elif self.content is not None:
            value.load_state_dict(copy.deepcopy(self.content))
        _assign(self.place, value)

    def put_back_if(self, skip: Skip) -> None:
        """The host need not wait for a GPU's verdict if it is only a tensor's values that have changed."""
        now = self.place.value
        if torch.is_tensor(skip) and now is self.value and _are_alike(self.content, now, skip):
            now.data.copy_(self.content.where(skip, now.data))
        elif is_skipped(skip):
            self.put_back()


def fingerprints(places: Mapping[str, Place]) -> dict[str, Any]:
    """Something to compare for each, which is the same on another rank that has the same value."""
    members = {(path, n): each for path, place in places.items() for n, each in enumerate(_members(place.value))}
    contents = contents_of({f"{path} {n}": each for (path, n), each in members.items()})
    found: dict[str, list[Any]] = {path: [] for path in places}
    for (path, n), each in members.items():
        found[path].append(repr(each) if isinstance(each, int | float) else contents.get(f"{path} {n}"))
    return found


def stored(place: Place) -> Any:
    """As plain values on the host."""
    value = place.value
    if isinstance(value, LRScheduler):
        value = value.state_dict()
    return to_plain(without_tracers(list(value) if isinstance(value, deque) else value))


def restore(place: Place, saved: Any, device: torch.device) -> None:
    """From what `stored` gave."""
    old, new = place.value, from_plain(saved, device)
    if isinstance(old, LRScheduler):
        old.load_state_dict(new)
    elif isinstance(old, list | deque) and isinstance(new, list):
        old.clear()
        old.extend(new)
    elif isinstance(old, torch.nn.Parameter):
        old.data.copy_(new)
    else:  # Any other tensor may share a weight's memory until its first change, as that of spectral_norm does.
        _assign(place, new)


def _assign(place: Place, value: Any) -> None:
    if place.value is value:
        return
    if isinstance(place.table, dict) or (not isinstance(place.table, tuple) and place.key < len(place.table)):
        place.table[place.key] = value


def _members(value: Any) -> list[Any]:
    if isinstance(value, SEQUENCES):
        return [member for each in value for member in _members(each)]
    return [plain(value)]


def _are_alike(old: Any, new: Any, skip: torch.Tensor) -> bool:
    return torch.is_tensor(old) and old.shape == new.shape and old.device == new.device == skip.device
