"""What a module's steps collect for the end of the epoch, in lists and counters, brought together from all ranks."""

import contextlib
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from lightning_utilities import apply_to_collection

from samestep.adapter.attributes import own_attributes
from samestep.adapter.refusals import LIGHTNING
from samestep.engine.collectives import gather, ranks

Path = tuple[Any, ...]  # a holder's key and an attribute's name, and for a list within a dict its key there
Position = tuple[int, int]  # a step or a batch, and a micro-batch's number in the cut
MOST_KEYS = 100  # A larger dict is a table, such as a vocabulary.


class Collected:
    """After `share`, every rank holds what one process would: `self.outputs.append(...)` and `self.total += ...`."""

    def __init__(self) -> None:
        self.holders: dict[str, object] = {}
        self.counters: list[Path] = []
        self._forget()

    def add(self, key: str, holder: object) -> None:
        self.holders[key] = holder
        self.counters += [(key, name) for name in _added_to(type(holder))]

    @contextlib.contextmanager
    def micro_batch(self, position: Position, real: bool) -> Iterator[None]:
        """What a filler adds is taken out again."""
        lengths = {path: len(items) for path, items in self._lists().items()}
        counts = self._counts()
        yield
        for path, items in self._lists().items():
            before = lengths.get(path, 0)
            if not real:
                del items[before:]
            elif len(items) > before:
                self.starts.setdefault(path, before)
                self.added[path].append((position, items[before:]))
        for path, count in self._counts().items():
            if path in counts and not real:
                setattr(self.holders[path[0]], path[1], counts[path])
            elif path in counts and ranks() > 1 and not _same(count, counts[path]):
                self.starts.setdefault(path, counts[path])
                self.added[path].append((position, count - counts[path]))

    def share(self, device: torch.device) -> None:
        """On every rank at once."""
        lists = self._lists()
        # A list that the module has emptied or shortened meanwhile is not one for the epoch's end.
        mine = {
            path: (self.starts[path], parts)
            for path, parts in self.added.items()
            if path not in lists or len(lists[path]) == self.starts[path] + sum(len(items) for _, items in parts)
        }
        self._forget()
        everyone = [mine] if ranks() == 1 else _moved(gather(_moved(mine, "cpu")), device)
        for path in dict.fromkeys(path for theirs in everyone for path in theirs):
            found = [theirs[path] for theirs in everyone if path in theirs]
            parts = [part for _, part in sorted((part for _, parts in found for part in parts), key=lambda p: p[0])]
            holder, start = self.holders[path[0]], found[0][0]
            if isinstance(parts[0], list):
                owner, name = (vars(holder), path[1]) if len(path) == 2 else (getattr(holder, path[1]), path[2])
                owner.setdefault(name, [])[start:] = [item for part in parts for item in part]
            else:
                setattr(holder, path[1], sum(parts, start))

    def _forget(self) -> None:
        self.starts: dict[Path, Any] = {}  # a list's length, or a counter's value, before the first addition
        self.added: dict[Path, list[tuple[Position, Any]]] = defaultdict(list)

    def _lists(self) -> dict[Path, list[Any]]:
        found: dict[Path, list[Any]] = {}
        for key, holder in self.holders.items():
            for name, value in own_attributes(holder):
                if type(value) is list:
                    found[key, name] = value
                elif isinstance(value, dict) and len(value) <= MOST_KEYS:
                    found |= {(key, name, inner): items for inner, items in value.items() if type(items) is list}
        return found

    def _counts(self) -> dict[Path, Any]:
        values: dict[Path, Any] = {path: vars(self.holders[path[0]]).get(path[1]) for path in self.counters}
        numbers = {path: value for path, value in values.items() if hasattr(value, "__sub__")}
        return {path: (value.detach() if torch.is_tensor(value) else value) + 0 for path, value in numbers.items()}


def _added_to(kind: type) -> list[str]:
    """The attributes that its source increases with `+=`. Only there can a sum be told from a latest value."""
    names = []
    for base in kind.__mro__:
        if not base.__module__.startswith((*LIGHTNING, "torch.", "builtins")):
            with contextlib.suppress(OSError, TypeError):  # It has no source file.
                names += re.findall(r"\bself\.(\w+) *\+=", inspect.getsource(base))
    return list(dict.fromkeys(names))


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
