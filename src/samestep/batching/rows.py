"""The rows that a loss over the whole batch is computed from: one for each sample, or for each piece of a sample."""

from typing import NamedTuple

import numpy as np

from samestep.batching.cut import Part
from samestep.data.samples import Samples, origin, positions


class Rows(NamedTuple):
    """Those of one batch, in its order. They are cut into micro-batches as samples otherwise are."""

    samples: np.ndarray  # the one that each belongs to
    pieces: np.ndarray | None  # each one's index among the data set's pieces, if it has any
    lengths: np.ndarray | None

    @classmethod
    def of(cls, samples: Samples, pieces: Samples | None, batch: np.ndarray) -> "Rows":
        if pieces is None:
            return cls(batch, None, None if samples.lengths is None else samples.lengths[batch])
        assert pieces.lengths is not None
        each = len(pieces) // len(origin(samples))
        indices = (positions(samples, batch)[:, None] * each + np.arange(each)).ravel()
        is_there = pieces.lengths[indices] > 0
        return cls(batch.repeat(each)[is_there], indices[is_there], pieces.lengths[indices[is_there]])

    @property
    def places(self) -> np.ndarray:
        return np.arange(len(self.samples))

    def part(self, number: int, places: np.ndarray) -> Part:
        return Part(number, self.samples[places], places, None if self.pieces is None else self.pieces[places])
