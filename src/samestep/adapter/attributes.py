"""What a module or a callback keeps outside its state dict, and how its steps change that."""

import contextlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from lightning import LightningModule
from lightning_utilities import apply_to_collection
from torch import nn
from torchmetrics import Metric

from samestep import redact, torch_private
from samestep.adapter.tracing import Trace, can_be_traced, is_zero, plain, without_tracers
from samestep.checkpoint.plain_values import NotPlain, from_plain, to_plain

MOST_KEYS = 100  # A larger dict is a table, such as a vocabulary, unless it has held only zeros.
DICTS = (dict, defaultdict, OrderedDict, Counter)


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
    return id(value), torch.is_tensor(value) and torch_private.version(value)


class Habits:
    """Of one holder, by the attributes' names. An attribute that is a dict has one habit for all of its values."""

    def __init__(self, holder: object) -> None:
        self.holder = holder
        self.sums: set[str] = set()  # added to
        self.recursive: set[str] = set()  # changed by a micro-batch that used the earlier value otherwise
        self.carried: set[str] = set()  # computed from the earlier value, and no sum
        self.variable: set[str] = set()  # seen blank, or seen to change
        self.tallies: set[str] = set()  # dicts that were seen full of zeros
        self.tried: set[tuple[str, bool]] = set()  # traced once, in training or in evaluation
        self.counters: set[str] = set()  # the sums that grow by 1, and that the step computes with
        self.left_out: set[str] = set()  # what moves once in a step, and so is not collected
        self.earlier: dict[int, Any] = {}  # by its id, what an array held before the latest micro-batch added to it
        for name, value in own_attributes(holder):
            self._note_if_blank(name, value)

    def attributes(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in own_attributes(self.holder) if name not in self.left_out]

    def leave_out(self, name: str) -> None:
        self.left_out.add(name)
        for names in (self.sums, self.recursive, self.carried, self.counters):
            names.discard(name)

    def has_items(self, name: str, value: Any) -> bool:
        """Whether the attribute is a dict whose values count one by one."""
        return isinstance(value, dict) and (len(value) <= MOST_KEYS or name in self.sums or name in self.tallies)

    @contextlib.contextmanager
    def observing(self, training: bool) -> Iterator[None]:
        """Around a micro-batch. What looks like a constant is traced only once, so that it costs a step nothing."""
        values = vars(self.holder)
        traces: dict[tuple[Any, ...], Trace] = {}  # by the attribute's name, and within a dict the key
        factories: dict[str, tuple[Any, Any, Trace]] = {}
        for name, value in self.attributes():
            if not self._is_in_doubt(name, value, training):
                continue
            if type(value) is Counter and self.has_items(name, value):
                self.sums.add(name)
            elif type(value) in DICTS and self.has_items(name, value):
                for key, item in list(value.items()):
                    if can_be_traced(item):
                        traces[name, key] = Trace(item)
                        value[key] = traces[name, key].tracer
                if isinstance(value, defaultdict) and value.default_factory in (int, float):
                    zero = Trace(value.default_factory())
                    factories[name] = value, value.default_factory, zero
                    value.default_factory = lambda tracer=zero.tracer: tracer
            elif can_be_traced(value):
                traces[name,] = Trace(value)
                values[name] = traces[name,].tracer
        lists = [(each, len(each)) for each in self._lists()]
        try:
            yield
        finally:
            self.earlier = {}
            for (name, *key), trace in traces.items():
                now = values.get(name)
                self._learn(name, trace, now.get(key[0]) if key and isinstance(now, dict) else now)
            for name, (table, factory, zero) in factories.items():
                table.default_factory = factory
                if any(map(zero.is_in, table.values())):
                    self.sums.add(name)
            if traces or factories:
                self._remove_tracers({*factories, *(name for name, *_ in traces)}, lists)

    def _is_in_doubt(self, name: str, value: Any, training: bool) -> bool:
        if name in self.sums:
            return False
        if (name, training) not in self.tried:
            self.tried.add((name, training))
            self._note_if_blank(name, value)
            return True
        return name in self.variable

    def _note_if_blank(self, name: str, value: Any) -> None:
        if _is_blank(value):
            self.variable.add(name)
            if isinstance(value, dict) and value:
                self.tallies.add(name)

    def _learn(self, name: str, trace: Trace, now: Any) -> None:
        if plain(now) is trace.value and trace.added_in_place:
            self.earlier[id(trace.value)] = trace.before
            self.sums.add(name)
        elif trace.is_in(now):
            self.sums.add(name)
            if trace.used and type(trace.value) is int and plain(now) == trace.value + 1:
                self.counters.add(name)
        else:
            if plain(now) is not trace.value and trace.used:
                self.recursive.add(name)
            if plain(now) is not trace.value and trace.is_carried_into(now):
                self.carried.add(name)

    def _lists(self) -> Iterator[list[Any]]:
        for name, value in own_attributes(self.holder):
            members = value.values() if self.has_items(name, value) else [value]
            yield from (member for member in members if type(member) is list)

    def _remove_tracers(self, traced: set[str], lists: list[tuple[list[Any], int]]) -> None:
        """`lists` has those from before the micro-batch with their lengths. Only what they have gained is new."""
        lengths = {id(each): length for each, length in lists}

        def cleaned(value: Any) -> Any:
            if id(value) in lengths:
                value[lengths[id(value)] :] = map(without_tracers, value[lengths[id(value)] :])
                return value
            return without_tracers(value)

        for name, value in list(own_attributes(self.holder)):
            if type(value) in DICTS and (name in traced or self.has_items(name, value)):
                for key, item in list(value.items()):
                    value[key] = cleaned(item)
            elif not isinstance(value, dict):
                vars(self.holder)[name] = cleaned(value)


def _is_blank(value: Any) -> bool:
    """As a sum is before anything has been added."""
    if isinstance(value, dict):
        return all(map(_is_blank, value.values()))
    if not can_be_traced(value):
        return value is None
    return is_zero(value)
