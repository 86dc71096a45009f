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
    def __init__(self, config: TaskConfig, card: dict[str, Any] | None = None) -> None:
        """`card` is what the task learnt from its data and its model's source, such as label names.

        It is saved in checkpoints and handed back here, so it holds only plain values and tensors.
        """
        super().__init__()
        self.config = config
        self.card = card or {}
        self.resumed_card: dict[str, Any] | None = None  # that of the checkpoint which this run continues

    # What a task must write

    def read(self, split: str) -> Samples | Dataset | None:
        """The "train", "val" or "test" split, or None if there is none. Training reads "train" first."""
        raise UserError(f"{type(self).__name__} defines no read(split), which returns a Dataset or None.")

    def build_model(self, pretrained: bool) -> nn.Module:
        """It becomes `self.model`. `pretrained` is False also when a checkpoint is about to replace the weights."""
        raise UserError(f"{type(self).__name__} defines no build_model(pretrained), which returns an nn.Module.")

    def measure(self, batch: Any) -> Outcome:
        """Run the model on one micro-batch, in training and in evaluation alike, and return its summed loss.

        `batch` is what the data set's `collate` made, already on the device. `self.training` tells the two apart.
        Draw any random numbers from the global generators, which are seeded for this micro-batch.
        """
        raise UserError(f"{type(self).__name__} defines no measure(batch), which returns an Outcome.")

    # What it may write

    def metrics(self) -> Mapping[str, Metric]:
        """New metrics for one evaluation, by name."""
        return {}

    def higher_is_better(self, score: str) -> bool | None:
        """For `checkpoint.mode=auto`. None if it is not known."""
        if score == "loss":
            return False
        return getattr(self.metrics().get(score), "higher_is_better", None)

    def mistakes(self, outcome: Outcome) -> torch.Tensor | None:
        """For the report, a row for each sample: the confidence (0 if it is right), the output said, the true one."""
        return None

    def configure_optimizers(self) -> Any:
        return build_optimizer(self, self.config.optimizer, named_model(self), self.card.get("no_weight_decay", ()))

    def describe_data(self, splits: dict[str, Samples]) -> Iterable[str]:
        """Lines for the console, before training."""
        return []

    def continue_from(self, card: dict[str, Any]) -> None:
        """On a resume, before the data is read. `card` is the checkpoint's."""
        self.resumed_card = card

    def find_head(self) -> nn.Module | None:
        """The layer whose input is a sample's embedding. None: the last nn.Linear that runs."""
        return None

    def pool(self, features: torch.Tensor, batch: Any) -> torch.Tensor:
        """From the head's input to one vector for each sample, if the head sees several, as for each token."""
        return features

    # What it may call

    def log(self, *arguments: Any, **options: Any) -> None:
        """The value becomes the weighted mean over the global batch, or over the evaluated split."""
        self.logged_values.log(*arguments, **options)

    @cached_property
    def total_steps(self) -> int:
        """The run's length, or 0 outside training."""
        with contextlib.suppress(RuntimeError, AttributeError):  # There is no Trainer, or it has no plan.
            return self.trainer.datamodule.total_steps  # type: ignore[attr-defined]
        return 0

    @cached_property
    def steps_per_epoch(self) -> int:
        if not self.total_steps:
            return 0
        return self.trainer.datamodule.timeline.steps_per_epoch  # type: ignore[attr-defined]

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = None, trust: bool = False) -> Self:  # type: ignore[override]
        """The trained task of a checkpoint or a run directory, in evaluation mode. `trust` is as in `samestep.load`."""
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
