"""From a training job and its start to a frozen `Run`. The config is settled here, and cheap refusals come first."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from samestep.batching.loader import TrainingData, plan_for
from samestep.batching.timeline import Timeline
from samestep.callbacks.claim import Claim
from samestep.callbacks.own import OwnCallbacks, build_own_callbacks
from samestep.callbacks.settings import CheckpointSettings
from samestep.checkpoint.base_model import BaseModel
from samestep.checkpoint.state import RunState
from samestep.collectives import gather
from samestep.config.schema import Config
from samestep.data.extras import expected_weight_of
from samestep.data.identity import Seen
from samestep.data.samples import Samples
from samestep.data.settings import named_sets
from samestep.data.splits.sets import is_further
from samestep.data.storage import filesystem
from samestep.distributed import cores, group, hardware
from samestep.engine.optimizers import check_optimizer
from samestep.engine.protocols import KnowsWeight
from samestep.engine.schedules import check_scheduler
from samestep.engine.settings import TaskConfig
from samestep.engine.task import Task, has_own_optimizer
from samestep.errors import UserError, did_you_mean
from samestep.formats import Inputs
from samestep.run.data.lineage import seen_at_start
from samestep.run.data.splits import Splits, describe_data, read_splits
from samestep.run.directory import Earlier
from samestep.run.job import Job
from samestep.run.rerun.changes import Change, check_allowed_names
from samestep.run.rerun.inputs import fingerprints
from samestep.run.rerun.kept import kept_budget, with_kept_arithmetic
from samestep.run.rerun.resume import Start
from samestep.run.tasks import build_task
from samestep.run.trainer import loading_of
from samestep.run.training.claim import open_claim
from samestep.run.training.first_weights import assemble_to_train, prepare_first_weights
from samestep.run.training.fold_predictions import check_fold_predictions
from samestep.run.training.largest_batch import with_micro_batch_size
from samestep.run.training.repeat import reasons_against_repeat
from samestep.scores import names as score_names

MODES = {True: "max", False: "min", None: None}  # by whether a higher score is better


def choose_mode(task: Task, settings: CheckpointSettings, earlier: Earlier | None) -> tuple[str, list[str]]:
    """min or max, and lines for the console. `earlier` is the run that is resumed."""
    if settings.mode != "auto":
        return settings.mode, []
    monitor = settings.monitor
    metric = _as_of_main_set(monitor, task.config)
    declared = MODES[task.higher_is_better(metric.removeprefix("val/"))]
    mode = declared or MODES[score_names.higher_is_better(metric)]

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


def _as_of_main_set(monitor: str, config: TaskConfig) -> str:
    """A set's name says nothing of which end is best, even if it is `errors`."""
    for name in named_sets(config.data):
        if monitor.startswith(f"val/{name}/"):
            return monitor.replace(f"/{name}/", "/", 1)
    return monitor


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


@dataclass(frozen=True)
class Run:
    """All that training needs. From here on, nothing changes the config."""

    job: Job  # with the settled config and arithmetic
    start: Start
    task: Task  # with its model
    base: BaseModel | None  # what checkpoints leave out
    splits: Splits
    data: TrainingData
    inputs: Inputs  # fingerprints of what the run is made from
    changes: list[Change]  # since the checkpoint of `start`
    state: RunState  # as far as it still holds after those. The callbacks keep it up to date.
    claim: Claim
    own_callbacks: OwnCallbacks
    remarks: list[str]  # for the console


def resolve(job: Job, start: Start) -> Run:
    """On every rank at once."""
    job.watchdog.activity.step = start.step
    check_allowed_names(job.config, start.earlier)
    start.check_settings(job.config)
    budget = kept_budget(start.continued, job.config)
    job = with_kept_arithmetic(job.with_settings(budget), start.continued)
    if start.state.step_follows_ranks and job.config.trainer.deterministic is not True:
        # A kept K would change how often a rank runs such a step.
        job = job._replace(kept=job.kept._replace(micro_batches=None))
    job = job.with_arithmetic()
    cores.use_threads(job.arithmetic.threads, job.topology)
    job = with_micro_batch_size(job).with_arithmetic().with_eval_batch_size()

    with group.in_turn(job.topology, name="remembered"):
        seen = seen_at_start(job.config, start.path)
    if seen.ignores_copies and not start.is_resume:  # As the other folds of its sweep do, it takes labels as written.
        job = job.with_settings({"data.exact_labels": True})
    task = _make_task(job, start)
    own_callbacks = build_own_callbacks(job.config.callbacks, job.config.trainer.max_time)

    splits, inputs, remarks = _read(job, task, seen)
    job = fit_token_budget(job.with_settings(budget), splits["train"]).with_arithmetic()
    remarks += _remarks_on_lengths(job, splits["train"])
    platforms = sorted(set(gather(hardware.platform_of(job.device))))
    inputs |= {"layout": job.describe_layout(), "mode": job.config.checkpoint.mode, "platform": platforms[0]}
    input_changes = start.check_data(job.config, task.card, splits, inputs)
    if splits.doubt:
        remarks += splits.doubt.check(job.config, seen, resumed=start.is_resume)

    base = assemble_to_train(task, job.device, start, job.config.checkpoint.trainable_only)
    mode, remarks_on_mode = choose_mode(task, job.config.checkpoint, start.earlier)
    job = _settled(job, task, mode)

    changes = start.setting_changes(job.config) + input_changes
    state = start.state_after(changes)
    data = _training_data(job, task, splits, start, state)
    claim = open_claim(job, start, task, state)
    for reason in reasons_against_repeat(job, start, data.plan, platforms, changes):
        claim.withdraw(reason, refusable=False)
    return Run(
        job=job,
        start=start,
        task=task,
        base=base,
        splits=splits,
        data=data,
        inputs={name: value for name, value in start.inputs.items() if not is_further(name)} | inputs,
        changes=changes,
        state=state,
        claim=claim,
        own_callbacks=own_callbacks,
        remarks=remarks + remarks_on_mode,
    )


def _make_task(job: Job, start: Start) -> Task:
    """While it reads, it fills in the keys of the job's config that only its data or its model can tell."""
    config = job.config
    task = build_task(config, None, job.topology)
    if not has_own_optimizer(task):  # A task's own may take any name and argument.
        check_optimizer(config.optimizer)
        check_scheduler(config.scheduler)
    prepare_first_weights(task, start)
    if start.is_resume:
        task.continue_from(start.card)
    return task


def _read(job: Job, task: Task, seen: Seen) -> tuple[Splits, Inputs, list[str]]:
    """The splits, the fingerprints of all that the run is made from, and what rank 0 has to say of the data."""
    inputs: Inputs = {}
    remarks = []
    with group.in_turn(job.topology), filesystem.remembering():
        splits, fingerprint = read_splits(task, seen)
        if job.topology.rank == 0:
            inputs = fingerprints(job.config, splits, fingerprint)
            remarks = describe_data(task, splits) + check_fold_predictions(task, splits)
    for rank, theirs in enumerate(gather(fingerprint)):
        if theirs != fingerprint:
            raise UserError(f"rank {rank} reads other data at {job.config.data.root}: {theirs}, not {fingerprint}.")
    return splits, gather(inputs)[0], remarks


def fit_token_budget(job: Job, train: Samples) -> Job:
    """Samples without lengths can have none."""
    if train.lengths is not None:
        return job
    if job.config.data.micro_batch_tokens not in (None, "auto"):
        raise UserError(
            "data.micro_batch_tokens needs samples that have `lengths`, and this task's have none. "
            "Set data.micro_batch_size instead."
        )
    return job.with_settings({"data.micro_batch_tokens": None})


def _remarks_on_lengths(job: Job, train: Samples) -> list[str]:
    lengths, tokens = train.lengths, job.arithmetic.micro_batch_tokens
    if lengths is None and job.config.sampler.pool:
        return ["warning: sampler.pool has no effect, because the task's samples have no `lengths`."]
    if lengths is not None and tokens and lengths.max() > tokens:
        return [
            f"note     {(lengths > tokens).sum():,} samples exceed data.micro_batch_tokens={tokens}, with up to "
            f"{lengths.max():,} tokens. Each is a micro-batch of its own"
        ]
    return []


def _settled(job: Job, task: Task, mode: str) -> Job:
    """The job and the task get their final config. The record of the threads holds even if the task has set others."""
    chosen = {"data.micro_batch_tokens": job.arithmetic.micro_batch_tokens, "checkpoint.mode": mode}
    task.config = config = Config(task.config).replace(chosen)
    return job._replace(config=config, arithmetic=replace(job.arithmetic, threads=torch.get_num_threads()))


def _training_data(job: Job, task: Task, splits: Splits, start: Start, state: RunState) -> TrainingData:
    config, step = job.config, start.step
    plan = plan_for(splits["train"], config.data, config.sampler, config.seed)
    timeline = Timeline.of(config.trainer, len(plan), done=step)
    if state.stopped:
        timeline = timeline.ended_early(step)

    validates = bool(config.trainer.limit_val_batches) and "val" in splits
    missed = state.validated < step and timeline.validates_after(step)
    unjudged = state.best is None and step == timeline.total  # No later validation would write best.ckpt.
    return TrainingData(
        splits,
        loading_of(job, task),
        plan=plan,
        timeline=timeline,
        validates=validates,
        validation_owed=validates and (missed or unjudged),
        step_weight=_step_weight(task, start),
    )


def _step_weight(task: Task, start: Start) -> Callable[[Samples, np.ndarray], float | None] | None:
    """float16 needs it for its range. Otherwise it only decides the rounding, which must stay that of earlier runs."""
    if isinstance(task, KnowsWeight):
        return task.step_weight
    if task.config.trainer.precision == "16-mixed" and start.divides_by_weight:
        return expected_weight_of
    return None
