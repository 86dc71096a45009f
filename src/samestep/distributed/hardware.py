"""This rank's device, and its share of the node's cores."""

import contextlib
import math
import os
from pathlib import Path

import torch

from samestep.distributed.settings import DeviceSettings
from samestep.distributed.topology import Topology
from samestep.errors import UserError
from samestep.settings import Auto

MOST_WORKERS = 12


def gpus(trainer: DeviceSettings) -> int:
    """How many GPUs the run may use on this node. Apple's MPS has no collectives and no float64, and is not used."""
    count = 0 if trainer.accelerator == "cpu" else torch.cuda.device_count()
    if count and torch.cuda.is_available():
        return count
    if trainer.accelerator in ("gpu", "cuda") or isinstance(trainer.devices, list):
        raise UserError(
            f"trainer.accelerator={trainer.accelerator} trainer.devices={trainer.devices} asks for GPUs, "
            "but this machine shows 0. Check nvidia-smi, or use CPU ranks: trainer.accelerator=cpu and a count."
        )
    return 0


def pick_device(trainer: DeviceSettings, topology: Topology) -> torch.device:
    count = gpus(trainer)
    if not count:
        return torch.device("cpu")
    devices = trainer.devices
    indices = devices if isinstance(devices, list) else range(topology.local_size)
    if max(indices) >= count:
        raise UserError(
            f"trainer.devices={devices} needs {max(indices) + 1} GPUs, but this machine shows {count}. "
            f"Use trainer.devices={count}, or trainer.accelerator=cpu."
        )
    return torch.device("cuda", indices[topology.local_rank])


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
    return 0 if device.type == "cpu" else min(max(cores_per_rank(topology) - 1, 1), MOST_WORKERS)
