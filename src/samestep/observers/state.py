"""State that a step changes by itself. It moves once for each micro-batch of a rank, and so follows the layout.

A value that changes where it lies is such state. One that is replaced may be a cache, or merely the latest of its
kind, so it counts only if the micro-batch has computed with the earlier one. The same goes for a list that grows.
"""

import contextlib
import pickle
import random
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from samestep import torch_private
from samestep.adapter.attributes import MOST_KEYS, Habits
from samestep.adapter.tracing import Trace, can_be_traced, plain, without_tracers
from samestep.observers.places import GENERATORS, Kind, Place, find_places
from samestep.parallel.digest import INTEGERS, checksums

IN_A_HOOK = "Do that once a step, in on_train_batch_end."


class StateWatch:
    """Its findings are in `reasons`."""

    def __init__(self, roots: Mapping[str, object], collected: Mapping[str, Habits]) -> None:
        """`collected` are the holders whose attributes the adapter traces itself, and whose sums it makes exact."""
        self.roots = roots
        self.habits = {id(habits.holder): habits for habits in collected.values()}
        self.reasons: list[str] = []
        self.places: dict[str, Place] = {}
        self.suspects: set[str] = set()  # what a micro-batch has replaced, or added items to
        self.steady: dict[str, Place] = {}  # the saved tensors and the schedulers that no close look has seen touched

    @contextlib.contextmanager
    def close_look(self) -> Iterator[None]:
        """Around a step's gradient. It compares values, because a change through `.data` leaves no other sign."""
        self.places = find_places(self.roots)
        values = {path: place.value for path, place in self.places.items()}
        stamps = {path: _stamp(value) for path, value in values.items()}
        before = _contents(values)
        yield
        self.steady = {}
        for path, place in self.places.items():
            if place.kind is Kind.SAVED:
                values[path] = place.value
            is_kept_in_sight = place.kind is Kind.SAVED or isinstance(place.value, LRScheduler)
            if is_kept_in_sight and _stamp(place.value) == stamps[path]:
                self.steady[path] = place
        after = _contents(values)
        for path, content in before.items():
            if content != after.get(path) and not self._may_change(self.places[path], content, after.get(path)):
                self._note_change(path, values[path])
        self._ask_the_adapter()

    @contextlib.contextmanager
    def glance(self) -> Iterator[None]:
        """Around a later step's gradient. It reads no tensor."""
        before = [_stamp(place.value) for place in self.steady.values()]
        yield
        for (path, place), stamp in zip(self.steady.items(), before, strict=True):
            if _stamp(place.value) != stamp:
                self._note_change(path, place.value)
        self._ask_the_adapter()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Around a micro-batch, within `close_look`. Only what an earlier one has changed is traced."""
        places = {path: place for path, place in self.places.items() if self._is_ours_to_trace(place)}
        values = {path: place.value for path, place in places.items()}
        stamps = {path: _stamp(value) for path, value in values.items()}
        suspects = {path: place for path, place in places.items() if path in self.suspects}
        with self._tracing_values(suspects), self._tracing_items(suspects):
            yield
        self.suspects |= {path for path, place in places.items() if _stamp(place.value) != stamps[path]}

    @contextlib.contextmanager
    def _tracing_values(self, places: dict[str, Place]) -> Iterator[None]:
        traces = {path: Trace(place.value) for path, place in places.items() if can_be_traced(place.value)}
        for path, trace in traces.items():
            places[path].table[places[path].key] = trace.tracer
        yield
        for path in traces:
            if places[path].value is not None:
                places[path].table[places[path].key] = plain(places[path].value)
        carried = [path for path, trace in traces.items() if trace.is_carried_into(places[path].value)]
        in_one_object = Counter(id(places[path].table) for path in carried)
        for path in carried:
            # An object with a total and a count is a meter. It feeds a score, and the weights do not depend on it.
            is_meter = places[path].kind is Kind.IN_OBJECT and in_one_object[id(places[path].table)] > 1
            if not is_meter:
                self._note_carried(path)

    @contextlib.contextmanager
    def _tracing_items(self, places: dict[str, Place]) -> Iterator[None]:
        lists = {path: place.value for path, place in places.items() if type(place.value) in (list, deque)}
        traces: dict[str, list[Trace]] = defaultdict(list)
        for path, items in lists.items():
            for index in range(len(items))[-MOST_KEYS:]:
                items[index] = _with_tracers(items[index], traces[path])
        yield
        for path, items in lists.items():
            for each in (items, places[path].value):
                if type(each) in (list, deque):
                    for index in range(len(each)):
                        each[index] = without_tracers(each[index])
            if any(trace.reads for trace in traces[path]):
                self.reasons.append(f"the step fills the queue {path} and reads it. Fill it in on_train_batch_end.")

    def _is_ours_to_trace(self, place: Place) -> bool:
        if place.kind is Kind.SAVED or not isinstance(place.table, dict):
            return False
        habits = self.habits.get(place.attribute[0])
        is_adapters = habits and place.attribute[1] in vars(habits.holder) and place.kind is Kind.ATTRIBUTE
        return not is_adapters or type(place.value) in (list, deque)

    def _may_change(self, place: Place, before: Any, after: Any) -> bool:
        holder, name = place.attribute
        if holder in self.habits and name in self.habits[holder].sums:
            return True
        if isinstance(place.value, torch.Generator):  # The step may seed it anew.
            return before[0] != after[0]
        return place.kind is Kind.IN_OBJECT and getattr(place.value, "ndim", None) == 0  # Tracing tells a meter's.

    def _ask_the_adapter(self) -> None:
        for habits in self.habits.values():
            for name in sorted(habits.carried - habits.sums):
                self._note_carried(f"{type(habits.holder).__name__}.{name}")

    def _note_carried(self, path: str) -> None:
        self.reasons.append(f"each micro-batch computes {path} from its earlier value. {IN_A_HOOK}")

    def _note_change(self, path: str, value: Any) -> None:
        if isinstance(value, LRScheduler):
            reason = f"each micro-batch steps the scheduler {path}. Return it from configure_optimizers instead."
        elif isinstance(value, GENERATORS):
            reason = f"the step draws from its own generator {path}. Use the global ones, which are seeded."
        else:
            reason = f"each micro-batch changes {path}. {IN_A_HOOK}"
        self.reasons.append(reason)


def _with_tracers(item: Any, traces: list[Trace]) -> Any:
    if type(item) is tuple:
        return tuple(_with_tracer(member, traces) for member in item)
    return _with_tracer(item, traces)


def _with_tracer(value: Any, traces: list[Trace]) -> Any:
    if not can_be_traced(value):
        return value
    traces.append(Trace(value))
    return traces[-1].tracer


def _stamp(value: Any) -> Any:
    """It differs once the value is replaced or touched."""
    if isinstance(value, torch.Tensor):
        return id(value), torch_private.version(value)
    if isinstance(value, LRScheduler):
        return getattr(value, "last_epoch", None)
    if isinstance(value, list | deque):
        return len(value), id(value[-1]) if value else None
    return id(value)


def _contents(values: Mapping[str, Any]) -> dict[str, Any]:
    """Something to compare, for each value that can change where it lies."""
    contents: dict[str, Any] = {}
    tensors: dict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
    for path, value in values.items():
        if _has_checksum(value):
            tensors[value.device][path] = value
        elif isinstance(value, torch.Generator):
            contents[path] = value.initial_seed(), value.get_state().tolist()
        elif isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            contents[path] = pickle.dumps(value)
        elif type(value) is np.ndarray and value.dtype.kind in "biuf" and value.itemsize in INTEGERS:
            contents[path] = value.view(f"u{value.itemsize}").sum()
        elif isinstance(value, LRScheduler):
            contents[path] = _stamp(value)
    for on_one_device in tensors.values():
        contents |= checksums(on_one_device)
    return {path: contents[path] for path in values if path in contents}


def _has_checksum(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_plain = value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)
    return is_plain and not value.is_complex() and value.element_size() in INTEGERS
