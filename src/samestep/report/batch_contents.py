"""What a batch of any shape holds, as a table."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from samestep.report.console import table

MOST_ITEMS = 8  # of a list, that get a row each


def contents(batch: Any) -> str:
    return table([["name", "shape", "type", "values"], *_rows("batch", batch)])


def _rows(name: str, value: Any) -> Iterator[list[str]]:
    if isinstance(value, torch.Tensor | np.ndarray):
        shape = "nested" if getattr(value, "is_nested", False) else " x ".join(map(str, value.shape))
        yield [name, shape or "scalar", str(value.dtype).removeprefix("torch."), _range(value)]
    elif isinstance(value, Mapping) and value:
        for key, part in value.items():
            yield from _rows(f"{name}[{key!r}]", part)
    elif dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        for field in getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]:
            yield from _rows(f"{name}.{field}", getattr(value, field))
    elif isinstance(value, list | tuple):
        if all(isinstance(part, str | bytes | int | float) for part in value):
            yield [name, str(len(value)), type(value).__name__, _beginning(value)]
            return
        for number, part in enumerate(value[:MOST_ITEMS]):
            yield from _rows(f"{name}[{number}]", part)
        if len(value) > MOST_ITEMS:
            yield [f"{name}[{MOST_ITEMS}:]", str(len(value) - MOST_ITEMS), type(value).__name__, "not shown"]
    else:
        yield [name, "", type(value).__name__, _beginning(value)]


def _range(array: torch.Tensor | np.ndarray) -> str:
    if isinstance(array, torch.Tensor):
        if array.is_nested:
            array = torch.cat([part.flatten() for part in array.unbind()])
        if array.dtype == torch.bfloat16:  # NumPy has none.
            array = array.float()
        array = array.to_dense().numpy(force=True)
    if array.dtype.kind not in "biuf" or not array.size:
        return _beginning(array.ravel()[:MOST_ITEMS].tolist())
    if array.dtype.kind != "f":
        return f"{array.min()} to {array.max()}"
    finite = array[np.isfinite(array)]
    parts = [f"{finite.min():.4g} to {finite.max():.4g}, mean {finite.mean(dtype=float):.4g}"] if finite.size else []
    if finite.size < array.size:
        parts.append(f"{array.size - finite.size:,} NaN or infinite")
    return ", ".join(parts)


def _beginning(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else f"{text[:57]}..."
