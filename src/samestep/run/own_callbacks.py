"""The callbacks that the config names."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning import Callback
from lightning.pytorch.callbacks import Timer

from samestep import targets
from samestep.callbacks.refused import refuse_callbacks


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
    return OwnCallbacks(by_name, min((seconds for seconds in limits if seconds is not None), default=math.inf))
