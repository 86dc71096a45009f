"""`samestep train`, on one rank."""

import logging
from dataclasses import replace

import hydra

from samestep.callbacks.checkpoints import Checkpoints
from samestep.callbacks.journal import Journal
from samestep.callbacks.monitor import Monitor
from samestep.callbacks.replicas import Replicas
from samestep.callbacks.signals import Signals
from samestep.data.overview import overview
from samestep.data.samples import Samples
from samestep.engine import checkpoint
from samestep.engine.collectives import gather
from samestep.engine.task import Task, numbers
from samestep.errors import UserError
from samestep.outputs.console import result_rows, table
from samestep.run import datasets, group, hardware, models, resume
from samestep.run.internals import ValidateByStep, place_loop
from samestep.run.loggers import build_logger
from samestep.run.rank import Job
from samestep.run.trainer import build_trainer, describe_ranks, trainer_options

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    job = datasets.with_eval_batch_size(job)
    config, ranks = job.config, job.place.size
    trainer_options(config)
    start = resume.find_start(job)
    start.check_settings(config)

    task = models.build_task(config)
    with group.in_turn(job.place):
        splits, fingerprint = datasets.read_splits(task)
        remarks = list(overview(splits, task.card.get("labels"))) if job.place.rank == 0 else []
    for rank, theirs in enumerate(gather(fingerprint)):
        if theirs != fingerprint:
            raise UserError(f"rank {rank} reads other data at {config.data.root}: {theirs}, not {fingerprint}.")
    start.check_data(fingerprint)
    models.attach_model(task, config.model.pretrained and not (start.path or config.init_from), job)
    if config.init_from and not start.path:
        resume.load_weights(task, config.init_from)
    models.attach_average(task)
    data = datasets.build_data(job, task, splits)
    data.timeline = timeline = replace(
        data.timeline, total=start.step if start.stopped else max(data.timeline.total, start.step)
    )
    task.total_steps, task.steps_per_epoch = timeline.total, timeline.steps_per_epoch
    validates = bool(config.trainer.limit_val_batches)
    data.validation_owed = validates and start.validated < start.step and timeline.validates_after(start.step)

    pulse = job.watchdog.pulse
    journal = Journal(job.directory.path, pulse)
    checkpoints = Checkpoints(config, job.directory.checkpoints, pulse, fingerprint)
    monitor = Monitor(
        job.directory.path, config.monitor.grad_norm_every_n_steps, hardware.crowded(job.place, job.device)
    )
    callbacks = [
        ValidateByStep(),
        journal,
        *(hydra.utils.instantiate(entry.plain(), _convert_="all") for entry in config.callbacks.values() if entry),
        *[monitor] * config.monitor.enabled,
        Replicas(config.watchdog.replica_check_every_n_steps),
        checkpoints,  # after all whose state it saves
        Signals(job.stop, checkpoints),
    ]
    logger = build_logger(config, job.place.rank, start.step)
    trainer = build_trainer(job, callbacks, logger, max_epochs=timeline.epochs, limit_val_batches=float(validates))
    epoch = timeline.epoch_of(start.step + (not data.validation_owed))
    place_loop(trainer, epoch, start.step)

    each, micro = data.layout.accumulation, datasets.micro_batch_size(job)
    batch = f"global batch {config.data.global_batch_size} = {ranks} rank{'s' * (ranks > 1)} x {each} x {micro:.4g}"
    _introduce(job, task, splits, remarks, batch, start)
    if job.place.rank == 0:
        job.directory.begin(config, batch)
        for logger in trainer.loggers:
            logger.log_hyperparams(config.flat())
    trainer.fit(task, data, ckpt_path=start.path)

    result = checkpoints.state["scores"] | {"train/samples_per_second": journal.samples_per_second}
    if journal.skipped:
        result["train/skipped"] = journal.skipped
        log.warning(f"warning: training skipped an unreadable sample {journal.skipped:,} times. logs/ names each.")
    if "test" in splits:
        if (best := job.directory.checkpoints / checkpoint.BEST).exists():
            checkpoint.read_weights(best, task)
        trainer.test(task, data, verbose=False)
        result |= numbers(task.scores)
    if job.place.rank == 0:
        job.directory.write_result("finished", trainer.global_step, ranks, result)
    log.info(f"\n{table(result_rows(result))}\n")
    for sentence in monitor.verdict:
        log.info(f"speed    {sentence}")
    log.info(f"finished step {trainer.global_step} at {journal.samples_per_second:.1f} samples/s: {config.run_dir}")


def _introduce(
    job: Job, task: Task, splits: dict[str, Samples], remarks: list[str], batch: str, start: resume.Start
) -> None:
    config = job.config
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
    log.info(f"run      {config.run_dir}" + (f", resumed at step {start.step} from {start.path}" if start.path else ""))
