"""A trained model in your own Python process."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import torch

from samestep.config.saved import saved_config
from samestep.config.schema import Config
from samestep.run.tasks import restore_task


class Predictor:
    def __init__(self, config: Config, device: str = "cpu") -> None:
        with torch.random.fork_rng(devices=[]):  # Building a model seeds the caller's generator.
            self.task, _ = restore_task(config.replace({"strategy.name": "auto"}), torch.device("cpu"))
        if self.task.average:
            self.task.average.swap(self.task.model)
        self.task.to(device).eval()

    @torch.no_grad()
    def predict(self, items: Sequence[Any]) -> list[dict[str, Any]]:
        """`prediction` and `confidence` for each item: an image or its path, a text, a pair of texts, or a chat."""
        if isinstance(items, str):
            raise TypeError("predict takes a list. For one input, pass [input].")
        task, size, rows = self.task, self.task.config.data.eval_batch_size or 1, []
        for first in range(0, len(items), size):
            batch = task.batch_of(items[first : first + size])
            columns = task.predict(task.transfer_batch_to_device(batch, task.device, 0))
            rows += [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        return rows


def load(path: str | PathLike[str], device: str = "cpu", trust: bool = False) -> Predictor:
    """The model of a checkpoint, or the best one of a run directory: `load(path).predict([...])`.

    `trust` lets the checkpoint name any code, which then runs. Without it, only your own task is imported.
    """
    return Predictor(saved_config(path, trust), device)
