"""What the engine asks of a data set."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch.utils.data import default_collate

from samestep.data.digests import digest
from samestep.data.seeds import generator
from samestep.data.streams import Shelf
from samestep.errors import UserError


class Samples:
    """A data set. Only `__len__` and `load` must be written."""

    lengths: np.ndarray | None = None  # for bucketing and the cut, where samples differ in cost
    classes: np.ndarray | None = None  # each sample's class, for a stratified hold-out
    shelf: Shelf | None = None  # for samples in shards, which are best read a few shards at a time

    def __len__(self) -> int:
        raise NotImplementedError

    def load(self, index: int, augment: bool) -> Any:
        """One sample. The global generators are seeded for it when `augment` is set. None skips it."""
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

    def content_digest(self) -> str | None:
        """A closer look than `fingerprint`, which cannot be made closer without disowning the runs that stored it.

        A data set with a fingerprint of its own needs none. The default's `repr` hides the middle of a large tensor.
        """
        if type(self).fingerprint is not Samples.fingerprint:
            return None
        loaded = (self.load(int(index), augment=False) for index in spread(len(self), 1024))
        arrays = (torch.Tensor, np.ndarray)
        parts = chain([self.classes, self.lengths], loaded)
        return digest(*(apply_to_collection(part, arrays, _array_digest, allow_frozen=True) for part in parts))[:12]

    def stand_in(self) -> Any:
        """Any sample, for the filler that replaces a micro-batch whose samples were all skipped."""
        raise NotImplementedError

    # For the overview that is printed before training, and for the report.

    def preview(self, index: int) -> dict[str, str]:
        """The sample as `text`, or as a `jpeg` in base64."""
        return {}

    def class_counts(self, classes: int) -> np.ndarray | None:
        return None if self.classes is None else np.bincount(self.classes, minlength=classes)

    def marks(self) -> np.ndarray | None:
        """A number for each sample, which equal samples share."""
        return None

    def proof(self, index: int) -> str | None:
        """A digest of the sample, where different ones can share a mark."""
        return None

    def notes(self) -> list[str]:
        return []

    # For slow storage.

    def lookahead(self, step_size: int) -> int:
        """How many steps before its use a sample should be passed to `prefetch`."""
        return 0

    def prefetch(self, indices: np.ndarray) -> None:
        """Start fetching one step's samples, and return at once."""


class Subset(Samples):
    """`indices` ascend."""

    def __init__(self, whole: Samples, indices: np.ndarray) -> None:
        self.whole, self.indices = whole, indices
        self.lengths = None if whole.lengths is None else whole.lengths[indices]
        self.classes = None if whole.classes is None else whole.classes[indices]
        if shelf := whole.shelf:
            self.shelf = shelf._replace(counts=np.diff(np.searchsorted(indices, np.cumsum(shelf.counts)), prepend=0))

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

    def stand_in(self) -> Any:
        return self.whole.stand_in()

    def marks(self) -> np.ndarray | None:
        return None if (marks := self.whole.marks()) is None else marks[self.indices]

    def proof(self, index: int) -> str | None:
        return self.whole.proof(int(self.indices[index]))

    def preview(self, index: int) -> dict[str, str]:
        return self.whole.preview(int(self.indices[index]))

    def notes(self) -> list[str]:
        return self.whole.notes()

    def lookahead(self, step_size: int) -> int:
        return self.whole.lookahead(step_size)

    def prefetch(self, indices: np.ndarray) -> None:
        self.whole.prefetch(self.indices[indices])


def _array_digest(array: torch.Tensor | np.ndarray) -> str:
    if isinstance(array, torch.Tensor):  # NumPy has no bfloat16.
        array = array.to_dense().to(torch.complex128 if array.is_complex() else torch.float64).numpy(force=True)
    return digest(array if array.dtype.kind in "biufc" and array.size else array.tolist())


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
