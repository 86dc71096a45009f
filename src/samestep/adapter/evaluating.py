"""The module's validation, test and prediction steps, each within its hooks."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from samestep.adapter.hooks import Hooks
from samestep.adapter.sources import Sources
from samestep.batching.loader import MicroBatch, eval_batch_size
from samestep.data.splits.sets import is_further, loader_of, sets_of
from samestep.engine.predicting import outside_training
from samestep.engine.step import Outcome
from samestep.errors import UserError
from samestep.seeds import reseed


def columns_of(result: Any, samples: int, name: str = "prediction") -> dict[str, list[Any]]:
    """A column for each tensor or list that `predict_step` returned. A sample's array becomes a list."""
    if isinstance(result, tuple):
        result = {f"{name}_{number}": part for number, part in enumerate(result)}
    if isinstance(result, Mapping):
        columns: dict[str, list[Any]] = {}
        for key, part in result.items():
            columns |= columns_of(part, samples, str(key))
        return columns
    if getattr(result, "ndim", None) == 0 and samples == 1:  # after a squeeze
        result = result[None]
    values = result.tolist() if isinstance(result, torch.Tensor | np.ndarray) else result
    if not isinstance(values, list) or len(values) != samples:
        raise UserError(
            f"predict_step returned a {type(result).__name__} as {name}, which has no row for each of the batch's "
            f"{samples} samples. Return a tensor or a list with one, or a dict or a tuple of those."
        )
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    return {"input_id" if name == "id" else name: values}


def count_batches(task: Any, split: str) -> list[int]:
    """As `trainer.num_val_batches` gives them."""
    sets = sets_of(task.trainer.datamodule.splits, split) if task._trainer else {}
    return [math.ceil(len(samples) / eval_batch_size(samples, task.config.data)) for samples in sets.values()]


def check_takes_loader(module: Any, step: str) -> None:
    """For a split of several loaders. Lightning refuses the same, but only once it gets there."""
    for hook in (step, *(f"on_{step.removesuffix('_step')}_batch_{moment}" for moment in ("start", "end"))):
        asked = inspect.signature(getattr(module, hook)).parameters
        if "dataloader_idx" not in asked and all(each.kind != each.VAR_POSITIONAL for each in asked.values()):
            raise UserError(
                f"{type(module).__name__}.{hook} takes no dataloader_idx, and there are several loaders. "
                "Add dataloader_idx=0 to its arguments."
            )


class Evaluator:
    def __init__(self, stepper: Any) -> None:
        self.stepper = stepper
        self.task = stepper.task
        self.sources: Sources = stepper.sources
        self.hooks: Hooks = stepper.hooks

    def score(self, micro: MicroBatch) -> Outcome:
        task = self.task
        split, stage = ("test", "test") if task.trainer.testing else ("val", "validation")
        one_of_several = task.logged_values.period.split
        loader = None
        if one_of_several:
            loader = loader_of(one_of_several) or 0
        index = self._seed_by_index(micro, one_of_several or split)
        with self.stepper.collecting(micro, micro.number):
            batch = self.sources.transfer(micro.batch, task.device, loader or 0)
            weight = self.stepper.weight_of(micro, batch)
            task.logged_values.held.share = None
            return self.stepper.outcome_of(micro, self._run_within_hooks(stage, micro, batch, index, loader), weight)

    def predict(self, micro: MicroBatch) -> dict[str, list[Any]]:
        index = self._seed_by_index(micro, "predict")
        with outside_training(self.task, micro), self.stepper.collecting(micro, index):
            batch = self.sources.transfer(micro.batch, self.task.device)
            result = self._run_within_hooks("predict", micro, batch, index)
        if not micro.real:
            return {}
        return {"id": micro.samples.tolist(), **columns_of(result, len(micro.samples))}

    def _run_within_hooks(
        self, stage: str, micro: MicroBatch, batch: Any, index: int, loader: int | None = None
    ) -> Any:
        """As in Lightning, they get `dataloader_idx` only if there are several loaders."""
        place = (index,) if loader is None else (index, loader)
        if micro.real:
            self.hooks.call(f"on_{stage}_batch_start", batch, *place)
        result = self.task.model.run(f"{stage}_step", batch, *place)
        if micro.real:
            self.hooks.call(f"on_{stage}_batch_end", result, batch, *place)
        return result

    def _seed_by_index(self, micro: MicroBatch, split: str) -> int:
        """Returns the batch's index in the whole split."""
        task = self.task
        index = int(micro.samples[0]) // eval_batch_size(task.trainer.datamodule.splits[split], task.config.data)
        labels = (split, index) if is_further(split) else (index,)
        reseed(task.config.seed, "evaluation", *labels, cuda=task.device.type != "cpu")
        return index
