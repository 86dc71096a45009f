"""`samestep predict`."""

import logging
from pathlib import Path
from typing import Any

from samestep.callbacks.signals import Signals
from samestep.config.saved import restored
from samestep.data.samples import as_samples
from samestep.distributed.group import in_turn
from samestep.engine.collectives import gather
from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.report.predictions import write_predictions
from samestep.run.job import Job
from samestep.run.splits import build_data
from samestep.run.start import start
from samestep.run.tasks import restore_task
from samestep.run.trainer import beginning, build_trainer

log = logging.getLogger(__name__)


def main(arguments: list[str], stop: StopRequest) -> int:
    config = restored("predict", arguments, "input")
    if not (config.input and config.output):
        raise UserError("predict needs input=<images or a table> and output=<file.csv>.")
    if Path(config.output).is_dir() or Path(config.output).resolve() == Path(config.input).resolve():
        raise UserError(f"output={config.output} is a folder, or the input itself. Name a new CSV file.")
    return start(__name__, config, stop)


def run(job: Job) -> None:
    """On each rank."""
    config = job.config
    task, saved = restore_task(config, job.device)
    with in_turn(job.topology):
        inputs: Any = as_samples(task.read_inputs(str(config.input)))
    for note in inputs.notes():
        log.info(f"note     {note}")
    data = build_data(job, task, {"predict": inputs})
    log.info(f"model    {config.ckpt_path}, step {saved['global_step']}")
    log.info(f"devices  {job.describe_ranks()}")
    mine: Any = build_trainer(job, [beginning(job, job.describe_ranks()), Signals(job.stop, None)]).predict(task, data)
    batches = [batch for theirs in gather(mine) for batch in theirs if batch]
    count = sum(len(batch["id"]) for batch in batches)
    if not count:
        raise UserError(f"none of the inputs in {config.input} can be read.")
    if job.topology.rank == 0:
        write_predictions(Path(str(config.output)), batches, inputs)
        job.directory.write_result("finished", saved["global_step"], job.topology.size, {"predict/samples": count})
    skipped = f", with empty rows for {len(inputs) - count:,} unreadable inputs" if count < len(inputs) else ""
    log.info(f"{count:,} predictions written to {config.output}{skipped}")
