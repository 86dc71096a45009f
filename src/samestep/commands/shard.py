"""`samestep shard`: pack images into shards, or index shards that exist. A rerun continues where one stopped."""

import contextlib
import fcntl
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, cpu_count, delayed

from samestep import atomic, redact
from samestep.config.compose import checked, one_job
from samestep.config.schema import Config
from samestep.data.account import NoLabels
from samestep.data.classes import FoundLabels, named_labels
from samestep.data.digests import digest
from samestep.data.image_sources import find_images
from samestep.data.images.listing import Listing, unused_notes
from samestep.data.settings import ImageSettings, parse_size
from samestep.data.shards.index import INDEX, UNFINISHED, assign, check_replaceable, index_shard, pack, write_index
from samestep.data.splits.file_names import NAMES, SPLIT_OF, is_image
from samestep.data.storage import filesystem
from samestep.data.tables.answers import answers_for
from samestep.errors import UserError
from samestep.processes import INTERRUPTED, StopRequest, follow_parent

Jobs = dict[str, list[Callable[[], dict[str, Any]]]]  # for each split's folder, one for each shard


class Work(NamedTuple):
    jobs: Jobs
    packed: str | None = None  # a digest of the images, if they are packed and not only indexed
    label_names: list[str] | None = None  # from the training table's metadata
    source: str | None = None  # where the shards lie, if not beside their index


def main(arguments: list[str], stop: StopRequest) -> int:
    config = checked("shard", one_job(arguments), "input").config
    if not config.input:
        raise UserError("shard needs input=<class folders, tables or tar shards> and output=<a folder>.")
    tars = _tars(config.input)
    output = config.output or (config.input if tars else None)
    if not output or filesystem.is_url(output):
        raise UserError("shard needs output=<a local folder>. It can be copied to object storage afterwards.")
    if tars:
        work = _indexing(config.input, tars, output, config.data)
    else:
        work = _packing(config.input, Path(output), config.replace({"data.root": config.input}))
    with _claimed(Path(output), work):
        workers = cpu_count() if config.shard.workers == "auto" else config.shard.workers
        for folder, jobs in work.jobs.items():
            shards = []
            reported = time.monotonic()
            pool = Parallel(workers, return_as="generator", initializer=follow_parent, initargs=(os.getpid(), True))
            for done in pool(delayed(job)() for job in jobs if not stop.signal):
                shards.append(done)
                if time.monotonic() - reported > 10:
                    print(f"{folder}: {len(shards):,} of {len(jobs):,} shards", flush=True)
                    reported = time.monotonic()
            if len(shards) < len(jobs):
                print("interrupted. The same command continues.")
                return INTERRUPTED
            write_index(Path(output, folder), shards, work.source, work.label_names)
            samples, size = (sum(done[key] for done in shards) for key in ("samples", "bytes"))
            noun = "shard" if len(shards) == 1 else "shards"
            print(f"{folder}: {samples:,} images in {len(shards):,} {noun}, {size / 1e6:,.1f} MB")
    print(f"train on them with data.root={output}")
    return 0


def _tars(folder: str) -> list[str]:
    """The shards in `folder`, if it holds no loose images."""
    tars = []
    for file in filesystem.walk(folder) if filesystem.children(folder) else ():
        if is_image(file.name):
            return []
        if file.name.endswith((".tar", ".tar.gz", ".tgz")):
            tars.append(file.name)
    return sorted(tars)


def _indexing(source: str, tars: list[str], output: str, data: ImageSettings) -> Work:
    """A shard's split is named somewhere in its path, as in val/0.tar or imagenet-validation-0000.tar."""
    jobs: Jobs = defaultdict(list)
    tables = defaultdict(list)
    for path in tars:
        split = next((SPLIT_OF[word] for word in re.findall("[a-z]+", path.lower()) if word in SPLIT_OF), "train")
        top = path.partition("/")[0]
        folder = top if top.lower() in SPLIT_OF else split
        name = path.removeprefix(f"{folder}/").replace("/", "_").removesuffix(".tar")
        table = Path(output, folder, f"{name}.npz")
        jobs[folder].append(partial(_index, source, path, table, str(data.label_column)))
        tables[folder].append(table)
    for folder in tables:
        check_replaceable(Path(output, folder), tables[folder])
    if output == source:
        return Work(jobs)
    shown = redact.urls(source)
    if shown != source:
        print(f"note     the index names {shown} without its login. Give that to fsspec in its config or environment")
    return Work(jobs, source=shown)


@filesystem.remembering()
def _labelled_splits(source: str, data: ImageSettings) -> dict[str, Listing]:
    splits = {}
    for split in NAMES:
        try:
            found = find_images(source, split, data)
        except NoLabels as error:
            if split != "test":
                raise
            print(f"note     {error.path} has no labels, and is not packed. Give it to `predict` as it is.")
            continue
        if isinstance(found, Listing):
            splits[split] = found
            for note in found.notes.tolist():
                print(f"note     {note}")
            for reason, count in found.account.left_out.items():
                print(f"note     {count:,} {split} rows are left out: {reason}")
    if "train" not in splits:
        raise UserError(f"input={source} has no training split. It needs train/<class>/ folders, or a table.")
    for note in unused_notes(list(splits.values())):
        print(f"note     {note}")
    return splits


def _with_names(files: Listing, names: list[str] | None) -> Listing:
    """Shards hold a label's name, where a table's metadata has one for its number."""
    if not names:
        return files
    return files._replace(labels=np.array(named_labels(files.class_names(), names, files.folder)))


def _packing(source: str, output: Path, config: Config) -> Work:
    if output.is_relative_to(source):
        raise UserError(f"output={output} lies within the input. Choose a folder beside it.")
    names = None
    if config.task.problem not in ("multilabel", "regression"):
        splits = _labelled_splits(source, config.data)
        names = splits["train"].label_names
        splits = {split: _with_names(files, files.label_names or names) for split, files in splits.items()}
        labels = names or FoundLabels(splits["train"].class_names(), splits["train"].source, config.data).classes()
    else:  # Each set of labels, or each number, is stored as a class would be.
        data = config.data.replace({"label_column": answers_for(config.task.problem, config.data)})
        splits = _labelled_splits(source, data)
        labels = sorted({label for files in splits.values() for label in files.class_names()})
    size = parse_size(config.shard.size)
    jobs: Jobs = {split: [] for split in splits}
    content = []
    for split, files in splits.items():
        classes = FoundLabels(files.class_names(), files.source, config.data).indices(labels).tolist()
        shards = assign(files, size)
        paths = [f"{split}/{split}-{number:06}.tar" for number in range(len(shards))]
        check_replaceable(output / split, [(output / path).with_suffix(".npz") for path in paths])
        for indices, path in zip(shards, paths, strict=True):
            jobs[split].append(partial(_pack, files, indices, classes, output, path))
        content += [files.names, files.sizes, files.stamps, files.labels[files.codes]]
    return Work(jobs, packed=digest(*content, size), label_names=names)


def _index(source: str, path: str, table: Path, label_key: str) -> dict[str, Any]:
    return {"path": path} | index_shard(filesystem.join(source, path), table, label_key)


def _pack(files: Listing, indices: np.ndarray, classes: list[int], output: Path, path: str) -> dict[str, Any]:
    target = output / path
    if not target.exists():
        pack(files, indices, classes, target)
    return _index(str(output), path, target.with_suffix(".npz"), "label")


@contextlib.contextmanager
def _claimed(output: Path, work: Work) -> Iterator[None]:
    """Every split is marked as unfinished, the training split last."""
    if work.packed:
        mark = output / ".packed.json"
        if any(output.glob("*/*.tar")) and not (mark.exists() and work.packed in mark.read_text()):
            raise UserError(
                f"{output} holds shards of other files, or of another shard.size. Delete it or choose another."
            )
        atomic.write_text(mark, json.dumps({"input": work.packed}))
    for folder in sorted(work.jobs, key=lambda folder: SPLIT_OF[folder.lower()] == "train"):
        if not work.packed or not (output / folder / INDEX).exists():
            atomic.write_text(output / folder / UNFINISHED, "{}")
    with (output / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another `samestep shard` is writing {output}. Wait for it.") from None
        for folder in work.jobs:
            atomic.tidy(output / folder)
        yield
