"""Building the user's module and data module, and setting them up in Lightning's order."""

from functools import cached_property
from typing import Any

from samestep import targets
from samestep.adapter.loaders import LoaderSamples, lengths_of
from samestep.adapter.refusals import check_module, defines, is_a
from samestep.errors import UserError
from samestep.seeds import reseed


class Sources:
    """Each is built when it is first needed, so that a checkpoint opens where its training data is not."""

    def __init__(self, config: Any, view: Any) -> None:
        self.config, self.view = config, view
        self.loaders: dict[str, Any] = {}
        self.samples: dict[str, LoaderSamples | None] = {}
        self.done: set[tuple[str, str]] = set()  # who has been set up, and for which stage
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

    def prepare(self, first_of_job: bool) -> None:
        for owner in (self.datamodule, self.module):
            if owner is not None and (first_of_job or owner.prepare_data_per_node):
                reseed(self.config.seed, "prepare data")
                owner.prepare_data()

    def set_up_data(self, stage: str) -> Any:
        if self.datamodule is not None and self._set_up("data", self.datamodule, stage) and self.data_state:
            self.datamodule.load_state_dict(self.data_state)
        return self.datamodule

    def load_data_state(self, state: dict[str, Any] | None) -> None:
        self.data_state = state
        if state and any(key == "data" for key, _ in self.done):
            self.datamodule.load_state_dict(state)

    def tear_down_data(self) -> None:
        for stage in sorted(stage for key, stage in self.done if key == "data"):
            self.datamodule.teardown(stage=stage)

    def set_up_module(self, stage: str) -> bool:
        """`fit` always comes first, so that the module has the layers that it had in training."""
        if stage != "fit":
            self.set_up_module("fit")
        new = self._set_up("model", self.module, stage)
        if new and stage == "fit":
            self.module.configure_model()
        return new

    def read(self, split: str) -> LoaderSamples | None:
        """As in Lightning, a loader of the data module comes before the module's own."""
        if split not in self.samples:
            hook, stage = f"{split}_dataloader", "fit" if split in ("train", "val") else split
            owner = self.datamodule if defines(self.datamodule, hook) else self.module
            loader: Any = None
            if defines(owner, hook):
                if stage == "test" or owner is self.module:
                    self.set_up_data("fit")
                self.set_up_module(stage) if owner is self.module else self.set_up_data(stage)
                reseed(self.config.seed, hook)
                loader = self.loaders[split] = getattr(owner, hook)()
            lengths = getattr(owner, "sample_lengths", lengths_of) if split == "train" else None
            absent = loader is None or (isinstance(loader, list) and not loader)
            self.samples[split] = None if absent else LoaderSamples(loader, f"{type(owner).__name__}.{hook}", lengths)
        return self.samples[split]

    def _set_up(self, key: str, owner: Any, stage: str) -> bool:
        if (key, stage) in self.done:
            return False
        self.done.add((key, stage))
        reseed(self.config.seed, "set up", key)  # A random_split is then the same on every rank and in every stage.
        owner.setup(stage=stage)
        return True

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
