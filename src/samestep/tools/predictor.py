"""A trained model in your own Python process."""

import contextlib
import warnings
from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric

from samestep.config.saved import saved_config
from samestep.config.schema import KEYS, Config
from samestep.data.text.truncated import INPUT_TRUNCATED, TextBatch
from samestep.engine.predicting import check_predict_keys, predict_keys, predicted_columns
from samestep.engine.protocols import TakesItems, require
from samestep.errors import UserError
from samestep.settings import describe
from samestep.tools.restoring import restore_task


class Predictor:
    def __init__(self, config: Config, device: str = "cpu") -> None:
        target = torch.empty(0, device=device).device
        current = contextlib.nullcontext() if target.type == "cpu" else torch.accelerator.device_index(target.index)
        # Building a model seeds the caller's generators.
        with current, torch.random.fork_rng([] if target.type == "cpu" else [target], device_type=target.type):
            self.task, _ = restore_task(config.replace({"strategy.name": "auto"}), target)
        if self.task.average:
            self.task.average.swap(self.task.model)
        if config.model.lora and config.model.base_dtype == "bfloat16":  # Nothing here runs under autocast.
            self.task.model.float()
        if not _has_float64(target):
            if config.trainer.precision == "64-true":
                warnings.warn(f"{device} has no float64, so this 64-true model runs in float32.", stacklevel=3)
            self.task.float()
            for part in self.task.modules():
                if isinstance(part, Metric):  # It ignores `float`, and samestep keeps its sums in float64.
                    part.set_dtype(torch.float32)
        self.task.to(target).eval()

    def predict(
        self,
        items: Sequence[Any],
        top_k: int | None = None,
        probabilities: bool | None = None,
        embeddings: bool | None = None,
    ) -> list[dict[str, Any]]:
        """A row of the predictions file for each item: an image or its path, a text, a pair of texts, or a chat.

        The keywords are the keys of `predict`. Those that are left out are as the run had them.
        """
        if isinstance(items, str):
            raise TypeError("predict takes a list. For one input, pass [input].")
        given = {"top_k": top_k, "probabilities": probabilities, "embeddings": embeddings}
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            declared = KEYS[f"predict.{name}"]
            if not declared.accepts(value):
                raise UserError(f"{name}={value!r} is not allowed. It must be {describe(declared.type)}.")
        config, stored = self.task.config, self.task.config.predict
        check_predict_keys(self.task, given, stored)
        config["predict"] = stored.replace(given)
        try:
            return self._rows(items)
        finally:
            config["predict"] = stored

    @torch.no_grad()
    def _rows(self, items: Sequence[Any]) -> list[dict[str, Any]]:
        task, size, rows = self.task, self.task.config.data.eval_batch_size or 1, []
        for first in range(0, len(items), size):
            chosen = items[first : first + size]
            batch = require(task, TakesItems).batch_of(chosen)
            columns = dict(predicted_columns(task, task.transfer_batch_to_device(batch, task.device, 0), len(chosen)))
            if isinstance(batch, TextBatch) and batch.truncated:
                columns[INPUT_TRUNCATED] = batch.truncated
            if "embeddings" in predict_keys(task) and "embedding" in columns:
                columns["embedding"] = [np.asarray(vector).tolist() for vector in columns["embedding"]]
            rows += [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        return rows


def _has_float64(device: torch.device) -> bool:
    """Apple's MPS has none."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def load(path: str | PathLike[str], device: str = "cpu", trust: bool = False) -> Predictor:
    """The model of a checkpoint, or the best one of a run directory: `load(path).predict([...])`.

    `trust` lets the checkpoint name any code, which then runs. Without it, only your own task is imported.
    """
    return Predictor(saved_config(path, trust), device)
