"""The user's module and data module, set up in Lightning's order, and their DataLoaders as data sets with settings."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data
from torch.utils.data import DataLoader

from samestep import targets
from samestep.adapter.given_loaders import GivenLoaders, as_data_module
from samestep.adapter.hooks import check_module, defines, is_a
from samestep.data.digests import digest
from samestep.data.samples import DatasetSamples, LoaderSettings, spread, with_array_digests
from samestep.engine.internals import mode_of
from samestep.errors import UserError
from samestep.seeds import reseed

SAMPLED = 256  # for the fingerprint
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class LoaderSamples(DatasetSamples):
    def __init__(self, loader: DataLoader, hook: str, find_lengths: Callable[[Any], Any] | None) -> None:
        """`hook` returned the loader. Only training has `find_lengths`: evaluation keeps the loader's own batches."""
        loader = _checked(loader, hook)
        dataset, shuffle = _sampled(loader, hook)
        super().__init__(dataset)
        self.hook, self.collate_fn, self.training = hook, loader.collate_fn, find_lengths is not None
        self.generators.add(loader.collate_fn)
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
        if not self.training and own.drop_last and len(self) % own.batch_size:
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


def _flattened(loaders: Any, hook: str, split: str) -> list[Any]:
    """In the order of Lightning's `dataloader_idx`."""
    if isinstance(loaders, DataLoader):
        return [loaders]
    is_combined = is_a(loaders, "CombinedLoader")
    found = (loaders if is_combined else CombinedLoader(loaders)).flattened
    is_plain = isinstance(loaders, list | tuple) and len(found) == 1
    if split == "train" and not is_plain and (is_combined or found[:1] != [loaders]):
        raise UserError(
            f"{hook} returned several loaders. Lightning would repeat the shorter ones, each in an order of its own, "
            "and here an epoch trains on each sample once. Return one loader, of a data set whose __getitem__ gives "
            "a sample of each, as in {'a': a[index], 'b': b[index % len(b)]}. Your training_step can stay as it is."
        )
    mode = mode_of(loaders) if is_combined else "sequential"
    if mode != "sequential":
        raise UserError(
            f"{hook} returned a CombinedLoader with mode={mode}, which puts batches of several loaders "
            "into one, so no score would count each sample once. Use mode='sequential', or return a list."
        )
    if split == "predict" and len(found) > 1:
        raise UserError(
            f"{hook} returned several loaders, and predictions go into one table. Join their data with "
            "ConcatDataset, or choose one through data.options."
        )
    return found


def _checked(loader: Any, hook: str) -> DataLoader:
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
            f"{hook} has {own}, and samestep makes the batches. Give it a batch_size. To group samples by length, "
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
        f"{hook} has the sampler {kind.__name__}, but samestep trains on each sample once in an epoch. "
        "Use shuffle=True, with a Subset to leave samples out or repeat them, or with class weights in the loss."
    )


class Sources:
    """Each is built when it is first needed, so that a checkpoint opens where its training data is not."""

    def __init__(self, config: Any, view: Any) -> None:
        self.config, self.view = config, view
        self.loaders: dict[str, Any] = {}
        self.samples: dict[str, list[LoaderSamples]] = {}
        self.data_stages: set[str] = set()  # for which the data module has been set up
        self.module_stages: set[str] = set()
        self.data_state: dict[str, Any] | None = None  # from a checkpoint, for after the data module's setup

    @cached_property
    def module(self) -> Any:
        module = self._build("model", "weights")
        if not is_a(module, "LightningModule"):
            target = self.config.model._target_
            raise UserError(f"model._target_={target} gave a {type(module).__name__}, not a LightningModule.")
        module.trainer = self.view
        check_module(module)
        return module

    @cached_property
    def datamodule(self) -> Any:
        if not self.config.data._target_:
            if self.config.data.options:
                raise UserError("data.options are for a LightningDataModule. Name it with data._target_.")
            return None
        datamodule = self._build("data", "data")
        if not is_a(datamodule, "LightningDataModule"):
            datamodule = as_data_module(datamodule, self.config.data._target_)
        datamodule.trainer = self.view
        return datamodule

    @cached_property
    def transfer_hooks(self) -> dict[str, Callable[..., Any]]:
        """The user's own. As in Lightning, those of the data module come before the module's."""
        owners = (self.module, self.datamodule)
        return {hook: getattr(owner, hook) for owner in owners for hook in TRANSFER_HOOKS if defines(owner, hook)}

    def transfer(self, batch: Any, device: torch.device, loader: int = 0) -> Any:
        """By the user's hooks. If there are none, the batch is on its device already."""
        if not self.transfer_hooks:
            return batch
        before, move, after = map(self.transfer_hooks.get, TRANSFER_HOOKS)
        if before:
            batch = before(batch, loader)
        batch = move(batch, device, loader) if move else move_data_to_device(batch, device)
        if after:
            batch = after(batch, loader)
        return batch

    def prepare(self, first_of_job: bool) -> None:
        for owner in (self.datamodule, self.module):
            if owner is not None and (first_of_job or owner.prepare_data_per_node):
                reseed(self.config.seed, "prepare data")
                owner.prepare_data()

    def set_up_data(self, stage: str) -> None:
        if self.datamodule is None or stage in self.data_stages:
            return
        self.data_stages.add(stage)
        reseed(self.config.seed, "set up", "data")  # A random_split is then the same on every rank and in every stage.
        self.datamodule.setup(stage=stage)
        self.load_data_state(self.data_state)

    def load_data_state(self, state: dict[str, Any] | None) -> None:
        self.data_state = state
        if state and self.data_stages:
            self.datamodule.load_state_dict(state)

    def tear_down_data(self) -> None:
        for stage in sorted(self.data_stages):
            self.datamodule.teardown(stage=stage)

    def set_up_module(self, stage: str) -> None:
        """`fit` always comes first, so that the module has the layers that it had in training."""
        if stage != "fit":
            self.set_up_module("fit")
        module = self.module
        if stage not in self.module_stages:
            self.module_stages.add(stage)
            reseed(self.config.seed, "set up", "model")
            module.setup(stage=stage)
            if stage == "fit":
                module.configure_model()

    def read(self, split: str) -> LoaderSamples | None:
        """Of the split's first loader."""
        return next(iter(self.read_all(split)), None)

    def read_all(self, split: str) -> list[LoaderSamples]:
        if split not in self.samples:
            self.samples[split] = self._read(split)
        return self.samples[split]

    def _read(self, split: str) -> list[LoaderSamples]:
        """As in Lightning, a loader of the data module comes before the module's own."""
        hook = f"{split}_dataloader"
        stage = "fit" if split in ("train", "val") else split
        if defines(self.datamodule, hook):
            owner = self.datamodule
            if stage == "test":
                self.set_up_data("fit")
            self.set_up_data(stage)
        elif defines(self.module, hook):
            owner = self.module
            self.set_up_data("fit")
            self.set_up_module(stage)
        else:
            return []
        reseed(self.config.seed, hook)
        returned = getattr(owner, hook)()
        self.loaders[split] = returned.iterables if is_a(returned, "CombinedLoader") else returned
        if returned is None or (isinstance(returned, list) and not returned):
            return []
        name = f"{type(owner).__name__}.{hook}"
        if isinstance(owner, GivenLoaders):
            name = f"the {split} loader of {self.config.data._target_}"
        loaders = _flattened(returned, name, split)
        lengths = getattr(owner, "sample_lengths", lengths_of) if split == "train" else None
        if len(loaders) == 1:
            return [LoaderSamples(loaders[0], name, lengths)]
        found = [LoaderSamples(loader, f"{name}[{number}]", None) for number, loader in enumerate(loaders)]
        for samples in found:
            if not len(samples):
                raise UserError(f"{samples.hook} has no samples, so it can have no scores. Leave it out.")
        return found

    def _build(self, key: str, label: str) -> Any:
        section = self.config[key]
        if not section._target_:
            raise UserError(
                "task=lightning needs model._target_, the import path of your LightningModule, and as a rule "
                "data._target_, that of your LightningDataModule. See docs/guides/lightning.md."
            )
        reseed(self.config.seed, label)
        return targets.build(key, {"_target_": section._target_, **(section.options or {})})
