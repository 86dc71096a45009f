"""Telling by its contents that a value has changed, where its stamp does not show it."""

import pickle
import random
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from samestep.engine.snapshots import stamp_of
from samestep.observers.places import GENERATORS
from samestep.parallel.digest import INTEGERS, checksums


def contents_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """Something to compare, for each value that can change where it lies."""
    contents: dict[str, Any] = {}
    tensors: dict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
    for path, value in values.items():
        if is_plain_tensor(value) and not value.is_complex() and value.element_size() in INTEGERS:
            tensors[value.device][path] = value
        elif isinstance(value, torch.Generator):
            contents[path] = value.initial_seed(), value.get_state().tolist()
        elif isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            contents[path] = pickle.dumps(value)
        elif type(value) is np.ndarray and value.dtype.kind in "biuf" and value.itemsize in INTEGERS:
            contents[path] = value.view(f"u{value.itemsize}").sum()
        elif isinstance(value, LRScheduler):
            contents[path] = stamp_of(value)
    for on_one_device in tensors.values():
        contents |= checksums(on_one_device)
    return {path: contents[path] for path in values if path in contents}


def is_plain_tensor(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_nested or value.is_quantized)
