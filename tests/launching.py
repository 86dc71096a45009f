"""Running samestep on real processes.

`forked` starts ranks as torchrun would, but from a server that has already imported everything, which saves
ten seconds a launch. `Command` runs the real command line.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
import uuid
from functools import cache, partial
from pathlib import Path

import hydra_mode  # noqa: F401
import psutil
import stand_in

from samestep import cli
from samestep.commands import train as train_command
from samestep.config.checks import check
from samestep.config.compose import Composed, compose
from samestep.config.schema import Config
from samestep.config.unread import Origins
from samestep.distributed.heartbeats import Heartbeats
from samestep.distributed.topology import asked_devices
from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.run.launch.start import start
from samestep.testing.runs import PATIENCE, SERVER, Run, assert_same_run, distance, fork

__all__ = ["Run", "assert_same_run", "distance"]
ROOT = Path(__file__).parents[1]
SERVER.set_forkserver_preload(["preloaded"])
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "NO_ALBUMENTATIONS_UPDATE": "1"}
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))


def _fork(main, path, ranks, env):
    return fork(partial(_delayed, main), path, ranks, env)


def _delayed(main):
    time.sleep(float(os.environ.get(f"DELAY_{os.environ.get('RANK')}", 0)))
    if "SHARED_GPUS" in os.environ:
        _become_a_node()
    stand_in.install()
    main()


def _become_a_node():
    """NCCL lets ranks share a GPU if it takes them for different hosts. They then talk through loopback."""
    rank, gpus = int(os.environ.get("RANK", 0)), os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    os.environ |= {"CUDA_VISIBLE_DEVICES": gpus[rank % len(gpus)], "NCCL_HOSTID": f"node{rank}", "NCCL_NET": "Socket"}
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    if "LOCAL_RANK" in os.environ:
        os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}


def forked(command, *overrides, path=None, ranks=1, env=None, main=cli.main):
    arguments = [*map(str, (command, *overrides)), *([f"run_dir={path}"] if path else [])]
    return _fork(partial(main, arguments), path, ranks, env)


def _start(command, config):
    sys.exit(start(command, Config(config), StopRequest()))


def start_forked(command, config, *_, **__):
    """Stands in for `run.launch.start.start`, under commands that start many jobs."""
    return _fork(partial(_start, command, config.plain()), None, asked_devices(config.trainer) or 1, None).code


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
    train_command.expand = lambda _: [Composed(Config(config), [], Path(), Origins([], [], "", ""))]
    train_command.checked = lambda _, job, *paths: job._replace(config=check(job.config, paths))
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
        return Heartbeats(self.path).read(rank).pid

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.text()
            time.sleep(0.02)

    def until_step(self, step):
        self.until(lambda: Heartbeats(self.path).read(0).step >= step)

    def finish(self):
        """Wait for the end, and check that nothing is left behind."""
        code = self.process.wait(PATIENCE)
        assert not psutil.wait_procs(self.processes(), timeout=5)[1], "processes were left behind"
        return Run(code, self.text(), self.path)


def command(*arguments, **options):
    with Command(*arguments, **options) as started:
        return started.finish()
