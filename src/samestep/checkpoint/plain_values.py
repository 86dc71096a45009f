"""Values in the forms that a checkpoint may hold: tensors, numbers, texts, and lists, tuples and dicts of those."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection

ARRAY, ON_DEVICE = "numpy array", "on the device"  # the keys under which such values are wrapped


class NotPlain(Exception):
    pass


def to_plain(value: Any) -> Any:
    """A copy on the CPU. Raises NotPlain for any other object."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if torch.is_tensor(value):
        copy = value.detach().to("cpu", copy=True).as_subclass(torch.Tensor)
        return copy if value.is_cpu else {ON_DEVICE: copy}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {ARRAY: torch.from_numpy(value.copy())}
    if isinstance(value, Mapping):
        return {to_plain(key): to_plain(member) for key, member in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(to_plain, value))
    raise NotPlain(type(value).__name__)


def from_plain(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        if value.keys() == {ARRAY}:
            return value[ARRAY].numpy().copy()
        if value.keys() == {ON_DEVICE}:
            return value[ON_DEVICE].to(device, copy=True)
        return {key: from_plain(member, device) for key, member in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(from_plain(member, device) for member in value)
    return value.clone() if torch.is_tensor(value) else value


def without_numpy_scalars(value: Any) -> Any:
    """A schedule that is written with np.cos leaves them in the optimizer and the scheduler."""
    return apply_to_collection(value, np.generic, lambda scalar: scalar.item(), allow_frozen=True)
