"""Which keys of `predict` a task honours."""

from collections.abc import Mapping
from typing import Any

from samestep.engine.settings import PredictSettings
from samestep.engine.task import Task
from samestep.errors import UserError

OF_THE_TASK = ("top_k", "probabilities", "embeddings")


def check_predict_keys(task: Task, asked: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> None:
    """Refuses a key that the task would ignore. `stored` is the checkpoint's section, which training has accepted."""
    kind, stored = type(task), stored or {}
    for name in OF_THE_TASK:
        value = asked.get(name)
        if value and value != stored.get(name) and name not in task.predict_keys:
            others = " and ".join(f"predict.{other}" for other in task.predict_keys)
            only = f", only {others}" if others else ""
            fix = "" if kind.__module__.startswith("samestep.") else ", or list it in the task's predict_keys"
            raise UserError(f"this {kind.__name__} does not take predict.{name}{only}. Leave it out{fix}.")


def carried_names(settings: PredictSettings) -> list[str]:
    """The input's columns to carry along."""
    return list(dict.fromkeys(map(str, settings.columns)))
