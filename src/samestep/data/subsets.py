"""A part of a data set, such as the samples that are held out for validation."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from samestep.data.digests import digest
from samestep.data.samples import Samples


class Subset(Samples):
    """`indices` ascend. The functions of `extras` find whatever else the whole data set offers."""

    def __init__(self, whole: Samples, indices: np.ndarray) -> None:
        self.whole = whole
        self.indices = indices
        if whole.lengths is not None:
            self.lengths = whole.lengths[indices]
        if whole.classes is not None:
            self.classes = whole.classes[indices]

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


def origin(samples: Samples) -> Samples:
    """The whole data set that `samples` are a part of."""
    while isinstance(samples, Subset):
        samples = samples.whole
    return samples


def positions(samples: Samples, indices: ArrayLike | None = None) -> np.ndarray:
    """Where these of the samples, or else all of them, are in their `origin`."""
    if indices is None:
        indices = np.arange(len(samples))
    found = np.asarray(indices, np.int64)
    while isinstance(samples, Subset):
        found = samples.indices[found]
        samples = samples.whole
    return found
