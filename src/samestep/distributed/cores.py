"""This rank's share of the node's cores."""

import contextlib
import math
import os
from pathlib import Path

import torch

from samestep.distributed.topology import Topology
from samestep.settings import Auto

MOST_WORKERS = 12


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


def workers(asked: int | Auto, topology: Topology, device: torch.device) -> int:
    """On a CPU the model needs every core, and a worker would only take from it."""
    if asked != "auto":
        return asked
    if device.type == "cpu":
        return 0
    return min(max(cores_per_rank(topology) - 1, 1), MOST_WORKERS)
