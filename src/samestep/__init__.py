"""Training whose result does not depend on how many devices it is spread over."""

import importlib
from typing import TYPE_CHECKING, Any

from samestep.version import __version__ as __version__

if TYPE_CHECKING:
    from samestep.batching.sampler import BucketedDistributedSampler
    from samestep.cli import main
    from samestep.data.samples import Samples
    from samestep.data.tables.table import Table
    from samestep.engine.step import Outcome, at_least_float32
    from samestep.engine.task import Outputs, Task
    from samestep.errors import UserError
    from samestep.tools.restoring import load

__all__ = [
    "BucketedDistributedSampler",
    "Outcome",
    "Outputs",
    "Samples",
    "Table",
    "Task",
    "UserError",
    "at_least_float32",
    "load",
    "main",
]
_HOMES = {
    "BucketedDistributedSampler": "samestep.batching.sampler",
    "Outcome": "samestep.engine.step",
    "Outputs": "samestep.engine.task",
    "Samples": "samestep.data.samples",
    "Table": "samestep.data.tables",
    "Task": "samestep.engine.task",
    "UserError": "samestep.errors",
    "at_least_float32": "samestep.engine.step",
    "load": "samestep.tools.restoring",
    "main": "samestep.cli",
}


def __getattr__(name: str) -> Any:
    """The public names are imported on first use, because most of them import torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
