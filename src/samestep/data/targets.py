"""Answers that are a row of numbers for each sample, in place of a class."""

from typing import NamedTuple

import numpy as np
import torch

RANGES = 10  # at most, into which numbers are divided for a stratified split
SMALLEST_RANGE = 20  # samples


class TargetRows(NamedTuple):
    """Samples hold a position in `values`, so that those with the same answer share its row."""

    values: np.ndarray  # answers x outputs: flags for sets of labels, or floats
    counts: np.ndarray  # the samples with each answer

    @classmethod
    def of(cls, values: np.ndarray, codes: np.ndarray) -> "TargetRows":
        return cls(values, np.bincount(codes, minlength=len(values)))

    def batch(self, codes: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.values[codes.numpy()])

    def totals(self) -> np.ndarray:
        """Of flags: the samples that have each label."""
        answers, labels = self.values.nonzero()
        return np.bincount(labels, self.counts[answers], self.values.shape[1]).astype(np.int64)

    def strata(self) -> np.ndarray:
        """For each answer, what to stratify by: its rarest label, or the range that its number lies in."""
        if self.values.dtype == bool:
            by_rarity = self.values[:, np.argsort(self.totals(), kind="stable")]
            return np.where(by_rarity.any(1), by_rarity.argmax(1), by_rarity.shape[1])
        order, total = np.argsort(self.values[:, 0], kind="stable"), self.counts.sum()
        below = np.empty_like(self.counts)
        below[order] = np.cumsum(self.counts[order]) - self.counts[order]
        return below * np.clip(total // SMALLEST_RANGE, 1, RANGES) // total
