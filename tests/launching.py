"""Running samestep on real processes.

`forked` starts ranks as torchrun would, but from a server that has already imported everything, which saves
ten seconds a launch. `Command` runs the real command line.
"""

import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import psutil
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from samestep import cli
from samestep.callbacks.board import Board
from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.run import commands
from samestep.run.compose import Composed, compose
from samestep.run.launch import start
from samestep.run.place import RENDEZVOUS, asked_devices
from samestep.settings import Settings

ROOT = Path(__file__).parents[1]
PATIENCE = 240
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["preloaded"])
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))


@dataclass
class Run:
    code: int
    output: str
    path: Path | None

    def ok(self):
        assert self.code == 0, self.output
        return self

    @property
    def last_line(self):
        return self.output.strip().splitlines()[-1]

    @property
    def result(self):
        return json.loads((self.path / "result.json").read_text())

    @property
    def lines(self):
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    def series(self, key="train/loss"):
        return [(line["step"], line[key]) for line in self.lines if key in line]

    def checkpoint(self, name="last"):
        path = self.path / "checkpoints" / f"{name}.ckpt"
        if path.is_dir():
            dcp_to_torch_save(path, path := self.path / "gathered.pt")
        return torch.load(path, weights_only=True)

    @property
    def weights(self):
        return self.checkpoint()["state_dict"]


def distance(first, second):
    """The largest difference in any weight or buffer."""
    assert first.keys() == second.keys()
    return max((first[name].double() - second[name].double()).abs().max().item() for name in first)


def assert_same_run(run, reference, tolerance=0.0):
    assert distance(run.weights, reference.weights) <= tolerance
    for key in ("train/loss", "train/grad_norm", "val/loss"):
        ours, theirs = run.series(key), reference.series(key)
        assert theirs, f"the reference run logged no {key}"
        assert [step for step, _ in ours] == [step for step, _ in theirs]
        assert all(a == b or abs(a - b) <= tolerance for (_, a), (_, b) in zip(ours, theirs, strict=True))


def _rank(main, environment, output):
    os.environ.update(environment)
    os.chdir(environment.get("WORK_IN", output.parent))
    with output.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    time.sleep(float(environment.get(f"DELAY_{environment.get('RANK')}", 0)))
    main()


def forked(command, *overrides, path=None, ranks=1, env=None, main=cli.main):
    arguments = [*map(str, (command, *overrides)), *([f"run_dir={path}"] if path else [])]
    return _fork(partial(main, arguments), path, ranks, env)


def _start(command, config):
    sys.exit(start(command, Settings(config), StopRequest()))


def start_forked(command, config, *_, **__):
    """Stands in for `launch.start`, under commands that start many jobs."""
    return _fork(partial(_start, command, config.plain()), None, asked_devices(config) or 1, None).code


def _fork(main, path, ranks, env):
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output")
        shared = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
        shared |= {name: os.environ[name] for name in ("HF_HOME", "XDG_CACHE_HOME") if name in os.environ}
        processes = []
        for rank in range(ranks):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
            place[RENDEZVOUS] = f"file://{scratch}/store"
            environment = shared | (place if ranks > 1 else {})
            processes.append(SERVER.Process(target=_rank, args=(main, environment, output)))
            processes[-1].start()
        deadline = time.monotonic() + PATIENCE
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
        assert None not in codes, f"hung: {output.read_text()}"
        return Run(max(codes, key=abs), output.read_text(), path)


def train(path, *overrides, layout=(1, 1), env=None):
    ranks, accumulation = layout
    settings = ["logger=none", "trainer.log_every_n_steps=1", f"trainer.accumulate_grad_batches={accumulation}"]
    chosen = {str(item).partition("=")[0]: item for item in (*settings, *overrides)}
    spread = chosen.pop("trainer.accumulate_grad_batches")
    try:
        config = _composed(*map(str, chosen.values()))
    except UserError:  # for the command line to explain
        return forked("train", *chosen.values(), spread, path=path, ranks=ranks, env=env)
    own = {"trainer.accumulate_grad_batches": int(spread.partition("=")[2]), "run_dir": path and str(path)}
    return _fork(partial(_train, config.replace(own).plain()), path, ranks, env)


@cache
def _composed(*overrides):
    """Hydra takes a second, which is most of a small run. So it is asked once, and not by each rank."""
    return compose(list(overrides))


def _train(config):
    commands.expand = lambda _: [Composed(Settings(config), [], Path())]
    cli.main(["train"])


class Command:
    """A real command line, in a session of its own. All that it starts carries a mark in its environment."""

    def __init__(self, *arguments, path=None, program=(sys.executable, ROOT / "train.py"), cwd=None, env=None):
        self.path, self.mark = path, uuid.uuid4().hex
        self.output = tempfile.TemporaryFile("w+")  # noqa: SIM115
        extra = {"TEST_MARK": self.mark, "PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
        self.process = subprocess.Popen(
            [*map(str, (*program, *arguments)), *([f"run_dir={path}"] if path else [])],
            env=os.environ | {"OMP_NUM_THREADS": "1"} | extra | (env or {}),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.output.close()

    def processes(self):
        return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("TEST_MARK") == self.mark]

    def text(self):
        return os.pread(self.output.fileno(), 2**22, 0).decode()

    def pid(self, rank):
        return Board(self.path).read(rank).pid

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.text()
            time.sleep(0.02)

    def until_step(self, step):
        self.until(lambda: Board(self.path).read(0).step >= step)

    def finish(self):
        """Wait for the end, and check that nothing is left behind."""
        code = self.process.wait(PATIENCE)
        assert not psutil.wait_procs(self.processes(), timeout=5)[1], "processes were left behind"
        return Run(code, self.text(), self.path)


def command(*arguments, **options):
    with Command(*arguments, **options) as started:
        return started.finish()
