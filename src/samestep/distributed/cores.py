"""This rank's share of the node's cores, and what its allocator does with freed memory."""

import contextlib
import ctypes
import math
import os
import platform
import threading
from functools import cache
from pathlib import Path

import torch

from samestep.distributed.topology import Topology
from samestep.settings import Auto

MOST_WORKERS = 12
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
NEVER, LARGEST_FROM_HEAP = -1, 2**25
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def cores_per_rank(topology: Topology) -> int:
    if topology.launcher == "slurm" and "SLURM_CPUS_PER_TASK" in os.environ:
        return int(os.environ["SLURM_CPUS_PER_TASK"])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a container's quota, unless it is "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(1, cores // topology.local_size)


def crowded(topology: Topology, device: torch.device) -> bool:
    return device.type == "cpu" and topology.launcher != "slurm" and topology.local_size > cores_per_rank(Topology())


def threads(topology: Topology) -> int:
    """It never depends on the worker count: threads decide the order of float additions on a CPU."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdigit() and int(asked) else cores_per_rank(topology)


def use_threads(count: int, topology: Topology) -> None:
    torch.set_num_threads(count)
    if count > cores_per_rank(topology):
        _stop_spinning()


@cache
def _stop_spinning() -> None:
    """A thread of GNU OpenMP that waits for work spins, on a core that another rank needs.

    It sleeps instead once its own process has more threads than cores, so this adds a team that never has work.
    OMP_WAIT_POLICY cannot serve, because it is read when torch is imported, before a checkpoint tells the threads.
    """

    def hold_team() -> None:
        with contextlib.suppress(AttributeError):  # torch has not loaded it.
            process = ctypes.CDLL(None)
            process.GOMP_parallel(process.getpid, None, len(os.sched_getaffinity(0)), 0)
            threading.Event().wait()  # The team ends with its thread.

    threading.Thread(target=hold_team, name="idle team", daemon=True).start()


def workers(asked: int | Auto, topology: Topology, device: torch.device) -> int:
    """On a CPU the model needs every core, and a worker would only take from it."""
    if asked != "auto":
        return asked
    if device.type == "cpu":
        return 0
    return min(max(cores_per_rank(topology) - 1, 1), MOST_WORKERS)


def keep_freed_memory() -> None:
    """It would return the activations' pages after each backward pass, and the system would clear them for the next.

    Setting the one threshold stops the other from rising by itself, so that is set to the most that it can reach.
    """
    if GLIBC:
        GLIBC.mallopt(M_MMAP_THRESHOLD, LARGEST_FROM_HEAP)
        GLIBC.mallopt(M_TRIM_THRESHOLD, NEVER)


def return_freed_memory() -> None:
    """Afterwards, the process's resident memory is what it really uses."""
    if GLIBC:
        GLIBC.malloc_trim(0)
