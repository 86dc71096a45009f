"""The base of every task. A task builds a model and measures batches; it knows nothing of ranks.

protocols.py has what it can do beyond that, such as predicting and exporting.
"""

import contextlib
import importlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import torch
from torch import nn
from torch.utils.data import Dataset
from torchmetrics import Metric

from samestep.data.samples import Samples
from samestep.engine.hand_over import HandOver
from samestep.engine.optimizers import build_optimizer
from samestep.engine.protocols import Outputs as Outputs
from samestep.engine.protocols import WrapsModule, named_model
from samestep.engine.settings import TaskConfig
from samestep.engine.step import Outcome
from samestep.errors import UserError


class Task(HandOver):
    """The base class of every task. A task says which data, model and loss to train with.

    Write `read`, `build_model` and `measure`, and samestep does the rest on any number of ranks. It is a
    LightningModule, so you can also override Lightning's hooks, such as `on_train_start`. samestep creates the task
    from the key `task._target_`.

    Attributes:
        config: The run's settings, as in `self.config.model.name`. Keys that the task's YAML file adds are there too.
        card: A dict for what the task learns from its data, such as the label names under "labels". Every checkpoint
            stores it, so that `build_model` works later without the data. Put only plain values and tensors in it.
        model: The module that `build_model` returned. It does not exist yet while the data is read.
    """

    def __init__(self, config: TaskConfig, card: dict[str, Any] | None = None) -> None:
        """`card` is given when the task is restored from a checkpoint."""
        super().__init__()
        self.config = config
        self.card = card or {}
        self.resumed_card: dict[str, Any] | None = None  # that of the checkpoint which this run continues

    # What a task must write

    def read(self, split: str) -> Samples | Dataset | None:
        """Return the data of the "train", "val" or "test" split, or None if there is no such split.

        Return `Samples` or a map-style torch `Dataset`. Training reads "train" first. If there is no "val", a part of
        "train" is held out for validation.
        """
        raise UserError(f"{type(self).__name__} defines no read(split), which returns a Dataset or None.")

    def build_model(self, pretrained: bool) -> nn.Module:
        """Return the model, which becomes `self.model`.

        `pretrained` says whether to load the model's published weights. It is False if `model.pretrained` is, and also
        when a checkpoint is about to replace the weights.
        """
        raise UserError(f"{type(self).__name__} defines no build_model(pretrained), which returns an nn.Module.")

    def measure(self, batch: Any) -> Outcome:
        """Run the model on one micro-batch, and return an `Outcome` with the summed loss.

        This is called in both training and evaluation, and `self.training` tells you which. `batch` is what the data
        set's `collate` made, and is already on the device. Draw any random numbers from the global generators of torch,
        NumPy or Python, which are seeded for this micro-batch.
        """
        raise UserError(f"{type(self).__name__} defines no measure(batch), which returns an Outcome.")

    # What it may write

    def metrics(self) -> Mapping[str, Metric]:
        """Return new torchmetrics for one evaluation, by name.

        Each is updated with the `predictions` and `targets` of every `Outcome`. It is reported as `val/<name>` or
        `test/<name>`. A metric that computes a dict is reported under the dict's keys.
        """
        return {}

    def higher_is_better(self, score: str) -> bool | None:
        """Return whether a higher value of a score, such as "accuracy", is better, or None if that is not known.

        `checkpoint.mode=auto` asks this. By default, the metric of that name answers.
        """
        if score == "loss":
            return False
        return getattr(self.metrics().get(score), "higher_is_better", None)

    def mistakes(self, outcome: Outcome) -> torch.Tensor | None:
        """Return what the report needs to show the most confident mistakes, or None to show none.

        The tensor has a row of three numbers for each sample in `outcome`: the model's confidence (0 if it was right),
        the index of the predicted class, and the index of the true class.
        """
        return None

    def configure_optimizers(self) -> Any:
        """Return the one optimizer. By default it is built from the `optimizer` keys.

        The schedule in the `scheduler` keys scales each parameter group's learning rate. If you also return a
        scheduler, in one of Lightning's forms, it is used instead.
        """
        return build_optimizer(self, self.config.optimizer, named_model(self), self.card.get("no_weight_decay", ()))

    def describe_data(self, splits: dict[str, Samples]) -> Iterable[str]:
        """Return lines to print before training. `splits` holds the data of each split, by its name."""
        return []

    def continue_from(self, card: dict[str, Any]) -> None:
        """Receive the checkpoint's `card` when a run is resumed. This is called before the data is read."""
        self.resumed_card = card

    def find_head(self) -> nn.Module | None:
        """Return the layer whose input is a sample's embedding. By default it is the last `nn.Linear` to run."""
        return None

    def pool(self, features: torch.Tensor, batch: Any) -> torch.Tensor:
        """Turn `features`, the head's input for `batch`, into one embedding for each sample, and return those.

        Override this if the head gets several vectors for a sample, such as one for each token.
        """
        return features

    # What it may call

    def log(self, *arguments: Any, **options: Any) -> None:
        """Record a value from within `measure`, as in `self.log("train/entropy", value)`.

        The value is averaged over the global batch, or over the evaluated split, and is weighted like the loss. In
        evaluation, `train/<name>` becomes `val/<name>` or `test/<name>`.
        """
        self.logged_values.log(*arguments, **options)

    @cached_property
    def total_steps(self) -> int:
        """The number of optimizer steps in the whole run, or 0 outside training."""
        with contextlib.suppress(RuntimeError, AttributeError):  # There is no Trainer, or it has no plan.
            return self.trainer.datamodule.total_steps  # type: ignore[attr-defined]
        return 0

    @cached_property
    def steps_per_epoch(self) -> int:
        """The number of optimizer steps in one epoch, or 0 outside training."""
        if not self.total_steps:
            return 0
        return self.trainer.datamodule.timeline.steps_per_epoch  # type: ignore[attr-defined]

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = None, trust: bool = False) -> Self:  # type: ignore[override]
        """Return the trained task of a checkpoint or a run directory, in evaluation mode.

        `map_location` is the device, by default the CPU. `trust` is as in `samestep.load`.
        """
        # By its public name, because reading a checkpoint's config lies in a layer above this one.
        task = importlib.import_module("samestep").load(checkpoint_path, map_location or "cpu", trust).task
        if not isinstance(task, cls):
            raise UserError(f"{checkpoint_path} holds a {type(task).__name__}, which is no {cls.__name__}.")
        return task


def has_own_optimizer(task: Task) -> bool:
    if isinstance(task, WrapsModule):
        return task.module_has_optimizer()
    return type(task).configure_optimizers is not Task.configure_optimizers


def has_plain_optimizer(task: Task) -> bool:
    """Whether `optimizer.name` and `optimizer.lr` describe it."""
    optimizer, scheduler = task.config.optimizer, task.config.scheduler
    return not (has_own_optimizer(task) or optimizer._target_ or optimizer.groups or scheduler._target_)


def output_names(card: Mapping[str, Any]) -> list[str] | None:
    """What the model's outputs stand for, if a task keeps that. A run cannot be resumed with other names."""
    return card.get("labels")
