"""`samestep predict`, on one rank."""

import logging
from pathlib import Path
from typing import Any

from samestep.callbacks.signals import Signals
from samestep.engine.collectives import gather
from samestep.errors import UserError
from samestep.outputs.predictions import write_predictions
from samestep.run.datasets import build_data
from samestep.run.group import in_turn
from samestep.run.models import restore_task
from samestep.run.rank import Job
from samestep.run.trainer import beginning, build_trainer, describe_ranks

log = logging.getLogger(__name__)


def run(job: Job) -> None:
    config = job.config
    task, saved = restore_task(config, job)
    with in_turn(job.place):
        inputs = task.read_inputs(config.input)
    for note in inputs.notes():
        log.info(f"note     {note}")
    data = build_data(job, task, {"predict": inputs})
    log.info(f"model    {config.ckpt_path}, step {saved['global_step']}")
    log.info(f"devices  {describe_ranks(job)}")
    mine: Any = build_trainer(job, [beginning(job, describe_ranks(job)), Signals(job.stop, None)]).predict(task, data)
    batches = [batch for theirs in gather(mine) for batch in theirs if batch]
    if not (count := sum(len(batch["id"]) for batch in batches)):
        raise UserError(f"none of the inputs in {config.input} can be read.")
    if job.place.rank == 0:
        write_predictions(Path(config.output), batches, inputs)
        job.directory.write_result("finished", saved["global_step"], job.place.size, {"predict/samples": count})
    skipped = f", with empty rows for {len(inputs) - count:,} unreadable inputs" * (count < len(inputs))
    log.info(f"{count:,} predictions written to {config.output}{skipped}")
