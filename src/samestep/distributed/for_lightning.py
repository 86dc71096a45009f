"""Telling Lightning where this rank is. It would otherwise work that out again, and refuse much of what SLURM does."""

from typing import Any

import torch
import torchmetrics.utilities.prints
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_only

from samestep.distributed.topology import Topology


class Joined(LightningEnvironment):
    """Ranks that are running, and have their process group."""

    def __init__(self, topology: Topology) -> None:
        super().__init__()
        self.topology = topology

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self.topology.local_rank

    def node_rank(self) -> int:
        return self.topology.rank // self.topology.local_size

    def teardown(self) -> None:
        pass


class Gpu(Accelerator):
    """The device that the rank has chosen. Lightning's own wants each rank to see all GPUs of its node."""

    def setup_device(self, device: torch.device) -> None:
        torch.accelerator.set_device_index(device.index)

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return torch.accelerator.memory_stats(device)

    def teardown(self) -> None:
        pass

    @staticmethod
    def parse_devices(devices: Any) -> Any:
        return devices

    @staticmethod
    def get_parallel_devices(devices: Any) -> Any:
        return devices

    @staticmethod
    def auto_device_count() -> int:
        return torch.accelerator.device_count()

    @staticmethod
    def is_available() -> bool:
        return torch.accelerator.is_available()

    @staticmethod
    def name() -> str:
        return getattr(torch.accelerator.current_accelerator(), "type", "gpu")


class Cuda(Gpu, CUDAAccelerator):
    """Callbacks ask whether the accelerator is a CUDAAccelerator."""


def set_rank_zero_only(topology: Topology) -> None:
    """Both libraries read the rank from the environment as they are imported, which may have been before the fork."""
    rank_zero_only.rank = topology.rank  # type: ignore[attr-defined]
    torchmetrics.utilities.prints.rank_zero_only.rank = topology.local_rank  # type: ignore[attr-defined]


def placement(topology: Topology, device: torch.device) -> dict[str, Any]:
    """Arguments for the Trainer. Of its list of the node's devices, a rank reads only its own entry."""
    if device.type == "cpu":
        return {"accelerator": CPUAccelerator(), "devices": topology.local_size, "num_nodes": topology.nodes}
    accelerator = Cuda() if device.type == "cuda" else Gpu()
    return {"accelerator": accelerator, "devices": [device] * topology.local_size, "num_nodes": topology.nodes}
