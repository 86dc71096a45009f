"""What a module's steps collect for the end of the epoch, in its attributes, brought together from all ranks."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Number
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep import torch_private
from samestep.adapter.attributes import Habits, own_attributes
from samestep.adapter.early_gather import EarlyGather
from samestep.adapter.tracing import ARRAYS, copy_of, is_zero
from samestep.checkpoint.plain_values import NotPlain, from_plain, to_plain
from samestep.collectives import gather, gather_tensors, ranks
from samestep.engine.guard import Skip, is_skipped
from samestep.engine.snapshots import LARGEST_COPY, Snapshot, put_back_entries

Path = tuple[Any, ...]  # a holder's key and an attribute's name, and for a value within a dict its key there
Position = tuple[int, int]  # a step or a batch, and a micro-batch's number in the cut


@dataclass
class _Before:
    """An attribute as a micro-batch found it."""

    value: Any = None
    length: int = 0  # of a list
    total: Any = None  # a copy of it, if it is a sum
    version: int = 0  # of a sum that is a tensor
    existed: bool = True


class _Additions(NamedTuple):
    """What this rank's micro-batches have added to one attribute since the last `share`."""

    start: Any  # a length, or a sum's value
    parts: list[tuple[Position, Any]]


class Collected:
    """After `share`, every rank holds what one process would.

    That covers lists and arrays that grow at their end, sums, and the latest value that was assigned.
    """

    sums: dict[Path, _Additions]
    grown: dict[Path, _Additions]
    assigned: dict[Path, tuple[Position, Any]]
    first_changes: dict[Path, tuple[Position, Any, Any]]  # the values before and after

    def __init__(self) -> None:
        self.exact = False  # True in the fixed order: sums are then added up by micro-batch, on one rank too.
        self.habits: dict[str, Habits] = {}
        self._forget()

    def add(self, key: str, holder: object) -> None:
        self.habits[key] = Habits(holder)

    def send_sums(self, exchange: EarlyGather) -> None:
        """In the fixed order, on every rank at once, after the last forward pass of a step."""
        if self.exact and ranks() > 1:
            exchange.start((self.sums, self._habits()))

    def receive_sums(self, exchange: EarlyGather) -> None:
        """At the end of that step, so that the next one reads the same sums on every rank."""
        if not self.exact:
            return
        everyone = exchange.finish() if ranks() > 1 else [(self.sums, self._habits())]
        all_sums, all_habits = zip(*everyone, strict=True)
        if any(all_sums) and any(habits != all_habits[0] for habits in all_habits):
            self.share(exchange.device)
        else:
            self._add_up(_by_path(all_sums))
            self.sums.clear()

    @contextlib.contextmanager
    def micro_batch(self, position: Position, real: bool, training: bool) -> Iterator[None]:
        """What a filler does is undone."""
        if self.exact:
            self._rewind_sums(training)
        found = {path: self._before(path, value) for path, value in self._values().items()}
        with contextlib.ExitStack() as stack:
            for habits in self.habits.values():
                stack.enter_context(habits.observing(training))
            yield
        self._count_first_changes()
        for path, value in reversed(self._values().items()):  # What a dict holds comes before the dict.
            before, habits = found.get(path) or _Before(existed=False), self.habits[path[0]]
            if value is not before.value:
                habits.variable.add(path[1])
            if before.total is None and self._is_sum(path, before.value):  # This micro-batch has shown it to be one.
                before.total = habits.earlier.get(id(before.value), before.value)
            elif real and value is not before.value and not self._is_sum(path, value):
                self._keep_first_change(path, position, before.value, value)
            if real:
                self._record(path, position, before, value)
            else:
                self._undo(path, before, value)

    def begin_step(self) -> None:
        self.at_step_start = {
            key: {name: Snapshot(value, LARGEST_COPY) for name, value in own_attributes(habits.holder)}
            for key, habits in self.habits.items()
        }
        self.notes_at_step_start = (
            {path: (added, len(added.parts)) for path, added in self.sums.items()},
            {path: (added, len(added.parts)) for path, added in self.grown.items()},
            dict(self.assigned),
            dict(self.first_changes),
        )

    def take_back_if(self, skip: Skip) -> None:
        """What the step and its hooks have done to the attributes, and what is noted of that for `share`."""
        for key, habits in self.habits.items():
            names = [name for name, _ in own_attributes(habits.holder)]
            put_back_entries(vars(habits.holder), self.at_step_start[key], names, skip)
        has_notes = any((self.sums, self.grown, self.assigned, self.first_changes, *self.notes_at_step_start))
        if has_notes and is_skipped(skip):
            sums, grown, self.assigned, self.first_changes = self.notes_at_step_start
            self.sums = {path: added._replace(parts=added.parts[:count]) for path, (added, count) in sums.items()}
            self.grown = {path: added._replace(parts=added.parts[:count]) for path, (added, count) in grown.items()}

    def share(self, device: torch.device) -> None:
        """On every rank at once."""
        self._share_habits()
        now = self._values()
        # What the module has emptied or replaced meanwhile is not meant for the epoch's end.
        grown = {
            path: added
            for path, added in self.grown.items()
            if _length(now.get(path)) == added.start + sum(len(part) for _, part in added.parts)
        }
        own = self.sums, grown, self._latest_assigned(now)
        self._forget()
        all_sums, all_grown, all_assigned = map(_by_path, zip(*gather_tensors(own, device), strict=True))
        for path, assignments in all_assigned.items():
            _, latest = max(assignments, key=itemgetter(0))
            self._set(path, from_plain(latest, device))
        self._add_up(all_sums)
        for path, additions in all_grown.items():
            start = min(added.start for added in additions)
            self._set(path, _joined(now.get(path), start, _in_order(additions)))

    def _add_up(self, all_sums: dict[Path, list[_Additions]]) -> None:
        for path, additions in all_sums.items():
            self._set(path, sum(_in_order(additions), additions[0].start))

    def _before(self, path: Path, value: Any) -> _Before:
        if self._is_sum(path, value):
            version = torch_private.version(value) if torch.is_tensor(value) else 0
            return _Before(value, total=copy_of(value), version=version)
        if type(value) is list:
            return _Before(value, length=len(value))
        return _Before(value)

    def _record(self, path: Path, position: Position, before: _Before, value: Any) -> None:
        old = before.value
        if type(value) is list:
            length = before.length if value is old or _extends(value, old) else 0
            if len(value) > length:
                self._add_items(path, position, length, value[length:])
        elif self._is_sum(path, value):
            start = 0 if before.total is None else before.total
            change = copy_of(value) - start
            if before.total is None or _was_added_to(before, value, change):
                self._add_term(path, position, start, change)
        elif value is not old and path[1] in self.habits[path[0]].recursive:
            if _extends(value, old):
                self._add_items(path, position, len(old), copy_of(value[len(old) :]))
        elif value is not old and len(path) == 2 and ranks() > 1:
            latest, _ = self.assigned.get(path, (position, None))
            self.assigned[path] = max(position, latest), value

    def _undo(self, path: Path, before: _Before, value: Any) -> None:
        if type(before.value) is list:
            del before.value[before.length :]
        if not before.existed and len(path) == 3:
            key, name, inner = path
            del vars(self.habits[key].holder)[name][inner]
        elif before.total is not None:
            self._set(path, before.total)
        elif value is not before.value:
            self._set(path, before.value)

    def _add_items(self, path: Path, position: Position, length: int, items: Any) -> None:
        self.grown.setdefault(path, _Additions(length, [])).parts.append((position, items))

    def _add_term(self, path: Path, position: Position, start: Any, term: Any) -> None:
        if ranks() > 1 or self.exact:
            self.sums.setdefault(path, _Additions(start, [])).parts.append((position, term))

    def _latest_assigned(self, now: dict[Path, Any]) -> dict[Path, tuple[Position, Any]]:
        """Those that still hold the value, and that have not since turned out to depend on their earlier one."""
        assigned = {}
        for path, (position, value) in self.assigned.items():
            habits = self.habits[path[0]]
            if now.get(path) is value and path[1] not in habits.sums | habits.recursive:
                with contextlib.suppress(NotPlain):
                    assigned[path] = position, to_plain(value)
        return assigned

    def _habits(self) -> dict[str, tuple[set[str], set[str]]]:
        return {key: (habits.sums, habits.recursive) for key, habits in self.habits.items()}

    def _share_habits(self) -> None:
        """One rank may have seen what another's few micro-batches did not show."""
        for theirs in gather(self._habits()):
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
                self._add_term(path, position, old, value - old)

    def _rewind_sums(self, training: bool) -> None:
        """A micro-batch finds each sum as it was last shared, so its part is rounded alike on any rank.

        In evaluation, an integer counts on. It is exact anyway, and nothing that is trained depends on it.
        """
        for path, added in self.sums.items():
            _, term = added.parts[-1]
            if training or not _is_integer(term):
                self._set(path, copy_of(added.start))

    def _is_sum(self, path: Path, value: Any) -> bool:
        return path[1] in self.habits[path[0]].sums and isinstance(value, (Number, *ARRAYS))

    def _forget(self) -> None:
        self.sums, self.grown, self.assigned, self.first_changes = {}, {}, {}, {}

    def _values(self) -> dict[Path, Any]:
        found: dict[Path, Any] = {}
        for key, habits in self.habits.items():
            for name, value in habits.attributes():
                found[key, name] = value
                if habits.has_items(name, value):
                    found |= {(key, name, inner): member for inner, member in value.items()}
        return found

    def _set(self, path: Path, value: Any) -> None:
        values = vars(self.habits[path[0]].holder)
        if len(path) == 2:
            values[path[1]] = value
        elif isinstance(values.get(path[1]), dict):
            values[path[1]][path[2]] = value


def _in_order(additions: list[_Additions]) -> list[Any]:
    """The parts of all ranks, as one process would have added them."""
    parts = [part for added in additions for part in added.parts]
    return [part for _, part in sorted(parts, key=itemgetter(0))]


def _was_added_to(before: _Before, value: Any, change: Any) -> bool:
    """On a GPU, the host would have to wait to see the change. Under inference mode, a tensor may keep no version."""
    if torch.is_tensor(value) and not value.is_cpu and not torch.is_inference_mode_enabled():
        return value is not before.value or torch_private.version(value) != before.version
    return not is_zero(change)


def _is_integer(value: Any) -> bool:
    if torch.is_tensor(value):
        return not value.is_floating_point()
    return np.asarray(value).dtype.kind in "biu"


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


def _by_path(tables: Sequence[dict[Path, Any]]) -> dict[Path, list[Any]]:
    return {path: [table[path] for table in tables if path in table] for table in tables for path in table}
