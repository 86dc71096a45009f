"""The keys of cross-validation."""

from typing import Any, NamedTuple

from samestep.engine.settings import TaskConfig


class Division(NamedTuple):
    """How samestep takes validation samples from the training split. None: the key is unset."""

    folds: Any = None
    fold: Any = None
    group_column: Any = None


def division_of(config: TaskConfig) -> Division:
    return Division(config.data.get("folds"), config.data.get("fold"), config.data.get("group_column"))
