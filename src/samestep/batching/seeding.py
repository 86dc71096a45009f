"""Loading training samples, each as if all generators had been seeded for it.

To seed them takes longer than to load a small sample, and most of a DataLoader's data sets draw from few or none. So
samples are first loaded with fewer seeded. If another turns out to have been used, they are dropped and loaded again.
"""

from enum import Enum, auto
from typing import Any

import torch

from samestep.data.extras import loader_settings_of
from samestep.data.samples import DatasetSamples, Samples, origin, with_array_digests
from samestep.seeds import derive_each, mark_numpy_and_python, reseed, still_marked

MARKED = torch.Generator().manual_seed(0).get_state()


class Needs(Enum):
    UNKNOWN = auto()
    NOTHING = auto()
    TORCH = auto()
    ALL = auto()


class SeededLoading:
    def __init__(self, samples: Samples, seed: int) -> None:
        self.samples = samples
        self.seed = seed
        self.needs = Needs.UNKNOWN if loader_settings_of(samples) else Needs.ALL

    def load(self, indices: list[int], epoch: int) -> list[Any]:
        """`collate` draws on from the last sample's seed, so that one always has all."""
        loaded = self._load_quickly(indices[:-1], epoch) if len(indices) > 1 else []
        for index in indices[len(loaded) :]:
            reseed(self.seed, "sample", epoch, index)
            loaded.append(self.samples.load(index, augment=True))
        return loaded

    def _load_quickly(self, indices: list[int], epoch: int) -> list[Any]:
        """All of them, or none."""
        if self.needs is Needs.UNKNOWN:
            self.needs = Needs.TORCH if self._reads_the_seed(indices[0]) else Needs.NOTHING
        if self.needs is Needs.ALL:
            return []
        mark_numpy_and_python()
        if self.needs is Needs.NOTHING:
            torch.default_generator.manual_seed(0)
            loaded = [self.samples.load(index, augment=True) for index in indices]
            if not torch.default_generator.get_state().equal(MARKED):
                self.needs = Needs.TORCH
        if self.needs is Needs.TORCH:
            loaded, seed_of = [], derive_each(self.seed, "sample", epoch)
            for index in indices:
                torch.default_generator.manual_seed(seed_of(index))
                loaded.append(self.samples.load(index, augment=True))
        if still_marked():
            return loaded
        self.needs = Needs.ALL
        return []

    def _reads_the_seed(self, index: int) -> bool:
        """A generator of its own is seeded from `torch.initial_seed`, which leaves no mark."""
        whole = origin(self.samples)
        if not isinstance(whole, DatasetSamples) or whole.generators.found:
            return True
        found = set()
        for seed in (1, 2):
            reseed(seed)
            found.add(repr(with_array_digests(self.samples.load(index, augment=True))))
        return len(found) > 1
