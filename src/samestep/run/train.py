"""`samestep train`, on one rank."""

import logging

from samestep.distributed.cores import keep_freed_memory
from samestep.engine.dispatch import short_dispatch
from samestep.parallel.digest import weights_digest
from samestep.run.job import Job
from samestep.run.rerun.resume import find_start
from samestep.run.tasks import close_data
from samestep.run.trainer import build_trainer, trainer_options
from samestep.run.training.callbacks import RunCallbacks
from samestep.run.training.fold_predictions import predict_fold
from samestep.run.training.introduction import introduce
from samestep.run.training.loggers import open_logger
from samestep.run.training.outcome import conclude, has_nothing_left, score_after_training
from samestep.run.training.resolve import Run, resolve

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    trainer_options(job.config.trainer)  # It refuses a wrong name, before anything is read or mended.
    resolved = resolve(job, find_start(job))
    if has_nothing_left(resolved):
        log.info(f"{job.config.run_dir} has already finished.")
        return
    introduce(resolved)
    train(resolved)


def train(run: Run) -> None:
    job, task, data, start = run.job, run.task, run.data, run.start
    callbacks = RunCallbacks(run)
    with open_logger(job.config.logger, job.directory.path, job.topology.rank, start.step) as logger:
        trainer = build_trainer(
            job,
            callbacks.in_order,
            logger,
            epoch=data.first_epoch(start.step),
            max_epochs=data.timeline.epochs,
            limit_val_batches=float(data.validates),
        )
        callbacks.journal.log_settings(trainer, job.config.flat())
        if job.device.type == "cpu":
            keep_freed_memory()

        with callbacks.watch.listening(), short_dispatch(trainer, task):
            trainer.fit(task, data, ckpt_path=start.path)
        callbacks.beginning.now()  # A run that had no step left has not begun yet.

        digest = weights_digest(task, job.device)
        predict_fold(job, task, run.splits)  # The test below takes other weights.
        score_after_training(run, trainer, callbacks)
        close_data(task)
    conclude(run, callbacks, trainer.global_step, digest)
