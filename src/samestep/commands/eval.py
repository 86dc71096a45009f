"""`samestep eval`."""

import logging
from typing import Any

from samestep.callbacks.journal import Journal
from samestep.callbacks.signals import Signals
from samestep.config.folds import division_of
from samestep.config.saved import restored
from samestep.config.schema import Config
from samestep.data.samples import Samples, as_samples
from samestep.data.sources import describe_sources
from samestep.distributed.group import in_turn
from samestep.engine.task import Task, numbers
from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.report.console import result_rows, table
from samestep.run.held_out import check_division, divide
from samestep.run.job import Job
from samestep.run.splits import build_data, fingerprint, limited, read_optional
from samestep.run.start import start
from samestep.run.tasks import task_to_use
from samestep.run.trainer import beginning, build_trainer

log = logging.getLogger(__name__)


def main(arguments: list[str], stop: StopRequest) -> int:
    config = restored("eval", arguments, "data.root")
    if config.trainer[f"limit_{config.split}_batches"] == 0:
        raise UserError(f"trainer.limit_{config.split}_batches=0 leaves nothing to score. Leave it out.")
    return start(__name__, config, stop)


def run(job: Job) -> None:
    """On each rank."""
    job = job if job.config.ckpt_path else job.with_eval_batch_size()
    config, split = job.config, job.config.split
    task, saved = task_to_use(config, job.device, job.topology, with_data=True)
    step = saved["global_step"] if saved else 0
    with in_turn(job.topology):
        about = saved and saved["samestep"]
        samples = _fold(task, split, about) or read_optional(task, split) or _unsplit(task, split, about)
        samples = limited(samples, config.trainer[f"limit_{split}_batches"] or 1.0, config.data)
    data = build_data(job, task, {split: samples})
    journal = Journal(job.directory.path, job.watchdog.activity)
    own = task.adopt_callbacks({}).values()
    trainer = build_trainer(job, [beginning(job, job.describe_ranks()), journal, *own, Signals(job.stop, None)])
    log.info(f"data     {config.data.root or config.data._target_ or 'embedded'}: {len(samples):,} {split}")
    for line in describe_sources({split: samples}, config.data.root):
        log.info(line)
    for note in samples.notes():
        log.info(f"note     {note}")
    log.info(f"devices  {job.describe_ranks()}")
    (trainer.test if split == "test" else trainer.validate)(task, data, verbose=False)
    if job.topology.rank == 0:
        job.directory.write_result("finished", step, job.topology.size, numbers(task.scores))
    log.info(f"\n{table(result_rows(numbers(task.scores)))}\n\nwritten to {job.directory.path / 'result.json'}")


def _fold(task: Task, split: str, saved: dict | None) -> Samples | None:
    """A fold comes before the data's own validation split, as in training. Other data than the run's has no folds."""
    check_division(task)
    division = division_of(task.config)
    if saved:  # A key may be unset, to score a split of the data's own.
        _check_as_trained(saved, {name: value for name, value in division._asdict().items() if value is not None})
    if split != "val" or not division.folds:
        return None
    whole = as_samples(task.read("train"))
    if whole and (not saved or fingerprint(task, whole) == saved["data"]):
        return _held_out(task, whole, saved)
    log.info("note     this is not the data that the run was trained on, so no fold is taken from it")
    return None


def _held_out(task: Task, whole: Samples, saved: dict | None) -> Samples:
    if saved and any(value is not None for value in division_of(Config(saved["config"]))):
        _check_as_trained(saved, division_of(task.config)._asdict() | {"split_seed": task.config.data.split_seed})
    held_out = divide(whole, task.config)
    if saved and held_out.groups != saved.get("inputs", {}).get("groups"):
        raise UserError("the groups in data.group_column have changed, so the run's held-out samples are not known.")
    if held_out.words:
        log.info(f"val      {held_out.words}")
    return held_out.val


def _check_as_trained(saved: dict, values: dict[str, Any]) -> None:
    """`values` are keys of `data` that decide which samples are held out."""
    for name, value in values.items():
        was = Config(saved["config"]).data.get(name)
        if value != was:
            raise UserError(
                f"data.{name} was {'unset' if was is None else was} in this run. With another value, samples that it "
                "was trained on would be scored. Leave it out."
            )


def _unsplit(task: Task, split: str, saved: dict | None) -> Samples:
    """With no such split: the part that training held out, or all of a data set that training never saw."""
    if task.brings_loaders:
        raise UserError(f"there is no {split}_dataloader, or the module has no step for it.")
    data, whole = task.config.data, as_samples(task.read("train"))
    if not saved:  # The same part as a run on this data would hold out, so that the scores can be compared.
        if whole and split == "val":
            return _held_out(task, whole, saved)
        raise UserError(f"{data.root or 'the embedded data'} has no {split} split. Point data.root at one.")
    trained_on = whole is not None and fingerprint(task, whole) == saved["data"]
    if whole and trained_on and split == "val":
        return _held_out(task, whole, saved)
    if whole and not trained_on and data.root != saved["config"]["data"]["root"]:
        return whole
    changed = ", and its training data has changed since some was held out" if whole and not trained_on else ""
    raise UserError(f"{data.root or 'the embedded data'} has no {split} split{changed}. Point data.root at one.")
