"""Choosing the held-out samples, such that equal samples and groups stay on one side, and no trained one is held."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from samestep.data.folds import hold_out_groups, take_fold
from samestep.data.identity import Keys
from samestep.data.samples import Samples
from samestep.data.seen import Seen
from samestep.data.subsets import Subset, hold_out
from samestep.errors import UserError


class Division(NamedTuple):
    """The keys of `data` that choose the held-out samples."""

    val_fraction: float
    split_seed: int
    folds: int | None
    fold: int | None
    group_column: str | None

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


def choose(samples: Samples, keys: Keys, units: np.ndarray, division: Division, seen: Seen) -> np.ndarray:
    """Whether each sample is held out. That may be none, if the weights have been trained on the data."""
    trained = in_units_of(keys.among(seen.trained), units)
    if division._asdict() == seen.division:  # Only new samples have a side to choose.
        held = in_units_of(keys.among(seen.held), units)
        if not (held | trained).all():
            held |= draw(samples, units, division)
        return held & ~trained
    if division.folds or not trained.any():
        return draw(samples, units, division) & ~trained
    held, free = ~trained, np.flatnonzero(~trained)
    names, free_units = np.unique(units[free], return_inverse=True)
    wanted = division.val_fraction * len(samples)
    classes = 1 if samples.classes is None else len(np.unique(samples.classes[free]))
    if len(free) > wanted + 1 and len(names) > classes:
        held[free] = draw(Subset(samples, free), free_units, division._replace(val_fraction=wanted / len(free)))
    return held


def draw(samples: Samples, units: np.ndarray, division: Division) -> np.ndarray:
    """Whether each sample is held out, for weights that have seen none."""
    fraction, seed, folds, fold, group_column = division
    if group_column is not None:
        if folds:
            _, val = take_fold(samples, folds, fold or 0, seed, units)
        else:
            _, val = hold_out_groups(samples, fraction, seed, units)
        return np.isin(units, units[val.indices], kind="table")
    firsts = np.flatnonzero(np.diff(np.maximum.accumulate(units), prepend=-1))
    if len(firsts) == 1 < len(samples):
        raise UserError(f"all {len(samples):,} samples are equal, so none can be held out. Add a validation split.")
    distinct, held = Subset(samples, firsts), np.zeros(len(firsts), bool)  # Copies follow their first.
    if folds:
        held[take_fold(distinct, folds, fold or 0, seed, None)[1].indices] = True
        return held[units]
    held[hold_out(distinct, fraction, seed)[1].indices] = True
    sizes = np.bincount(units)
    held &= sizes <= max(fraction * len(samples), 2 * sizes.min())  # One sample's copies must not fill the hold-out.
    if not held.any():
        held[sizes.argmin()] = True
    return held[units]
