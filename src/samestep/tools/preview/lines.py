"""What a preview prints: the splits as training would describe them, and then some samples."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from samestep import output_rule
from samestep.batching.loader import eval_batch_size
from samestep.config.schema import Config
from samestep.data.extras import loader_settings_of
from samestep.data.samples import Samples, origin
from samestep.data.splits.sets import is_further
from samestep.data.storage.filesystem import is_url
from samestep.data.text.pairs import PairBatch
from samestep.data.text.samples import Texts
from samestep.distributed.topology import Topology
from samestep.engine.task import output_names
from samestep.errors import UserError
from samestep.run.data.lineage import seen_by_first_weights
from samestep.run.data.splits import describe_data, describe_root, read_splits
from samestep.run.job import Job, counted
from samestep.run.tasks import build_task
from samestep.tools.preview.images import holds_images, write_sheet
from samestep.tools.preview.printing import contents
from samestep.tools.preview.rows import Row, evaluation_rows, planned_job, training_rows
from samestep.tools.preview.texts import holds_texts, holds_words, pair_lines, text_lines, word_lines

TEXTS, IMAGES = 8, 32  # shown unless preview.rows is set


def check_sheet(config: Config) -> None:
    path = Path(str(config.output))
    if path.suffix.lower() != ".png" or path.is_dir():
        raise UserError(f"output={config.output} is for the sheet of images. Name a .png file.")
    if _is_among_the_data(path, config):
        raise UserError(f"output={config.output} is inside data.root, and could be read as data. Choose another place.")
    output_rule.check(path, output_rule.PREVIEW, config.overwrite)


def preview_lines(config: Config) -> Iterator[str]:
    job = planned_job(config)
    config = job.config
    seen = seen_by_first_weights(config)
    task = build_task(config, None, Topology())
    splits, _ = read_splits(task, seen)
    yield describe_root(task, splits)
    yield from describe_data(task, splits)
    if config.split not in splits:
        limit = f"trainer.limit_{config.split}_batches"
        why = f"{limit}=0 leaves it out" if config.flat()[limit] == 0 else "there is none with labels"
        choices = [split for split in splits if not is_further(split)]
        raise UserError(f"split={config.split} cannot be shown: {why}. Choose split={' or split='.join(choices)}.")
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
        lines: Iterable[str] = write_sheet(task, samples, rows, _sheet_path(config))
    elif config.output:
        raise UserError("output is for a sheet of images, and this task has none. Leave it out, and redirect with >.")
    elif holds_texts(samples, batch):
        lines = text_lines(task, samples, rows)
    elif holds_words(samples, batch):
        lines = word_lines(samples, rows, output_names(task.card) or [])
    elif isinstance(batch, PairBatch):
        lines = pair_lines(samples, rows)
    else:
        yield from _any_batch(job, samples, rows)
        return
    shown, last = f"preview  {len(rows):,} of {len(samples):,} {config.split} samples", rows[-1].loaded.step
    if last is None:
        yield f"{shown}, evenly spaced, as evaluation gets them"
    else:
        yield f"{shown}, from {f'steps 1 to {last + 1}' if last else 'step 1'}"
        yield f"batch    a global batch of {job.describe_batch()}"
    yield from lines


def _any_batch(job: Job, samples: Samples, rows: list[Row]) -> Iterator[str]:
    config = job.config
    if config.preview.rows:
        raise UserError("preview.rows is for texts and images. Of this task one micro-batch is shown, so leave it out.")
    if config.split == "train":
        loaded = rows[0].loaded
        yield f"preview  the first micro-batch, with {counted(len(loaded.indices), 'sample')}"
        yield f"batch    a global batch of {job.describe_batch()}"
    else:
        loaded = next(iter(evaluation_rows(samples, eval_batch_size(samples, config.data))), rows[0]).loaded
        yield f"preview  a batch of {counted(len(loaded.indices), f'evenly spaced {config.split} sample')}"
    if loader_settings_of(samples):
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
