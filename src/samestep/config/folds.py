"""The keys of cross-validation, which a task for the first release may have had as keys of its own."""

from typing import Any, NamedTuple

from samestep.config.source import names_in
from samestep.engine.settings import TaskConfig

NAMES = (("folds", "fold"), ("group_column",))  # The first two go together.


class Division(NamedTuple):
    """How samestep takes validation samples from the training split. None: the key is unset, or the task's own."""

    folds: Any = None
    fold: Any = None
    group_column: Any = None


def division_of(config: TaskConfig) -> Division:
    own = left_to_task(config)
    return Division(**{name: config.data.get(name) for name in Division._fields if name not in own})


def left_to_task(config: TaskConfig) -> list[str]:
    """Those of the keys that are set, and that the task's own source reads."""
    own = []
    for names in NAMES:
        given = [name for name in names if config.data.get(name) is not None]
        if given and names_in(str(config.task._target_)).issuperset(given):
            own += given
    return own
