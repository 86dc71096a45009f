"""Answers that are a row of numbers for each sample, in place of a class."""

import hashlib
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import torch

RANGES = 10  # at most, into which numbers are divided for a stratified split
SMALLEST_RANGE = 20  # samples
HASHED_AT_ONCE = 2**22  # cells


class LabelRows:
    """A table of flags, answers x labels, that stores only those that are set. Rows are read as from an array."""

    ndim = 2

    def __init__(self, sets: Sequence[Collection[int]], labels: int, unsure: Sequence[Collection[int]] = ()) -> None:
        """Each of the `sets` has the distinct numbers of its labels. If any are `unsure`, rows have NaN for those."""
        self.unsure = LabelRows(unsure, labels) if any(unsure) else None
        self.shape = len(sets), labels
        self.sizes = np.fromiter(map(len, sets), np.int64, len(sets))
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.labels = np.fromiter(chain.from_iterable(sets), np.int32)  # of all answers, end to end

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, answers: Any) -> np.ndarray:
        starts, sizes = self.starts[answers], self.sizes[answers]
        flags = np.zeros((sizes.size, self.shape[1]), bool)
        for row, start, size in zip(flags, starts.flat, sizes.flat, strict=True):
            row[self.labels[start : start + size]] = True
        flags = flags.reshape(*sizes.shape, self.shape[1])
        if self.unsure is None:
            return flags
        return np.where(self.unsure[answers], np.float32("nan"), flags)

    def tolist(self) -> Self:
        """Tasks hand `classes.tolist()` to the reader of shards, and lists would spell out every flag."""
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def answers(self) -> np.ndarray:
        """The answer that each of `labels` belongs to."""
        return np.repeat(np.arange(len(self)), self.sizes)


def as_rows(values: Any) -> np.ndarray | LabelRows:
    return values if isinstance(values, LabelRows) else np.asarray(values)


class TargetRows(NamedTuple):
    """Samples hold a position in `values`, so that those with the same answer share its row."""

    values: Any  # answers x outputs: LabelRows, or an array of flags or floats
    counts: np.ndarray  # the samples with each answer

    @classmethod
    def of(cls, values: np.ndarray | LabelRows, codes: np.ndarray) -> "TargetRows":
        return cls(values, np.bincount(codes, minlength=len(values)))

    def batch(self, codes: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.values[codes.numpy()])

    def digest(self, codes: np.ndarray) -> str:
        """What `digests.digest` gives for the whole array of values and then `codes`. Runs have stored that."""
        hasher, rows = hashlib.blake2b(digest_size=12), max(HASHED_AT_ONCE // self.values.shape[1], 1)
        for first in range(0, len(self.values), rows):
            hasher.update(self.values[first : first + rows].tobytes())
        hasher.update(codes.tobytes())
        return hasher.hexdigest()

    def label_rows(self) -> LabelRows:
        """Of flags, which a data set of the user's own may hold as an array."""
        if isinstance(self.values, LabelRows):
            return self.values
        return LabelRows([np.flatnonzero(row) for row in self.values], self.values.shape[1])

    def totals(self) -> np.ndarray:
        """Of flags: the samples that have each label."""
        rows = self.label_rows()
        return np.bincount(rows.labels, self.counts[rows.answers()], rows.shape[1]).astype(np.int64)

    def unsure_totals(self) -> np.ndarray:
        """Of flags: the samples that are unsure of each label."""
        unsure = self.label_rows().unsure
        if unsure is None:
            return np.zeros(self.values.shape[1], np.int64)
        return TargetRows(unsure, self.counts).totals()

    def strata(self) -> np.ndarray:
        """For each answer, what to stratify by: its rarest label, or the range that its number lies in."""
        if isinstance(self.values, LabelRows) or self.values.dtype == bool:
            rows, rarity = self.label_rows(), np.argsort(np.argsort(self.totals(), kind="stable"))
            rarest = np.full(len(rows), len(rarity))  # Answers without a label come last.
            np.minimum.at(rarest, rows.answers(), rarity[rows.labels])
            return rarest
        order, total = np.argsort(self.values[:, 0], kind="stable"), self.counts.sum()
        below = np.empty_like(self.counts)
        below[order] = np.cumsum(self.counts[order]) - self.counts[order]
        return below * np.clip(total // SMALLEST_RANGE, 1, RANGES) // total
