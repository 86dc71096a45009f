"""What a step may change beside the weights, kept so that a skipped step can be taken back.

While only the device knows whether the step is skipped, it chooses between a tensor's old and new values. The host
waits for the decision only if something else has changed, such as a list.
"""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from samestep import torch_private, torchmetrics_private
from samestep.engine.ema import EMA
from samestep.engine.guard import Skip, is_skipped

LARGEST_COPY = 2**16  # values. What has more is not copied in every step for nothing.
MOST_COUNTS = 2**20  # More integers than this in one buffer are a quantised weight.


def stamp_of(value: Any) -> Any:
    """It differs once the value is replaced or touched, and reads no tensor."""
    if isinstance(value, torch.Tensor):
        return id(value), torch_private.version(value)
    if isinstance(value, LRScheduler):
        return getattr(value, "last_epoch", None)
    if isinstance(value, list | deque):
        return len(value), id(value[-1]) if value else None
    return id(value)


class Snapshot:
    """Of one value. What has more than `largest` members is taken for data, and is not copied."""

    def __init__(self, value: Any, largest: float = math.inf) -> None:
        self.value = value
        self.content: Any = None
        self.start = 0  # of the part of a list that is copied
        if _is_writable_array(value) and math.prod(value.shape) <= largest:
            self.content = value.detach().clone() if torch.is_tensor(value) else value.copy()
        elif isinstance(value, list):
            self.start = int(max(len(value) - largest, 0))
            self.content = value[self.start :]
        elif isinstance(value, deque) and len(value) <= largest:
            self.content = list(value)
        elif isinstance(value, dict) and len(value) ** 2 <= largest:
            self.content = {key: Snapshot(member, largest / (len(value) + 1)) for key, member in value.items()}

    def chosen(self, now: Any, skip: Skip) -> Any:
        """What stands in the place of `now`: the value as it was if `skip`, and otherwise `now`."""
        if now is self.value and isinstance(self.content, dict):
            put_back_entries(now, self.content, list(now), skip)
            return now
        if torch.is_tensor(skip) and _are_alike(self.content, now, skip.device):
            either = self.content.where(skip, now.detach())
            if now is not self.value:
                return either
            now.data.copy_(either)
            return now
        if self.is_unchanged(now) or not is_skipped(skip):
            return now
        self._refill()
        return self.value

    def is_unchanged(self, now: Any) -> bool:
        if now is not self.value:
            return isinstance(now, int | float | str) and type(now) is type(self.value) and now == self.value
        if isinstance(self.content, list):
            return len(now) == self.start + len(self.content) and (not self.content or now[-1] is self.content[-1])
        if torch.is_tensor(self.content):
            return self.content.equal(now)
        return self.content is None or self.content.tobytes() == now.tobytes()

    def _refill(self) -> None:
        if torch.is_tensor(self.content) and self.value.shape == self.content.shape:
            self.value.data.copy_(self.content)
        elif torch.is_tensor(self.content):
            self.value.data = self.content.clone()
        elif isinstance(self.content, np.ndarray):
            self.value[...] = self.content
        elif isinstance(self.value, list):
            self.value[self.start :] = self.content
        elif isinstance(self.content, list):
            self.value.clear()
            self.value.extend(self.content)
        elif isinstance(self.content, dict):
            put_back_entries(self.value, self.content, list(self.value), skip=True)


def _is_writable_array(value: Any) -> bool:
    if not torch.is_tensor(value):
        return isinstance(value, np.ndarray) and value.flags.writeable
    if nn.parameter.is_lazy(value) or value.layout != torch.strided or value.is_inference() or value.is_meta:
        return False
    return value.is_contiguous() or 0 not in value.stride()


def _are_alike(old: Any, new: Any, device: torch.device) -> bool:
    if not (torch.is_tensor(old) and torch.is_tensor(new)):
        return False
    return old.shape == new.shape and old.dtype == new.dtype and old.device == new.device == device


def put_back_entries(table: dict[Any, Any], before: dict[Any, Snapshot], keys: list[Any], skip: Skip) -> None:
    """Of the `keys` that the table has now, those that are new go."""
    for key in keys:
        if key not in before:
            if is_skipped(skip):
                del table[key]
        elif (chosen := before[key].chosen(table[key], skip)) is not table[key]:
            table[key] = chosen
    for key in before.keys() - table.keys():
        if is_skipped(skip):
            table[key] = before[key].chosen(None, skip)


class Place(NamedTuple):
    module: nn.Module
    name: str

    @property
    def buffer(self) -> Any:
        return getattr(self.module, self.name, None)


class SavedBuffers:
    """Those that checkpoints hold, but for BatchNorm's. Each step copies them, since a change by `data` leaves no sign.

    A large one that the first step leaves as it is, such as a mask, is taken for constant until it is seen touched.
    """

    def __init__(self, task: nn.Module) -> None:
        self.places = [
            Place(module, name)
            for module in task.modules()
            if not isinstance(module, EMA | Metric | torch_private.NormWithStatistics)
            for name, buffer in module.named_buffers(recurse=False)
            if torch_private.is_saved(module, name) and not _is_quantised(buffer)
        ]
        self.on_trial = [place for place in self.places if _is_large(place.buffer)]
        self.constant: dict[Place, Any] = {}  # with their stamps before this step
        self.before: dict[Place, Snapshot] = {}
        self.skip: Skip = True  # of the latest step. One that is taken back shows nothing.

    def begin(self) -> None:
        """Before a step."""
        constant = list(self.constant)
        if self.on_trial and not is_skipped(self.skip):
            constant = [place for place in self.on_trial if self.before[place].is_unchanged(place.buffer)]
            self.on_trial = []
        self.constant = {place: stamp_of(place.buffer) for place in constant}
        self.before = {place: Snapshot(place.buffer) for place in self.places if place not in self.constant}

    def put_back_if(self, skip: Skip) -> None:
        self.skip = skip
        self.constant = {place: stamp for place, stamp in self.constant.items() if stamp_of(place.buffer) == stamp}
        if skip is False:
            return
        for place, before in self.before.items():
            chosen = before.chosen(place.buffer, skip)
            if chosen is not place.buffer:
                setattr(place.module, place.name, chosen)


def _is_large(buffer: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(buffer) and buffer.numel() > LARGEST_COPY


def _is_quantised(buffer: torch.Tensor) -> bool:
    """No step changes such a weight, and even one copy of them all may not fit."""
    return _is_large(buffer) and buffer.numel() > MOST_COUNTS and not buffer.is_floating_point()


class MetricStates:
    """Of the metrics that a task holds. One that the steps leave alone, such as validation's, is copied only once."""

    def __init__(self) -> None:
        self.before: dict[Any, tuple[Metric, int, dict[str, Snapshot]]] = {}  # by stamp

    def begin(self, metrics: Iterable[Metric]) -> None:
        """Before a step."""
        earlier, self.before = self.before, {}
        for metric in metrics:
            count, states = metric.update_count, metric.metric_state
            stamp = id(metric), count, *map(stamp_of, states.values())
            if stamp in earlier:
                self.before[stamp] = earlier[stamp]
            else:
                self.before[stamp] = metric, count, {name: Snapshot(state) for name, state in states.items()}

    def put_back_if(self, skip: Skip) -> None:
        for metric, count, states in self.before.values():
            if skip is False or metric.update_count == count:
                continue
            put_back_entries(vars(metric), states, list(states), skip)
            if skip is True:
                torchmetrics_private.set_update_count(metric, count)
