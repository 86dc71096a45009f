"""Which end of `checkpoint.monitor` is best."""

from samestep.callbacks.settings import CheckpointSettings
from samestep.engine.task import Task
from samestep.errors import UserError, did_you_mean
from samestep.run.directory import Earlier
from samestep.scores import names as score_names

MODES = {True: "max", False: "min", None: None}  # by whether a higher score is better


def choose_mode(task: Task, settings: CheckpointSettings, earlier: Earlier | None) -> tuple[str, list[str]]:
    """min or max, and lines for the console. `earlier` is the run that is resumed."""
    if settings.mode != "auto":
        return settings.mode, []
    monitor = settings.monitor
    declared = MODES[task.higher_is_better(monitor.removeprefix("val/"))]
    mode = declared or MODES[score_names.higher_is_better(monitor)]

    kept = _mode_of(earlier, monitor)
    was_given = earlier is not None and earlier.inputs.get("mode") in ("min", "max")
    if kept and not mode:
        return kept, [f"note     as before, {_best_has(kept, monitor)}. checkpoint.mode changes that"]
    if kept and kept != mode and not was_given:
        return kept, [f"warning: as before, {_best_has(kept, monitor)}, which looks wrong. Set checkpoint.mode={mode}"]
    if not mode:
        usual = ("loss", "accuracy", "f1_macro", "entity_f1", *task.metrics())
        known = [f"val/{name}" for name in usual if task.higher_is_better(name) is not None]
        raise UserError(
            f"it is not known whether a higher or a lower checkpoint.monitor={monitor} is better. "
            f"Set checkpoint.mode=min or checkpoint.mode=max.{did_you_mean(monitor, known)}"
        )
    if declared or score_names.losses([monitor]) or (kept and not was_given):
        return mode, []
    other = "max" if mode == "min" else "min"
    return mode, [f"note     {_best_has(mode, monitor)}. If that is wrong, set checkpoint.mode={other}"]


def _mode_of(earlier: Earlier | None, monitor: str) -> str | None:
    """The mode that the run has had, if that was for the same score."""
    if earlier is None:
        return None
    before = earlier.config.checkpoint
    if before.monitor != monitor or before.mode == "auto":
        return None
    return before.mode


def _best_has(mode: str, monitor: str) -> str:
    return f"best.ckpt has the {'lowest' if mode == 'min' else 'highest'} {monitor}"
