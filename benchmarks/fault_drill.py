"""Kill random ranks at random moments, rerun the same command, and compare with a run that was left alone.

python benchmarks/fault_drill.py --kills 30
python benchmarks/fault_drill.py --kills 100 --elastic --jobs image:4 text:4 image:3 text:3

The elastic form sets trainer.deterministic, and each start has a random number of ranks, from one up to the job's.
"""

import argparse
import contextlib
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from samestep.distributed.heartbeats import Heartbeats

SHARED = ["data.num_workers=1", "trainer.log_every_n_steps=1", "checkpoint.every_n_steps=3"]
TASKS = {  # Both have dropout. An epoch has 13 steps.
    "image": ["model.name=mobilenet_v3_small", "data.augment=strong", "data.global_batch_size=128"],
    "text": [
        *("task=text_classification", "model.name=google/bert_uncased_L-2_H-128_A-2", "data.max_length=32"),
        *("data.global_batch_size=72", "optimizer.lr=1e-3"),
    ],
}
ELASTIC = ["trainer.deterministic=true", "trainer.gradient_clip_val=1.0", "model.ema_decay=0.9"]
MICRO_BATCH_SIZES = {"image": 16, "text": 12}  # K is 8 and 6.


def start(settings: list[str], run_dir: Path) -> subprocess.Popen:
    command = [sys.executable, "-m", "samestep", "train", *SHARED, *settings, f"run_dir={run_dir}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish(settings: list[str], run_dir: Path) -> tuple[str, dict, list]:
    """The digest, the final weights, and every line of metrics.jsonl."""
    job = start(settings, run_dir)
    errors = job.communicate()[1]
    assert job.returncode == 0, errors
    lines = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    digest = json.loads((run_dir / "result.json").read_text())["digest"]
    return digest, torch.load(run_dir / "checkpoints" / "last.ckpt", weights_only=True)["state_dict"], lines


def kill_once(settings: list[str], run_dir: Path, rank: int, step: int, in_save: bool, delay: float) -> str:
    """Kill `rank` once `step` is logged: `delay` seconds later, or in the next save. Returns what it was doing."""
    heartbeats, metrics = Heartbeats(run_dir), run_dir / "metrics.jsonl"
    earlier, job = heartbeats.read(rank).pid, start(settings, run_dir)

    def wait_for(condition) -> None:
        while not condition():
            assert job.poll() is None, f"the run ended before its kill: {job.communicate()[1]}"
            time.sleep(0.002)

    def saving() -> bool:
        return any((run_dir / "checkpoints").glob(".*.partial"))

    wait_for(lambda: heartbeats.read(rank).pid not in (0, earlier) and heartbeats.read(rank).phase != "starting")
    wait_for(lambda: metrics.read_text().count("train/loss") >= step)
    wait_for(saving) if in_save else time.sleep(delay)
    family = psutil.Process(job.pid).children(recursive=True)
    killed = heartbeats.read(rank).pid
    psutil.Process(killed).kill()
    moment = f"after step {metrics.read_text().count('train/loss')}{', in a save' * saving()}"
    errors = job.communicate(timeout=60)[1]
    if killed == job.pid:  # A job of one rank has no other process that could name it.
        assert job.returncode == -signal.SIGKILL, errors
    else:
        assert job.returncode == 1 and f"error: rank {rank} " in errors.splitlines()[-1], errors
    for process in psutil.wait_procs(family, timeout=5)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE, f"{process} was left behind"
    return moment


def drill(job: str, kills: int, steps: int, elastic: bool, rng: random.Random) -> None:
    task, most = job.split(":")
    settings = [*TASKS[task], f"trainer.max_steps={steps}"]
    if elastic:
        settings += [*ELASTIC, f"data.micro_batch_size={MICRO_BATCH_SIZES[task]}"]

    def on(ranks: int) -> list[str]:
        return [*settings, f"trainer.devices={ranks}"]

    ranks = 1 if elastic else int(most)
    with tempfile.TemporaryDirectory() as scratch:
        expected_digest, expected_weights, expected_lines = finish(on(ranks), Path(scratch, "alone"))
        for turn, step in enumerate(sorted(rng.sample(range(1, steps * 2 // 3), kills))):
            ranks = rng.randint(1, int(most)) if elastic else ranks
            rank = rng.randrange(ranks)
            moment = kill_once(on(ranks), Path(scratch, "drill"), rank, step, turn % 3 == 0, rng.uniform(0, 0.2))
            print(f"{job}: killed rank {rank} of {ranks} {moment}", flush=True)
        ranks = rng.randint(1, int(most)) if elastic else ranks
        digest, weights, lines = finish(on(ranks), Path(scratch, "drill"))
    assert lines == expected_lines, "metrics.jsonl differs"
    assert all(torch.equal(weights[name], expected_weights[name]) for name in expected_weights), "weights differ"
    assert digest == expected_digest, "the digest differs"
    same = f"the digest {digest} and all {len(lines)} logged lines are those of the unbroken run"
    print(f"{job}: after {kills} kills and a last start on {ranks}, {same}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=30, help="over all jobs")
    parser.add_argument("--jobs", nargs="+", default=["image:2", "image:3", "text:2", "text:3"], help="task:ranks")
    parser.add_argument("--elastic", action="store_true", help="start each time on a random number of ranks")
    parser.add_argument("--steps", type=int, default=52)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)

    for number, job in enumerate(args.jobs):
        drill(job, len(range(number, args.kills, len(args.jobs))), args.steps, args.elastic, rng)


if __name__ == "__main__":
    main()
