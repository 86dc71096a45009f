"""Choosing the hold-out or a fold: class by class, and with equal samples and groups on one side."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from samestep.data.identity import Keys, Seen
from samestep.errors import UserError
from samestep.seeds import generator

MOST_REVISITS = 50_000  # of groups. Where there are that many, the first deal is as even as matters
SCALE = 2**32  # Costs are whole numbers, so that every machine makes the same choices.


def deal_share(classes: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Whether each sample is held out. Every class keeps a training sample."""
    order = _shuffled_by_class(classes, seed, "hold out")
    held = np.zeros(len(classes), bool)
    for members in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        wanted = max(1, round(fraction * len(members)))
        held[members[: min(wanted, len(members) - 1)]] = True
    return held


def deal_samples(classes: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each sample's fold. Two folds differ by at most one sample, in all and in any class."""
    dealt = np.empty(len(classes), np.int64)
    dealt[_shuffled_by_class(classes, seed, "folds")] = np.arange(len(classes)) % folds
    return dealt


def _shuffled_by_class(classes: np.ndarray, seed: int, label: str) -> np.ndarray:
    shuffled = generator(seed, label).permutation(len(classes))
    return shuffled[np.argsort(classes[shuffled], kind="stable")]


def deal_groups(classes: np.ndarray, groups: np.ndarray, shares: np.ndarray, seed: int) -> np.ndarray:
    """Each group's part, such that the parts get about their `shares` of the samples, and of each class.

    Large groups go first, each to the part where it adds least to the chi-squared distance from those shares. Then
    each in turn is taken out and placed again, until none moves. With equal shares, an empty part always costs least.
    """
    classes = np.unique(classes, return_inverse=True)[1]  # numbered from 0, without gaps
    kinds = classes.max() + 1
    sizes = np.bincount(groups)
    pairs, amounts = np.unique(groups.astype(np.int64) * kinds + classes, return_counts=True)
    edges = np.searchsorted(pairs // kinds, np.arange(len(sizes) + 1))
    # A column for each class, and a last one for all of a part's samples.
    counts = np.zeros((len(shares), kinds + 1), np.int64)
    weights = SCALE // np.append(np.bincount(classes), len(classes))
    # Sizes are blurred, or the seed would have no say among groups that all differ in size.
    order = np.argsort(-sizes * generator(seed, "groups").uniform(1, 1.4, len(sizes)), kind="stable")
    parts = np.full(len(sizes), -1)
    for _ in range(1 + MOST_REVISITS // len(sizes)):
        before = parts.copy()
        for group in order.tolist():
            own = slice(edges[group], edges[group + 1])
            columns = np.append(pairs[own] % kinds, kinds)
            added = np.append(amounts[own], sizes[group])
            if parts[group] >= 0:
                counts[parts[group], columns] -= added
            costs = (2 * counts[:, columns] + added) @ (added * weights[columns])
            parts[group] = np.argmin(costs / shares)
            counts[parts[group], columns] += added
        if np.array_equal(parts, before):
            break
    return parts


class Division(NamedTuple):
    """The keys of `data` that choose the held-out samples."""

    val_fraction: float
    split_seed: int
    folds: int | None
    fold: int | None
    group_column: str | None

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> Self:
        return cls._make(map(data.get, cls._fields))

    @property
    def share(self) -> float:
        return 1 / self.folds if self.folds else self.val_fraction


def find_units(keys: Keys, groups: np.ndarray | None) -> np.ndarray:
    """Each sample's unit, numbered from 0 in the order of their first samples. A unit stays on one side.

    It is a sample with its copies, or a group with every group that has a copy of one of its samples.
    """
    firsts = keys.first_copies()
    is_first = firsts == np.arange(len(firsts))
    if groups is None:
        return (np.cumsum(is_first) - 1)[firsts]
    links = groups[~is_first], groups[firsts[~is_first]]
    graph = coo_array((np.ones(len(links[0]), bool), links), shape=(groups.max() + 1,) * 2)
    units = connected_components(graph, directed=False)[1][groups]
    if groups.any() and not units.any():
        raise UserError(
            "every group of data.group_column shares a sample with another, so none can be held out. "
            "Remove the samples that occur in several groups."
        )
    return units


def in_units_of(chosen: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Whether each sample is in the unit of a chosen one."""
    touched = np.zeros(units.max() + 1, bool)
    touched[units[chosen]] = True
    return touched[units]


def choose(classes: np.ndarray, keys: Keys, units: np.ndarray, division: Division, seen: Seen) -> np.ndarray:
    """Whether each sample is held out. That may be none, if the weights have been trained on the data."""
    trained = in_units_of(keys.among(seen.trained), units)
    if division._asdict() == seen.division:  # Only new samples have a side to choose.
        held = in_units_of(keys.among(seen.held), units)
        if not (held | trained).all():
            held |= draw(classes, units, division)
        return held & ~trained
    if division.folds or not trained.any():
        return draw(classes, units, division) & ~trained
    held = ~trained
    free = np.flatnonzero(held)
    names, free_units = np.unique(units[free], return_inverse=True)
    wanted = division.val_fraction * len(units)
    if len(free) > wanted + 1 and len(names) > len(np.unique(classes[free])):
        held[free] = draw(classes[free], free_units, division._replace(val_fraction=wanted / len(free)))
    return held


def draw(classes: np.ndarray, units: np.ndarray, division: Division) -> np.ndarray:
    """Whether each sample is held out, for weights that have seen none."""
    if division.group_column is None:
        return _draw_samples(classes, units, division)[units]
    return _draw_groups(classes, units, division)[units]


def _draw_samples(classes: np.ndarray, units: np.ndarray, division: Division) -> np.ndarray:
    """Whether each unit is held out. Its first sample is drawn, and the copies follow."""
    firsts = np.flatnonzero(np.diff(np.maximum.accumulate(units), prepend=-1))
    if len(firsts) == 1 < len(units):
        raise UserError(f"all {len(units):,} samples are equal, so none can be held out. Add a validation split.")
    if division.folds:
        _check_folds(division.folds, len(firsts), "samples")
        return deal_samples(classes[firsts], division.folds, division.split_seed) == (division.fold or 0)
    held = deal_share(classes[firsts], division.val_fraction, division.split_seed)
    if not held.any():
        raise UserError(f"{len(firsts)} different samples are too few to hold some out. Add a validation split.")
    sizes = np.bincount(units)
    held &= sizes <= max(division.val_fraction * len(units), 2 * sizes.min())  # No sample's copies may fill it.
    if not held.any():
        held[sizes.argmin()] = True
    return held


def _draw_groups(classes: np.ndarray, groups: np.ndarray, division: Division) -> np.ndarray:
    """Whether each group is held out. Each side gets at least one."""
    if division.folds:
        _check_folds(division.folds, groups.max() + 1, "groups in data.group_column")
        return deal_groups(classes, groups, np.ones(division.folds), division.split_seed) == (division.fold or 0)
    if not groups.any():
        raise UserError("data.group_column has only one value, so no group can be held out. Choose another column.")
    shares = np.array([max(1 - division.val_fraction, 1e-9), division.val_fraction])
    held = deal_groups(classes, groups, shares, division.split_seed) == 1
    if held.all() or not held.any():
        held[np.bincount(groups).argmin()] = not held[0]
    return held


def _check_folds(folds: int, count: int, kind: str) -> None:
    if count < folds:
        raise UserError(f"data.folds={folds} is more than the {count} {kind}, so a fold would be empty. Lower it.")
