"""Predicting a user's inputs into a file."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from samestep import output_rule
from samestep.collectives import gather
from samestep.config.schema import Config
from samestep.data.columns import check_columns
from samestep.data.extras import account_of
from samestep.data.samples import Samples, as_samples
from samestep.data.sources import describe_source
from samestep.data.storage import cache
from samestep.data.text.samples import unknown_tokens
from samestep.distributed.group import in_turn
from samestep.engine.predicting import check_predict_keys
from samestep.engine.protocols import ReadsInputs, require
from samestep.errors import UserError
from samestep.processes import in_child
from samestep.report.predictions import SUFFIXES
from samestep.run.data.truncation import TruncatedRows
from samestep.run.job import Job
from samestep.run.predictions import carried_names, check_clashes, predict_to_file
from samestep.run.tasks import adopt_callbacks, close_data, wraps_module
from samestep.run.trainer import Beginning
from samestep.tools.restoring import task_to_use

log = logging.getLogger(__name__)


def check_request(config: Config) -> None:
    """Before any rank starts."""
    if not (config.output and (config.input or in_child(lambda: wraps_module(config)))):
        raise UserError("predict needs input=<images or a table> and output=<file.csv, .jsonl or .parquet>.")
    output = Path(config.output)
    if output.is_dir() or output.resolve() == Path(config.input or "").resolve():
        raise UserError(f"output={config.output} is a folder, or the input itself. Name a new file.")
    output_rule.check(output, output_rule.PREDICTIONS, config.overwrite)
    if config.predict.excel and output.suffix.lower() in (".jsonl", ".parquet"):
        raise UserError(f"predict.excel is for CSV and TSV, and output={config.output} is neither. Set it to false.")
    names = carried_names(config.predict)
    if names:
        # The first batch shows what other columns the task makes.
        check_clashes(names, ["prediction", "embedding"] if config.predict.embeddings else ["prediction"])
        check_columns(config.input, config.data, names)


def run(job: Job) -> None:
    """On each rank. The inputs may be private and are read once, so nothing of them is kept."""
    with cache.temporary(job.config.data.cache_dir, gather(os.urandom(8).hex())[0]):
        _predict(job)


def _predict(job: Job) -> None:
    job, task, entry, step = task_to_use(job, with_data=bool(job.config.data.root))
    config, output = job.config, Path(str(job.config.output))
    if entry:
        check_predict_keys(task, config.predict, entry.config.get("predict"))
    with in_turn(job.topology):
        inputs = as_samples(require(task, ReadsInputs).read_inputs(config.input or ""))
    if inputs is None:
        raise UserError(f"{type(task).__name__}.read_inputs returned None. Return a Dataset of the inputs.")
    account = account_of(inputs)
    if account and output.resolve() in (Path(file).resolve() for file in account.files):
        raise UserError(f"output={output} is one of the input's files. Name a new file elsewhere.")
    for line in _describe(job, inputs, output):
        log.info(line)

    truncated = TruncatedRows()
    callbacks = [Beginning(job, job.describe_ranks()), truncated, *adopt_callbacks(task, {}).values()]
    count = predict_to_file(job, task, inputs, output, callbacks)
    close_data(task)
    if job.topology.rank == 0:
        output_rule.mark(output, output_rule.PREDICTIONS)
        job.directory.write_result("finished", step, job.topology.size, {"predict/samples": count} | truncated.counts)
    skipped = f", with empty rows for {len(inputs) - count:,} unreadable inputs" if count < len(inputs) else ""
    log.info(f"{count:,} predictions written to {output}{skipped}")


def _describe(job: Job, inputs: Samples, output: Path) -> Iterator[str]:
    yield from describe_source("input", inputs, None, also_used=carried_names(job.config.predict))
    yield from (f"note     {note}" for note in inputs.notes())
    yield from unknown_tokens({"input": inputs}, job.config.model.name)
    if output.suffix.lower() not in SUFFIXES:
        yield f"note     {output.name} will be CSV. The suffixes that choose a format are {', '.join(SUFFIXES)}"
    yield f"devices  {job.describe_ranks()}"
