"""What a command is given on each rank."""

import math
from typing import NamedTuple

import torch

from samestep.config.schema import Config
from samestep.distributed.hardware import device_name
from samestep.distributed.topology import Topology
from samestep.distributed.watchdog import Watchdog
from samestep.engine.settings import has_fixed_order
from samestep.processes import StopRequest
from samestep.run.directory import RunDirectory
from samestep.run.tasks import task_class


class Job(NamedTuple):
    config: Config
    topology: Topology
    device: torch.device
    directory: RunDirectory
    watchdog: Watchdog
    stop: StopRequest
    kept: int | None = None  # the K of a run that is resumed in the fixed order

    @property
    def micro_batches(self) -> int:
        """K: those of one step, over all ranks."""
        ranks = self.topology.size
        if has_fixed_order(self.config) and self.config.data.micro_batch_size:
            ranks = 1
        return self.kept or ranks * accumulation(self.config, ranks)

    @property
    def accumulation(self) -> int:
        """The most micro-batches that a rank has in a step."""
        return math.ceil(self.micro_batches / self.topology.size)

    @property
    def micro_batch_size(self) -> float:
        return self.config.data.global_batch_size / self.micro_batches

    def with_eval_batch_size(self) -> "Job":
        """Settled here, it is saved with the config, and `eval` then needs no more memory than training did."""
        if task_class(self.config).brings_loaders:
            return self
        size = self.config.data.eval_batch_size or max(1, round(self.micro_batch_size))
        return self._replace(config=self.config.replace({"data.eval_batch_size": size}))

    def describe_batch(self) -> str:
        ranks, size = counted(self.topology.size, "rank"), self.config.data.global_batch_size
        if self.micro_batches % self.topology.size:
            return f"global batch {size} = {self.micro_batches} x {self.micro_batch_size:.4g} on {ranks}"
        return f"global batch {size} = {ranks} x {self.accumulation} x {self.micro_batch_size:.4g}"

    def describe_ranks(self) -> str:
        on_gpus = self.device.type != "cpu"
        text = counted(self.topology.size, "GPU rank" if on_gpus else "CPU rank")
        if self.topology.size > 1:
            text += f" on {torch.distributed.get_default_backend_for_device(self.device).replace('nccl', 'NCCL')}"
        if on_gpus:
            text += f" ({device_name(self.device)})"
        else:
            text += f", {counted(torch.get_num_threads(), 'thread')} each"
        if self.topology.nodes > 1:
            text += f" over {self.topology.nodes} nodes"
        return f"{text}, {self.config.trainer.precision}"


def accumulation(config: Config, ranks: int) -> int:
    if config.data.micro_batch_size:
        return math.ceil(config.data.global_batch_size / (ranks * config.data.micro_batch_size))
    return config.trainer.accumulate_grad_batches


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}{'es' if noun.endswith('ch') else 's'}"
