"""The keys of cross-validation, which a task for the first release may have had as keys of its own."""

from pathlib import Path
from typing import Any, NamedTuple

from samestep.config.source import find_module, names_in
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
        if given and names_in_task(config).issuperset(given):
            own += given
    return own


def names_in_task(config: TaskConfig) -> set[str]:
    """A task that is in no package may leave the reading to a file beside it, which it imports."""
    target = str(config.task._target_)
    top = find_module(target.partition(".")[0])
    if not top or not top.origin or top.submodule_search_locations:
        return names_in(target)
    return names_in(target, *sorted(path.stem for path in Path(top.origin).parent.glob("*.py")))
