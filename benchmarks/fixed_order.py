"""The time and memory of a default step, against one with `trainer.deterministic=false`.

python benchmarks/fixed_order.py [resnet152] [distilbert] [bert-long] [bert-short] [--ranks 1 2] [--table reviews.csv]

Both runs are alive at once and take turns, a step each, so that the machine's drift hits both alike. A ratio is taken
for each pair of steps, which have the same samples, and printed as the median with its 95% confidence interval.
The ranks share all cores. On a busy machine, read the ratio of CPU time, and set OMP_WAIT_POLICY=PASSIVE.
"""

import argparse
import csv
import json
import math
import os
import sys
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from lightning import Callback
from photos import write_photos
from racing import SERVER, WARM_UP, Turns, side_by_side

from samestep import cli
from samestep.data.embedded import docstrings
from samestep.data.tables import Table
from samestep.report.console import table

MODELS = ["transformers.models.bert.modeling_bert", "transformers.models.distilbert.modeling_distilbert", "torchvision"]
SERVER.set_forkserver_preload(["fixed_order", "samestep.run.train", "samestep.tasks.text_classification", *MODELS])
SIDES = {"ours": [], "stock": ["trainer.deterministic=false"]}  # by the names that Turns has
SMALL_BERT = ["task=text_classification", "model.name=google/bert_uncased_L-2_H-128_A-2"]
DISTILBERT = ["task=text_classification", "model.name=distilbert/distilbert-base-uncased"]


class Job(NamedTuple):
    settings: list[str]
    batch: int
    pairs: int  # of steps that are timed


JOBS = {
    "resnet152": Job(["model.name=resnet152", "model.pretrained=false", "data.image_size=224"], batch=8, pairs=12),
    "distilbert": Job([*DISTILBERT, "data.max_length=128"], batch=16, pairs=30),
    "bert-long": Job([*SMALL_BERT, "data.max_length=256"], batch=32, pairs=60),
    "bert-short": Job([*SMALL_BERT, "data.max_length=16"], batch=32, pairs=150),
}


class TakingTurns(Callback):
    def __init__(self, folder: str, side: str) -> None:
        self.folder, self.side = Path(folder), side
        self.cpu_times: list[float] = []  # of all threads, which sleep during the other side's turn

    def on_train_start(self, trainer: Any, task: Any) -> None:
        self.turns = Turns(self.folder, self.side, trainer.global_rank)

    def on_train_batch_start(self, *_: Any) -> None:
        self.turns.wait()
        self.cpu_times.append(time.process_time())

    def on_train_end(self, trainer: Any, task: Any) -> None:
        self.turns.finish()
        np.save(self.folder / f"{self.side}{trainer.global_rank}.npy", np.diff(self.cpu_times)[WARM_UP:])


def train(folder: Path, side: str, settings: list[str]) -> float:
    turns = f"+callbacks.turns={{_target_:fixed_order.TakingTurns,folder:'{folder}',side:{side}}}"
    quiet = ["trainer.limit_val_batches=0", "trainer.enable_checkpointing=false"]
    if code := cli.run(["train", *settings, *SIDES[side], turns, *quiet, f"run_dir={folder}/{side}"]):
        sys.exit(code)
    return 1.0


def median_ratio(ours: np.ndarray, theirs: np.ndarray) -> str:
    """The interval is that of the sign test, which assumes nothing of the noise."""
    ratios = np.sort(ours / theirs)
    outside = max(math.floor((len(ratios) - 1.96 * math.sqrt(len(ratios))) / 2), 0)
    return f"{median(ratios):.3f} ({ratios[outside]:.3f} to {ratios[-1 - outside]:.3f})"


def race(settings: list[str], ranks: int) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ours, stock = (partial(train, folder, side, settings) for side in SIDES)
        seconds = [np.array(each) for each in side_by_side(ours, stock, folder, ranks)]
        cpu_times = [sum(np.load(folder / f"{side}{rank}.npy") for rank in range(ranks)) for side in SIDES]
        monitors = [json.loads((folder / side / "monitor.json").read_text()) for side in SIDES]
    peaks = [f"{max(rank['peak_memory'] for rank in monitor['ranks']) / 1e6:,.0f}" for monitor in monitors]
    return [f"{1000 * median(seconds[1]):,.0f}", median_ratio(*seconds), median_ratio(*cpu_times), *peaks]


def write_data(folder: Path, job: Job, steps: int, texts: list[list[str]]) -> None:
    folder.mkdir()
    for split, count in [("train", job.batch * steps), ("val", job.batch)]:
        if "task=text_classification" in job.settings:
            with (folder / f"{split}.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("text", "label"), *islice(cycle(texts[::3]), count)])
        else:
            write_photos(folder / split, count, (256, 256))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(JOBS))
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--pairs", type=int, help="of steps that are timed (default: more for a smaller model)")
    parser.add_argument("--table", help="with text and label columns (default: embedded texts)")
    parser.add_argument("--set", nargs="+", default=[], help="for both runs, such as trainer.accumulate_grad_batches=4")
    args = parser.parse_args()
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    texts = list(Table(args.table).rows("text", "label")) if args.table else docstrings()
    rows = [["model", "ranks", "false, ms", "default / false", "CPU time", "default, peak MB", "false, peak MB"]]
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            job = JOBS[name]
            steps = (args.pairs or job.pairs) + WARM_UP + 1
            write_data(Path(scratch, name), job, steps, texts)
            own = [f"data.root={scratch}/{name}", f"data.global_batch_size={job.batch}", f"trainer.max_steps={steps}"]
            for ranks in args.ranks:
                rows.append([name, str(ranks), *race([*job.settings, *own, *args.set], ranks)])
                print(*rows[-1], sep="  ", flush=True)
    print(f"\n{table(rows)}")


if __name__ == "__main__":
    main()
