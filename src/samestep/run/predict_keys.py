"""Which keys of `predict` a task honours."""

import contextlib
import inspect
import re
from collections.abc import Mapping
from typing import Any

from samestep.engine.settings import PredictSettings
from samestep.engine.task import Task
from samestep.errors import UserError

OF_THE_TASK = ("top_k", "probabilities", "embeddings")
READS_THE_SECTION = re.compile(r"""\b(config|cfg)(\.|\[["']|\.get\(["'])predict\b""")
UNPACKS_THE_SECTION = re.compile(r"""\*\*[\w.]*(config|cfg)(\.|\[["'])predict\b""")


def check_predict_keys(task: Task, asked: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> None:
    """Refuses a key that the task would ignore. `stored` is the checkpoint's section, which training has accepted."""
    kind, stored = type(task), stored if isinstance(stored, Mapping) else {}
    for name in OF_THE_TASK:
        value = asked.get(name)
        if value and value != stored.get(name) and name not in task.predict_keys and not _is_own(kind, name):
            others = " and ".join(f"predict.{other}" for other in task.predict_keys)
            only = f", only {others}" if others else ""
            fix = "" if kind.__module__.startswith("samestep.") else ", or list it in the task's predict_keys"
            raise UserError(f"this {kind.__name__} does not take predict.{name}{only}. Leave it out{fix}.")


def carried_names(kind: type[Task], settings: PredictSettings) -> list[str]:
    if not settings.columns or _is_own(kind, "columns"):
        return []
    if not isinstance(settings.columns, list):
        raise UserError(f"predict.columns={settings.columns} is not allowed. Give a list, such as [id,author].")
    return list(dict.fromkeys(map(str, settings.columns)))


def _is_own(kind: type[Task], name: str) -> bool:
    """Whether the task's source reads a key of that name for a purpose of its own, as one for the first release may."""
    classes = [part for part in kind.__mro__ if issubclass(part, Task) and not part.__module__.startswith("samestep.")]
    if any("predict_keys" in vars(part) for part in classes):
        return False
    source = ""
    for part in classes:
        with contextlib.suppress(OSError, TypeError):  # It has no source file.
            source += inspect.getsource(inspect.getmodule(part) or part)
    is_named = re.search(rf"""[."']{name}\b""", source) or (name in OF_THE_TASK and UNPACKS_THE_SECTION.search(source))
    return bool(is_named and READS_THE_SECTION.search(source))
