"""What a module's steps collect for the end of the epoch, in lists and counters, brought together from all ranks."""

import contextlib
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from lightning_utilities import apply_to_collection

from samestep.adapter.attributes import own_attributes
from samestep.adapter.refusals import LIGHTNING
from samestep.engine.collectives import gather, ranks
from samestep.engine.plain_values import NotPlain, from_plain, to_plain

Path = tuple[Any, ...]  # a holder's key and an attribute's name, and for a list within a dict its key there
Position = tuple[int, int]  # a step or a batch, and a micro-batch's number in the cut
MOST_KEYS = 100  # A larger dict is a table, such as a vocabulary.


class Collected:
    """After `share`, every rank holds what one process would.

    That covers `self.outputs.append(...)`, `self.total += ...` and `self.example = ...`.
    """

    def __init__(self) -> None:
        self.holders: dict[str, object] = {}
        self.counters: set[Path] = set()
        self.recursive: set[Path] = set()  # computed from their own earlier value in some other way
        self._forget()

    def add(self, key: str, holder: object) -> None:
        """Only the source can tell a sum from a latest value."""
        self.holders[key], source = holder, _source_of(type(holder))
        sums = re.findall(r"\bself\.(\w+) *(?:\+=|= *self\.\1 *\+)", source)
        self.counters |= {(key, name) for name in sums}
        others = re.findall(r"\bself\.(\w+) *(?:[-*/|&]=|=(?!=).*\bself\.\1\b)", source)
        self.recursive |= {(key, name) for name in others}

    @contextlib.contextmanager
    def micro_batch(self, position: Position, real: bool) -> Iterator[None]:
        """What a filler does is undone."""
        before = self._attributes()
        lengths = {path: (items, len(items)) for path, items in _lists(before).items()}
        counts = {path: _copy(before[path]) for path in self.counters if hasattr(before.get(path), "__sub__")}
        yield
        after = self._attributes()
        for path, items in _lists(after).items():
            same, length = lengths.get(path, (None, 0))
            length = length if items is same else 0
            if not real:
                del items[length:]
            elif len(items) > length:
                self._note(path, length, (position, items[length:]))
        for path, value in after.items():
            if path in counts and not real:
                setattr(self.holders[path[0]], path[1], counts[path])
            elif path in counts:
                if ranks() > 1 and not _same(value, counts[path]):
                    self._note(path, counts[path], (position, _copy(value) - counts[path]))
            elif value is not before.get(path) and not real:
                setattr(self.holders[path[0]], path[1], before.get(path))
            elif value is not before.get(path) and type(value) is not list and path not in self.recursive:
                self.assigned[path] = max(position, self.assigned.get(path, (position,))[0]), value

    def share(self, device: torch.device) -> None:
        """On every rank at once."""
        now = self._attributes()
        lists = _lists(now)
        # What the module has emptied or replaced meanwhile is not meant for the epoch's end.
        added = {
            path: (self.starts[path], parts)
            for path, parts in self.added.items()
            if path not in lists or len(lists[path]) == self.starts[path] + sum(len(items) for _, items in parts)
        }
        assigned: dict[Path, Any] = {}
        for path, (position, value) in self.assigned.items():
            with contextlib.suppress(NotPlain):
                assigned |= {path: (position, to_plain(value))} if ranks() > 1 and now.get(path) is value else {}
        self._forget()
        everyone = gather((_moved(added, "cpu") if ranks() > 1 else added, assigned))
        for path, found in _by_path([theirs for _, theirs in everyone]).items():
            setattr(self.holders[path[0]], path[1], from_plain(max(found, key=itemgetter(0))[1], device))
        for path, found in _by_path([theirs for theirs, _ in everyone]).items():
            parts = [part for _, part in sorted((part for _, parts in found for part in parts), key=itemgetter(0))]
            holder, parts = self.holders[path[0]], _moved(parts, device) if ranks() > 1 else parts
            if isinstance(parts[0], list):
                owner, name = (vars(holder), path[1]) if len(path) == 2 else (getattr(holder, path[1]), path[2])
                owner.setdefault(name, [])[min(start for start, _ in found) :] = chain.from_iterable(parts)
            else:
                setattr(holder, path[1], sum(parts, _moved(found[0][0], device)))

    def _note(self, path: Path, start: Any, part: tuple[Position, Any]) -> None:
        self.starts.setdefault(path, start)
        self.added[path].append(part)

    def _forget(self) -> None:
        self.starts: dict[Path, Any] = {}  # a list's length, or a counter's value, before the first addition
        self.added: dict[Path, list[tuple[Position, Any]]] = defaultdict(list)
        self.assigned: dict[Path, tuple[Any, Any]] = {}

    def _attributes(self) -> dict[Path, Any]:
        return {(key, name): value for key, holder in self.holders.items() for name, value in own_attributes(holder)}


def _lists(attributes: dict[Path, Any]) -> dict[Path, list[Any]]:
    found: dict[Path, list[Any]] = {}
    for path, value in attributes.items():
        if type(value) is list:
            found[path] = value
        elif isinstance(value, dict) and len(value) <= MOST_KEYS:
            found |= {(*path, inner): items for inner, items in value.items() if type(items) is list}
    return found


def _by_path(tables: list[dict[Path, Any]]) -> dict[Path, list[Any]]:
    return {path: [table[path] for table in tables if path in table] for table in tables for path in table}


def _source_of(kind: type) -> str:
    texts = []
    for base in kind.__mro__:
        if not base.__module__.startswith((*LIGHTNING, "torch.", "builtins")):
            with contextlib.suppress(OSError, TypeError):  # It has no source file.
                texts.append(inspect.getsource(base))
    return "\n".join(texts)


def _copy(count: Any) -> Any:
    return (count.detach() if torch.is_tensor(count) else count) + 0


def _same(first: Any, second: Any) -> bool:
    equal = first == second
    return bool(equal.all() if hasattr(equal, "all") else equal)


def _moved(value: Any, device: torch.device | str) -> Any:
    """A tensor that was on the CPU stays there."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if device != "cpu":
            return tensor.to(device) if getattr(tensor, "was_on_device", False) else tensor
        copy: Any = tensor.detach().to("cpu", copy=True)  # A view would be pickled with all that it is a view of.
        copy.was_on_device = not tensor.is_cpu
        return copy

    return apply_to_collection(value, torch.Tensor, move, allow_frozen=True)
