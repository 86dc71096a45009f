"""Two ranks train from storage that answers each read after 5 ms, at 100 MB/s.

python benchmarks/slow_storage.py

Each node is a torchrun agent with its own cache. The model is small, so that reading matters.
"""

import argparse
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from lightning import Callback

from samestep.report.console import table
from samestep.tasks.image_classification import ImageClassification

LATENCY, RATE = 0.005, 100e6
fetched: list[int] = []  # the size of each read from the source, in this rank


class SlowFiles(LocalFileSystem):
    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return super()._strip_protocol(path.removeprefix("slow://"))

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        fetched.append(len(content := super().cat_file(path, start, end)))
        time.sleep(LATENCY + len(content) / RATE)
        return content


class Task(ImageClassification):
    def read(self, split: str) -> Any:
        fsspec.register_implementation("slow", SlowFiles, clobber=True)
        return super().read(split)


class Epochs(Callback):
    def on_train_start(self, *_: Any) -> None:
        self.epochs: list[dict[str, float]] = []
        self.began, self.peak = time.perf_counter(), 0
        fetched.clear()

    def on_train_batch_end(self, trainer: Any, task: Any, *_: Any) -> None:
        if task.config.data.cache_limit:
            with contextlib.suppress(FileNotFoundError):
                entries = Path(task.config.data.cache_dir).glob("*/files-1/?????*")
                self.peak = max(self.peak, sum(entry.stat().st_size for entry in entries))

    def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
        self.epochs.append({"seconds": time.perf_counter() - self.began, "bytes": sum(fetched), "peak": self.peak})
        Path(trainer.default_root_dir, f"epochs{trainer.global_rank}").write_text(json.dumps(self.epochs))
        self.began = time.perf_counter()
        fetched.clear()


def train(scratch: Path, root: str, nodes: int, cached: bool, limit: int | None) -> list[list[dict[str, float]]]:
    """Each rank's epochs."""
    shutil.rmtree(folder := scratch / "run", ignore_errors=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = [
        *("task._target_=slow_storage.Task", "+callbacks.epochs._target_=slow_storage.Epochs", "logger=none"),
        *("model.name=timm/test_resnet", "model.pretrained=false", "data.image_size=64", "trainer.max_epochs=2"),
        *("trainer.limit_val_batches=0", "trainer.enable_checkpointing=false", f"data.root={root}"),
        *(f"run_dir={folder}", f"data.cache_limit={limit or 'null'}"),
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={port}"]
    torchrun += [f"--nnodes={nodes}", f"--nproc-per-node={2 // nodes}"]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    agents = []
    for node in range(nodes):
        cache = f"data.cache_dir={folder / f'cache{node}' if cached else 'null'}"
        command = [*torchrun, f"--node-rank={node}", "-m", "samestep", "train", *job, cache]
        agents.append(subprocess.Popen(command, env=env, cwd=Path(__file__).parent, stdout=subprocess.DEVNULL))
    if any([agent.wait() for agent in agents]):  # noqa: C419
        sys.exit("a run failed")
    return [json.loads((folder / f"epochs{rank}").read_text()) for rank in (0, 1)]


def main() -> None:
    from photos import write_photos

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=3072)
    parser.add_argument("--repeats", type=int, default=3, help="of the first three cases, in turn")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        folders, shards = scratch / "folders", scratch / "shards"
        write_photos(folders / "train", args.images)
        write_photos(folders / "val", 8)
        subprocess.run([sys.executable, "-m", "samestep", "shard", f"input={folders}", f"output={shards}"], check=True)
        size = sum(path.stat().st_size for path in shards.glob("train/*.tar"))
        cases = {
            "folders, local disk": (str(folders), 1, False, None),
            "shards, cache fits": (f"slow://{shards}", 1, True, None),
            "folders, cache fits": (f"slow://{folders}", 1, True, None),
            "folders, no cache": (f"slow://{folders}", 1, False, None),
            "shards, two nodes, caches fit": (f"slow://{shards}", 2, True, None),
            "shards, two nodes, caches of a quarter": (f"slow://{shards}", 2, True, size // 4),
        }
        runs: dict[str, list] = {case: [] for case in cases}
        for case in [*list(cases)[:3] * (args.repeats - 1), *cases]:
            runs[case].append(train(scratch, *cases[case]))
    rows: list[list] = [["source", "epoch 1, s", "epoch 2, s", "read in 1", "read in 2", "cache's peak"]]
    for case, found in runs.items():
        seconds = [median(run[0][epoch]["seconds"] for run in found) for epoch in (0, 1)]
        most = [
            max(rank[e][key] for run in found for rank in run) for e, key in [(0, "bytes"), (1, "bytes"), (1, "peak")]
        ]
        rows.append([case, *seconds, *(amount / size for amount in most)])
    print(f"{table(rows)}\nThe last three are the larger rank's share of the data's {size / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
