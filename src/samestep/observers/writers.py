"""The methods through which a batch gets into the state that a step changes, such as a queue's `enqueue(keys)`.

One process would call such a method once, with the whole batch. So each micro-batch's call is taken back, and when all
have run, every rank makes that one call, with their arguments joined.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from lightning_utilities import apply_to_collection

from samestep.engine.whole_batch import tensors_in, with_tensors
from samestep.observers.kept import fingerprints
from samestep.observers.places import NOT_THE_USERS, Place

STEPS = {*dir(LightningModule), "measure", "encode", "batch_loss"} - {"forward"}  # No call of these can be repeated.

Method = tuple[str, str]  # its object's path, and its name


class Call(NamedTuple):
    method: Method
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # with copies of the tensors


class CannotJoin(Exception):
    pass


@contextlib.contextmanager
def intercepted(owners: Mapping[str, object], methods: list[Method], around: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, `around` gets each call of these: the method, a function that makes the call, and its arguments."""
    with contextlib.ExitStack() as stack:
        for path, name in methods:
            table, bound = vars(owners[path]), getattr(owners[path], name)
            table[name] = functools.partial(_intercept, around, (path, name), bound)
            stack.callback(table.pop, name)
        yield


def _intercept(around: Callable[..., Any], method: Method, bound: Any, /, *arguments: Any, **options: Any) -> Any:
    return around(method, functools.partial(bound, *arguments, **options), (arguments, options))


class Search:
    """Finds the writers among the methods of the objects that hold the state, by watching forward passes."""

    def __init__(self, owners: Mapping[str, object], places: Mapping[str, Place], state: set[str]) -> None:
        """`state` are the paths that are known to change. A writer may change any of `places` too."""
        self.places, self.state = places, state
        above = [path for path in owners if not path or any(each.startswith(f"{path}.") for each in state)]
        self.methods = [(path, name) for path in above for name in _own_methods(owners[path])]
        self.owners = owners
        self.writers: dict[Method, set[str]] = {}  # with all that each changes

    @contextlib.contextmanager
    def watching(self, samples: int) -> Iterator[None]:
        """Around a micro-batch of that many. A method that is told this number could not take the whole batch."""
        self.samples = samples
        self.stack: list[tuple[set[str], set[str]]] = [(set(), set())]  # what a call has changed, and its writers
        self.latest = fingerprints(self.places)
        with intercepted(self.owners, self.methods, self._around):
            yield
        self._note_changes()
        outside, _ = self.stack[0]
        self.writers = {method: paths for method, paths in self.writers.items() if paths.isdisjoint(outside)}

    def _around(self, method: Method, call: Callable[[], Any], arguments: Any) -> Any:
        if not tensors_in(arguments) or (self.samples > 1 and self.samples in _numbers_in(arguments)):
            return call()
        self._note_changes()
        self.stack.append((set(), set()))
        try:
            return call()
        finally:
            self._note_changes()
            own, inner = self.stack.pop()
            has_moved_pointer = inner and any(type(self.places[path].value) is int for path in own)
            if own & self.state or has_moved_pointer:
                self.writers.setdefault(method, set()).update(own | inner)
                self.stack[-1][1].update(own | inner)
            else:
                self.stack[-1][0].update(own)
                self.stack[-1][1].update(inner)

    def _note_changes(self) -> None:
        before, self.latest = self.latest, fingerprints(self.places)
        self.stack[-1][0].update(path for path in before if before[path] != self.latest[path])


def _own_methods(owner: object) -> list[str]:
    names = {
        name
        for kind in type(owner).__mro__
        if kind.__module__.partition(".")[0] not in (*NOT_THE_USERS, "torch", "builtins")
        for name, value in vars(kind).items()
        if inspect.isfunction(value) and not name.startswith("__")
    }
    return sorted(names - STEPS - vars(owner).keys())


@contextlib.contextmanager
def recording(owners: Mapping[str, object], methods: list[Method]) -> Iterator[list[Call]]:
    """Yields the list that gets the outermost calls of these."""
    calls: list[Call] = []
    depth = 0

    def around(method: Method, call: Callable[[], Any], arguments: Any) -> Any:
        nonlocal depth
        if not depth:
            calls.append(Call(method, apply_to_collection(arguments, torch.Tensor, _copy, allow_frozen=True)))
        depth += 1
        try:
            return call()
        finally:
            depth -= 1

    with intercepted(owners, methods, around):
        yield calls


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def joined(calls: list[list[Call]], sizes: list[int]) -> list[Call]:
    """The calls of one process, from those of each micro-batch, which has had so many samples."""
    if any([call.method for call in theirs] != [call.method for call in calls[0]] for theirs in calls):
        raise CannotJoin
    return [_joined_call(alike, sizes) for alike in zip(*calls, strict=True)]


def _joined_call(calls: tuple[Call, ...], sizes: list[int]) -> Call:
    """What all micro-batches have given alike stays as it is, unless it is as long as something that differs."""
    numbers = [_numbers_in(call.arguments) for call in calls]
    if any(each != numbers[0] for each in numbers):
        raise CannotJoin
    columns = list(zip(*(tensors_in(call.arguments) for call in calls), strict=True))
    differing = [column for column in columns if not all(each.equal(column[0]) for each in column)]
    lengths = {column[0].shape[:1] for column in differing}
    whole = [
        torch.cat(column, _axis_of_samples(column, sizes)) if column[0].shape[:1] in lengths else column[0]
        for column in columns
    ]
    return Call(calls[0].method, with_tensors(calls[0].arguments, whole))


def _numbers_in(arguments: Any) -> list[int | float]:
    numbers: list[int | float] = []
    apply_to_collection(arguments, (int, float), numbers.append, allow_frozen=True)
    return numbers


def _axis_of_samples(column: tuple[torch.Tensor, ...], sizes: list[int]) -> int:
    """The first, if it has as many rows for each sample. Otherwise any that has one for each."""
    for axis in range(column[0].ndim):
        rows = {divmod(each.shape[axis], size) for each, size in zip(column, sizes, strict=True)}
        others = {each.shape[:axis] + each.shape[axis + 1 :] for each in column}
        is_per_sample = rows == {(1, 0)} or (axis == 0 and column[0].ndim > 1 and len(rows) == 1 and not min(rows)[1])
        if is_per_sample and len(others) == 1:
            return axis
    raise CannotJoin
