"""A queue that the step fills in its own body, where there is no method to call again with the whole batch.

It is known by what a micro-batch has done to it: all is as before, but for one new entry for each sample. Those lie at
a pointer that has moved on by as many, or at one end, with the older ones shifted.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from samestep.observers.kept import Kept, restore


class Entries(NamedTuple):
    """Those that one micro-batch has put into one queue."""

    axis: int
    pointer: str | None  # its path
    in_front: bool  # without a pointer
    rows: torch.Tensor  # with `axis` first


def find_entries(before: Mapping[str, Kept], samples: int) -> dict[str, Entries]:
    """By the queue's path, after a micro-batch of that many samples."""
    pointers = {path: kept for path, kept in before.items() if _is_integer(kept.value)}
    found = {}
    for path, kept in before.items():
        old, new = kept.content, kept.place.value
        if not (torch.is_tensor(old) and torch.is_tensor(new)) or isinstance(new, nn.Parameter) or path in pointers:
            continue
        for axis in range(min(old.ndim, 2) if old.shape == new.shape else 0):
            pair = old.movedim(axis, 0), new.detach().movedim(axis, 0)
            if len(pair[0]) > samples and (entries := _entries_in(*pair, samples, axis, pointers)):
                found[path] = entries
                break
    return found


def _entries_in(
    old: torch.Tensor, new: torch.Tensor, count: int, axis: int, pointers: Mapping[str, Kept]
) -> Entries | None:
    for path, kept in pointers.items():
        start = _first_value(kept)
        if (int(kept.place.value) - start) % len(old) == count:
            turned_old, turned_new = old.roll(-start, 0), new.roll(-start, 0)
            if turned_new[count:].equal(turned_old[count:]):
                return Entries(axis, path, False, turned_new[:count].clone())
    if new[count:].equal(old[:-count]):
        return Entries(axis, None, True, new[:count].clone())
    if new[:-count].equal(old[count:]):
        return Entries(axis, None, False, new[-count:].clone())
    return None


def fill(before: Mapping[str, Kept], entries: list[dict[str, Entries]], paths: set[str]) -> set[str]:
    """Those of `paths` that are queues get the entries of all micro-batches. Returns them, with their pointers."""
    filled = set()
    for path in sorted(paths):
        parts = [each[path] for each in entries if path in each]
        if not parts or len(parts) < len(entries) or len({part[:3] for part in parts}) > 1:
            continue
        axis, pointer, in_front, _ = parts[0]
        old, rows = before[path].content.movedim(axis, 0), torch.cat([part.rows for part in parts])
        if pointer and len(rows) > len(old):
            continue
        if pointer:
            start = _first_value(before[pointer])
            new = torch.cat([rows, old.roll(-start, 0)[len(rows) :]]).roll(start, 0)
            _move(before[pointer], (start + len(rows)) % len(old))
            filled.add(pointer)
        elif in_front:
            new = torch.cat([rows, old])[: len(old)]
        else:
            new = torch.cat([old, rows])[-len(old) :]
        before[path].put_back()
        before[path].value.data.copy_(new.movedim(0, axis))
        filled.add(path)
    return filled


def _is_integer(value: Any) -> bool:
    if torch.is_tensor(value):
        return value.numel() == 1 and value.dtype in (torch.int32, torch.int64)
    return type(value) is int


def _first_value(pointer: Kept) -> int:
    return int(pointer.value if pointer.content is None else pointer.content)


def _move(pointer: Kept, place: int) -> None:
    pointer.put_back()
    if pointer.content is None:
        restore(pointer.place, place, torch.device("cpu"))
    else:
        pointer.value.data.fill_(place)
