"""This rank's device, and its share of the node's cores."""

import contextlib
import math
import os
from pathlib import Path

import torch

from samestep.errors import UserError
from samestep.run.place import Place
from samestep.settings import Settings

MOST_WORKERS = 12


def gpus(config: Settings) -> int:
    """How many GPUs the run may use on this node. Apple's MPS has no collectives and no float64, and is not used."""
    count = 0 if config.trainer.accelerator == "cpu" else torch.cuda.device_count()
    if count and torch.cuda.is_available():
        return count
    if config.trainer.accelerator in ("gpu", "cuda") or isinstance(config.trainer.devices, list):
        raise UserError(
            f"trainer.accelerator={config.trainer.accelerator} trainer.devices={config.trainer.devices} asks for GPUs, "
            "but this machine shows 0. Check nvidia-smi, or use CPU ranks: trainer.accelerator=cpu and a count."
        )
    return 0


def pick_device(config: Settings, place: Place) -> torch.device:
    if not (count := gpus(config)):
        return torch.device("cpu")
    devices = config.trainer.devices
    indices = devices if isinstance(devices, list) else range(place.local_size)
    if max(indices) >= count:
        raise UserError(
            f"trainer.devices={devices} needs {max(indices) + 1} GPUs, but this machine shows {count}. "
            f"Use trainer.devices={count}, or trainer.accelerator=cpu."
        )
    return torch.device("cuda", indices[place.local_rank])


def cores_per_rank(place: Place) -> int:
    if place.launcher == "slurm" and "SLURM_CPUS_PER_TASK" in os.environ:
        return int(os.environ["SLURM_CPUS_PER_TASK"])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a container's quota, unless it is "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(1, cores // place.local_size)


def crowded(place: Place, device: torch.device) -> bool:
    return device.type == "cpu" and place.launcher != "slurm" and place.local_size > cores_per_rank(Place())


def threads(place: Place) -> int:
    """It never depends on the worker count: threads decide the order of float additions on a CPU."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdigit() and int(asked) else cores_per_rank(place)


def workers(config: Settings, place: Place, device: torch.device) -> int:
    """On a CPU the model needs every core, and a worker would only take from it."""
    if config.data.num_workers != "auto":
        return config.data.num_workers
    return 0 if device.type == "cpu" else min(max(cores_per_rank(place) - 1, 1), MOST_WORKERS)
