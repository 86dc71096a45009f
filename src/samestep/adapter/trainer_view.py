"""`self.trainer`, as the module and its callbacks see it."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import LightningEnvironment

from samestep.adapter.evaluating import count_batches
from samestep.adapter.seats import Rank, Seat
from samestep.batching.loader import plan_for
from samestep.batching.timeline import Timeline
from samestep.callbacks.checkpoints import Checkpoints
from samestep.distributed.topology import find_topology
from samestep.errors import UserError

LOADERS = ("train_dataloader", "val_dataloaders", "test_dataloaders", "predict_dataloaders")


class TrainerView:
    """The Trainer of a run in one process, whose batch is the global batch. All else comes from the real one.

    Code that divides a batch size or multiplies a rate by `world_size` thus means the same on any layout.
    `global_rank` and `is_global_zero` are true, so that one rank writes the module's own files. A training step gets
    the answers of its micro-batch's `Seat`.
    """

    num_devices = num_nodes = accumulate_grad_batches = 1
    gradient_clip_algorithm = None  # Lightning would refuse any other that the module asks `clip_gradients` for.

    def __init__(self, task: Any) -> None:
        vars(self).update(task=task, seat=None)

    @contextlib.contextmanager
    def seated(self, seat: Seat | None) -> Iterator[None]:
        """Around `training_step`."""
        vars(self)["seat"] = seat
        try:
            yield
        finally:
            vars(self)["seat"] = None

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """The module's. A batch of an evaluation is whole, and by an epoch's end each rank holds what all collected."""
        if self.seat is None:
            return data
        if group not in (None, torch.distributed.group.WORLD):
            raise UserError("self.all_gather is given a group, but any rank may run any micro-batch. Leave it out.")
        return self.task.stepper.objective.all_gather(data)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in LOADERS:
            return self.task.sources.loaders.get(name.partition("_")[0])
        return getattr(self.task._trainer or self._early, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.task._trainer or self._early, name, value)

    def __deepcopy__(self, _: object) -> "TrainerView":
        return self

    @cached_property
    def _early(self) -> Trainer:
        """`setup` runs before the real one is made, because the model must be whole by then."""
        quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        plugins = LightningEnvironment()
        return Trainer(
            accelerator="cpu", devices=1, plugins=plugins, default_root_dir=self.task.config.run_dir, **quiet
        )

    @cached_property
    def _timeline(self) -> Timeline:
        config = self.task.config
        return Timeline.of(config.trainer, len(plan_for(self.task.read("train"), config.data, config.sampler, 0)))

    @property
    def global_step(self) -> int:
        return self.task.stepper.global_step() if hasattr(self.task, "stepper") else 0

    @property
    def world_size(self) -> int:
        return 1 if self.seat is None else self.seat.world_size

    @property
    def global_rank(self) -> int:
        return self._as_rank(find_topology().rank)

    @property
    def local_rank(self) -> int:
        return self._as_rank(find_topology().local_rank)

    def _as_rank(self, number: int) -> int:
        if self.seat is None:
            return number
        if self.seat.rank is not None:
            return self.seat.rank
        rank = Rank(number)
        rank.is_first = self.seat.is_first
        return rank

    @property
    def is_global_zero(self) -> bool:
        return find_topology().rank == 0 if self.seat is None else self.seat.is_first

    @property
    def lightning_module(self) -> Any:
        return self.task.module

    model = lightning_module

    @property
    def datamodule(self) -> Any:
        sources = self.task.sources
        if not sources.data_stages:
            sources.set_up_data("fit")
        return sources.datamodule

    @property
    def logger(self) -> Any:
        """Where there is none, as under `verify`, what the module writes to it is dropped."""
        return self.__getattr__("logger") or DummyLogger()

    @property
    def loggers(self) -> list[Any]:
        return self.__getattr__("loggers") or [DummyLogger()]

    @property
    def logged_metrics(self) -> dict[str, Any]:
        return self.callback_metrics

    progress_bar_metrics = logged_metrics

    @property
    def checkpoint_callback(self) -> Any:
        """The user's ModelCheckpoint, or else what one would say of the run's own checkpoints."""
        saving = self.checkpoint_callbacks
        ours = (each.as_model_checkpoint() for each in saving if isinstance(each, Checkpoints))
        return next(chain((each for each in saving if isinstance(each, ModelCheckpoint)), ours), None)

    @property
    def log_dir(self) -> str:
        """Lightning's own is a collective."""
        return self.task.config.run_dir

    @property
    def callbacks(self) -> list[Any]:
        return [*self.task.hooks.callbacks, *self.__getattr__("callbacks")]

    @property
    def estimated_stepping_batches(self) -> int:
        return self._timeline.total

    @property
    def num_training_batches(self) -> int:
        return self._timeline.steps_per_epoch

    @property
    def max_epochs(self) -> int | None:
        settings = self.task.config.trainer
        return self._timeline.epochs if settings.max_steps > 0 else settings.max_epochs

    @property
    def max_steps(self) -> int:
        return self.task.config.trainer.max_steps

    @property
    def is_last_batch(self) -> bool:
        return self.task.stepper.batch_index + 1 == self._timeline.steps_per_epoch

    @property
    def gradient_clip_val(self) -> float | None:
        return self.task.config.trainer.gradient_clip_val

    @property
    def num_val_batches(self) -> list[int]:
        return count_batches(self.task, "val")

    @property
    def num_test_batches(self) -> list[int]:
        return count_batches(self.task, "test")
