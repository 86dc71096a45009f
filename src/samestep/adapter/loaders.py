"""From a user's DataLoader to its data set and its settings. The plan and the cut then do the batching."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils import data
from torch.utils.data import DataLoader

from samestep.data.digests import digest
from samestep.data.samples import DatasetSamples, LoaderSettings, spread, with_array_digests
from samestep.errors import UserError

SAMPLED = 256  # for the fingerprint


class LoaderSamples(DatasetSamples):
    def __init__(self, loader: DataLoader, hook: str, find_lengths: Callable[[Any], Any] | None) -> None:
        """`hook` returned the loader. Only training has `find_lengths`: evaluation keeps the loader's own batches."""
        loader = _single(loader, hook)
        dataset, shuffle = _sampled(loader, hook)
        super().__init__(dataset)
        self.hook, self.collate_fn, self.training = hook, loader.collate_fn, find_lengths is not None
        self.loader_settings = LoaderSettings(
            batch_size=loader.batch_size or 1,
            shuffle=shuffle,
            drop_last=loader.drop_last,
            workers=loader.num_workers,
            persistent=loader.persistent_workers,
            start_worker=loader.worker_init_fn,
        )
        lengths = find_lengths(dataset) if find_lengths else None
        self.lengths = None if lengths is None else np.asarray(lengths)
        if self.lengths is not None and self.lengths.shape != (len(self),):
            raise UserError(f"the data of {hook} has {len(self):,} samples, and lengths of shape {self.lengths.shape}.")

    def collate(self, samples: list[Any]) -> Any:
        return self.collate_fn(samples)

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        assert self.loader_settings
        order = (self.loader_settings.shuffle, self.loader_settings.drop_last) if self.training else ()
        if hasattr(self.dataset, "fingerprint"):
            return digest(self.dataset.fingerprint(), *order)
        indices = spread(len(self), SAMPLED).tolist()
        found = [self._describe(index) for index in indices]
        if found[:8] != [self._describe(index) for index in indices[:8]]:
            raise UserError(
                f"the data of {self.hook} gives another sample each time that it is asked, whatever the seed. Draw "
                "from the global generators of torch, NumPy or random, or from one that is made in __init__."
            )
        return digest(len(self), *found, *order)

    def _describe(self, index: int) -> str:
        """An object that has no text of its own shows its address, which differs from one process to the next."""
        return digest(re.sub(r" at 0x[0-9a-f]+", "", repr(with_array_digests(self.load(index, augment=False)))))

    def notes(self) -> list[str]:
        own = self.loader_settings
        if own and not self.training and own.drop_last and len(self) % own.batch_size:
            return [f"{self.hook} would drop its last {len(self) % own.batch_size} samples. Here every one counts"]
        return []


def lengths_of(dataset: Any) -> Any:
    """Its attribute `lengths`, through any Subset, as `random_split` makes, or ConcatDataset."""
    if getattr(dataset, "lengths", None) is not None:
        return dataset.lengths
    if isinstance(dataset, data.Subset):
        whole = lengths_of(dataset.dataset)
        return None if whole is None else np.asarray(whole)[np.asarray(dataset.indices)]
    if isinstance(dataset, data.ConcatDataset):
        parts = [lengths_of(part) for part in dataset.datasets]
        if all(part is not None for part in parts):
            return np.concatenate(parts)
    return None


def _single(loader: Any, hook: str) -> DataLoader:
    if isinstance(loader, list | tuple) and len(loader) == 1:
        loader = loader[0]
    if isinstance(loader, list | tuple | dict) or type(loader).__name__ == "CombinedLoader":
        raise UserError(
            f"{hook} returned several loaders, and a split is one data set. Join them with ConcatDataset, "
            "or return one and score the others with `samestep eval`."
        )
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise UserError(
            f"{hook} returned a {type(loader).__name__}, whose batches cannot be planned. Return a torch DataLoader, "
            "and do any further work in its collate_fn or in on_after_batch_transfer."
        )
    return loader


def _sampled(loader: Any, hook: str) -> tuple[Any, bool]:
    """The samples that the loader draws, and whether it shuffles them."""
    dataset, sampler = loader.dataset, loader.sampler
    if isinstance(dataset, data.IterableDataset):
        raise UserError(
            f"{hook} reads {type(dataset).__name__}, an IterableDataset, in which a resume could not find its place. "
            "Give it __len__ and __getitem__ instead."
        )
    if loader.batch_size is None:
        own = f"the batch_sampler {type(loader.batch_sampler).__name__}" if loader.batch_sampler else "batch_size=None"
        raise UserError(
            f"{hook} has {own}, and the plan makes the batches. Give it a batch_size. To group samples by length, "
            "give the data set `lengths` and set sampler=bucketed."
        )
    kind: Any = type(sampler)
    if kind is data.DistributedSampler:
        return dataset, sampler.shuffle
    if kind is data.SubsetRandomSampler:
        return data.Subset(dataset, [int(index) for index in sampler.indices]), True
    whole = kind in (data.SequentialSampler, data.RandomSampler) and len(sampler) == len(dataset)
    if whole and not getattr(sampler, "replacement", False):
        return dataset, kind is data.RandomSampler
    raise UserError(
        f"{hook} has the sampler {kind.__name__}, which the plan would replace: an epoch trains on each sample once. "
        "Use shuffle=True, with a Subset to leave samples out or repeat them, or with class weights in the loss."
    )
