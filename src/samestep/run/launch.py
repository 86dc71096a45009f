"""Starting a job's ranks on this machine, and seeing them out.

Lightning's own launcher makes rank 0 the parent, so nobody is left to end the job when rank 0 is the one
that stops. It also has each child rerun the command line, which in a sweep is the whole sweep.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from samestep.callbacks import diagnosis
from samestep.callbacks.board import Beat
from samestep.errors import UserError
from samestep.processes import INTERRUPTED, StopRequest, hold_stop_signals, importing
from samestep.run.directory import RunDirectory, fresh_run_dir
from samestep.run.finished import has_finished
from samestep.run.place import RENDEZVOUS, SUPERVISOR, Place, asked_devices, check_place, find_place
from samestep.settings import Settings

GRACE = 6  # seconds that ranks get to write their stacks after a failure


def start(command: str, config: Settings, stop: StopRequest, fresh: bool = False, quiet: bool = False) -> int:
    """Run a job and return its exit code.

    Under torchrun or srun this process is one of its ranks. A job of one rank runs here too, unless `fresh`.
    """
    place = find_place()
    if place.launcher:
        check_place(place, config)
    elif config.trainer.num_nodes not in ("auto", 1):
        raise UserError("trainer.num_nodes above 1 needs torchrun or srun to start the ranks. See docs/cluster.md.")
    if command == "train" and config.run_dir and has_finished(config):
        if place.rank == 0 and not quiet:
            how = _how_it_may_differ(config)
            print(f"{config.run_dir} has already finished, {how}. Raise its length, or choose another run_dir.")
        return 0
    ranks = 1 if place.launcher else asked_devices(config) or _every_gpu(config)
    if place.launcher or (ranks == 1 and not fresh):
        with importing():
            from samestep.run.rank import run_rank

        return run_rank(command, config, place, stop)
    return supervise(command, config.replace({"run_dir": config.run_dir or fresh_run_dir(command)}), ranks, stop, quiet)


def _how_it_may_differ(config: Settings) -> str:
    """From the command, for a finished run."""
    earlier = RunDirectory(config.run_dir).finished_run()
    if earlier and earlier.inputs:
        return f"with the layout {earlier.inputs['layout']}"
    return "and has no fingerprint by which to check its validation data"


def _every_gpu(config: Settings) -> int:
    from samestep.run.hardware import gpus

    return gpus(config) or 1


def supervise(command: str, config: Settings, ranks: int, stop: StopRequest, quiet: bool = False) -> int:
    directory = RunDirectory(config.run_dir)
    lock = directory.claim()
    processes: list[subprocess.Popen] = []
    with tempfile.TemporaryDirectory(prefix="samestep-") as scratch:
        job = Path(scratch, "job.json")
        job.write_text(json.dumps({"command": command, "config": config, "path": sys.path}))
        try:
            hold_stop_signals(True)
            for rank in range(ranks):
                directory.board.post(Beat(rank, socket.gethostname()))
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "samestep.run.worker", str(job)],
                    env=_environment(Place("samestep", rank, rank, ranks, ranks), scratch),
                    stdin=subprocess.DEVNULL if rank else None,
                    stdout=subprocess.DEVNULL if quiet else None,
                    pass_fds=[lock],
                )
                processes.append(process)
            hold_stop_signals(False)
            _watch(processes, directory, stop)
        finally:
            for process in processes:
                process.kill()
                process.wait()
            os.close(lock)
    codes = {process.returncode for process in processes}
    if codes in ({0}, {INTERRUPTED}):
        return codes.pop()
    time.sleep(0.3)  # Loader workers notice that their rank is gone.
    verdict = directory.board.verdict() or f"error: the ranks ended with codes {sorted(codes)}."
    directory.write_failure(verdict, ranks)
    print(verdict, file=sys.stderr, flush=True)
    return 1


def _environment(place: Place, scratch: str) -> dict[str, str]:
    """The variables that torchrun would set. Ranks meet in a file and talk over loopback: no port can clash."""
    ours = {"RANK": place.rank, "LOCAL_RANK": place.rank, "WORLD_SIZE": place.size, "LOCAL_WORLD_SIZE": place.size}
    return {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        **os.environ,
        **{name: str(value) for name, value in ours.items()},
        SUPERVISOR: str(os.getpid()),
        RENDEZVOUS: f"file://{scratch}/store",
    }


def _watch(processes: list[subprocess.Popen], directory: RunDirectory, stop: StopRequest) -> None:
    """Pass on a stop signal, and return once all ranks have ended or a failure's grace is over."""
    board, passed_on, deadline = directory.board, False, float("inf")
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        if stop.insisted:
            board.publish("error: stopped by a second Ctrl-C, without saving. Earlier checkpoints are kept.")
            return
        if stop.signal and not passed_on:
            passed_on = True
            for process in processes:
                process.terminate()
        failed = [(code, rank) for rank, code in enumerate(codes) if code not in (None, 0, INTERRUPTED)]
        if failed:
            code, rank = min(failed)  # A death by signal comes before the errors that it causes.
            board.publish(diagnosis.died(board, rank, code))
            deadline = min(deadline, time.monotonic() + GRACE)
        if None not in codes:
            return
        time.sleep(0.05)
