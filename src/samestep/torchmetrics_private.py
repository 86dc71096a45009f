"""Every use of torchmetrics' private parts, each with what the public interface lacks.

They are why pyproject.toml has an upper bound for torchmetrics. tests/test_private_parts.py tries each of them.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torchmetrics import Metric


def defaults(metric: Metric) -> dict[str, Any]:
    """What `reset` gives each state. `add_state` takes it, and nothing gives it back."""
    return metric._defaults


def reductions(metric: Metric) -> dict[str, Any]:
    """Each state's `dist_reduce_fx`, which nothing gives back either."""
    return metric._reductions


def set_update_count(metric: Metric, count: int) -> None:
    """`update_count` can only be read, and a state that is put back needs its count."""
    metric._update_count = count


def latest_value(metric: Metric) -> Any:
    """That of the latest call. It can belong to a graph, and `deepcopy` must then be told to leave it."""
    return metric._forward_cache


def set_input_dtype(aggregator: Metric, dtype: torch.dtype) -> None:
    """An aggregator rounds its inputs to this. `set_dtype` would convert every state too."""
    aggregator._dtype = dtype


def replace_merge(metric: Metric, merge: Callable[..., None]) -> None:
    """`compute` then calls `merge` to bring in the other ranks. A `dist_sync_fn` sees only one tensor at a time."""
    metric.sync_on_compute = metric._to_sync = True
    metric._sync_dist = merge  # type: ignore[method-assign]


def replace_bincount(bincount: Callable[..., torch.Tensor]) -> None:
    """No argument chooses how a metric counts. Each of torchmetrics' modules holds the function under its own name."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torchmetrics.") and "_bincount" in vars(module):
            vars(module)["_bincount"] = bincount
