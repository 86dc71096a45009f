"""Where a training run starts, and what of the earlier run's state still holds there."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch.callbacks import Timer

from samestep.batching.timeline import Timeline
from samestep.callbacks.checkpoints import check_monitor
from samestep.config.schema import Config, TrainerSettings
from samestep.data.samples import Samples
from samestep.engine import checkpoint
from samestep.engine.checkpoint import BEST, LAST
from samestep.engine.collectives import gather
from samestep.engine.optimizers import rate_factor
from samestep.engine.task import Task, output_names
from samestep.errors import UserError
from samestep.formats import Entry, Inputs, outdated_reading
from samestep.run.directory import Earlier
from samestep.run.job import Job
from samestep.run.rerun import changes, recovery
from samestep.run.rerun.changes import Change
from samestep.run.rerun.readings import with_reasons

log = logging.getLogger(__name__)


class Start(NamedTuple):
    """A checkpoint that is continued."""

    path: Path
    step: int
    earlier: Earlier
    state: dict[str, Any]  # of the Checkpoints callback
    history: list[dict[str, Any]]  # the changes of earlier resumes
    output_names: list[str] | None
    group_sizes: list[list[int]]  # of its optimizers
    own: bool  # it is in the run directory, and not from ckpt_path
    has_best: bool  # the run directory holds best.ckpt
    steps_schedulers: bool  # False: a task's own schedulers were saved as they were made
    micro_batches: int | None  # its K, if that can be told
    card: dict[str, Any]
    divides_by_weight: bool  # False if its loss scale was found for losses that are divided by the sample count


def find_start(job: Job) -> Start | None:
    """The run directory's own checkpoint comes before `ckpt_path`, so that the same command always continues."""
    return gather(_find_start(job.config, job.directory.checkpoints) if job.topology.rank == 0 else None)[0]


def _find_start(config: Config, folder: Path) -> Start | None:
    path = recovery.newest_whole(folder, config.trust_checkpoint)
    if path:
        saved, own = checkpoint.load(path, config.trust_checkpoint), True
    elif config.ckpt_path:
        path = checkpoint.locate(Path(config.ckpt_path), LAST)
        saved, own = checkpoint.load_verified(path, config.trust_checkpoint), False
    else:
        return None
    entry = Entry.of(saved)
    earlier = Earlier.of(entry)
    if entry.read_by:
        log.warning(f"warning: {outdated_reading(entry.read_by)}.")
    return Start(
        path=path,
        step=saved["global_step"],
        earlier=earlier,
        state=saved["callbacks"]["Checkpoints"],
        history=entry.changes,
        output_names=output_names(entry.card),
        group_sizes=[[len(group["params"]) for group in each["param_groups"]] for each in saved["optimizer_states"]],
        own=own,
        has_best=(folder / BEST).exists(),
        steps_schedulers=entry.schedulers_stepped,
        micro_batches=entry.micro_batches,
        card=entry.card,
        divides_by_weight=entry.divides_by_weight or earlier.config.trainer.precision != "16-mixed",
    )


def with_kept_cut(job: Job, start: Start) -> Job:
    """Where the command leaves the cut open, it stays the run's."""
    data, earlier = job.config.data, start.earlier.config.data
    kept = {}
    if data.micro_batch_tokens == "auto":
        kept["data.micro_batch_tokens"] = earlier.micro_batch_tokens
    if data.micro_batch_size == "auto" and earlier.micro_batch_size:
        kept["data.micro_batch_size"] = earlier.micro_batch_size
    return job._replace(config=job.config.replace(kept))


def time_limit(trainer: TrainerSettings) -> float:
    """trainer.max_time in seconds, from any form that Lightning takes."""
    left = Timer(trainer.max_time).time_remaining()
    return float("inf") if left is None else left


def check_settings(start: Start, config: Config) -> list[Change]:
    found = changes.setting_changes(start.earlier, config)
    if not start.own:
        found = [change for change in found if change.key != "ckpt_path"]
    changes.check_allowed(found, config, start.path)
    # Found only at the next validation, a slip here would cost the run its best. But the task may have a new score.
    same_task = not any(change.within("task") for change in found)
    named = config.checkpoint.monitor != "val/loss"  # The default is never a slip.
    if start.state["scores"] and same_task and named and "checkpoint.monitor" not in config.resume.allow:
        check_monitor(
            config.checkpoint.monitor,
            start.state["scores"],
            " If it is a new score, add 'resume.allow=[checkpoint.monitor]'.",
        )
    return found


def check_inputs(start: Start, config: Config, task: Task, inputs: Inputs, splits: dict[str, Samples]) -> list[Change]:
    found = with_reasons(changes.input_changes(start.earlier, config, inputs), start.earlier, splits)
    found += changes.model_changes(start.card, task.card)
    changes.check_allowed(found, config, start.path)
    if start.output_names != output_names(task.card):
        raise UserError(
            f"cannot resume {start.path}: the labels have changed, so its outputs would mean something else. "
            f"Start from its weights alone in a new run_dir with init_from={start.path}"
        )
    return found


def continued_state(start: Start, found: list[Change]) -> dict[str, Any]:
    """The best score and a request to stop hold only as long as what they were judged by."""
    state = dict(start.state)
    if not start.has_best or any(change.alters_scores() or change.within(*changes.SCORING) for change in found):
        state |= {"best": None, "best_step": None}
    askers = [f"callbacks.{name}" for name in state["stopped_by"]]
    for change in found:
        if change.alters_scores() or (change.within(*askers) and not _is_stricter(change)):
            state |= {"stopped": False, "stopped_by": []}
    return state


def _is_stricter(change: Change) -> bool:
    """Whether early stopping would now have stopped no later than it did."""
    if change.was is None or change.now is None:
        return False
    if change.key.endswith(".patience"):
        return change.now < change.was
    return change.key.endswith(".min_delta") and change.now > change.was


def remarks(
    start: Start, config: Config, found: list[Change], state: dict[str, Any], batches: int, own_optimizer: bool
) -> Iterator[str]:
    """What this resume does differently, for the console. An epoch's plan has `batches` global batches."""
    for change in found:
        yield f"changed  after step {start.step}: {change}"
    if any(change.key in ("optimizer.name", "optimizer._target_") for change in found):
        yield "note     the new optimizer starts without the state of the old one"
    if start.state["best"] is not None and state["best"] is None:
        kept = checkpoint.outdated_best(start.state["best_step"] or "<N>")
        why = "the run directory holds none"
        if start.has_best:
            why = f"its score cannot be compared with those to come. It is kept as {kept}"
        yield f"note     best.ckpt is judged anew, by {config.checkpoint.monitor} from here on, because {why}"
    elif "val" not in start.earlier.inputs:
        yield "note     this checkpoint has no fingerprint of its validation data, which is taken to be the same"

    before, after = (Timeline.of(settings.trainer, batches) for settings in (start.earlier.config, config))
    if after.total < start.step:
        yield f"note     the run is already past its new length of {after.total:,} steps, and ends here"
    elif start.step < after.total and not config.scheduler._target_:
        planned, now = _rate(start.earlier.config, before, start.step), _rate(config, after, start.step)
        if now != planned:
            last = _rate(start.earlier.config, before, start.step - 1)
            stretched = f"the schedule now spans {after.total:,} steps instead of {before.total:,}"
            why = stretched if after.total != before.total else "its settings changed"
            jump = (
                "changes, unless a scheduler of your own sets it,"
                if own_optimizer
                else f"jumps from {last:.3g} to {now:.3g},"
            )
            yield f"note     the learning rate {jump} because {why}"


def _rate(config: Config, timeline: Timeline, done: int) -> float:
    done = min(max(done, 0), timeline.total - 1)
    return config.optimizer.lr * rate_factor(config.scheduler, done, timeline.total, timeline.steps_per_epoch)
