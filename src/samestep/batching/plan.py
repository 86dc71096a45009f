"""The plan: which samples form each global batch of an epoch. It knows nothing of the layout."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

import numpy as np

from samestep.seeds import generator


@dataclass(frozen=True)
class Plan(ABC):
    """An epoch's global batches, as a pure function of the seed."""

    size: int
    global_batch_size: int
    _: KW_ONLY
    seed: int = 0
    drop_last: bool = False

    def __len__(self) -> int:
        """Global batches in an epoch."""
        full, rest = divmod(self.size, self.global_batch_size)
        return full + (rest > 0 and not self.drop_last)

    @abstractmethod
    def batches(self, epoch: int, start: int = 0) -> Iterator[np.ndarray]:
        """The epoch's global batches, from the `start`-th on."""


@dataclass(frozen=True, kw_only=True)
class ShuffledPlan(Plan):
    """For samples that can be read in any order."""

    lengths: np.ndarray | None = None
    pool: int = 0  # global batches sorted by length together
    shuffle: bool = True

    def epoch(self, epoch: int) -> np.ndarray:
        """The epoch's samples in order: global batch b is the b-th run of `global_batch_size`."""
        rng = generator(self.seed, "plan", epoch)
        order = rng.permutation(self.size) if self.shuffle else np.arange(self.size)
        full = order[: self.size - self.size % self.global_batch_size]
        if self.pool and self.lengths is not None and len(full):
            # The short last batch stays out of the sorting: drop_last must not favour a length.
            batches = full.reshape(-1, self.global_batch_size)
            for pool in np.array_split(batches, max(1, round(len(batches) / self.pool))):
                samples = pool.reshape(-1)
                samples[:] = samples[np.argsort(self.lengths[samples], kind="stable")]
            if self.shuffle:
                rng.shuffle(batches)
        return full if self.drop_last else order

    def batches(self, epoch: int, start: int = 0) -> Iterator[np.ndarray]:
        order, size = self.epoch(epoch), self.global_batch_size
        return (order[first : first + size] for first in range(start * size, len(order), size))
