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
        places = self._places()
        self.first = self._hashes(places)
        self.missing = {path: value for path, value in saved.items() if self.first.get(path, value) != value}
        self.instead = {path: places[path].value for path in self.missing}
        self.generators: list[str] = []  # those that were lost
        self.needed: set[str] = set()  # what was lost, and is used outside the micro-batches

    def changed(self) -> dict[str, str]:
        """Since training started, and not by micro-batches, whose changes the watch judges."""
        now = self._hashes(self.first.keys() - self.watch.suspects)
        return {path: value for path, value in sorted(now.items()) if value != self.first[path]} | self.missing

    def before_first_step(self) -> None:
        """By now the hooks have set anew what they derive from the step or the epoch."""
        places = self._places()
        for path, value in self.instead.items():
            if path not in places or places[path].value is not value:
                del self.missing[path]
            elif _steers_optimizer(places[path]):
                self.needed.add(path)
            elif isinstance(value, GENERATORS):
                self.generators.append(path)
            else:
                self.watch.lost.add(path)

    def after_first_step(self) -> None:
        """A generator that only validation draws from does no harm."""
        for path, value in self._hashes(self.generators).items():
            if value != self.first[path]:
                self.needed.add(path)

    def lost(self) -> list[str]:
        """Of what training depends on."""
        return sorted(self.needed | (self.watch.lost & self.watch.read))

    def _places(self) -> dict[str, Place]:
        places = find_places(self.watch.roots).items()
        return {path: place for path, place in places if place.kind is not Kind.SAVED and not path.startswith(RESTORED)}

    def _hashes(self, paths: Iterable[str]) -> dict[str, str]:
        if not paths:
            return {}
        places = self._places()
        values = {path: places[path].value for path in paths if path in places}
        numbers = {path: value for path, value in values.items() if isinstance(value, int | float)}
        return {path: digest(repr(content))[:12] for path, content in (numbers | contents_of(values)).items()}


def _steers_optimizer(place: Place) -> bool:
    """As a scheduler does, or an object of the user's that holds the optimizer."""
    neighbours: Any = place.table.values() if place.kind is Kind.IN_OBJECT and isinstance(place.table, dict) else ()
    return isinstance(place.value, LRScheduler) or any(isinstance(each, torch.optim.Optimizer) for each in neighbours)
