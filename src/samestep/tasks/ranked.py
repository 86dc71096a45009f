"""The columns that `predict.top_k` and `predict.probabilities` add to a classifier's predictions."""

from collections.abc import Sequence
from typing import Any

import torch

from samestep.engine.settings import TaskConfig
from samestep.errors import UserError


def top_count(labels: Sequence[str], config: TaskConfig) -> int:
    count = config.predict.top_k or 0
    if count > len(labels):
        raise UserError(f"predict.top_k={count} is more than the model's {len(labels)} labels. Lower it.")
    return count


def ranked_columns(
    probabilities: torch.Tensor, labels: Sequence[str], config: TaskConfig, first: int
) -> dict[str, list[Any]]:
    """`first` is the first place to be given: 2 where the prediction itself is the likeliest label."""
    asked, columns = config.predict, dict[str, list[Any]]()
    count = top_count(labels, config)
    if count:
        values, order = probabilities.sort(dim=1, descending=True, stable=True)
        for place in range(first, count + 1):
            columns[f"prediction_{place}"] = [labels[number] for number in order[:, place - 1].tolist()]
            columns[f"confidence_{place}"] = values[:, place - 1].tolist()
    if asked.probabilities:
        columns |= {f"probability_{name}": each for name, each in zip(labels, probabilities.T.tolist(), strict=True)}
    return columns
