"""`samestep train`, on one rank."""

import logging
from dataclasses import replace
from typing import Any

import hydra
from lightning import Callback
from lightning.pytorch.callbacks import Timer

from samestep.callbacks.checkpoints import FIRST_STATE, Checkpoints
from samestep.callbacks.journal import Journal
from samestep.callbacks.monitor import Monitor
from samestep.callbacks.optimizer_state import OptimizerState
from samestep.callbacks.replicas import Replicas
from samestep.callbacks.signals import Interrupted, Signals
from samestep.callbacks.skipped_steps import SkippedSteps
from samestep.callbacks.stopping import Stopping
from samestep.data.module import Data
from samestep.data.overview import overview
from samestep.data.samples import Samples
from samestep.engine import checkpoint
from samestep.engine.collectives import gather
from samestep.engine.task import Task, numbers
from samestep.errors import UserError
from samestep.outputs.console import result_rows, table
from samestep.run import datasets, group, hardware, models, resume
from samestep.run.changes import Change, Inputs, check_allowed_names, check_unchanged, input_changes, setting_changes
from samestep.run.inputs import fingerprints
from samestep.run.internals import ValidateByStep, place_loop
from samestep.run.loggers import build_logger, close_logger
from samestep.run.rank import Job
from samestep.run.resume import Start
from samestep.run.trainer import beginning, build_trainer, describe_ranks, trainer_options
from samestep.run.weights import load_weights

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    job = datasets.with_eval_batch_size(job)
    config = job.config
    trainer_options(config)
    start = resume.find_start(job)
    job.watchdog.pulse.step = step = start.step if start else 0
    check_allowed_names(config, start and start.earlier)
    changes = resume.check_settings(start, config) if start else []

    task = models.build_task(config)
    splits, inputs, remarks = _read(job, task)
    if start:
        changes += resume.check_inputs(start, task, inputs)
        inputs = start.earlier.inputs | inputs
    models.attach_model(task, config.model.pretrained and not (start or config.init_from), job)
    if config.init_from and not start:
        load_weights(task, config.init_from)
    models.attach_average(task)
    if start:
        checkpoint.check_fit(start.path, checkpoint.load(start.path, config.trust_checkpoint), task)
    data = datasets.build_data(job, task, splits)

    state = resume.continued_state(start, changes) if start else dict(FIRST_STATE)
    _place_timeline(task, data, state, step)
    if _has_finished(job, start, inputs, changes, data):
        log.info(f"{config.run_dir} has already finished.")
        return

    _introduce(job, task, splits, remarks, start)
    if start:
        for remark in resume.remarks(start, config, changes, state, len(data.plan)):
            log.info(remark)
    _train(job, task, data, start, state, inputs, changes)


def _read(job: Job, task: Task) -> tuple[dict[str, Samples], Inputs, list[str]]:
    """The splits, the fingerprints of all that the run is made from, and what rank 0 has to say of the data."""
    config, ranks = job.config, job.place.size
    inputs: Inputs = {}
    remarks = []
    with group.in_turn(job.place):
        splits, fingerprint = datasets.read_splits(task)
        if job.place.rank == 0:
            inputs = fingerprints(task, splits, fingerprint)
            remarks = list(overview(splits, task.card.get("labels")))
    for rank, theirs in enumerate(gather(fingerprint)):
        if theirs != fingerprint:
            raise UserError(f"rank {rank} reads other data at {config.data.root}: {theirs}, not {fingerprint}.")
    layout = f"{ranks} x {datasets.accumulation(config, ranks)} on {job.device.type}"
    if config.strategy.name == "fsdp":
        layout += " with FSDP"
    return splits, gather(inputs)[0] | {"layout": layout}, remarks


def _place_timeline(task: Task, data: Data, state: dict[str, Any], step: int) -> None:
    """The schedule keeps the run's whole length, even where a callback has asked to end it earlier."""
    timeline = replace(data.timeline, total=max(data.timeline.total, step))
    task.total_steps, task.steps_per_epoch = timeline.total, timeline.steps_per_epoch
    data.timeline = timeline = replace(timeline, total=timeline.early_end(step)) if state["stopped"] else timeline
    unjudged = state["best"] is None and step == timeline.total  # No later validation would write best.ckpt.
    missed = state["validated"] < step and timeline.validates_after(step)
    data.validation_owed = bool(task.config.trainer.limit_val_batches) and (missed or unjudged)


def _has_finished(job: Job, start: Start | None, inputs: Inputs, changes: list[Change], data: Data) -> bool:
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
    job: Job, task: Task, data: Data, start: Start | None, state: dict[str, Any], inputs: Inputs, changes: list[Change]
) -> None:
    config, directory, pulse = job.config, job.directory, job.watchdog.pulse
    step = start.step if start else 0
    history = [*(start.history if start else ()), *(change.record(step) for change in changes)]
    first_batch = beginning(job, _describe_batch(job), {"inputs": inputs, "changes": history}, resumed=bool(start))
    journal, skipped = Journal(directory.path, pulse), SkippedSteps()
    about = {"data": inputs["train"], "inputs": inputs, "changes": history}
    checkpoints = Checkpoints(config, directory.checkpoints, pulse, about, state)
    if start and start.own and not changes:
        checkpoints.saved = step, state["validated"]
    monitor = Monitor(directory.path, config.monitor.grad_norm_every_n_steps, hardware.crowded(job.place, job.device))
    own, seconds = _own_callbacks(job)
    callbacks = [ValidateByStep(), first_batch, journal, *own.values()]
    if config.trainer.precision == "16-mixed":
        callbacks.append(skipped)
    if start:
        callbacks.append(OptimizerState([change.key for change in changes], start.group_sizes))
    if config.monitor.enabled:
        callbacks.append(monitor)
    callbacks += [
        Replicas(config.watchdog.replica_check_every_n_steps),
        Stopping(own, state, rescored=any(change.alters_scores() for change in changes)),
        checkpoints,  # after all whose state it saves
        Signals(job.stop, checkpoints, seconds),
    ]

    logger = build_logger(config, job.place.rank, step)
    validates = float(bool(config.trainer.limit_val_batches))
    trainer = build_trainer(job, callbacks, logger, max_epochs=data.timeline.epochs, limit_val_batches=validates)
    place_loop(trainer, data.timeline.epoch_of(step + (not data.validation_owed)), step)
    if job.place.rank == 0:
        journal.log_settings(trainer, config.flat())
    try:
        trainer.fit(task, data, ckpt_path=start and start.path)
        first_batch.now()
        if "test" in data.splits:
            if best := checkpoints.best():
                checkpoint.load_verified(best, config.trust_checkpoint)
                checkpoint.read_weights(best, task, config.trust_checkpoint)
            trainer.test(task, data, verbose=False)
    except Interrupted:
        close_logger(logger, job.place.rank, finished=False)
        raise
    close_logger(logger, job.place.rank, finished=True)

    scores = state["scores"] if state["validated"] == trainer.global_step else {}  # A resume can turn validation off.
    result = scores | {"train/samples_per_second": journal.samples_per_second}
    if journal.skipped:
        result["train/skipped"] = journal.skipped
        log.warning(f"warning: training skipped an unreadable sample {journal.skipped:,} times. logs/ names each.")
    if config.trainer.precision == "16-mixed":
        result["train/skipped_steps"] = count = int(skipped.count)
        label = "warning:" if count == trainer.global_step else "note    "
        log.info(f"{label} the loss scaler skipped {count:,} of {trainer.global_step:,} steps")
    if "test" in data.splits:
        result |= numbers(task.scores)
    if job.place.rank == 0:
        directory.write_result("finished", trainer.global_step, job.place.size, result)
    log.info(f"\n{table(result_rows(result))}\n")
    for sentence in monitor.verdict:
        log.info(f"speed    {sentence}")
    log.info(f"finished step {trainer.global_step} at {journal.samples_per_second:.1f} samples/s: {config.run_dir}")


def _own_callbacks(job: Job) -> tuple[dict[str, Callback], float]:
    """The user's callbacks, and the seconds that this start may train.

    Lightning's Timer would pass a cut run off as finished, so one with a duration becomes that limit instead.
    """
    entries = {name: entry for name, entry in job.config.callbacks.items() if entry}
    own = {name: hydra.utils.instantiate(entry.plain(), _convert_="all") for name, entry in entries.items()}
    timers = {name: callback.time_remaining() for name, callback in own.items() if isinstance(callback, Timer)}
    limits = {name: seconds for name, seconds in timers.items() if seconds is not None}
    others = {name: callback for name, callback in own.items() if name not in limits}
    return others, min([resume.time_limit(job.config), *limits.values()])


def _describe_batch(job: Job) -> str:
    ranks, size = job.place.size, job.config.data.global_batch_size
    each, micro = datasets.accumulation(job.config, ranks), datasets.micro_batch_size(job)
    return f"global batch {size} = {ranks} rank{'s' * (ranks > 1)} x {each} x {micro:.4g}"


def _introduce(job: Job, task: Task, splits: dict[str, Samples], remarks: list[str], start: Start | None) -> None:
    config, batch = job.config, _describe_batch(job)
    classes = f", {len(task.card['labels'])} classes" if "labels" in task.card else ""
    parameters = sum(parameter.numel() for parameter in task.parameters()) / 1e6
    trained = sum(parameter.numel() for parameter in task.parameters() if parameter.requires_grad) / 1e6
    size = f"{parameters:.1f}M parameters" + f", {trained:.2f}M of them trained" * (trained < parameters)
    origin = "pretrained" if config.model.pretrained else "from scratch"
    log.info(f"data     {config.data.root or 'embedded'}: {datasets.describe_splits(splits)}{classes}")
    for remark in remarks:
        log.info(remark)
    log.info(f"model    {config.model.name or type(task).__name__}, {origin}, {size}")
    log.info(f"devices  {describe_ranks(job)}")
    log.info(f"steps    {task.total_steps:,} of {batch}, {config.optimizer.name} at {config.optimizer.lr:g}")
    log.info(f"run      {config.run_dir}" + (f", resumed at step {start.step} from {start.path}" if start else ""))
