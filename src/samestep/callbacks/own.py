"""The callbacks that the config names, and those of Lightning's that no task can follow."""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from lightning import Callback
from lightning.pytorch.callbacks import Timer

from samestep import targets
from samestep.errors import UserError

log = logging.getLogger(__name__)
REASONS = {  # by name, as lightning and pytorch_lightning each have these classes
    "StochasticWeightAveraging": "it replaces the scheduler and ends with an extra epoch of its own. "
    "For an average of the weights, set model.ema_decay",
    "GradientAccumulationScheduler": "a step is always one global batch. Set data.global_batch_size",
}


def refuse_callbacks(callbacks: Iterable[object]) -> None:
    for callback in callbacks:
        for kind in type(callback).__mro__:
            if kind.__name__ in REASONS:
                raise UserError(f"the callback {type(callback).__name__} is refused, because {REASONS[kind.__name__]}.")


def without_progress_bars(callbacks: Mapping[str, Any]) -> dict[str, Any]:
    """Lightning's count one rank's batches from where a process began, and would draw over ours."""
    kept = {}
    for name, callback in callbacks.items():
        if any(kind.__name__ == "ProgressBar" for kind in type(callback).__mro__):
            log.info(f"note     {type(callback).__name__} is not used, because samestep shows the progress itself")
        else:
            kept[name] = callback
    return kept


class OwnCallbacks(NamedTuple):
    by_name: dict[str, Callback]
    time_limit: float  # the seconds that this start may train


def build_own_callbacks(entries: Mapping[str, Any], max_time: str | dict[str, int] | None) -> OwnCallbacks:
    """Lightning's Timer would pass a cut run off as finished, so one with a duration becomes the time limit."""
    by_name = {}
    limits = [Timer(max_time).time_remaining()]
    for name, entry in entries.items():
        if not entry:
            continue
        callback = targets.build(f"callbacks.{name}", entry)
        if isinstance(callback, Timer) and callback.time_remaining() is not None:
            limits.append(callback.time_remaining())
        else:
            by_name[name] = callback
    refuse_callbacks(by_name.values())
    by_name = without_progress_bars(by_name)
    return OwnCallbacks(by_name, min((seconds for seconds in limits if seconds is not None), default=math.inf))
