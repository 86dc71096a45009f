"""What the engine asks of a data set."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from samestep.data.seeds import generator
from samestep.errors import UserError


class Samples:
    """A data set. Only `__len__` and `load` must be written."""

    lengths: np.ndarray | None = None  # for bucketing and the cut, where samples differ in cost
    classes: np.ndarray | None = None  # each sample's class, for a stratified hold-out

    def __len__(self) -> int:
        raise NotImplementedError

    def load(self, index: int, augment: bool) -> Any:
        """One sample. The global generators are seeded for it when `augment` is set."""
        raise NotImplementedError

    def collate(self, samples: list[Any]) -> Any:
        """Join loaded samples into the batch that the task measures."""
        return default_collate(samples)

    def name(self, index: int) -> str:
        """The sample's `id` in predictions."""
        return str(index)

    def fingerprint(self) -> str:
        """Changes when the data does, so that a resume can refuse. By default it reads 64 samples."""
        chosen = spread(len(self), 64)
        return digest(len(self), *(repr(self.load(int(index), augment=False)) for index in chosen))


class Subset(Samples):
    def __init__(self, whole: Samples, indices: np.ndarray) -> None:
        self.whole, self.indices = whole, indices
        self.lengths = None if whole.lengths is None else whole.lengths[indices]
        self.classes = None if whole.classes is None else whole.classes[indices]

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


def hold_out(samples: Samples, fraction: float, seed: int) -> tuple[Samples, Samples]:
    """Split into training and validation, class by class. Every class keeps a training sample."""
    classes = np.zeros(len(samples), np.int8) if samples.classes is None else samples.classes
    shuffled = generator(seed, "hold out").permutation(len(samples))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    held = np.zeros(len(samples), bool)
    for members in np.split(by_class, np.flatnonzero(np.diff(classes[by_class])) + 1):
        held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    if not held.any():
        raise UserError(f"{len(samples)} samples are too few to hold some out. Add a validation split.")
    return Subset(samples, np.flatnonzero(~held)), Subset(samples, np.flatnonzero(held))


def spread(size: int, count: int) -> np.ndarray:
    """Up to `count` indices, evenly spaced over `size`."""
    return np.linspace(0, size - 1, min(size, count)).round().astype(np.int64)


def digest(*parts: np.ndarray | bytes | str | int | Sequence[str] | None) -> str:
    hasher = hashlib.blake2b(digest_size=12)
    for part in parts:
        hasher.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else repr(part).encode())
    return hasher.hexdigest()
