"""Importing this lets Lightning's own Trainer use the stand-in. It takes every device but the CPU for CUDA."""

import torch
from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

from samestep.distributed.for_lightning import Gpu
from stand_in import NAME


class StandIn(Gpu):
    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(NAME, index) for index in range(devices)]


AcceleratorRegistry.register(NAME, StandIn)
DDPStrategy.determine_ddp_device_ids = lambda _: None
MixedPrecision.autocast_context_manager = lambda _: torch.autocast(NAME, torch.bfloat16)
_AcceleratorConnector._choose_strategy = lambda _: "ddp"
