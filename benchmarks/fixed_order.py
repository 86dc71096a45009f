"""The time and memory of a step with `trainer.deterministic=true`, against the default mode, on two ranks.

python benchmarks/fixed_order.py [resnet152] [distilbert] [--accumulation 1 2] [--table reviews.csv]

Both runs are alive at once and take turns, a step each, so that the machine's drift hits both alike. A ratio is taken
for each pair of steps, which have the same samples, and printed as the median with the quartiles.
"""

import argparse
import csv
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from lightning import Callback
from modules import WARM_UP, Turns
from photos import write_photos
from racing import launch

from samestep import cli
from samestep.data.embedded import docstrings
from samestep.data.tables import Table
from samestep.report.console import table

SIDES = {"ours": "trainer.deterministic=true", "stock": "trainer.deterministic=false"}  # by the names that Turns has
JOBS = {
    "resnet152": ["model.name=resnet152", "model.pretrained=false", "data.image_size=224", "data.global_batch_size=16"],
    "distilbert": [
        *("task=text_classification", "model.name=distilbert/distilbert-base-uncased"),
        *("data.max_length=128", "data.global_batch_size=32"),
    ],
}


class TakingTurns(Callback):
    def __init__(self, folder: str, side: str) -> None:
        self.folder, self.side = Path(folder), side

    def on_train_start(self, trainer: Any, task: Any) -> None:
        self.turns = Turns(self.folder, self.side, trainer.global_rank)

    def on_train_batch_start(self, *_: Any) -> None:
        self.turns.wait()

    def on_train_end(self, *_: Any) -> None:
        self.turns.finish()


def train(folder: str, side: str, settings: list[str]) -> float:
    turns = f"+callbacks.turns={{_target_:fixed_order.TakingTurns,folder:'{folder}',side:{side}}}"
    quiet = ["trainer.limit_val_batches=0", "trainer.enable_checkpointing=false"]
    if code := cli.run(["train", *settings, SIDES[side], turns, *quiet, f"run_dir={folder}/{side}"]):
        sys.exit(code)
    return 1.0


def race(settings: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        for pipe in (f"{side}{rank}" for side in SIDES for rank in range(2)):
            os.mkfifo(Path(folder, pipe))
        for side in as_completed([pool.submit(launch, partial(train, folder, side, settings)) for side in SIDES]):
            if side.exception():  # The other would wait for its turn for ever.
                for process in multiprocessing.active_children():
                    process.kill()
                side.result()
        fixed, usual = (json.loads(Path(folder, f"{side}0.json").read_text()) for side in SIDES)
        monitors = [json.loads(Path(folder, side, "monitor.json").read_text()) for side in SIDES]
    low, middle, high = quantiles([a / b for a, b in zip(fixed, usual, strict=True)])
    peaks = [f"{max(rank['peak_memory'] for rank in monitor['ranks']) / 1e6:,.0f}" for monitor in monitors]
    return [f"{median(fixed):.2f}", f"{median(usual):.2f}", f"{middle:.3f} ({low:.3f} to {high:.3f})", *peaks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(JOBS))
    parser.add_argument("--accumulation", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--steps", type=int, default=15, help="that are timed")
    parser.add_argument("--table", help="with text and label columns (default: embedded texts)")
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    steps, rows = args.steps + WARM_UP + 1, []
    with tempfile.TemporaryDirectory() as scratch:
        texts = list(Table(args.table).rows("text", "label")) if args.table else docstrings()
        Path(scratch, "distilbert").mkdir()
        for split, count in [("train", steps), ("val", 1)]:
            write_photos(Path(scratch, "resnet152", split), 16 * count, (256, 256))
            with Path(scratch, "distilbert", f"{split}.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("text", "label"), *islice(cycle(texts[::3]), 32 * count)])
        for name in args.models:
            for each in args.accumulation:
                layout = [f"trainer.accumulate_grad_batches={each}", f"trainer.max_steps={steps}"]
                rows.append([name, f"2 x {each}", *race([*JOBS[name], f"data.root={scratch}/{name}", *layout])])
    header = ["model", "layout", "fixed, s", "default, s", "fixed / default", "fixed, peak MB", "default, peak MB"]
    print(table([header, *rows]))


if __name__ == "__main__":
    main()
