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
from samestep.engine.step import Outcome, Stepper
from samestep.errors import UserError

Columns = Mapping[str, list[Any]]  # with one value for each sample
Ability = TypeVar("Ability")


class Outputs(NamedTuple):
    """What `export` returns, so that samestep can check the exported files against the model.

    Attributes:
        expected: The model's outputs for some inputs of your choice.
        found: For each exported file, by its name, its outputs for the same inputs.
    """

    expected: torch.Tensor
    found: dict[str, torch.Tensor]


@runtime_checkable
class HasBatchLoss(Protocol):
    """A task whose loss compares the samples of a global batch, as a contrastive one does. It needs no `measure`."""

    def encode(self, batch: Any) -> Any:
        """Run the model on one micro-batch, and return a tensor with a row for each sample, or a tuple or dict of such.

        Include what the loss needs besides, such as labels. A row must have the same shape in every micro-batch.
        """

    def batch_loss(self, encoded: Any) -> Outcome:
        """Return the summed loss of a whole global batch. `encoded` is what `encode` returned, with all of its rows.

        It may use parameters of its own, such as a temperature.
        """


@runtime_checkable
class Predicts(Protocol):
    """A task that can predict. Both `samestep predict` and `samestep.load` need this."""

    def predict(self, batch: Any) -> Columns:
        """Return the output's columns by name, each as a list with one value for each sample in `batch`.

        If the task supports `predict.top_k`, `predict.probabilities` or `predict.embeddings`, name them in an
        attribute, as in `predict_keys = ("embeddings",)`. The others are refused.
        """


@runtime_checkable
class ReadsInputs(Protocol):
    """A task that can read the `input` of `samestep predict`."""

    def read_inputs(self, path: str) -> Samples | Dataset:
        """Return the unlabelled samples at `path`, which is a local path or a URL."""


@runtime_checkable
class TakesItems(Protocol):
    """A task that can predict from Python, through `samestep.load`."""

    def batch_of(self, items: Sequence[Any]) -> Any:
        """Return a batch for `predict`, made from the Python objects in `items`."""


@runtime_checkable
class Answers(Protocol):
    """A task that can write the true answers beside the out-of-fold predictions of cross-validation."""

    def answers(self, batch: Any) -> Columns:
        """Return the column `target` for a labelled batch: what `predict` should have said for each sample."""


@runtime_checkable
class Exports(Protocol):
    """A task that `samestep export` can export."""

    def export(self, folder: Path) -> Outputs:
        """Write the model into `folder` in a form that needs no samestep, and return `Outputs` to check it by."""


@runtime_checkable
class ExportsAdapter(Protocol):
    """A task that can be exported with `export.merge=false`."""

    def export_adapter(self, folder: Path) -> Outputs:
        """Write only the LoRA adapters into `folder`, and return `Outputs` to check them by."""


@runtime_checkable
class HasBaseline(Protocol):
    """A task that prepares itself when `eval` or `predict` is run on a pretrained model, without a checkpoint."""

    def prepare_baseline(self, with_data: bool) -> Iterable[str]:
        """Fill `self.card` to fit the pretrained weights as they are, and return lines to print.

        `with_data` says whether there is labelled data to read. If a task lacks this method, its training split is read
        instead.
        """


@runtime_checkable
class HasPublishedHead(Protocol):
    """A task whose pretrained model may come with a trained head, whose rows are then matched to the labels by name."""

    def published_head(self) -> HeadNames | None:
        """Return the names of the pretrained model's outputs, or None if it has no trained head.

        Make the result with `HeadNames.of([names])`, from `samestep.engine.head_names`.
        """


@runtime_checkable
class AdjustsFirstWeights(Protocol):
    """A task that changes the weights that it starts from."""

    def adjust_first_weights(self, from_file: bool) -> None:
        """Change `self.model` on every rank, after pretrained weights or those of `model.weights` were loaded.

        `from_file` is True for those of `model.weights`.
        """


@runtime_checkable
class PreparesModel(Protocol):
    """A task that runs code around the building of its model, even if a subclass overrides `build_model`."""

    def assembling(self) -> AbstractContextManager[None]:
        """Return a context manager within which the model is built, sharded and loaded."""


@runtime_checkable
class InspectsSplits(Protocol):
    """A task that looks at each split, even if a subclass overrides `read`."""

    def inspect_split(self, split: str, samples: Any) -> None:
        """Receive the `samples` that `read` returned for `split`, before any of them is used."""


@runtime_checkable
class KeepsState(Protocol):
    """A task with state that a resume needs, beyond its weights and its logged values."""

    def running_state(self) -> dict[str, Any]:
        """Return this rank's state for the checkpoint. It is called on all ranks at the same time."""

    def load_running_state(self, saved: list[dict[str, Any]], training: bool) -> None:
        """Restore the state. `saved` has an entry for each rank that wrote the checkpoint.

        `training` is False if the task is only going to be scored or to predict.
        """


@runtime_checkable
class KnowsWeight(Protocol):
    """A task that knows in advance what a step's loss will be summed over."""

    def step_weight(self, samples: Samples, indices: np.ndarray) -> float | None:
        """Return the total `Outcome.weight` of the samples at `indices`, a global batch, or None if it is unknown.

        Losses are then divided by it at once, which saves rescaling the gradient afterwards.
        """


@runtime_checkable
class WrapsModule(Protocol):
    """A task that runs an ordinary LightningModule, with that module's own loaders, steps and callbacks.

    `LightningTask` implements this. A task of your own does not need it.
    """

    def wrapped_module(self) -> nn.Module:
        """It is built at the first call, which comes before the task is assembled."""

    def module_has_optimizer(self) -> bool: ...

    def further_loaders(self, split: str) -> Sequence[Samples]:
        """The samples of each loader of "val" or "test" after the first, which `read` returns."""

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
