"""What leaves the module: its steps' results, and its hyperparameters."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from samestep import redact
from samestep.engine.plain_values import NotPlain, to_plain
from samestep.errors import UserError
from samestep.settings import Settings


def loss_of(result: Any) -> torch.Tensor | None:
    loss = result.get("loss") if isinstance(result, Mapping) else result
    if torch.is_tensor(loss) and loss.numel() == 1 and loss.is_floating_point():
        return loss.reshape(())
    return None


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


def plain_hyperparameters(module: Any, section: Settings) -> tuple[dict[str, Any], list[str]]:
    """Those that a checkpoint can hold, which is data, and the names that `load_from_checkpoint` must be given.

    An argument that is no module, such as an optimizer's partial, is kept as its config. Loading seldom calls it.
    """
    options = section.plain().get("options") or {}
    kept, left_out = {}, []
    for name, value in module.hparams.items():
        try:
            kept[name] = to_plain(value)
        except NotPlain:
            if name in options and not isinstance(value, nn.Module):
                kept[name] = options[name]
            elif name in options:  # Otherwise it is the argument's default.
                left_out.append(name)
    return redact.stored(kept), left_out
