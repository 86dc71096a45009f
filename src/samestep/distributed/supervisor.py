"""Starting a job's ranks on this machine, and seeing them out.

Lightning's own launcher makes rank 0 the parent, so nobody is left to end the job when rank 0 is the one
that stops. It also has each child rerun the command line, which in a sweep is the whole sweep.
"""

import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

from samestep import redact
from samestep.distributed.heartbeats import Heartbeat, Heartbeats, died
from samestep.distributed.topology import RENDEZVOUS, Topology
from samestep.processes import INTERRUPTED, LAST_WRITE, Child, StopRequest

GRACE = 6  # seconds that ranks get to write their stacks after a failure

Rank = Callable[[Topology], int]  # a rank's work, and its exit code


def supervise(main: Rank, ranks: int, heartbeats: Heartbeats, stop: StopRequest, quiet: bool) -> set[int]:
    """Fork a process for each rank, and return their exit codes."""
    processes: list[Child] = []
    with tempfile.TemporaryDirectory(prefix="samestep-") as scratch:
        try:
            for rank in range(ranks):
                heartbeats.post(Heartbeat(rank, socket.gethostname()))
                processes.append(Child(partial(_become_rank, main, rank, ranks, scratch, quiet)))
            _watch(processes, heartbeats, stop)
        finally:
            for process in processes:
                process.send(signal.SIGKILL)
                process.wait()
    return {process.wait() for process in processes}


def _become_rank(main: Rank, rank: int, ranks: int, scratch: str, quiet: bool) -> int:
    os.environ.update(rank_variables(rank, ranks, scratch))
    nowhere = os.open(os.devnull, os.O_RDWR)
    if rank:
        os.dup2(nowhere, 0)
    if quiet:
        os.dup2(nowhere, 1)
    os.close(nowhere)
    if sys.__stdout__ and sys.__stderr__:  # A notebook's own streams would bypass the rank's log.
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    redact.mask(sys.stdout, sys.stderr)
    return main(Topology(launcher="samestep", rank=rank, local_rank=rank, local_size=ranks, size=ranks))


def rank_variables(rank: int, ranks: int, scratch: str) -> dict[str, str]:
    """What torchrun would set. Ranks meet in a file in `scratch`, so no port can clash."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    variables = {**numbers, RENDEZVOUS: f"file://{scratch}/store"}
    return {name: str(value) for name, value in variables.items()}


def _is_saving(heartbeats: Heartbeats) -> bool:
    return any(heartbeats.run_dir.glob("checkpoints/.*.partial"))


def _watch(processes: list[Child], heartbeats: Heartbeats, stop: StopRequest) -> None:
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
                process.send(signal.SIGTERM)
        failed = [(code, rank) for rank, code in enumerate(codes) if code not in (None, 0, INTERRUPTED)]
        if failed:
            code, rank = min(failed)  # A death by signal comes before the errors that it causes.
            heartbeats.report_failure(died(heartbeats, rank, code))
            deadline = min(deadline, time.monotonic() + GRACE)
        if None not in codes:
            return
        time.sleep(0.05)
