"""Kill random ranks at random moments, restart on a random number of ranks, and compare with a run that was left alone.

python benchmarks/fault_drill.py --kills 300

The runs are in the default mode, and their data holds a bad sample. A third of the kills wait for a save. Each start is
a fork of this process, which has imported the libraries, and the jobs run side by side. A job's ranks are those of its
first start.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import random
import signal
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

import samestep.testing.preloaded  # noqa: F401
from samestep import cli
from samestep.config.checks import check
from samestep.config.compose import compose
from samestep.data import embedded
from samestep.distributed.heartbeats import Heartbeats
from samestep.settings import keys_read
from samestep.tasks.image_classification import ImageClassification
from samestep.tasks.text_classification import TextClassification

FORK = multiprocessing.get_context("fork")
PATIENCE = 120  # seconds
BAD = 100  # the bad sample
MARK = 1000  # It is added to that sample's class.
SHARED = [
    *("data.num_workers=1", "trainer.log_every_n_steps=1", "checkpoint.every_n_steps=3", "logger=none"),
    *("trainer.gradient_clip_val=1.0", "model.ema_decay=0.9"),
    *("trainer.skip_spikes=3", "trainer.skip_limit=null"),  # A tenth of the text classifier's steps are such spikes.
]
TASKS = {  # Both have dropout. An epoch has 26 steps.
    "image": [
        *("task._target_=fault_drill.Images", "model.name=timm/test_resnet", "model.pretrained=false"),
        *("model.options.drop_rate=0.2", "data.augment=strong", "data.global_batch_size=64"),
    ],
    "text": [
        *("task=text_classification", "task._target_=fault_drill.Texts", "optimizer.lr=1e-3"),
        *("model.name=google/bert_uncased_L-2_H-128_A-2", "data.max_length=32", "data.global_batch_size=36"),
    ],
}


class WithBadSample:
    """The loss of a training batch is NaN if it holds that sample."""

    def read(self, split):
        samples = super().read(split)
        if samples is None:
            return None
        load = samples.load

        def load_marked(index, augment):
            inputs, label = load(index, augment)
            return inputs, label + MARK * (augment and index == BAD)

        samples.load = load_marked
        return samples

    def measure(self, batch):
        inputs, classes = batch
        outcome = super().measure((inputs, classes % MARK))
        if classes.max() >= MARK:
            return outcome._replace(loss=outcome.loss * math.nan)
        return outcome


class Images(WithBadSample, ImageClassification):
    pass


class Texts(WithBadSample, TextClassification):
    pass


class Start:
    """One start of a run, as `samestep train` would make it."""

    def __init__(self, settings: list[str], ranks: int, run_dir: Path) -> None:
        self.log = run_dir.with_suffix(".log")
        arguments = ["train", *settings, f"trainer.devices={ranks}", f"run_dir={run_dir}"]
        self.process = FORK.Process(target=self._main, args=[arguments])
        self.process.start()

    def _main(self, arguments: list[str]) -> None:
        with self.log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        cli.main(arguments)

    def wait_for(self, condition) -> None:
        while not condition():
            assert self.process.is_alive(), f"the run ended before its kill: {self.log.read_text()}"
            time.sleep(0.003)

    def end(self, patience: float | None = None) -> tuple[int | None, str]:
        """The exit code and the output."""
        self.process.join(patience)
        code = self.process.exitcode
        self.process.kill()
        return code, self.log.read_text()


def finish(settings: list[str], ranks: int, run_dir: Path) -> dict:
    """What two runs must have in common."""
    code, output = Start(settings, ranks, run_dir).end()
    assert code == 0, output
    result = json.loads((run_dir / "result.json").read_text())
    lines = (run_dir / "metrics.jsonl").read_text().splitlines()
    return {name: result[name] for name in ("digest", "same_bits", "skipped_steps", "skip_details")} | {"lines": lines}


def kill_once(settings: list[str], ranks: int, run_dir: Path, step: int, rng: random.Random) -> str:
    """Kill a rank once `step` is logged: in the next save, or a moment later. Returns which, and when."""
    rank, in_save, delay = rng.randrange(ranks), rng.random() < 1 / 3, rng.uniform(0, 0.2)
    heartbeats, metrics = Heartbeats(run_dir), run_dir / "metrics.jsonl"
    earlier, start = heartbeats.read(rank).pid, Start(settings, ranks, run_dir)

    def logged() -> int:
        with contextlib.suppress(FileNotFoundError):  # Rank 0 may still be starting.
            return metrics.read_text().count("train/lr")
        return 0

    def saving() -> bool:
        return any((run_dir / "checkpoints").glob(".*.partial"))

    start.wait_for(lambda: heartbeats.read(rank).pid not in (0, earlier) and heartbeats.read(rank).phase != "starting")
    start.wait_for(lambda: logged() >= step)
    if in_save:
        start.wait_for(saving)
    else:
        time.sleep(delay)
    killed = heartbeats.read(rank).pid
    family = psutil.Process(start.process.pid).children(recursive=True)
    os.kill(killed, signal.SIGKILL)
    moment = f"rank {rank} of {ranks} after step {logged()}{', in a save' * saving()}"
    code, output = start.end(PATIENCE)
    if killed == start.process.pid:  # A job of one rank has no other process that could name it.
        assert code == -signal.SIGKILL, output
    else:
        assert code == 1 and f"error: rank {rank} " in output.splitlines()[-1], output
    for process in psutil.wait_procs(family, timeout=30)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE, f"{process} was left behind"
    return moment


def drill(job: str, kills: int, steps: int, most: int, seed: str) -> None:
    """The first start chooses the run's arithmetic, so it has the ranks of the unbroken run."""
    rng = random.Random(seed)
    task, first = job.split(":")
    settings = [*SHARED, *TASKS[task], f"trainer.max_steps={steps}"]
    ranks, in_saves = int(first), 0
    with tempfile.TemporaryDirectory() as scratch:
        expected = finish(settings, ranks, Path(scratch, "unbroken"))
        assert expected["same_bits"] and expected["skipped_steps"], "the run claims no bits, or met no bad sample"
        for step in sorted(rng.choices(range(1, steps * 2 // 3), k=kills)):
            moment = kill_once(settings, ranks, Path(scratch, "drill"), step, rng)
            print(f"{job}: killed {moment}", flush=True)
            in_saves += "save" in moment
            ranks = rng.choice([count for count in range(1, most + 1) if count != ranks])
        found = finish(settings, ranks, Path(scratch, "drill"))
    for name, value in expected.items():
        assert found[name] == value, f"{job} differs from the unbroken run in its {name}"
    print(
        f"{job}: after {kills} kills, {in_saves} of them in a save, the digest {found['digest']}, the skipped steps "
        f"{found['skipped_steps']} and all {len(found['lines'])} logged lines are those of the unbroken run",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=30, help="over all jobs")
    parser.add_argument("--jobs", nargs="+", default=["image:2", "text:3", "image:3", "text:2"], help="task:ranks")
    parser.add_argument("--most-ranks", type=int, default=4, help="of a later start")
    parser.add_argument("--steps", type=int, help="of each job. By default 3 for each of its kills, and 40 more")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    check(compose(SHARED), must_exist=())  # Hydra's parser and pydantic's validators are built at their first use.
    keys_read.clear()
    embedded.docstrings = embedded.docstrings().copy  # Each rank would parse a part of Python's library for them.
    with ProcessPoolExecutor(len(args.jobs), FORK) as pool:
        drills = []
        for number, job in enumerate(args.jobs):
            kills = len(range(number, args.kills, len(args.jobs)))
            steps = args.steps or 3 * kills + 40
            drills.append(pool.submit(drill, job, kills, steps, args.most_ranks, f"{args.seed} {number}"))
        for each in drills:
            each.result()


if __name__ == "__main__":
    main()
