"""Observing what a step does with a number or an array. Values alone cannot tell a sum from a latest value.

For one micro-batch, a tracer stands in for the value. It is an instance of the value's own class and computes the same
results. Adding to a tracer gives a tracer, so a sum is an attribute that ends up holding one of its own.
"""

import inspect
import operator
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from samestep import torch_private

ARRAYS = (torch.Tensor, np.ndarray)
JOINS = frozenset({"cat", "concat", "concatenate", "append", "vstack"})
# A cache is asked these before it is made anew.
QUESTIONS = {
    *("__get__", "__len__", "__bool__", "size", "dim", "numel"),
    *("__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__", "lt", "le", "gt", "ge", "eq", "ne"),
}


class Trace:
    """What one micro-batch has done with one value."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.used = False  # for anything but adding to it
        self.overwritten = False  # in place
        self.reads: list[str] = []  # the operations that have computed with it, additions too
        self.before: Any = None  # a copy of an array, made before the first addition in place
        self.tracer = _tracer(value, frozenset([self]))

    def is_in(self, value: Any) -> bool:
        """Whether `value` is the traced value plus or minus something."""
        is_whole = isinstance(value, Tracer) and not value.is_item
        return is_whole and self in value.traces and value.plain is not self.value

    def is_carried_into(self, now: Any) -> bool:
        """Whether `now` looks computed from the traced value, as a counter, a moving average or a queue is."""
        old, now = self.value, plain(now)
        if not self.reads or not can_be_traced(now) or _is_a_moment_ago(now):
            return False
        if now is old:
            return self.overwritten or self.before is not None
        if not (isinstance(old, ARRAYS) and isinstance(now, ARRAYS)):
            return isinstance(old, ARRAYS) or isinstance(now, ARRAYS) or bool(now != old)
        if (now.dtype, getattr(now, "device", None)) != (old.dtype, getattr(old, "device", None)):  # It was converted.
            return False
        if now.shape == old.shape:
            return True
        # A cache grows without its old values, and outputs are only joined. A queue is also read, or cut to its size.
        is_cut = isinstance(now, torch.Tensor) and torch_private.is_view(now)
        return not JOINS.isdisjoint(self.reads) and (len(self.reads) > 1 or is_cut)

    @property
    def added_in_place(self) -> bool:
        return self.before is not None and not self.overwritten and bool((self.before != self.value).any())

    def keep_a_copy(self) -> None:
        if self.before is None and isinstance(self.value, ARRAYS):
            self.before = copy_of(self.value)


def _is_a_moment_ago(value: Any) -> bool:
    """A step that measures its speed keeps the time. A clock that has only just started could be any number."""
    clocks = (time.time(), time.monotonic(), time.perf_counter())
    return type(value) is float and any(clock > 100 and 0 <= clock - value < clock / 100 for clock in clocks)


def can_be_traced(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return value.layout == torch.strided and not value.is_nested
    return type(value) in (int, float, np.ndarray) or isinstance(value, np.number)


def plain(value: Any) -> Any:
    return value.plain if isinstance(value, Tracer) else value


def without_tracers(value: Any, depth: int = 3) -> Any:
    """A step may have put a tracer into a list, a dict or a tuple. Each stays the same object if it can."""
    if depth and type(value) in (list, dict):
        for key, member in list(value.items() if type(value) is dict else enumerate(value)):
            value[key] = without_tracers(member, depth - 1)
    elif type(value) is tuple and any(isinstance(member, Tracer) for member in value):
        return tuple(map(plain, value))
    return plain(value)


def copy_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    return value


def is_zero(value: Any) -> bool:
    if isinstance(value, ARRAYS):
        return not value.any()
    return bool(value == 0)


def _adding(add: Callable[..., Any], in_place: bool = False, subtracts: bool = False) -> Callable[..., Any]:
    @torch.compiler.disable
    def method(self: "Tracer", *others: Any, **options: Any) -> Any:
        traces = self.traces
        self.note_read("add")
        if in_place:
            for trace in traces:
                trace.keep_a_copy()
        for other in others:
            if isinstance(other, Tracer) and subtracts:
                other.use("sub")
            elif isinstance(other, Tracer):
                other.note_read("add")
                traces |= other.traces
        return _tracer(add(self.plain, *map(plain, others), **options), traces, self.is_item)

    return method


def _using(name: str) -> Callable[..., Any]:
    @torch.compiler.disable
    def method(self: "Tracer", other: Any) -> Any:
        return getattr(self.use(name), name)(_used(other, name))

    return method


def _used(values: Any, operation: str) -> Any:
    """Without the tracers among a function's arguments."""
    if type(values) in (list, tuple):
        return type(values)(_used(value, operation) for value in values)
    if type(values) is dict:
        return {name: _used(value, operation) for name, value in values.items()}
    return values.use(operation) if isinstance(values, Tracer) else values


class Tracer:
    plain: Any
    traces: frozenset[Trace] = frozenset()  # of the values that are terms of this one
    is_item = False  # whether it is made from an array's item, and not from the whole

    def use(self, operation: str) -> Any:
        self.note_read(operation)
        for trace in self.traces:
            trace.used = True
        return self.plain

    def note_read(self, operation: str) -> None:
        if operation not in QUESTIONS:
            for trace in self.traces:
                trace.reads.append(operation)

    def overwrite(self) -> None:
        for trace in self.traces:
            trace.overwritten = True

    def __repr__(self) -> str:
        return repr(self.plain)

    def __format__(self, spec: str) -> str:
        return format(self.plain, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if type(self.plain) in (int, float):
            return type(self.plain), (self.plain,)
        return self.plain.__reduce_ex__(protocol)

    __add__ = _adding(operator.add)
    __radd__ = _adding(lambda right, left: left + right)
    __iadd__ = _adding(operator.iadd, in_place=True)
    __sub__ = _adding(operator.sub, subtracts=True)
    __isub__ = _adding(operator.isub, in_place=True, subtracts=True)


class _ForNumPy:
    """NumPy would take a subclass of float for a float64, and so change the type of its result."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        for target in options.get("out", ()):
            if isinstance(target, Tracer):
                target.overwrite()
        if (ufunc, method) == (np.add, "at") and isinstance(inputs[0], Tracer):
            return _adding(np.add.at, in_place=True)(*inputs)
        return getattr(ufunc, method)(*_used(inputs, ufunc.__name__), **_used(options, ufunc.__name__))


class _Number(Tracer, _ForNumPy):
    __lt__, __le__, __gt__, __ge__ = map(_using, ("__lt__", "__le__", "__gt__", "__ge__"))
    __mul__, __rmul__, __rsub__ = map(_using, ("__mul__", "__rmul__", "__rsub__"))
    __truediv__, __rtruediv__ = map(_using, ("__truediv__", "__rtruediv__"))
    __floordiv__, __mod__, __pow__, __rpow__ = map(_using, ("__floordiv__", "__mod__", "__pow__", "__rpow__"))


class _WithItems(Tracer):
    @torch.compiler.disable
    def __getitem__(self, index: Any) -> Any:
        return _tracer(self.use("index")[_used(index, "index")], self.traces, is_item=True)

    @torch.compiler.disable
    def __setitem__(self, index: Any, value: Any) -> None:
        for trace in self.traces:
            if isinstance(value, Tracer) and trace in value.traces:
                trace.keep_a_copy()
            else:
                trace.overwritten = True
        self.plain[_used(index, "index")] = plain(value)


class _Array(_WithItems, _ForNumPy, np.ndarray):
    def __array_finalize__(self, source: Any) -> None:
        self.plain = self.view(np.ndarray)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return function(*_used(arguments, function.__name__), **_used(options, function.__name__))


class _Tensor(_WithItems, torch.Tensor):  # type: ignore[misc]
    add = _adding(torch.Tensor.add)
    add_ = _adding(torch.Tensor.add_, in_place=True)
    sub_ = _adding(torch.Tensor.sub_, in_place=True, subtracts=True)
    index_add_ = _adding(torch.Tensor.index_add_, in_place=True)
    scatter_add_ = _adding(torch.Tensor.scatter_add_, in_place=True)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name.endswith("_") and not name.endswith("__") and arguments and isinstance(arguments[0], Tracer):
            arguments[0].overwrite()
        if name == "__get__" and function.__self__ in (torch.Tensor.data, torch.Tensor.T, torch.Tensor.mT):
            name = "view"
        return function(*_used(arguments, name), **_used(options or {}, name))


@cache
def _number_class(kind: type) -> type:
    """NumPy crashes unless its scalar type is the first base, so the tracer's methods are copied in front of that."""
    methods = {name: each for base in _Number.__mro__ for name, each in vars(base).items() if inspect.isfunction(each)}
    return type(kind.__name__, (kind, _Number), methods)


def _tracer(value: Any, traces: frozenset[Trace], is_item: bool = False) -> Any:
    if not can_be_traced(value):
        return value
    if isinstance(value, torch.Tensor):
        tracer: Any = value.as_subclass(_Tensor)
    elif isinstance(value, np.ndarray):
        tracer = value.view(_Array)
    else:
        kind: type = type(value)
        tracer = _number_class(kind)(value)
    tracer.plain, tracer.traces, tracer.is_item = value, traces, is_item
    return tracer
