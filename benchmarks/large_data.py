"""How preparing a table and planning on shards grow with the data. Each case runs in a fresh process.

python benchmarks/large_data.py
"""

import csv
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from samestep.batching.cut import Layout
from samestep.batching.loader import Request, Step, Steps, with_prefetch
from samestep.batching.plan import ShuffledPlan, StreamPlan
from samestep.config.compose import compose
from samestep.data.embedded import docstrings
from samestep.data.shards.index import read_index
from samestep.data.shards.samples import ImageShards
from samestep.report.console import table
from samestep.run.data.splits import read_splits
from samestep.run.tasks import build_task


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def prepare(rows: int, folder: Path) -> list:
    words, rng = " ".join(text for text, _ in docstrings()).split(), np.random.default_rng(0)
    with (path := folder / f"{rows}.csv").open("w", newline="") as file:
        spans = zip(rng.integers(0, len(words) - 40, rows), rng.integers(5, 40, rows), strict=True)
        csv.writer(file).writerows([("text", "label"), *((" ".join(words[a : a + n]), n % 4) for a, n in spans)])
    return [path]


def tokenise(path: Path) -> list:
    job = ["task=text_classification", "model.name=google/bert_uncased_L-2_H-128_A-2"]
    task = build_task(compose([*job, f"data.root={path}", f"data.cache_dir={path.parent}"]))
    assert task.source.tokenizer
    began = time.perf_counter()
    train = read_splits(task)[0]["train"]
    seconds, context = time.perf_counter() - began, multiprocessing.get_context("fork")
    batches, answer = ShuffledPlan(len(train), 256, lengths=train.lengths, pool=50).batches(0), context.SimpleQueue()

    def work() -> None:
        """A loader worker's whole epoch. Pages of the mapped cache are shared, so they are not counted."""
        steps = Steps(train, 0)
        for batch in batches:
            steps[Request(Step([], len(batch)), Layout(1, 1).share(batch, train.lengths)[0])]
        answer.put(sum(region.private_dirty for region in psutil.Process().memory_maps()) / 1e6)

    context.Process(target=work).start()
    return [int(path.stem), seconds, answer.get(), peak()]


def plan(folder: Path, start: int) -> list:
    """10,000 shards of 10,000 images. The tar files are empty, as planning reads only the index."""
    (folder / "train").mkdir(exist_ok=True)
    shards = [{"path": f"train/{n}.tar", "table": f"{n}.npz", "bytes": 0, "samples": 10_000} for n in range(10_000)]
    for name in ("train/0.npz", *(shard["path"] for shard in shards)):
        (folder / name).touch()
    index = {"format": 1, "source": None, "mixed": True, "counts": {"a": 10**8}, "shards": shards}
    (folder / "train" / "index.json").write_text(json.dumps(index))
    task = build_task(compose([]))
    how, before, began = task.preprocessing, peak(), time.perf_counter()
    images = ImageShards(f"{folder}/train", read_index(f"{folder}/train"), [0], how, task.config.data)
    images.lookahead, images.prefetch = lambda size: 1000, lambda indices: None  # as far ahead as a cache ever looks
    batches = StreamPlan(len(images), 1024, shards=images.shard_layout).batches(7, start)
    requests = (Request(Step([], 1024), Layout(16, 2).share(batch, None)[5]) for batch in batches)
    next(with_prefetch(requests, images, 1024))
    return [len(images), start, time.perf_counter() - began, peak() - before, peak()]


def fresh(*call: object) -> list:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(*call).result()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = [fresh(tokenise, *fresh(prepare, rows, Path(scratch))) for rows in (100_000, 1_000_000)]
        print(table([["rows", "preparing, s", "a worker's private MB", "the rank's peak MB"], *found]), flush=True)
        found = [fresh(plan, Path(scratch), start) for start in (0, 90_000)]
        print(table([["samples", "from step", "first batch, s", "added MB", "the rank's peak MB"], *found]))
