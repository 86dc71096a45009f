"""`samestep preview`: what the model will get, without training."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from samestep import output_rule
from samestep.batching.loader import eval_batch_size
from samestep.config.compose import checked, expand
from samestep.config.overrides import is_multirun, key_of
from samestep.config.schema import Config
from samestep.data.samples import Samples
from samestep.data.storage.filesystem import is_url
from samestep.data.subsets import origin
from samestep.data.text.samples import Texts
from samestep.distributed.topology import Topology, find_topology
from samestep.engine.task import Task, output_names
from samestep.errors import UserError
from samestep.processes import INTERRUPTED, STOP_SIGNALS, StopRequest
from samestep.report.batch_contents import contents
from samestep.run.first_samples import Row, evaluation_rows, planned_job, training_rows
from samestep.run.job import Job, counted
from samestep.run.lineage import seen_by_first_weights
from samestep.run.preview_images import holds_images, write_sheet
from samestep.run.preview_texts import holds_texts, text_lines
from samestep.run.preview_words import holds_words, word_lines
from samestep.run.splits import describe_data, describe_root, read_splits
from samestep.run.tasks import build_task
from samestep.run.trainer import trainer_options

TEXTS, IMAGES = 8, 32  # shown unless preview.rows is set


def main(arguments: list[str], stop: StopRequest) -> int:
    for number in STOP_SIGNALS:  # There is nothing to save, so Ctrl-C may end it at once.
        signal.signal(number, signal.SIG_DFL)
    if stop.signal:
        return INTERRUPTED
    config = _config(arguments)
    if find_topology().rank:  # It was started by the launcher of a training job.
        return 0
    log = logging.getLogger("samestep")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler(sys.stdout))
    logging.getLogger("transformers").addHandler(logging.NullHandler())  # In training, its notes go to a log file.
    try:
        for line in _lines(planned_job(config)):
            print(line, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python would flush once more on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _config(arguments: list[str]) -> Config:
    jobs = [] if is_multirun(arguments) else expand(arguments)
    if len(jobs) != 1:
        raise UserError("preview shows the data of one job. Leave out --multirun, and give each key one value.")
    if jobs[0].config.ckpt_path:
        raise UserError("preview reads no checkpoint. Leave ckpt_path out, and give the settings of that run.")
    if jobs[0].config.input:
        raise UserError("preview shows the splits of a training run, and takes no input. Set data.root instead.")
    config = checked("preview", jobs[0], "data.root").config
    trainer_options(config.trainer)  # It refuses a wrong name.
    if config.output and (Path(config.output).suffix.lower() != ".png" or Path(config.output).is_dir()):
        raise UserError(f"output={config.output} is for the sheet of images. Name a .png file.")
    if config.output and _is_among_the_data(Path(config.output), config):
        raise UserError(f"output={config.output} is inside data.root, and could be read as data. Choose another place.")
    if config.output:
        output_rule.check(Path(config.output), output_rule.PREVIEW, config.overwrite)
    if config.split == "val" and "split" not in map(key_of, arguments):  # That default is for eval.
        return config.replace({"split": "train"})
    return config


def _lines(job: Job) -> Iterator[str]:
    config = job.config
    seen = seen_by_first_weights(config)
    task = build_task(config, None, Topology())
    splits, _ = read_splits(task, seen)
    yield describe_root(task, splits)
    yield from describe_data(task, splits)
    if config.split not in splits:
        limit = f"trainer.limit_{config.split}_batches"
        why = f"{limit}=0 leaves it out" if config.flat()[limit] == 0 else "there is none with labels"
        raise UserError(f"split={config.split} cannot be shown: {why}. Choose split={' or split='.join(splits)}.")
    unused = [name for name in ("run_dir", "cluster", "sweep") if config[name]]
    if unused:
        yield f"note     preview does not use {', '.join(unused)}: it shows how one new run would begin"

    samples = splits[config.split]
    count = config.preview.rows or (TEXTS if isinstance(origin(samples), Texts) else IMAGES)
    rows = training_rows(job, samples, count) if config.split == "train" else evaluation_rows(samples, count)
    if not rows:
        raise UserError(f"every {config.split} sample that was tried is skipped. Check that the data can be read.")
    batch = rows[0].loaded.batch
    if holds_images(task, samples, batch):
        lines = write_sheet(task, samples, rows, _sheet_path(config))
        yield _heading(job, samples, rows)
        yield from lines
    elif config.output:
        raise UserError("output is for a sheet of images, and this task has none. Leave it out, and redirect with >.")
    elif holds_texts(samples, batch):
        yield _heading(job, samples, rows)
        yield from text_lines(task, samples, rows)
    elif holds_words(samples, batch):
        yield _heading(job, samples, rows)
        yield from word_lines(samples, rows, output_names(task.card) or [])
    else:
        yield from _any_batch(job, task, samples, rows)


def _heading(job: Job, samples: Samples, rows: list[Row]) -> str:
    shown, last = f"preview  {len(rows):,} of {len(samples):,} {job.config.split} samples", rows[-1].loaded.step
    if last is None:
        return f"{shown}, evenly spaced, as evaluation gets them"
    return f"{shown}, from {f'steps 1 to {last + 1}' if last else 'step 1'} of {job.describe_batch()}"


def _any_batch(job: Job, task: Task, samples: Samples, rows: list[Row]) -> Iterator[str]:
    config = job.config
    if config.preview.rows:
        raise UserError("preview.rows is for texts and images. Of this task one micro-batch is shown, so leave it out.")
    if config.split == "train":
        loaded = rows[0].loaded
        yield f"preview  the first micro-batch of {job.describe_batch()}, with {counted(len(loaded.indices), 'sample')}"
    else:
        loaded = next(iter(evaluation_rows(samples, eval_batch_size(samples, config.data))), rows[0]).loaded
        yield f"preview  a batch of {counted(len(loaded.indices), f'evenly spaced {config.split} sample')}"
    if task.brings_loaders:
        yield "note     it is what collate_fn returns, before hooks such as on_after_batch_transfer"
    yield f"\n{contents(loaded.batch)}"


def _sheet_path(config: Config) -> Path:
    """By default it keeps its name from one preview to the next, so that a viewer can stay open."""
    if config.output:
        return Path(config.output)
    path = Path("runs", f"preview_{config.split}.png").absolute()
    if _is_among_the_data(path, config) or (config.run_dir and path.is_relative_to(config.run_dir)):
        return Path(tempfile.mkdtemp(prefix="samestep-"), path.name)
    return path


def _is_among_the_data(path: Path, config: Config) -> bool:
    root = config.data.root
    return bool(root and not is_url(root) and path.resolve().is_relative_to(Path(root).resolve()))
