"""What a task can do beyond training. It has one of these abilities if it defines the methods, and inherits nothing."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
import torch
from lightning import Callback
from torch import nn
from torch.utils.data import Dataset

from samestep.data.samples import Samples
from samestep.engine.head_names import HeadNames
from samestep.engine.step import Stepper
from samestep.errors import UserError

Columns = Mapping[str, list[Any]]  # with one value for each sample
Ability = TypeVar("Ability")


class Outputs(NamedTuple):
    """For some inputs, the model's outputs and those of each file that was exported."""

    expected: torch.Tensor
    found: dict[str, torch.Tensor]


@runtime_checkable
class Predicts(Protocol):
    def predict(self, batch: Any) -> Columns:
        """The columns of the predictions. An attribute `predict_keys` lists the keys of `predict` that it honours."""


@runtime_checkable
class ReadsInputs(Protocol):
    def read_inputs(self, path: str) -> Samples | Dataset:
        """Unlabelled samples for `samestep predict`, from a path or a URL."""


@runtime_checkable
class TakesItems(Protocol):
    def batch_of(self, items: Sequence[Any]) -> Any:
        """A batch for `predict`, from inputs that a Python program holds."""


@runtime_checkable
class Answers(Protocol):
    def answers(self, batch: Any) -> Columns:
        """For a labelled batch, the column `target`: what `predict` should have said of each sample."""


@runtime_checkable
class Exports(Protocol):
    def export(self, folder: Path) -> Outputs:
        """Write a model that needs nothing of samestep."""


@runtime_checkable
class ExportsAdapter(Protocol):
    def export_adapter(self, folder: Path) -> Outputs:
        """Write LoRA's adapters alone."""


@runtime_checkable
class HasBaseline(Protocol):
    def prepare_baseline(self, with_data: bool) -> Iterable[str]:
        """Fill the card to fit the first weights as they are, for use without a checkpoint.

        Returns lines for the console. A task without this method has its training split read.
        """


@runtime_checkable
class HasPublishedHead(Protocol):
    def published_head(self) -> HeadNames | None:
        """What the outputs of the pretrained model stand for, if it has a trained head."""


@runtime_checkable
class AdjustsFirstWeights(Protocol):
    def adjust_first_weights(self, from_file: bool) -> None:
        """On every rank, once pretrained weights or those of `model.weights` are in the model."""


@runtime_checkable
class PreparesModel(Protocol):
    def assembling(self) -> AbstractContextManager[None]:
        """A context in which the model is built, sharded and loaded, whoever has overridden `build_model`."""


@runtime_checkable
class InspectsSplits(Protocol):
    def inspect_split(self, split: str, samples: Any) -> None:
        """What `read` has returned, whoever has overridden that, before any of it is used."""


@runtime_checkable
class KeepsState(Protocol):
    """A task that keeps more than its weights and what it logs."""

    def running_state(self) -> dict[str, Any]:
        """This rank's part. It is asked of every rank at once."""

    def load_running_state(self, saved: list[dict[str, Any]], training: bool) -> None:
        """`saved` has that of each rank that wrote the checkpoint."""


@runtime_checkable
class KnowsWeight(Protocol):
    def step_weight(self, samples: Samples, indices: np.ndarray) -> float | None:
        """That of a global batch, beforehand. Losses are divided by it at once, which spares rescaling the gradient."""


@runtime_checkable
class WrapsModule(Protocol):
    """It runs an ordinary LightningModule, which brings its own loaders, steps and callbacks."""

    def wrapped_module(self) -> nn.Module:
        """It is built at the first call, which comes before the task is assembled."""

    def module_has_optimizer(self) -> bool: ...

    def make_stepper(self, device: torch.device) -> Stepper: ...

    def adopt_callbacks(self, callbacks: dict[str, Callback]) -> dict[str, Callback]:
        """The user's callbacks by name, as the Trainer should get them."""

    def prepare_on_node(self, first_of_job: bool) -> None:
        """On each node's first rank, before any rank reads."""

    def load_extras(self, checkpoint: dict[str, Any]) -> None:
        """What a checkpoint holds beside the weights and the logged values, for a task that will not be trained."""

    def close_data(self) -> None:
        """After the job's last use of it."""


def read_and_inspect(task: Any, split: str) -> Any:
    samples = task.read(split)
    if samples is not None and isinstance(task, InspectsSplits):
        task.inspect_split(split, samples)
    return samples


def named_model(task: Any) -> nn.Module:
    """The module by whose names `model.weights` and `optimizer.groups` go."""
    return task.wrapped_module() if isinstance(task, WrapsModule) else task.model


LACKING: dict[Any, str] = {
    ReadsInputs: "{task} cannot predict: it needs read_inputs(path) and predict(batch).",
    Predicts: "{task} cannot predict: it defines no predict(batch), which returns columns.",
    TakesItems: "{task} cannot predict from Python: it defines no batch_of.",
    Exports: "{task} cannot be exported: it defines no export.",
    ExportsAdapter: "export.merge=false is for LoRA, and {task} defines no export_adapter.",
}


def require(task: object, ability: type[Ability]) -> Ability:
    """The task, if it has the ability."""
    if not isinstance(task, ability):
        raise UserError(LACKING[ability].format(task=type(task).__name__))
    return task
