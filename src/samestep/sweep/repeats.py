"""Which of a sweep's jobs repeat one experiment, on other folds or with other seeds."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from samestep.config.schema import Config, rule_of
from samestep.settings import FREE

FOLD, SEED = "data.fold", "seed"


class Member(NamedTuple):
    """One job."""

    folder: Path
    status: str
    typed: dict[str, str]  # its command line's values
    swept: list[str]  # the keys among those
    config: Config | None  # None for a job of an earlier command that did not finish
    scores: dict[str, Any]

    @property
    def fold(self) -> str:
        return self._value(FOLD)

    @property
    def seed(self) -> str:
        return self._value(SEED)

    @property
    def folds(self) -> int | None:
        """None unless samestep made them."""
        return self.config.data.folds if self.config else None

    def _value(self, key: str) -> str:
        value = self.config.flat().get(key) if self.config else self.typed.get(key)
        return "" if value is None else str(value)


@dataclass
class Repeats:
    """The jobs that differ in nothing but their fold and their seed."""

    settings: dict[str, str]  # of the other keys that differ within the sweep
    members: dict[tuple[str, str], Member] = field(default_factory=dict)  # by fold and seed
    notes: list[str] = field(default_factory=list)

    @property
    def finished(self) -> list[Member]:
        return [member for member in self.members.values() if member.status == "finished"]

    @property
    def folds(self) -> int | None:
        return next((member.folds for member in self.members.values() if member.folds), None)

    def note(self, words: str) -> None:
        if words not in self.notes:
            self.notes.append(words)

    def add(self, member: Member) -> None:
        place = member.fold, member.seed
        if place in self.members and self.members[place].status == "finished":
            self.note(f"job {member.folder.name} repeats job {self.members[place].folder.name} and is left out")
        else:
            self.members[place] = member

    def gaps(self) -> Iterator[str]:
        """The folds and seeds that have no result, and why."""
        folds, seeds = (list(dict.fromkeys(values)) for values in zip(*self.members, strict=True))
        absent: dict[str, list[str]] = {}
        for fold, seed in product(map(str, range(self.folds)) if self.folds else folds, seeds):
            member = self.members.get((fold, seed))
            names = [f"fold {fold}"] if fold else []
            if len(seeds) > 1 or not fold:
                names.append(f"seed {seed}")
            absent.setdefault(member.status if member else "not in the sweep", []).append(" with ".join(names))
        for status, names in absent.items():
            if status != "finished":
                yield f"left out of the mean: {', '.join(names)} ({status})"


def find_repeats(members: list[Member]) -> list[Repeats]:
    """Empty unless the jobs differ in their fold or their seed.

    Jobs of several commands can differ in keys that none of them swept. Those set them apart too, unless they alter
    no result.
    """
    swept = [key for member in members for key in member.swept]
    typed = [key for member in members for key in member.typed if rule_of(key) != FREE]
    keys = [key for key in dict.fromkeys(swept + typed) if len({member.typed.get(key) for member in members}) > 1]
    if FOLD not in keys and SEED not in keys:
        return []
    found: dict[tuple[str, ...], Repeats] = {}
    for member in members:
        settings = {key: member.typed.get(key, "") for key in keys if key not in (FOLD, SEED)}
        found.setdefault(tuple(settings.values()), Repeats(settings)).add(member)
    for repeats in found.values():
        repeats.notes += repeats.gaps()
    return list(found.values())
