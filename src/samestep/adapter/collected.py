"""What a module's steps collect for the end of the epoch, in its attributes, brought together from all ranks."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from numbers import Number
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection

from samestep.adapter.attributes import own_attributes
from samestep.adapter.habits import Habits
from samestep.adapter.tracing import ARRAYS, copy_of
from samestep.engine.collectives import Sum, gather, ranks
from samestep.engine.plain_values import NotPlain, from_plain, to_plain

Path = tuple[Any, ...]  # a holder's key and an attribute's name, and for a value within a dict its key there
Position = tuple[int, int]  # a step or a batch, and a micro-batch's number in the cut


class Collected:
    """After `share`, every rank holds what one process would.

    That covers lists and arrays that grow at their end, sums, and the latest value that was assigned.
    """

    def __init__(self, exact: bool = False) -> None:
        """`exact` is for the fixed order."""
        self.exact = exact
        self.holders: dict[str, object] = {}
        self.habits: dict[str, Habits] = {}
        self._forget()

    def add(self, key: str, holder: object) -> None:
        self.holders[key], self.habits[key] = holder, Habits(holder)

    def has_sums(self, device: torch.device) -> bool:
        """On every rank at once: whether any has added to a sum since the last `share`."""
        own = any(kind == "sum" for kind, *_ in self.added)
        return bool(Sum(torch.tensor([float(own)], device=device)).numbers()[0])

    @contextlib.contextmanager
    def micro_batch(self, position: Position, real: bool, training: bool) -> Iterator[None]:
        """What a filler does is undone."""
        if self.exact:
            self._rewind_sums(training)
        before = self._values()
        lengths = {path: len(value) for path, value in before.items() if type(value) is list}
        counts = {path: copy_of(value) for path, value in before.items() if self._is_sum(path, value)}
        with contextlib.ExitStack() as stack:
            for habits in self.habits.values():
                stack.enter_context(habits.observing(training))
            yield
        self._count_first_changes()
        for path, value in reversed(self._values().items()):  # What a dict holds comes before the dict.
            old, habits = before.get(path), self.habits[path[0]]
            if value is not old:
                habits.variable.add(path[1])
            if path not in counts and self._is_sum(path, old):  # This micro-batch has shown it to be one.
                counts[path] = habits.earlier.get(id(old), old)
            elif real and value is not old and not self._is_sum(path, value):
                self._keep_first_change(path, position, old, value)
            if not real:
                if type(old) is list:
                    del old[lengths[path] :]
                if path not in before and len(path) == 3:
                    del vars(self.holders[path[0]])[path[1]][path[2]]
                elif path in counts or value is not old:
                    self._set(path, counts.get(path, old))
            elif type(value) is list:
                length = lengths.get(path, 0) if value is old or _extends(value, old) else 0
                if len(value) > length:
                    self._note("grown", path, length, position, value[length:])
            elif self._is_sum(path, value):
                change = copy_of(value) - counts.get(path, 0)
                changed = path not in counts or (change.any() if isinstance(change, ARRAYS) else change)
                if changed and (ranks() > 1 or self.exact):
                    self._note("sum", path, counts.get(path, 0), position, change)
            elif value is not old and path[1] in habits.recursive:
                if _extends(value, old):
                    self._note("grown", path, len(old), position, copy_of(value[len(old) :]))  # type: ignore[arg-type]
            elif value is not old and len(path) == 2:
                self.assigned[path] = max(position, self.assigned.get(path, (position,))[0]), value

    def share(self, device: torch.device) -> None:
        """On every rank at once."""
        self._share_habits()
        now, alone = self._values(), ranks() == 1
        # What the module has emptied or replaced meanwhile is not meant for the epoch's end.
        added = {
            (kind, *path): (self.starts[kind, *path], parts)
            for (kind, *path), parts in self.added.items()
            if kind == "sum"
            or _length(now.get(tuple(path))) == self.starts[kind, *path] + sum(len(p) for _, p in parts)
        }
        assigned: dict[Path, Any] = {}
        for path, (position, value) in self.assigned.items():
            if not alone and now.get(path) is value and self._is_only_assigned(path):
                with contextlib.suppress(NotPlain):
                    assigned[path] = position, to_plain(value)
        self._forget()
        everyone = gather((added if alone else _moved(added, "cpu"), assigned))
        for path, found in _by_path([theirs for _, theirs in everyone]).items():
            self._set(path, from_plain(max(found, key=itemgetter(0))[1], device))
        for key, found in _by_path([theirs if alone else _moved(theirs, device) for theirs, _ in everyone]).items():
            parts = [part for _, part in sorted((part for _, parts in found for part in parts), key=itemgetter(0))]
            if key[0] == "sum":
                self._set(key[1:], sum(parts, found[0][0]))
            else:
                self._set(key[1:], _joined(now.get(key[1:]), min(start for start, _ in found), parts))

    def _share_habits(self) -> None:
        """One rank may have seen what another's few micro-batches did not show."""
        for theirs in gather({key: (habits.sums, habits.recursive) for key, habits in self.habits.items()}):
            for key, (sums, recursive) in theirs.items():
                self.habits[key].sums |= sums
                self.habits[key].recursive |= recursive
        self._count_first_changes()

    def _keep_first_change(self, path: Path, position: Position, old: Any, value: Any) -> None:
        """No tracer sees the first addition to a missing key or to None, nor that of an integer to a float."""
        may_be_sum = isinstance(value, (Number, *ARRAYS)) and (old is None or isinstance(old, Number))
        if may_be_sum and path not in self.first_changes:
            self.first_changes[path] = position, old or 0, copy_of(value)

    def _count_first_changes(self) -> None:
        """Of the attributes that have since turned out to be sums."""
        for path, (position, old, value) in list(self.first_changes.items()):
            if self._is_sum(path, value):
                del self.first_changes[path]
                if ranks() > 1 or self.exact:
                    self._note("sum", path, old, position, value - old)

    def _is_only_assigned(self, path: Path) -> bool:
        habits = self.habits[path[0]]
        return path[1] not in habits.sums and path[1] not in habits.recursive

    def _rewind_sums(self, training: bool) -> None:
        """A micro-batch finds each sum as it was last shared, so its part is rounded alike on any rank.

        In evaluation, an integer counts on. It is exact anyway, and nothing that is trained depends on it.
        """
        for (kind, *path), start in self.starts.items():
            if kind == "sum" and (training or not _is_integer(self.added[kind, *path][-1][1])):
                self._set(tuple(path), copy_of(start))

    def _is_sum(self, path: Path, value: Any) -> bool:
        return path[1] in self.habits[path[0]].sums and isinstance(value, (Number, *ARRAYS))

    def _note(self, kind: str, path: Path, start: Any, position: Position, part: Any) -> None:
        self.starts.setdefault((kind, *path), start)
        self.added[kind, *path].append((position, part))

    def _forget(self) -> None:
        self.starts: dict[Path, Any] = {}  # a length, or a sum's value, before the first addition
        self.added: dict[Path, list[tuple[Position, Any]]] = defaultdict(list)
        self.assigned: dict[Path, tuple[Any, Any]] = {}
        self.first_changes: dict[Path, tuple[Position, Any, Any]] = {}  # the values before and after

    def _values(self) -> dict[Path, Any]:
        found: dict[Path, Any] = {}
        for key, holder in self.holders.items():
            for name, value in own_attributes(holder):
                found[key, name] = value
                if self.habits[key].has_items(name, value):
                    found |= {(key, name, inner): member for inner, member in value.items()}
        return found

    def _set(self, path: Path, value: Any) -> None:
        values = vars(self.holders[path[0]])
        if len(path) == 2:
            values[path[1]] = value
        elif isinstance(values.get(path[1]), dict):
            values[path[1]][path[2]] = value


def _is_integer(value: Any) -> bool:
    return not value.is_floating_point() if torch.is_tensor(value) else np.asarray(value).dtype.kind in "biu"


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list) or (isinstance(value, ARRAYS) and value.ndim) else -1


def _extends(new: Any, old: Any) -> bool:
    """Whether `new` begins with `old`, as after `old + [...]` or `torch.cat([old, ...])`."""
    if not 0 <= _length(old) <= _length(new):
        return False
    if isinstance(new, list) or isinstance(old, list) or not len(old):
        return all(first is second for first, second in zip(new, old, strict=False))
    return len(new) > len(old) and new[: len(old)].shape == old.shape and bool((new[: len(old)] == old).all())


def _joined(own: Any, start: int, parts: list[Any]) -> Any:
    if isinstance(parts[0], list):
        own = own if isinstance(own, list) else []
        own[start:] = [item for part in parts for item in part]
        return own
    parts = [own[:start], *parts] if start else parts
    return torch.cat(parts) if torch.is_tensor(parts[0]) else np.concatenate(parts)


def _by_path(tables: list[dict[Path, Any]]) -> dict[Path, list[Any]]:
    return {path: [table[path] for table in tables if path in table] for table in tables for path in table}


def _moved(value: Any, device: torch.device | str) -> Any:
    """To the CPU for the journey, and back. A tensor that was on the CPU stays there."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if device != "cpu":
            return tensor.to(device) if getattr(tensor, "was_on_device", False) else tensor
        copy: Any = tensor.detach().to("cpu", copy=True)  # A view would be pickled with all that it is a view of.
        copy.was_on_device = not tensor.is_cpu
        return copy

    return apply_to_collection(value, torch.Tensor, move, allow_frozen=True)
