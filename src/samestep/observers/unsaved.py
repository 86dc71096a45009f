"""State that hooks have changed, and that a resume has not brought back."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from samestep.data.digests import digest
from samestep.observers.contents import contents_of
from samestep.observers.places import GENERATORS, Kind, Place, find_places
from samestep.observers.state import StateWatch

RESTORED = ("optimizer.", "schedule.")  # by Lightning, and then fitted to the config


class Unsaved:
    """A checkpoint holds a hash of each such value."""

    def __init__(self, watch: StateWatch, saved: dict[str, str]) -> None:
        """When training starts. `saved` is what `changed` gave for the checkpoint that the run continues."""
        self.watch = watch
        self.places = {
            path: place
            for path, place in find_places(watch.roots).items()
            if place.kind is not Kind.SAVED and not path.startswith(RESTORED)
        }
        self.first = self._contents(self.places)
        now = {path: _hash(self.first[path]) for path in saved if path in self.first}
        self.missing = {path: saved[path] for path in now if now[path] != saved[path]}
        self.instead = {path: self.places[path].value for path in self.missing}
        self.generators: list[str] = []  # those that were lost
        self.needed: set[str] = set()  # what was lost, and is used outside the micro-batches

    def changed(self) -> dict[str, str]:
        """Since training started, and not by micro-batches, whose changes the watch judges."""
        now = self._contents(path for path in self.first if path not in self.watch.suspects)
        return {path: _hash(content) for path, content in now.items() if content != self.first[path]} | self.missing

    def before_first_step(self) -> None:
        """By now the hooks have set anew what they derive from the step or the epoch."""
        for path, value in self.instead.items():
            if self.places[path].value is not value:
                del self.missing[path]
            elif _steers_optimizer(self.places[path]):
                self.needed.add(path)
            elif isinstance(value, GENERATORS):
                self.generators.append(path)
            else:
                self.watch.lost.add(path)

    def after_first_step(self) -> None:
        """A generator that only validation draws from does no harm."""
        for path, content in self._contents(self.generators).items():
            if content != self.first[path]:
                self.needed.add(path)

    def lost(self) -> list[str]:
        """Of what training depends on."""
        return sorted(self.needed | (self.watch.lost & self.watch.read))

    def _contents(self, paths: Iterable[str]) -> dict[str, Any]:
        values = {path: self.places[path].value for path in paths}
        numbers = {path: repr(value) for path, value in values.items() if isinstance(value, int | float)}
        return numbers | contents_of({path: value for path, value in values.items() if path not in numbers})


def _hash(content: Any) -> str:
    return digest(content)[:12]


def _steers_optimizer(place: Place) -> bool:
    """As a scheduler does, or an object of the user's that holds the optimizer."""
    if isinstance(place.value, LRScheduler):
        return True
    is_in_object = place.kind is Kind.IN_OBJECT and isinstance(place.table, dict)
    return is_in_object and any(isinstance(neighbour, torch.optim.Optimizer) for neighbour in place.table.values())
