"""How reading published data and loading an epoch of it grow with the rows: images in Parquet, and chats in JSONL.

python benchmarks/published_data.py [--images N] [--chats N] [--workers N]

Each case runs at N and at 10 N rows, in a fresh process with an empty cache, and with its files dropped from the page
cache. Imports, the tokenizer's loading and the workers' start are not timed. Linux only: memory is read from /proc.
"""

import argparse
import contextlib
import io
import json
import logging
import multiprocessing
import os
import re
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from lightning import Trainer
from PIL import Image
from sklearn.datasets import load_sample_images

from samestep.batching.cut import Layout
from samestep.batching.loader import Loading, TrainingData, plan_for
from samestep.batching.timeline import Timeline
from samestep.config.compose import compose
from samestep.data.embedded import docstrings
from samestep.report.console import table
from samestep.run.data.splits import read_splits
from samestep.run.tasks import build_task

SHARDS = 4  # at any size, so that a row group which fills its shard grows with the rows
LABELS = [f"class{number}" for number in range(10)]
FEATURES = {"image": {"_type": "Image"}, "label": {"names": LABELS, "_type": "ClassLabel"}}
IMAGE_JOB = ["model.name=resnet18", "data.image_size=160"]
CHAT_JOB = ["task=causal_lm", "model.name=HuggingFaceTB/SmolLM2-135M-Instruct"]


def jpeg_files(count: int) -> list[bytes]:
    """Of 10 to 20 kB, cut from scikit-learn's two sample photos."""
    rng, photos = np.random.default_rng(0), [Image.fromarray(pixels) for pixels in load_sample_images().images]
    files = []
    for index in range(count):
        left, top, file = rng.uniform(0, 140), rng.uniform(0, 52), io.BytesIO()
        photos[index % 2].resize((288, 216), box=(left, top, left + 500, top + 375)).save(file, "JPEG", quality=85)
        files.append(file.getvalue())
    return files


def write_images(root: Path, rows: int, row_group: int | None) -> None:
    """As the Hugging Face hub has them. A number after each JPEG's end keeps Parquet from storing equal files once."""
    files, about = jpeg_files(200), {"huggingface": json.dumps({"info": {"features": FEATURES}})}
    (root / "data").mkdir()
    for shard, indices in enumerate(np.array_split(np.arange(rows), SHARDS)):
        images = [{"bytes": files[n % len(files)] + n.to_bytes(4), "path": f"{n}.jpg"} for n in indices.tolist()]
        part = pa.table({"image": images, "label": indices % len(LABELS)}, metadata=about)
        path = root / "data" / f"train-{shard:05}-of-{SHARDS:05}.parquet"
        pq.write_table(part, path, row_group_size=row_group or len(part))


def write_chats(root: Path, rows: int) -> None:
    """Of one to four exchanges."""
    words, rng = " ".join(text for text, _ in docstrings()).split(), np.random.default_rng(0)

    def turn(role: str) -> dict[str, str]:
        start = rng.integers(len(words) - 60)
        return {"role": role, "content": " ".join(words[start : start + rng.integers(5, 60)])}

    with (root / "train.jsonl").open("w") as file:
        for exchanges in rng.integers(1, 5, rows):
            messages = [turn(role) for _ in range(exchanges) for role in ("user", "assistant")]
            print(json.dumps({"messages": messages}), file=file)


def drop_from_page_cache(root: Path) -> None:
    for path in filter(Path.is_file, root.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_and_load(job: list[str], root: Path, cache: Path, workers: int) -> tuple[float, float]:
    """The seconds to read the data, and those of one shuffled epoch through the loader that training uses."""
    os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")))
    os.environ["XDG_CACHE_HOME"] = str(cache)
    task = build_task(compose([*job, f"data.root={root}"]))
    config = task.config
    assert task.encoder if job == CHAT_JOB else task.preprocessing
    began = time.perf_counter()
    splits, _ = read_splits(task)
    reading = time.perf_counter() - began

    loading = Loading(config.data, config.seed, Layout(1, 1), workers, passes=lambda size: 1)
    plan = plan_for(splits["train"], config.data, config.sampler, config.seed)
    data = TrainingData(splits, loading, plan=plan, timeline=Timeline.of(config.trainer, len(plan)))
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # The loader asks it only for the epoch, the rank and the device.
        data.trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    steps, loaded = iter(data.train_dataloader()), 0
    began = ended = time.perf_counter()
    for step in steps:
        loaded += sum(len(micro.samples) for micro in step.micro_batches)
        ended = time.perf_counter()
    assert loaded == len(splits["train"])
    return reading, ended - began


def megabytes(pid: int, file: str, field: str) -> float:
    with contextlib.suppress(OSError):  # The process has ended.
        found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/{file}").read_text())
        return int(found[1]) * 1024 / 1e6 if found else 0.0
    return 0.0


def measure(*arguments: object) -> list[float]:
    """Both times, and the peak MB of a worker and of the main process, which this process watches from outside.

    A worker's are the pages that it has written to. Those that it still shares with the main process count there,
    and those of mapped files count nowhere, because the kernel shares them and can drop them.
    """
    worker = main = 0.0
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        result = pool.submit(read_and_load, *arguments)
        while not wait([result], timeout=0.1).done:
            main = max(main, megabytes(process.pid, "status", "RssAnon"))
            for child in process.children():
                worker = max(worker, megabytes(child.pid, "smaps_rollup", "Private_Dirty"))
        return [*result.result(), worker, main]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=1500, help="N for images")
    parser.add_argument("--chats", type=int, default=3000, help="N for chats")
    parser.add_argument("--workers", type=int, default=2, help="the loader's workers")
    options = parser.parse_args()
    cases = [
        ("images, row groups of 100", options.images, partial(write_images, row_group=100), IMAGE_JOB),
        ("images, one row group a shard", options.images, partial(write_images, row_group=None), IMAGE_JOB),
        ("chats", options.chats, write_chats, CHAT_JOB),
    ]
    lines = [["data", "rows", "reading, s", "epoch, s", "both, s", "a worker's private MB", "the main process's MB"]]
    for name, size, write, job in cases:
        found = []
        for rows in (size, 10 * size):
            with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as cache:
                write(Path(root), rows)
                drop_from_page_cache(Path(root))
                reading, epoch, worker, main = measure(job, Path(root), Path(cache), options.workers)
            found.append([reading, epoch, reading + epoch, worker, main])
            times = [f"{seconds:.2f}" for seconds in found[-1][:3]]
            lines.append([name, f"{rows:,}", *times, f"{worker:.0f}", f"{main:.0f}"])
        lines.append(
            ["", "ratio", *(f"{large / small:.2f}x" if small else "" for small, large in zip(*found, strict=True))]
        )
    print(table(lines))
