"""The cut of a global batch into micro-batches, and their deal to ranks."""

import math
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
    rows: np.ndarray | None = None  # for a loss over the whole batch, their places in it
    pieces: np.ndarray | None = None  # what is loaded in place of the samples, one for each entry there


def cost(samples: np.ndarray, lengths: np.ndarray | None) -> int:
    """Tokens in a micro-batch once it is padded."""
    return len(samples) * (1 if lengths is None else int(lengths[samples].max()))


def fill(longest_first: np.ndarray, tokens: int | None, most: int, smallest: int = 1) -> list[int]:
    """Where micro-batches start and end if each takes all that it can: `most` samples, and `tokens` once padded."""
    edges, total = [0], len(longest_first)
    while edges[-1] < total:
        fitting = max(tokens // max(int(longest_first[edges[-1]]), 1), smallest) if tokens else most
        edges.append(min(edges[-1] + min(fitting, most), total))
    return edges


def cut(
    batch: np.ndarray, lengths: np.ndarray | None, count: int, smallest: int = 1, tokens: int | None = None
) -> list[np.ndarray]:
    """Cut a global batch into `count` micro-batches whose largest padded cost is the least possible.

    Each holds at least `smallest` samples if the batch does, so a short batch gives fewer.

    With a budget of `tokens`, their number is the least multiple of `count` that keeps each within it. Ranks that
    divide `count` thus get equally many. Samples that are too long for the budget have a micro-batch to themselves.
    """
    if tokens and lengths is not None:
        needed = len(fill(np.sort(lengths[batch])[::-1], tokens, len(batch), smallest)) - 1
        count *= math.ceil(needed / count)
    count = max(1, min(count, len(batch) // smallest))
    if count == 1:
        return [batch]
    if lengths is None:
        return np.split(batch, np.arange(1, count) * len(batch) // count)
    batch = batch[np.argsort(-lengths[batch].astype(np.int64), kind="stable")]
    longest = np.maximum(lengths[batch], 1).tolist()

    def ends(limit: int) -> list[int] | None:
        """Fill each micro-batch up to `limit`, leaving enough samples for those after it."""
        found = [0]
        for later in reversed(range(count)):
            length = longest[found[-1]]
            fitting = smallest if tokens and smallest * length > tokens else limit // length
            end = min(found[-1] + fitting, len(batch) - later * smallest)
            if end - found[-1] < smallest:
                return None
            found.append(end)
        return found[1:-1] if found[-1] == len(batch) else None

    # If the batch fits under one limit, it fits under any higher one, so the least is found by bisection.
    limit = bisect_left(range(len(batch) * longest[0]), True, key=lambda limit: ends(limit) is not None)
    return np.split(batch, ends(limit) or [])


def cut_evenly(parts: list[np.ndarray], most: int) -> list[np.ndarray]:
    """The same samples in as few micro-batches of one size as hold at most `most` each, unless they have one size."""
    if len(set(map(len, parts))) == 1:
        return parts
    batch = np.concatenate(parts)
    return list(batch.reshape(-1, even_size(len(batch), most)))


def even_size(samples: int, most: int) -> int:
    return next(size for size in range(max(most, 1), 0, -1) if samples % size == 0)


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


def as_leaves(parts: list[np.ndarray], lengths: np.ndarray | None, count: int) -> list[Part]:
    """In the order of the tree. If a budget has made more than `count`, so many runs of neighbours cost about the same.

    In the order of the cut, the first rank would get all the long samples.
    """
    if not 1 < count < len(parts):
        return [Part(number, part) for number, part in enumerate(parts)]
    hands = deal(parts, lengths, count, math.ceil(len(parts) / count))
    runs = [[part for part in hand if part.number != FILLER] for hand in hands]
    return [part for run in sorted(runs, key=len, reverse=True) for part in run]


def deal_in_order(leaves: list[Part], ranks: int) -> list[list[Part]]:
    """Give every rank its leaves of the tree. A rank with none gets one filler."""
    hands = [leaves[first:end] for first, end in pairwise(bounds(len(leaves), ranks))]
    return [hand or [Part(FILLER, leaves[-1].samples)] for hand in hands]


class Layout(NamedTuple):
    ranks: int
    accumulation: int
    smallest: int = 1  # 2 for a model with BatchNorm
    fixed: int | None = None  # K in the fixed order, which the ranks need not divide
    tokens: int | None = None  # a micro-batch's budget, which can give a step a multiple of K
    even: int = 0  # If a step's micro-batches must be of one size, the most samples in each.

    @property
    def micro_batches(self) -> int:
        """K."""
        return self.fixed or self.ranks * self.accumulation

    @property
    def has_several(self) -> bool:
        """Whether a step can have more than one micro-batch."""
        return self.micro_batches > 1 or bool(self.tokens)

    @property
    def can_differ(self) -> bool:
        """Whether a step runs the model on more than one batch, counting fillers."""
        return self.has_several or self.ranks > 1

    def cut(self, batch: np.ndarray, lengths: np.ndarray | None) -> list[np.ndarray]:
        parts = cut(batch, lengths, self.micro_batches, self.smallest, self.tokens)
        if not self.even:
            return parts
        most = self.even
        if self.tokens and lengths is not None:
            most = min(most, max(self.tokens // max(int(lengths[batch].max()), 1), self.smallest))
        return cut_evenly(parts, most)

    def share(self, batch: np.ndarray, lengths: np.ndarray | None) -> list[list[Part]]:
        """Every rank's micro-batches of a global batch."""
        parts = self.cut(batch, lengths)
        if self.fixed:
            return deal_in_order(as_leaves(parts, lengths, self.fixed), self.ranks)
        return deal(parts, lengths, self.ranks, max(self.accumulation, math.ceil(len(parts) / self.ranks)))
