"""The cut of a global batch into micro-batches, and their deal to ranks."""

from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from samestep.batching.tree import bounds

FILLER = -1


class Part(NamedTuple):
    """The samples of one micro-batch."""

    number: int  # its place in the cut, or FILLER
    samples: np.ndarray


def cost(samples: np.ndarray, lengths: np.ndarray | None) -> int:
    """Tokens in a micro-batch once it is padded."""
    return len(samples) * (1 if lengths is None else int(lengths[samples].max()))


def cut(batch: np.ndarray, lengths: np.ndarray | None, count: int, smallest: int = 1) -> list[np.ndarray]:
    """Cut a global batch into `count` micro-batches whose largest padded cost is the least possible.

    Each holds at least `smallest` samples if the batch does, so a short batch gives fewer.
    """
    count = max(1, min(count, len(batch) // smallest))
    if lengths is None or count == 1:
        return np.split(batch, np.arange(1, count) * len(batch) // count)
    batch = batch[np.argsort(-lengths[batch].astype(np.int64), kind="stable")]
    longest = np.maximum(lengths[batch], 1).tolist()

    def ends(limit: int) -> list[int] | None:
        """Fill each micro-batch up to `limit`, leaving enough samples for those after it."""
        found = [0]
        for later in reversed(range(count)):
            end = min(found[-1] + limit // longest[found[-1]], len(batch) - later * smallest)
            if end - found[-1] < smallest:
                return None
            found.append(end)
        return found[1:-1] if found[-1] == len(batch) else None

    # If the batch fits under one limit, it fits under any higher one, so the least is found by bisection.
    limit = bisect_left(range(len(batch) * longest[0]), True, key=lambda limit: ends(limit) is not None)
    return np.split(batch, ends(limit) or [])


def deal(parts: list[np.ndarray], lengths: np.ndarray | None, ranks: int, each: int) -> list[list[Part]]:
    """Give every rank `each` micro-batches, evening out their totals. Fillers make up for missing ones."""
    hands: list[list[Part]] = [[] for _ in range(ranks)]
    totals = [0] * ranks
    costs = [cost(part, lengths) for part in parts]
    for number in sorted(range(len(parts)), key=lambda number: -costs[number]):
        if lengths is None:  # Neighbours stay together, so that a node reads only its own streams of shards.
            rank = number * ranks // len(parts)
        else:
            rank = min((rank for rank in range(ranks) if len(hands[rank]) < each), key=totals.__getitem__)
        hands[rank].append(Part(number, parts[number]))
        totals[rank] += costs[number]
    return [hand + [Part(FILLER, parts[-1])] * (each - len(hand)) for hand in hands]


def deal_in_order(parts: list[np.ndarray], ranks: int) -> list[list[Part]]:
    """Give every rank its leaves of the tree. The cut has evened out their costs. A rank with none gets one filler."""
    hands = [[Part(n, parts[n]) for n in range(first, end)] for first, end in pairwise(bounds(len(parts), ranks))]
    return [hand or [Part(FILLER, parts[-1])] for hand in hands]


class Layout(NamedTuple):
    ranks: int
    accumulation: int
    smallest: int = 1  # 2 for a model with BatchNorm
    fixed: int | None = None  # K in the fixed order, which the ranks need not divide

    def share(self, batch: np.ndarray, lengths: np.ndarray | None) -> list[list[Part]]:
        """Every rank's micro-batches of a global batch."""
        if self.fixed:
            return deal_in_order(cut(batch, lengths, self.fixed, self.smallest), self.ranks)
        parts = cut(batch, lengths, self.ranks * self.accumulation, self.smallest)
        return deal(parts, lengths, self.ranks, self.accumulation)
