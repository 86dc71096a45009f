"""`samestep train`, on one rank."""

import logging
from typing import Any

import torch
from lightning import Callback
from lightning.pytorch.utilities.model_helpers import is_overridden

from samestep.batching.loader import DataModule
from samestep.batching.timeline import Timeline
from samestep.callbacks.checkpoints import FIRST_STATE, Checkpoints
from samestep.callbacks.closing import Closing
from samestep.callbacks.journal import Journal
from samestep.callbacks.monitor import SpeedMonitor
from samestep.callbacks.optimizer_state import OptimizerState
from samestep.callbacks.replicas import Replicas
from samestep.callbacks.settings import CheckpointSettings
from samestep.callbacks.signals import Signals
from samestep.callbacks.skipped_steps import SkippedSteps
from samestep.callbacks.stopping import Stopping
from samestep.config.schema import Config
from samestep.data.samples import Samples
from samestep.distributed import cores, group
from samestep.distributed.allocator import keep_freed_memory
from samestep.engine import checkpoint
from samestep.engine.base_model import BaseModel
from samestep.engine.collectives import gather
from samestep.engine.digest import weights_digest
from samestep.engine.internals import ValidateByStep, place_loop
from samestep.engine.optimizers import check_optimizer
from samestep.engine.schedules import check_scheduler
from samestep.engine.task import Task, numbers
from samestep.engine.weight_files import find_file
from samestep.errors import UserError
from samestep.processes import Interrupted
from samestep.report.console import result_rows, table
from samestep.run import fixed_order
from samestep.run.directory import Inputs
from samestep.run.first_weights import assemble_to_train
from samestep.run.fold_predictions import check_fold_predictions, predict_fold
from samestep.run.job import Job
from samestep.run.largest_batch import with_micro_batch_size
from samestep.run.loggers.choice import build_logger, close_logger
from samestep.run.machine_remarks import machine_remarks
from samestep.run.own_callbacks import own_callbacks
from samestep.run.rerun import resume
from samestep.run.rerun.changes import Change, check_allowed_names, check_unchanged, input_changes, setting_changes
from samestep.run.rerun.inputs import fingerprints
from samestep.run.rerun.resume import Start
from samestep.run.splits import build_data, describe_data, describe_root, read_splits
from samestep.run.tasks import build_task, describe_model, weights_file
from samestep.run.token_budget import budget_remarks, settle_budget
from samestep.run.trainer import beginning, build_trainer, trainer_options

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

    task = build_task(config, None, job.topology)
    if start:
        task.continue_from(start.card)
    if not task.has_own_optimizer:  # A task's own may take any name and argument.
        check_optimizer(config.optimizer)
        check_scheduler(config.scheduler)
    if not start and weights_file(task):
        find_file(config.model.weights)
    own, seconds = own_callbacks(config)
    splits, inputs, remarks = _read(job, task)
    changes = resume.check_inputs(start, config, task, inputs, splits) if start else []
    base = assemble_to_train(task, job.device, start, config.checkpoint.trainable_only)
    remarks += _settle_mode(task, config.checkpoint)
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
    _train(job, task, data, start, state, inputs, changes, own, seconds, base)


def _validates(config: Config, data: DataModule) -> bool:
    return bool(config.trainer.limit_val_batches) and "val" in data.splits


def _read(job: Job, task: Task) -> tuple[dict[str, Samples], Inputs, list[str]]:
    """The splits, the fingerprints of all that the run is made from, and what rank 0 has to say of the data."""
    config = job.config
    inputs: Inputs = {}
    remarks = []
    with group.in_turn(job.topology):
        splits, fingerprint = read_splits(task)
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


def _settle_mode(task: Task, settings: CheckpointSettings) -> list[str]:
    """Replace `auto` in the run's config with min or max. Returns a note if that had to be guessed."""
    if settings.mode != "auto":
        return []
    higher = task.higher_is_better(settings.monitor.removeprefix("val/"))
    if higher is not None:
        settings["mode"] = "max" if higher else "min"
        return []
    settings["mode"] = settings.likely_mode()
    end, other = ("lowest", "max") if settings["mode"] == "min" else ("highest", "min")
    return [f"note     best.ckpt has the {end} {settings.monitor}. If that is wrong, set checkpoint.mode={other}"]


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
    facts = {
        "inputs": inputs,
        "changes": history,
        "micro_batches": job.micro_batches,
        "threads": torch.get_num_threads(),
    }
    first_batch = beginning(job, job.describe_batch(), facts, resumed=bool(start))
    journal, skipped = Journal(directory.path, activity), SkippedSteps()
    folder = directory.checkpoints if config.trainer.enable_checkpointing else None
    about = {"config": config.plain(), "data": inputs["train"], **facts}
    if data.divides_by_weight:
        about["divides_by_weight"] = True
    checkpoints = Checkpoints(config.checkpoint, folder, config.trust_checkpoint, activity, about, state, base)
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
    try:
        trainer.fit(task, data, ckpt_path=start and start.path)
        first_batch.now()
        digest = weights_digest(task, job.device)
        predict_fold(job, task, data.splits, trainer.global_step)  # The test below takes other weights.
        if "test" in data.splits:
            best = checkpoints.best()
            if best:
                checkpoint.load_verified(best, config.trust_checkpoint)
                checkpoint.read_weights(best, task, config.trust_checkpoint)
            trainer.test(task, data, verbose=False)
    except Interrupted:
        close_logger(logger, job.topology.rank, finished=False)
        raise
    close_logger(logger, job.topology.rank, finished=True)

    scores = state["scores"] if state["validated"] == trainer.global_step else {}  # A resume can turn validation off.
    result = task.logged_values.latest | scores | {"train/samples_per_second": journal.samples_per_second}
    if journal.skipped:
        result["train/skipped"] = journal.skipped
        log.warning(f"warning: training skipped an unreadable sample {journal.skipped:,} times. logs/ names each.")
    if config.trainer.precision == "16-mixed":
        result["train/skipped_steps"] = count = int(skipped.count)
        label = "warning:" if count == trainer.global_step else "note    "
        log.info(f"{label} the loss scaler skipped {count:,} of {trainer.global_step:,} steps")
    if "test" in data.splits:
        # A module whose test_step calls its validation_step logs both under one name.
        result |= {f"test/{name}" if name in result else name: value for name, value in numbers(task.scores).items()}
    if job.topology.rank == 0:
        directory.write_result("finished", trainer.global_step, job.topology.size, {"digest": digest} | result)
    log.info(f"\n{table(result_rows(result))}\n")
    if "test" in data.splits and checkpoints.best() and state["best_step"] not in (None, trainer.global_step):
        log.info(f"note     val scores the final weights, and test those of best.ckpt, from step {state['best_step']}")
    for sentence in monitor.advice:
        log.info(f"speed    {sentence}")
    log.info(f"digest   {digest}")
    log.info(f"finished step {trainer.global_step} at {journal.samples_per_second:.1f} samples/s: {config.run_dir}")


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
