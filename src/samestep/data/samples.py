"""What a task's data must be: anything with a length that loads a sample by its index. Also a part of such data."""

from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from numpy.typing import ArrayLike
from PIL import Image
from torch.utils.data import IterableDataset, default_collate

from samestep.data.digests import digest
from samestep.data.generators import OwnGenerators
from samestep.errors import UserError
from samestep.seeds import reseed


class ShardLayout(NamedTuple):
    """How samples lie in shards, which are best read a few at a time."""

    counts: np.ndarray  # samples in each shard, in index order
    streams: int
    window: int  # shards


class LoaderSettings(NamedTuple):
    """How the DataLoader that a data set came in would have batched it."""

    batch_size: int
    shuffle: bool
    drop_last: bool
    workers: int
    persistent: bool
    start_worker: Callable[[int], None] | None


class Samples:
    """A data set whose samples are loaded by their index. A subclass needs only `__len__` and `load`.

    A map-style torch `Dataset` works wherever this does, but it is not told whether a sample is for training.
    `samestep.data.extras.Extras` lists further methods that a data set may define.

    Attributes:
        lengths: Each sample's length, if samples differ in cost. It is used to batch samples of similar length, and to
            give micro-batches equal work. None by default.
        classes: Each sample's class number. It is used to keep the classes' shares in the hold-out and in folds. None
            by default.
    """

    lengths: np.ndarray | None = None  # for bucketing and the cut, where samples differ in cost
    classes: np.ndarray | None = None  # each sample's class, for a stratified hold-out

    def __len__(self) -> int:
        """Return the number of samples."""
        raise NotImplementedError

    def load(self, index: int, augment: bool) -> Any:
        """Return the sample at `index`, or None to skip it.

        `augment` is True in training. The global random generators are then seeded for this sample, so random
        augmentation is the same on any number of ranks.
        """
        raise NotImplementedError

    def collate(self, samples: list[Any]) -> Any:
        """Join loaded samples into the batch that `Task.measure` gets. By default, torch's `default_collate` does."""
        return default_collate(samples)

    def name(self, index: int) -> str:
        """Return the sample's `id` in predictions. By default it is the index."""
        return str(index)

    def fingerprint(self) -> str:
        """Return a text that changes when the data does, so that a resume can refuse changed data.

        By default it is a hash of the length and of 64 evenly spaced samples.
        """
        chosen = spread(len(self), 64)
        return digest(len(self), *(repr(self.load(int(index), augment=False)) for index in chosen))

    def notes(self) -> list[str]:
        """Return remarks about this data, which are printed before training."""
        return []


class DatasetSamples(Samples):
    """A map-style torch `Dataset`, with its `lengths`, `collate` and `fingerprint` if it has them."""

    def __init__(self, dataset: Any) -> None:
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset) or not is_indexed:
            raise UserError(
                f"the task's data is of type {type(dataset).__name__}, whose samples cannot be loaded by their index. "
                "Return Samples, or a Dataset with __len__ and __getitem__."
            )
        self.dataset = dataset
        self.generators = OwnGenerators(dataset)
        if getattr(dataset, "lengths", None) is not None:
            self.lengths = np.asarray(dataset.lengths)

    def __len__(self) -> int:
        return len(self.dataset)

    def load(self, index: int, augment: bool) -> Any:
        if not augment:  # A Dataset cannot be told to leave out its random transforms, so they are made to repeat.
            reseed("dataset", index)
        self.generators.reseed()
        return self.dataset[index]

    def collate(self, samples: list[Any]) -> Any:
        return getattr(self.dataset, "collate", default_collate)(samples)

    def fingerprint(self) -> str:
        if hasattr(self.dataset, "fingerprint"):
            return self.dataset.fingerprint()
        return digest(len(self), sampled_digest(self))


def as_samples(data: Any) -> Samples | None:
    if data is None or isinstance(data, Samples):
        return data
    return DatasetSamples(data)


def sampled_digest(samples: Samples) -> str:
    """Of 1,024 evenly spaced samples, with every value of their arrays, which `repr` would shorten."""
    loaded = (samples.load(int(index), augment=False) for index in spread(len(samples), 1024))
    return digest(*map(with_array_digests, chain([samples.classes, samples.lengths], loaded)))[:12]


def with_array_digests(sample: Any) -> Any:
    return apply_to_collection(sample, (torch.Tensor, np.ndarray, Image.Image), _array_digest, allow_frozen=True)


def _array_digest(array: Any) -> str:
    if isinstance(array, torch.Tensor):  # NumPy has no bfloat16.
        array = array.to_dense().to(torch.complex128 if array.is_complex() else torch.float64).numpy(force=True)
    array = np.asarray(array)
    if array.dtype.kind in "biufc" and array.size:
        return digest(array)
    return digest(array.tolist())


def spread(size: int, count: int) -> np.ndarray:
    """Up to `count` indices, evenly spaced over `size`."""
    return np.linspace(0, size - 1, min(size, count)).round().astype(np.int64)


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
