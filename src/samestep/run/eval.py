"""`samestep eval`, on one rank."""

import logging

from samestep.callbacks.journal import Journal
from samestep.callbacks.signals import Signals
from samestep.data.samples import Samples, hold_out
from samestep.engine.task import Task, numbers
from samestep.errors import UserError
from samestep.outputs.console import result_rows, table
from samestep.run.datasets import build_data, fingerprint, limited
from samestep.run.group import in_turn
from samestep.run.models import restore_task
from samestep.run.rank import Job
from samestep.run.trainer import beginning, build_trainer, describe_ranks

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    config, split = job.config, job.config.split
    task, saved = restore_task(config, job)
    with in_turn(job.place):
        samples = limited(task.read(split) or _unsplit(task, saved["samestep"]), config, split)
    data = build_data(job, task, {split: samples})
    journal = Journal(job.directory.path, job.watchdog.pulse)
    trainer = build_trainer(job, [beginning(job, describe_ranks(job)), journal, Signals(job.stop, None)])
    log.info(f"data     {config.data.root or 'embedded'}: {len(samples):,} {split}")
    for note in samples.notes():
        log.info(f"note     {note}")
    log.info(f"model    {config.ckpt_path}, step {saved['global_step']}")
    log.info(f"devices  {describe_ranks(job)}")
    (trainer.test if split == "test" else trainer.validate)(task, data, verbose=False)
    if job.place.rank == 0:
        job.directory.write_result("finished", saved["global_step"], job.place.size, numbers(task.scores))
    log.info(f"\n{table(result_rows(numbers(task.scores)))}\n\nwritten to {job.directory.path / 'result.json'}")


def _unsplit(task: Task, saved: dict) -> Samples:
    """With no such split: the part that training held out, or all of a data set that training never saw."""
    data, split = task.config.data, task.config.split
    whole = task.read("train")
    trained_on = whole is not None and fingerprint(task, whole) == saved["data"]
    if whole and trained_on and split == "val":
        return hold_out(whole, data.val_fraction, data.split_seed)[1]
    if whole and not trained_on and data.root != saved["config"]["data"]["root"]:
        return whole
    changed = ", and its training data has changed since some was held out" if whole and not trained_on else ""
    raise UserError(f"{data.root or 'the embedded data'} has no {split} split{changed}. Point data.root at one.")
