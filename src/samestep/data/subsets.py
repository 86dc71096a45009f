"""A part of a data set, such as the samples that are held out for validation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from samestep.data.account import Account
from samestep.data.digests import digest
from samestep.data.samples import Samples
from samestep.errors import UserError
from samestep.seeds import generator


class Subset(Samples):
    """`indices` ascend. For anything else that the whole data set offers, see `origin`."""

    def __init__(self, whole: Samples, indices: np.ndarray) -> None:
        self.whole, self.indices, self.loader_settings = whole, indices, whole.loader_settings
        self.lengths = None if whole.lengths is None else whole.lengths[indices]
        self.classes = None if whole.classes is None else whole.classes[indices]
        if whole.shard_layout:
            ends = np.searchsorted(indices, np.cumsum(whole.shard_layout.counts))
            self.shard_layout = whole.shard_layout._replace(counts=np.diff(ends, prepend=0))

    def __len__(self) -> int:
        return len(self.indices)

    def load(self, index: int, augment: bool) -> Any:
        return self.whole.load(int(self.indices[index]), augment)

    def collate(self, samples: list[Any]) -> Any:
        return self.whole.collate(samples)

    def name(self, index: int) -> str:
        return self.whole.name(int(self.indices[index]))

    def fingerprint(self) -> str:
        return digest(self.whole.fingerprint(), self.indices)

    def notes(self) -> list[str]:
        return self.whole.notes()

    def account(self) -> Account | None:
        return self.whole.account()

    def preview(self, index: int) -> dict[str, str]:
        return self.whole.preview(int(self.indices[index]))

    def sample_hashes(self) -> np.ndarray | None:
        hashes = self.whole.sample_hashes()
        return None if hashes is None else hashes[self.indices]

    def groups_by(self, column: str) -> Sequence[Any] | None:
        groups = self.whole.groups_by(column)
        return None if groups is None else [groups[index] for index in self.indices.tolist()]

    def expected_weight(self, indices: np.ndarray) -> float | None:
        return self.whole.expected_weight(self.indices[indices])

    def lookahead(self, step_size: int) -> int:
        return self.whole.lookahead(step_size)

    def prefetch(self, indices: np.ndarray) -> None:
        self.whole.prefetch(self.indices[indices])

    def stand_in(self) -> Any:
        return self.whole.stand_in()


def origin(samples: Samples) -> Samples:
    """The whole data set that `samples` are a part of."""
    while isinstance(samples, Subset):
        samples = samples.whole
    return samples


def hold_out(samples: Samples, fraction: float, seed: int) -> tuple[Subset, Subset]:
    """Split into training and validation, class by class. Every class keeps a training sample."""
    classes = np.zeros(len(samples), np.int8) if samples.classes is None else samples.classes
    shuffled = generator(seed, "hold out").permutation(len(samples))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    held = np.zeros(len(samples), bool)
    for members in np.split(by_class, np.flatnonzero(np.diff(classes[by_class])) + 1):
        held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    if not held.any():
        raise UserError(f"{len(samples)} different samples are too few to hold some out. Add a validation split.")
    return Subset(samples, np.flatnonzero(~held)), Subset(samples, np.flatnonzero(held))
