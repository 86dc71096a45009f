"""Running a job on real CPU ranks for a test, and comparing what two runs wrote."""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from samestep.distributed.supervisor import rank_variables
from samestep.report.records import step_lines

PATIENCE = 240  # seconds
SERVER = multiprocessing.get_context("forkserver")  # Ranks are forked from it, which saves ten seconds of imports.
SERVER.set_forkserver_preload(["samestep.testing.preloaded"])


@dataclass
class Run:
    """A job that a test has run. The `train` fixture of `Promises` gives a function that returns one.

    Attributes:
        code: The exit code.
        output: All that the job printed.
        path: The run directory.
    """

    code: int
    output: str
    path: Path

    def ok(self) -> Self:
        """Assert that the exit code was 0, and return this run."""
        assert self.code == 0, self.output
        return self

    @property
    def last_line(self) -> str:
        return self.output.strip().splitlines()[-1]

    @property
    def result(self) -> dict[str, Any]:
        """The content of result.json."""
        return json.loads((self.path / "result.json").read_text())

    @property
    def lines(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    @property
    def steps(self) -> list[dict[str, Any]]:
        return step_lines(self.lines)

    def series(self, key: str = "train/loss") -> list[tuple[int, float]]:
        """Return the (step, value) pairs that metrics.jsonl has for `key`."""
        return [(line["step"], line[key]) for line in self.lines if key in line]

    def checkpoint(self, name: str = "last") -> dict[str, Any]:
        path = self.path / "checkpoints" / f"{name}.ckpt"
        if path.is_dir():
            dcp_to_torch_save(path, self.path / "gathered.pt")
            path = self.path / "gathered.pt"
        return torch.load(path, "cpu", weights_only=True)

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """The state dict of the last checkpoint."""
        return self.checkpoint()["state_dict"]


def distance(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> float:
    """The largest difference in any weight or buffer."""
    assert first.keys() == second.keys(), "the runs have other tensors"
    return max((first[name].double() - second[name].double()).abs().max().item() for name in first)


def assert_same_run(run: Run, reference: Run, tolerance: float = 0.0) -> None:
    """Assert that the losses, gradient norms and final weights of two runs differ by at most `tolerance`."""
    assert reference.series("train/loss"), "the reference run logged no train/loss"
    for key in ("train/loss", "train/loss_step", "train/grad_norm", "val/loss"):
        ours, theirs = run.series(key), reference.series(key)
        assert [step for step, _ in ours] == [step for step, _ in theirs], f"{key} is logged at other steps"
        for (step, a), (_, b) in zip(ours, theirs, strict=True):
            assert a == b or abs(a - b) <= tolerance, f"{key} first differs at step {step}: {a} against {b}"
    apart = distance(run.weights, reference.weights)
    assert apart <= tolerance, f"the weights are {apart:.2g} apart"


def fork(main: Callable[[], int | None], path: Path, ranks: int, env: dict[str, str] | None = None) -> Run:
    """Call `main` on each rank, as torchrun would. It works in the folder `env["WORK_IN"]`, or else in an empty one."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output")
        shared = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | (env or {})
        each = [shared | rank_variables(rank, ranks, scratch) for rank in range(ranks)] if ranks > 1 else [shared]
        processes = [SERVER.Process(target=_rank, args=(main, environment, output)) for environment in each]
        for process in processes:
            process.start()
        deadline = time.monotonic() + PATIENCE
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        codes = [process.exitcode for process in processes if process.exitcode is not None]
        for process in processes:
            process.kill()
        assert len(codes) == ranks, f"hung: {output.read_text()}"
        return Run(max(codes, key=abs), output.read_text(), path)


def _rank(main: Callable[[], int | None], environment: dict[str, str], output: Path) -> None:
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(environment.get("WORK_IN", output.parent))
    with output.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(main())
