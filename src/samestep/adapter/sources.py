"""Building the user's module and data module, and setting them up in Lightning's order."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device

from samestep import targets
from samestep.adapter.loaders import LoaderSamples, lengths_of
from samestep.adapter.refusals import check_module, defines, is_a
from samestep.errors import UserError
from samestep.seeds import reseed

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Sources:
    """Each is built when it is first needed, so that a checkpoint opens where its training data is not."""

    def __init__(self, config: Any, view: Any) -> None:
        self.config, self.view = config, view
        self.loaders: dict[str, Any] = {}
        self.samples: dict[str, LoaderSamples | None] = {}
        self.data_stages: set[str] = set()  # for which the data module has been set up
        self.module_stages: set[str] = set()
        self.data_state: dict[str, Any] | None = None  # from a checkpoint, for after the data module's setup

    @cached_property
    def module(self) -> Any:
        module = self._build("model", "LightningModule", "weights")
        check_module(module)
        return module

    @cached_property
    def datamodule(self) -> Any:
        if not self.config.data._target_:
            if self.config.data.options:
                raise UserError("data.options are for a LightningDataModule. Name it with data._target_.")
            return None
        return self._build("data", "LightningDataModule", "data")

    @cached_property
    def transfer_hooks(self) -> dict[str, Callable[..., Any]]:
        """The user's own. As in Lightning, those of the data module come before the module's."""
        owners = (self.module, self.datamodule)
        return {hook: getattr(owner, hook) for owner in owners for hook in TRANSFER_HOOKS if defines(owner, hook)}

    def transfer(self, batch: Any, device: torch.device) -> Any:
        """By the user's hooks. If there are none, the batch is on its device already."""
        if not self.transfer_hooks:
            return batch
        before, move, after = map(self.transfer_hooks.get, TRANSFER_HOOKS)
        if before:
            batch = before(batch, 0)
        batch = move(batch, device, 0) if move else move_data_to_device(batch, device)
        if after:
            batch = after(batch, 0)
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
        if split not in self.samples:
            self.samples[split] = self._read(split)
        return self.samples[split]

    def _read(self, split: str) -> LoaderSamples | None:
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
            return None
        reseed(self.config.seed, hook)
        loader = self.loaders[split] = getattr(owner, hook)()
        if loader is None or (isinstance(loader, list) and not loader):
            return None
        lengths = getattr(owner, "sample_lengths", lengths_of) if split == "train" else None
        return LoaderSamples(loader, f"{type(owner).__name__}.{hook}", lengths)

    def _build(self, key: str, kind: str, label: str) -> Any:
        section = self.config[key]
        if not section._target_:
            raise UserError(
                "task=lightning needs model._target_, the import path of your LightningModule, and as a rule "
                "data._target_, that of your LightningDataModule. See docs/lightning.md."
            )
        reseed(self.config.seed, label)
        built = targets.build(key, {"_target_": section._target_, **(section.options or {})})
        if not is_a(built, kind):
            raise UserError(f"{key}._target_={section._target_} gave a {type(built).__name__}, not a {kind}.")
        built.trainer = self.view
        return built
