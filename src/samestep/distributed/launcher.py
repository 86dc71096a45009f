"""Starting a job's ranks on this machine, and seeing them out.

Lightning's own launcher makes rank 0 the parent, so nobody is left to end the job when rank 0 is the one
that stops. It also has each child rerun the command line, which in a sweep is the whole sweep.
"""

import os
import socket
import subprocess
import tempfile
import time

from samestep.distributed import diagnosis
from samestep.distributed.heartbeats import Heartbeat, Heartbeats
from samestep.distributed.topology import RENDEZVOUS, SUPERVISOR
from samestep.processes import INTERRUPTED, LAST_WRITE, StopRequest, hold_stop_signals

GRACE = 6  # seconds that ranks get to write their stacks after a failure


def supervise(
    program: list[str],
    ranks: int,
    heartbeats: Heartbeats,
    stop: StopRequest,
    lock: int,
    quiet: bool,
    env: dict[str, str],
) -> set[int]:
    """Run `program` as each rank, and return their exit codes. Each inherits the descriptor `lock`, and gets `env`."""
    processes: list[subprocess.Popen] = []
    with tempfile.TemporaryDirectory(prefix="samestep-") as scratch:
        try:
            hold_stop_signals(True)
            for rank in range(ranks):
                heartbeats.post(Heartbeat(rank, socket.gethostname()))
                process = subprocess.Popen(
                    program,
                    env=os.environ | env | rank_variables(rank, ranks, scratch) | {SUPERVISOR: str(os.getpid())},
                    stdin=subprocess.DEVNULL if rank else None,
                    stdout=subprocess.DEVNULL if quiet else None,
                    pass_fds=[lock],
                )
                processes.append(process)
            hold_stop_signals(False)
            _watch(processes, heartbeats, stop)
        finally:
            for process in processes:
                process.kill()
                process.wait()
            os.close(lock)
    return {process.returncode for process in processes}


def rank_variables(rank: int, ranks: int, scratch: str) -> dict[str, str]:
    """What torchrun would set. Ranks meet in a file in `scratch`, so no port can clash."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    variables = {**numbers, RENDEZVOUS: f"file://{scratch}/store"}
    return {name: str(value) for name, value in variables.items()}


def _is_saving(heartbeats: Heartbeats) -> bool:
    return any(heartbeats.run_dir.glob("checkpoints/.*.partial"))


def _watch(processes: list[subprocess.Popen], heartbeats: Heartbeats, stop: StopRequest) -> None:
    """Pass on a stop signal, and return once all ranks have ended or a failure's grace is over."""
    passed_on, deadline = False, float("inf")
    while time.monotonic() < deadline or (time.monotonic() < deadline + LAST_WRITE and _is_saving(heartbeats)):
        codes = [process.poll() for process in processes]
        if stop.insisted:
            heartbeats.report_failure(
                "error: stopped by a second Ctrl-C, without saving. Earlier checkpoints are kept."
            )
            return
        if stop.signal and not passed_on:
            passed_on = True
            for process in processes:
                process.terminate()
        failed = [(code, rank) for rank, code in enumerate(codes) if code not in (None, 0, INTERRUPTED)]
        if failed:
            code, rank = min(failed)  # A death by signal comes before the errors that it causes.
            heartbeats.report_failure(diagnosis.died(heartbeats, rank, code))
            deadline = min(deadline, time.monotonic() + GRACE)
        if None not in codes:
            return
        time.sleep(0.05)
