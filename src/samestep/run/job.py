"""What a command is given on each rank."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from samestep.batching.arithmetic import Arithmetic
from samestep.batching.cut import Layout
from samestep.config.schema import Config
from samestep.distributed.hardware import device_name
from samestep.distributed.topology import Topology
from samestep.distributed.watchdog import Watchdog
from samestep.processes import StopRequest
from samestep.run.arithmetic import resolve_arithmetic
from samestep.run.directory import RunDirectory
from samestep.run.tasks import wraps_module


class Job(NamedTuple):
    config: Config
    topology: Topology
    device: torch.device
    arithmetic: Arithmetic
    directory: RunDirectory
    watchdog: Watchdog
    stop: StopRequest

    def with_settings(self, settings: Mapping[str, Any]) -> "Job":
        """The same job, with a copy of its config in which these dotted keys are set."""
        return self._replace(config=self.config.replace(settings))

    def with_arithmetic(self, kept_micro_batches: int | None = None) -> "Job":
        """On every rank at once, when more is known of the batches than the command told."""
        arithmetic = resolve_arithmetic(self.config, self.topology, self.device, kept_micro_batches)
        return self._replace(arithmetic=arithmetic)

    def with_eval_batch_size(self) -> "Job":
        """It is saved with the config, so that `eval` needs no more memory than training did."""
        if wraps_module(self.config):
            return self
        size = self.config.data.eval_batch_size or max(1, round(self.micro_batch_size))
        return self.with_settings({"data.eval_batch_size": size})

    @property
    def accumulation(self) -> int:
        """The most micro-batches that a rank has in a step."""
        return math.ceil(self.arithmetic.micro_batches / self.topology.size)

    @property
    def micro_batch_size(self) -> float:
        return self.config.data.global_batch_size / self.arithmetic.micro_batches

    def layout(self, smallest: int = 1) -> Layout:
        return Layout(
            ranks=self.topology.size,
            accumulation=self.accumulation,
            smallest=smallest,
            fixed=self.arithmetic.micro_batches if self.arithmetic.fixed_order else None,
            tokens=self.arithmetic.micro_batch_tokens,
        )

    def describe_layout(self) -> str:
        """As a rerun compares it."""
        text = f"{self.topology.size} x {self.accumulation} on {self.device.type}"
        if self.arithmetic.micro_batches % self.topology.size:
            text += f" with K = {self.arithmetic.micro_batches}"
        if self.arithmetic.micro_batch_tokens:
            text += f" at {self.arithmetic.micro_batch_tokens} tokens"
        if self.config.strategy.name == "fsdp":
            text += " with FSDP"
        return text

    def describe_batch(self) -> str:
        ranks = counted(self.topology.size, "rank")
        k, tokens = self.arithmetic.micro_batches, self.arithmetic.micro_batch_tokens
        text = f"global batch {self.config.data.global_batch_size}"
        if tokens and k == 1:
            return f"{text} on {ranks}, cut to {tokens:,} tokens at a time"
        if k % self.topology.size:
            text += f" = {k} x {self.micro_batch_size:.4g} on {ranks}"
        else:
            text += f" = {ranks} x {self.accumulation} x {self.micro_batch_size:.4g}"
        if tokens:
            text += f", cut further to {tokens:,} tokens at a time"
        return text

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


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    if noun.endswith("ch"):
        return f"{count} {noun}es"
    return f"{count} {noun}s"
