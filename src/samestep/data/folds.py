"""Dealing samples to folds or to a hold-out: evenly, class by class, and each group as a whole."""

import numpy as np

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
