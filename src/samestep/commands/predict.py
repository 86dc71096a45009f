"""`samestep predict`."""

import logging
from pathlib import Path
from typing import Any

from samestep.callbacks.signals import Signals
from samestep.config.saved import restored
from samestep.data.samples import as_samples
from samestep.data.sources import describe_sources
from samestep.distributed.group import in_turn
from samestep.engine.collectives import gather
from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.report.predictions import write_predictions
from samestep.run.job import Job
from samestep.run.splits import build_data
from samestep.run.start import start
from samestep.run.tasks import task_class, task_to_use
from samestep.run.trainer import beginning, build_trainer

log = logging.getLogger(__name__)


def main(arguments: list[str], stop: StopRequest) -> int:
    config = restored("predict", arguments, "input")
    if not (config.output and (config.input or task_class(config).brings_loaders)):
        raise UserError("predict needs input=<images or a table> and output=<file.csv>.")
    if Path(config.output).is_dir() or Path(config.output).resolve() == Path(config.input or "").resolve():
        raise UserError(f"output={config.output} is a folder, or the input itself. Name a new CSV file.")
    return start(__name__, config, stop)


def run(job: Job) -> None:
    """On each rank."""
    job = job if job.config.ckpt_path else job.with_eval_batch_size()
    config = job.config
    task, saved = task_to_use(config, job.device, job.topology, with_data=bool(config.data.root))
    step = saved["global_step"] if saved else 0
    with in_turn(job.topology):
        inputs: Any = as_samples(task.read_inputs(config.input or ""))
    for line in describe_sources({"input": inputs}, None):
        log.info(line)
    for note in inputs.notes():
        log.info(f"note     {note}")
    data = build_data(job, task, {"predict": inputs})
    log.info(f"devices  {job.describe_ranks()}")
    callbacks = [beginning(job, job.describe_ranks()), *task.adopt_callbacks({}).values(), Signals(job.stop, None)]
    mine: Any = build_trainer(job, callbacks).predict(task, data)
    batches = [batch for theirs in gather(mine) for batch in theirs if batch]
    count = sum(len(batch["id"]) for batch in batches)
    if not count:
        raise UserError(f"none of the inputs in {config.input} can be read.")
    if job.topology.rank == 0:
        write_predictions(Path(str(config.output)), batches, inputs)
        job.directory.write_result("finished", step, job.topology.size, {"predict/samples": count})
    skipped = f", with empty rows for {len(inputs) - count:,} unreadable inputs" if count < len(inputs) else ""
    log.info(f"{count:,} predictions written to {config.output}{skipped}")
