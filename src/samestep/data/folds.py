"""Dealing samples to folds: evenly, class by class, and each group as a whole."""

import numpy as np

from samestep.data.samples import Samples
from samestep.data.subsets import Subset
from samestep.errors import UserError
from samestep.seeds import generator

MOST_REVISITS = 50_000  # of groups. Where there are that many, the first deal is as even as matters
SCALE = 2**32  # Costs are whole numbers, so that every machine makes the same choices.


def take_fold(samples: Samples, folds: int, fold: int, seed: int, groups: np.ndarray | None) -> tuple[Subset, Subset]:
    """The other folds, for training, and this one. `groups` has each sample's, numbered from 0."""
    count, kind = (len(samples), "samples") if groups is None else (groups.max() + 1, "groups in data.group_column")
    if count < folds:
        raise UserError(f"data.folds={folds} is more than the {count} {kind}, so a fold would be empty. Lower it.")
    classes = _classes(samples)
    if groups is None:
        return _divided(samples, deal_samples(classes, folds, seed) == fold)
    return _divided(samples, deal_groups(classes, groups, np.ones(folds), seed)[groups] == fold)


def hold_out_groups(samples: Samples, fraction: float, seed: int, groups: np.ndarray) -> tuple[Subset, Subset]:
    """As `hold_out`, with whole groups. Each side gets at least one."""
    if not groups.any():
        raise UserError("data.group_column has only one value, so no group can be held out. Choose another column.")
    held = deal_groups(_classes(samples), groups, np.array([max(1 - fraction, 1e-9), fraction]), seed) == 1
    if held.all() or not held.any():
        held[np.bincount(groups).argmin()] = not held[0]
    return _divided(samples, held[groups])


def deal_samples(classes: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each sample's fold. Two folds differ by at most one sample, in all and in any class."""
    shuffled = generator(seed, "folds").permutation(len(classes))
    dealt = np.empty(len(classes), np.int64)
    dealt[shuffled[np.argsort(classes[shuffled], kind="stable")]] = np.arange(len(classes)) % folds
    return dealt


def deal_groups(classes: np.ndarray, groups: np.ndarray, shares: np.ndarray, seed: int) -> np.ndarray:
    """Each group's part, such that the parts get about their `shares` of the samples, and of each class.

    Large groups go first, each to the part where it adds least to the chi-squared distance from those shares. Then
    each in turn is taken out and placed again, until none moves. With equal shares, an empty part always costs least.
    """
    kinds, sizes = classes.max() + 1, np.bincount(groups)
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
            columns, added = np.append(pairs[own] % kinds, kinds), np.append(amounts[own], sizes[group])
            if parts[group] >= 0:
                counts[parts[group], columns] -= added
            costs = (2 * counts[:, columns] + added) @ (added * weights[columns])
            parts[group] = np.argmin(costs / shares)
            counts[parts[group], columns] += added
        if np.array_equal(parts, before):
            break
    return parts


def _classes(samples: Samples) -> np.ndarray:
    """Numbered from 0, without gaps."""
    if samples.classes is None:
        return np.zeros(len(samples), np.int64)
    return np.unique(samples.classes, return_inverse=True)[1]


def _divided(samples: Samples, held: np.ndarray) -> tuple[Subset, Subset]:
    return Subset(samples, np.flatnonzero(~held)), Subset(samples, np.flatnonzero(held))
