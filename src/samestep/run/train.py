"""`samestep train`, on one rank."""

import logging
from typing import Any

import torch
from lightning import Callback
from lightning.pytorch.utilities.model_helpers import is_overridden

from samestep import redact
from samestep.batching.loader import DataModule
from samestep.batching.timeline import Timeline
from samestep.callbacks.checkpoints import FIRST_STATE, Checkpoints
from samestep.callbacks.closing import Closing
from samestep.callbacks.journal import Journal
from samestep.callbacks.monitor import SpeedMonitor
from samestep.callbacks.optimizer_state import OptimizerState
from samestep.callbacks.replicas import Replicas
from samestep.callbacks.signals import Signals
from samestep.callbacks.skipped_steps import SkippedSteps
from samestep.callbacks.stopping import Stopping
from samestep.config.own import for_checkpoint
from samestep.config.schema import Config
from samestep.data.seen import Seen
from samestep.data.storage import filesystem
from samestep.distributed import cores, group
from samestep.distributed.allocator import keep_freed_memory
from samestep.engine import checkpoint
from samestep.engine.base_model import BaseModel
from samestep.engine.collectives import gather
from samestep.engine.digest import weights_digest
from samestep.engine.internals import ValidateByStep, place_loop
from samestep.engine.optimizers import check_optimizer
from samestep.engine.schedules import check_scheduler
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.formats import Entry, Inputs
from samestep.processes import Interrupted
from samestep.run import fixed_order
from samestep.run.after_training import score_after_training
from samestep.run.direction import settle_mode
from samestep.run.first_weights import assemble_to_train, prepare_first_weights
from samestep.run.fold_predictions import check_fold_predictions, predict_fold
from samestep.run.job import Job
from samestep.run.largest_batch import with_micro_batch_size
from samestep.run.lineage import seen_at_start
from samestep.run.loggers.choice import build_logger, close_logger
from samestep.run.machine_remarks import machine_remarks
from samestep.run.outcome import conclude
from samestep.run.overlap import without_overlap
from samestep.run.own_callbacks import own_callbacks
from samestep.run.rerun import resume
from samestep.run.rerun.changes import Change, check_allowed_names, check_unchanged, input_changes, setting_changes
from samestep.run.rerun.inputs import fingerprints
from samestep.run.rerun.resume import Start
from samestep.run.splits import Splits, build_data, describe_data, describe_root, read_splits
from samestep.run.tasks import build_task, describe_model
from samestep.run.token_budget import budget_remarks, settle_budget
from samestep.run.trainer import beginning, build_trainer, trainer_options
from samestep.run.truncation import truncation_counts

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    trainer_options(job.config.trainer)  # It refuses a wrong name, which must not wait until the data is read.
    start = resume.find_start(job)
    if start:
        job = resume.with_kept_cut(job, start)
    job = with_micro_batch_size(job)
    if start:
        job = job._replace(kept=fixed_order.kept_micro_batches(job.config, start.earlier.config, start.micro_batches))
    job = job.with_eval_batch_size()
    config = job.config
    job.watchdog.activity.step = step = start.step if start else 0
    check_allowed_names(config, start.earlier if start else None)
    if start:
        resume.check_settings(start, config)

    with group.in_turn(job.topology, name="remembered"):
        seen = seen_at_start(config, start.path if start else None)
    if seen.ignores_copies and not start:  # As the other folds of its sweep do, it takes labels as written.
        config.data["exact_labels"] = True
    task = build_task(config, None, job.topology)
    if not task.has_own_optimizer:  # A task's own may take any name and argument.
        check_optimizer(config.optimizer)
        check_scheduler(config.scheduler)
    prepare_first_weights(task, start)
    if start:
        task.continue_from(start.card)
    own, seconds = own_callbacks(config)
    splits, inputs, remarks = _read(job, task, seen)
    changes = []
    if start:
        resume.check_settings(start, config)  # Reading has settled data.max_length, which would pass for other data.
        changes = resume.check_inputs(start, config, task, inputs, splits)
    if splits.doubt:
        remarks += splits.doubt.check(config, seen, resumed=bool(start))
    base = assemble_to_train(task, job.device, start, config.checkpoint.trainable_only)
    remarks += settle_mode(task, config.checkpoint, start.earlier if start else None)
    if start:
        changes = (
            resume.check_settings(start, config) + changes
        )  # again, now that the mode and the batch size are known
        inputs = start.earlier.inputs | inputs
        checkpoint.check_fit(start.path, checkpoint.load(start.path, config.trust_checkpoint), task)

    data = build_data(job, task, splits)
    data.plan_training(config.sampler, config.trainer, step)
    # In other precisions the divisor only decides the rounding, which must stay that of earlier runs.
    needs_range = config.trainer.precision == "16-mixed" and (not start or start.divides_by_weight)
    data.divides_by_weight = needs_range or task.divides_by_weight
    state = resume.continued_state(start, changes) if start else dict(FIRST_STATE)
    if state["stopped"]:
        data.end_early(step)
    unjudged = state["best"] is None and step == data.timeline.total  # No later validation would write best.ckpt.
    missed = state["validated"] < step and data.timeline.validates_after(step)
    data.validation_owed = _validates(config, data) and (missed or unjudged)
    if _has_finished(job, start, inputs, changes, data):
        log.info(f"{config.run_dir} has already finished.")
        return

    _introduce(job, task, data, remarks, start)
    if start:
        for remark in resume.remarks(start, config, changes, state, len(data.plan), task.has_own_optimizer):
            log.info(remark)
    _train(job, task, splits, data, start, state, inputs, changes, own, seconds, base)


def _validates(config: Config, data: DataModule) -> bool:
    return bool(config.trainer.limit_val_batches) and "val" in data.splits


def _read(job: Job, task: Task, seen: Seen) -> tuple[Splits, Inputs, list[str]]:
    """The splits, the fingerprints of all that the run is made from, and what rank 0 has to say of the data."""
    config = job.config
    inputs: Inputs = {}
    remarks = []
    with group.in_turn(job.topology), filesystem.remembering():
        splits, fingerprint = read_splits(task, seen)
        if job.topology.rank == 0:
            inputs = fingerprints(config, splits, fingerprint)
            remarks = describe_data(task, splits) + check_fold_predictions(task, splits)
    for rank, theirs in enumerate(gather(fingerprint)):
        if theirs != fingerprint:
            raise UserError(f"rank {rank} reads other data at {config.data.root}: {theirs}, not {fingerprint}.")
    if config.sampler.pool and splits["train"].lengths is None:
        remarks.append("warning: sampler.pool has no effect, because the task's samples have no `lengths`.")
    settle_budget(job, splits["train"])
    remarks += budget_remarks(job, splits["train"])
    layout = f"{job.topology.size} x {job.accumulation} on {job.device.type}"
    if job.micro_batches % job.topology.size:
        layout += f" with K = {job.micro_batches}"
    if job.micro_batch_tokens:
        layout += f" at {job.micro_batch_tokens} tokens"
    if config.strategy.name == "fsdp":
        layout += " with FSDP"
    return splits, gather(inputs)[0] | {"layout": layout, "mode": config.checkpoint.mode}, remarks


def _has_finished(job: Job, start: Start | None, inputs: Inputs, changes: list[Change], data: DataModule) -> bool:
    """What `finished.has_finished` leaves open: whether the command gives a finished run a step to take."""
    earlier, result = gather((job.directory.finished_run(), job.directory.result()))[0]
    if not earlier:
        return False
    if data.timeline.total > result["step"]:
        if not start:
            log.info("note     the finished run here has no checkpoint, so this one starts at step 0")
        return False
    if start:
        earlier = earlier._replace(inputs=start.earlier.inputs | earlier.inputs)
    found = setting_changes(earlier, job.config) + input_changes(earlier, job.config, inputs)
    check_unchanged(found, job.config.run_dir, result["step"])
    if not start:
        return True
    # If the checkpoint is not that of the result, the last one was damaged, and is made again.
    return (
        start.step == result["step"] and not data.validation_owed and all(change.key == "layout" for change in changes)
    )


def _train(
    job: Job,
    task: Task,
    splits: Splits,
    data: DataModule,
    start: Start | None,
    state: dict[str, Any],
    inputs: Inputs,
    changes: list[Change],
    own: dict[str, Callback],
    seconds: float,
    base: BaseModel | None,
) -> None:
    config, directory, activity = job.config, job.directory, job.watchdog.activity
    step = start.step if start else 0
    history = [*(start.history if start else ()), *(change.record(step) for change in changes)]
    history = [redact.stored_change(record) for record in history]
    facts: dict[str, Any] = {
        "inputs": inputs,
        "changes": history,
        "micro_batches": job.micro_batches,
        "threads": torch.get_num_threads(),
    }
    record = facts | {"ignores_copies": splits.seen.ignores_copies}
    first_batch = beginning(job, job.describe_batch(), record, resumed=bool(start))
    journal, skipped = Journal(directory.path, activity), SkippedSteps()
    folder = directory.checkpoints if config.trainer.enable_checkpointing else None
    entry = Entry(
        config=for_checkpoint(config),
        card=task.card,
        data=str(inputs["train"]),
        seen=splits.seen.packed(),
        divides_by_weight=data.divides_by_weight,
        **facts,
    )
    checkpoints = Checkpoints(config.checkpoint, folder, config.trust_checkpoint, activity, entry, state, base)
    if start and start.own and not changes:
        checkpoints.saved = step, state["validated"]
    crowded = cores.crowded(job.topology, job.device)
    monitor = SpeedMonitor(directory.path, config.monitor.grad_norm_every_n_steps, config.sampler.pool > 0, crowded)
    task.logged_values.every_step = any(is_overridden("on_train_batch_end", each, Callback) for each in own.values())
    own = task.adopt_callbacks(own)
    callbacks = [ValidateByStep(), first_batch, journal, Closing(journal, state), *own.values()]
    if config.trainer.precision == "16-mixed":
        callbacks.append(skipped)
    if start:
        planned = Timeline.of(start.earlier.config.trainer, len(data.plan))
        stretched = (planned.total, planned.steps_per_epoch) != (data.total_steps, data.timeline.steps_per_epoch)
        keys = [change.key for change in changes]
        callbacks.append(OptimizerState(keys, start.group_sizes, stretched or not start.steps_schedulers))
    if config.monitor.enabled:
        callbacks.append(monitor)
    callbacks += [
        Replicas(config.watchdog.replica_check_every_n_steps),
        Stopping(own, state, rescored=any(change.alters_scores() for change in changes)),
        checkpoints,  # after all whose state it saves
        Signals(job.stop, checkpoints, seconds),
    ]

    logger = build_logger(config.logger, directory.path, job.topology.rank, step)
    validates = float(_validates(config, data))
    trainer = build_trainer(job, callbacks, logger, max_epochs=data.timeline.epochs, limit_val_batches=validates)
    place_loop(trainer, data.timeline.epoch_of(step + (not data.validation_owed)), step)
    if job.topology.rank == 0:
        journal.log_settings(trainer, config.flat())
    if job.device.type == "cpu":
        keep_freed_memory()
    rest = without_overlap(splits, splits.overlap)
    if not validates:
        rest.pop("val", None)
    data.used_later = "test" in splits or bool(rest)
    try:
        trainer.fit(task, data, ckpt_path=start and start.path)
        first_batch.now()
        digest = weights_digest(task, job.device)
        predict_fold(job, task, data.splits, trainer.global_step)  # The test below takes other weights.
        score_after_training(
            job, task, trainer=trainer, data=data, rest=rest, checkpoints=checkpoints, callbacks=[*own.values()]
        )
    except Interrupted:
        close_logger(logger, job.topology.rank, finished=False)
        raise
    close_logger(logger, job.topology.rank, finished=True)

    conclude(
        job,
        task,
        step=trainer.global_step,
        digest=digest,
        tested="test" in splits,
        checkpoints=checkpoints,
        journal=journal,
        skipped=skipped,
        advice=monitor.advice,
        facts=truncation_counts(splits),
    )


def _introduce(job: Job, task: Task, data: DataModule, remarks: list[str], start: Start | None) -> None:
    config = job.config
    parameters = sum(parameter.numel() for parameter in task.parameters())
    trained = sum(parameter.numel() for parameter in task.parameters() if parameter.requires_grad)
    whole, part = (f"{count / 1e6:.1f}M" if count >= 1e6 else f"{count:,}" for count in (parameters, trained))
    size = f"{whole} parameters" + (f", {part} of them trained" if trained < parameters else "")
    log.info(describe_root(task, data.splits))
    for remark in remarks:
        log.info(remark)
    log.info(f"model    {describe_model(task)}, {size}")
    log.info(f"devices  {job.describe_ranks()}")
    for remark in machine_remarks(job, parameters):
        log.info(remark)
    optimizer = f", {config.optimizer.name} at {config.optimizer.lr:g}" if task.has_plain_optimizer else ""
    log.info(f"steps    {data.total_steps:,} of {job.describe_batch()}{optimizer}")
    for remark in fixed_order.remarks(job, bool(start), start.micro_batches if start else None):
        log.info(remark)
    log.info(f"run      {config.run_dir}" + (f", resumed at step {start.step} from {start.path}" if start else ""))
