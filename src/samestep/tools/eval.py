"""Scoring one split, with a checkpoint's weights or with those that training would start from."""

import logging
from typing import Any

from samestep.batching.loader import DataModule
from samestep.callbacks.journal import Journal
from samestep.callbacks.signals import Signals
from samestep.data.sources import describe_source
from samestep.distributed.group import in_turn
from samestep.formats import Entry
from samestep.report.console import table
from samestep.report.scores import score_rows
from samestep.run.job import Job
from samestep.run.lineage import seen_by, seen_by_first_weights
from samestep.run.overlap import score_again, without_overlap
from samestep.run.scored_samples import find_scored
from samestep.run.splits import overlap_warning
from samestep.run.tasks import adopt_callbacks, close_data
from samestep.run.trainer import Beginning, build_trainer, loading_of
from samestep.run.truncation import truncation_counts
from samestep.run.unknown_tokens import unknown_tokens
from samestep.scores.names import numbers
from samestep.seeds import reseed
from samestep.tools.restoring import task_to_use

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    """On each rank."""
    if not job.config.ckpt_path:
        job = job.with_eval_batch_size()
    config, split = job.config, job.config.split
    task, saved = task_to_use(config, job.device, job.topology, with_data=True)
    step = saved["global_step"] if saved else 0
    with in_turn(job.topology):
        seen = seen_by(Entry.of(saved), config) if saved else seen_by_first_weights(config)
        reseed(config.seed, "data")  # A task that draws its data must get what it got in training.
        samples, overlap = find_scored(task, split, seen)
    stage = "test" if split == "test" else "val"
    data = DataModule({stage: samples}, loading_of(job, task))
    own = list(adopt_callbacks(task, {}).values())
    journal = [] if split == "train" else [Journal(job.directory.path, job.watchdog.activity)]
    trainer = build_trainer(job, [Beginning(job, job.describe_ranks()), *journal, *own, Signals(job.stop, None)])
    log.info(f"data     {config.data.root or config.data._target_ or 'embedded'}: {len(samples):,} {split}")
    for line in describe_source(split, samples, config.data.root):
        log.info(line)
    for note in samples.notes():
        log.info(f"note     {note}")
    for line in unknown_tokens({split: samples}, config.model.name):
        log.info(line)
    for line in overlap_warning(split, samples, overlap):
        log.info(line)
    log.info(f"devices  {job.describe_ranks()}")

    rest = without_overlap({stage: samples}, {stage: overlap})
    more = score_again(job, task, stage, rest[stage], own) if rest else {}
    if stage == "test":
        trainer.test(task, data, verbose=False)
    else:
        trainer.validate(task, data, verbose=False)
    close_data(task)
    scores = numbers(task.scores) | more
    if split == "train":
        scores = _of_training(scores)
    if job.topology.rank == 0:
        job.directory.write_result("finished", step, job.topology.size, scores | truncation_counts({split: samples}))
    log.info(f"\n{table(score_rows(scores))}\n\nwritten to {job.directory.path / 'result.json'}")


def _of_training(scores: dict[str, Any]) -> dict[str, Any]:
    """They were measured as a validation's are, and must not pass for one's."""
    return {f"train/{name.removeprefix('val/').removeprefix('val_')}": value for name, value in scores.items()}
