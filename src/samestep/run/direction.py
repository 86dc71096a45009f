"""Which end of `checkpoint.monitor` is best."""

from samestep.callbacks.settings import CheckpointSettings
from samestep.engine import score_names
from samestep.engine.task import Task
from samestep.errors import UserError, did_you_mean
from samestep.run.directory import Earlier


def settle_mode(task: Task, settings: CheckpointSettings, earlier: Earlier | None) -> list[str]:
    """Replace `auto` in the run's config with min or max. `earlier` is the run that is resumed.

    Returns lines for the console.
    """
    if settings.mode != "auto":
        return []
    higher = task.higher_is_better(settings.monitor.removeprefix("val/"))
    declared = higher is not None
    if not declared:
        higher = score_names.higher_is_better(settings.monitor)
    mode = {True: "max", False: "min", None: None}[higher]

    kept = _mode_of(earlier, settings.monitor)
    was_given = earlier is not None and earlier.inputs.get("mode") in ("min", "max")
    if kept and not (mode and was_given):
        settings["mode"] = kept
        if mode and mode != kept:
            return [f"warning: as before, {_best_has(settings)}, which looks wrong. Set checkpoint.mode={mode}"]
        return [] if mode else [f"note     as before, {_best_has(settings)}. checkpoint.mode changes that"]
    if not mode:
        usual = ("loss", "accuracy", "f1_macro", "entity_f1", *task.metrics())
        known = [f"val/{name}" for name in usual if task.higher_is_better(name) is not None]
        raise UserError(
            f"it is not known whether a higher or a lower checkpoint.monitor={settings.monitor} is better. "
            f"Set checkpoint.mode=min or checkpoint.mode=max.{did_you_mean(settings.monitor, known)}"
        )
    settings["mode"] = mode
    if declared or score_names.losses([settings.monitor]):
        return []
    other = "max" if mode == "min" else "min"
    return [f"note     {_best_has(settings)}. If that is wrong, set checkpoint.mode={other}"]


def _mode_of(earlier: Earlier | None, monitor: str) -> str | None:
    """The mode that the run has had, if that was for the same score."""
    if earlier is None:
        return None
    before = earlier.config.checkpoint
    return before.mode if before.monitor == monitor and before.mode != "auto" else None


def _best_has(settings: CheckpointSettings) -> str:
    return f"best.ckpt has the {'lowest' if settings.mode == 'min' else 'highest'} {settings.monitor}"
