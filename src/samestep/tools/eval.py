"""Scoring one split, with a checkpoint's weights or with those that training would start from."""

import logging
from collections.abc import Iterator
from typing import Any

from samestep.batching.loader import DataModule
from samestep.callbacks.journal import Journal
from samestep.callbacks.stopping import Signals
from samestep.data.settings import named_sets
from samestep.data.sources import describe_source
from samestep.data.text.samples import unknown_tokens
from samestep.distributed.group import in_turn
from samestep.report.baseline import baseline_note
from samestep.report.console import table
from samestep.report.records import read_json, score_rows
from samestep.run.data.lineage import find_scored, seen_by, seen_by_first_weights
from samestep.run.data.splits import Scored, describe_splits, overlap_warning
from samestep.run.data.truncation import truncation_counts
from samestep.run.job import Job
from samestep.run.tasks import adopt_callbacks, close_data
from samestep.run.trainer import Beginning, build_trainer, loading_of, score_again, without_overlap
from samestep.scores.names import numbers
from samestep.seeds import reseed
from samestep.tools.restoring import task_to_use

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    """On each rank."""
    job, task, entry, step = task_to_use(job, with_data=True)
    config, split = job.config, job.config.split
    with in_turn(job.topology):
        seen = seen_by(entry, config) if entry else seen_by_first_weights(config)
        reseed(config.seed, "data")  # A task that draws its data must get what it got in training.
        found = find_scored(task, split, seen)
    stage = "test" if split == "test" else "val"
    sets = {stage: found[split]} if split == "train" else found
    data = DataModule({name: each.samples for name, each in sets.items()}, loading_of(job, task))
    scored = {name: each.samples for name, each in found.items()}
    own = list(adopt_callbacks(task, {}).values())
    journal = [] if split == "train" else [Journal(job.directory.path, job.watchdog.activity)]
    trainer = build_trainer(job, [Beginning(job, job.describe_ranks()), *journal, *own, Signals(job.stop, None)])
    for line in _describe(job, found):
        log.info(line)

    rest = without_overlap(data.splits, {name: each.overlap for name, each in sets.items()})
    more = score_again(job, task, stage, rest, own)
    if stage == "test":
        trainer.test(task, data, verbose=False)
    else:
        trainer.validate(task, data, verbose=False)
    close_data(task)
    scores = numbers(task.scores) | more
    if split == "train":
        scores = _of_training(scores)
    if job.topology.rank == 0:
        job.directory.write_result("finished", step, job.topology.size, scores | truncation_counts(scored))
    log.info(f"\n{table(score_rows(scores))}\n")
    note = baseline_note(scores, read_json(job.directory.path / "details.json")) if job.topology.rank == 0 else ""
    if note:
        log.info(f"note     {note}")
    log.info(f"written to {job.directory.path / 'result.json'}")


def _describe(job: Job, found: dict[str, Scored]) -> Iterator[str]:
    data = job.config.data
    splits = {split: each.samples for split, each in found.items()}
    yield f"data     {data.root or data._target_ or 'built-in data'}: {describe_splits(splits)}"
    for split, samples in splits.items():
        yield from describe_source(split, samples, data.root)
    yield from dict.fromkeys(f"note     {note}" for samples in splits.values() for note in samples.notes())
    yield from unknown_tokens(splits, job.config.model.name)
    for split, (samples, overlap) in found.items():
        yield from overlap_warning(split, samples, overlap)
    if named_sets(data) and job.config.split != "val":
        yield "note     data.val_sets is scored only with split=val"
    yield f"devices  {job.describe_ranks()}"


def _of_training(scores: dict[str, Any]) -> dict[str, Any]:
    """They were measured as a validation's are, and must not pass for one's."""
    return {f"train/{name.removeprefix('val/').removeprefix('val_')}": value for name, value in scores.items()}
