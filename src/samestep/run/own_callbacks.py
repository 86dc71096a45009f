"""The callbacks that the config names."""

from lightning import Callback
from lightning.pytorch.callbacks import Timer

from samestep import targets
from samestep.callbacks.refused import refuse_callbacks
from samestep.config.schema import Config
from samestep.run.rerun.resume import time_limit


def own_callbacks(config: Config) -> tuple[dict[str, Callback], float]:
    """The user's callbacks, and the seconds that this start may train.

    Lightning's Timer would pass a cut run off as finished, so one with a duration becomes that limit instead.
    """
    own = {name: targets.build(f"callbacks.{name}", entry) for name, entry in config.callbacks.items() if entry}
    timers = {name: callback.time_remaining() for name, callback in own.items() if isinstance(callback, Timer)}
    limits = {name: seconds for name, seconds in timers.items() if seconds is not None}
    others = {name: callback for name, callback in own.items() if name not in limits}
    refuse_callbacks(others.values())
    return others, min([time_limit(config.trainer), *limits.values()])
