"""What a command is given on each rank."""

import math
from typing import NamedTuple

import torch

from samestep.batching.cut import Layout
from samestep.config.schema import Config
from samestep.distributed.hardware import device_name
from samestep.distributed.topology import Topology
from samestep.distributed.watchdog import Watchdog
from samestep.engine.settings import has_fixed_order
from samestep.processes import StopRequest
from samestep.run.directory import RunDirectory
from samestep.run.tasks import task_class

SMALL_BUDGET, LARGE_BUDGET = 512, 8192  # tokens. Smaller micro-batches would leave a CPU, or a GPU, underused.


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
        """K: those of one step, over all ranks. A step has a multiple of it if the token budget needs that."""
        ranks = self.topology.size
        if has_fixed_order(self.config) and given_size(self.config):
            ranks = 1
        elif has_fixed_order(self.config) and self.config.data.micro_batch_tokens:
            return self.kept or 1
        return self.kept or ranks * accumulation(self.config, ranks)

    @property
    def micro_batch_tokens(self) -> int | None:
        """The token budget. Where nothing else cuts the batch, it is small enough to give many ranks a share."""
        asked = self.config.data.micro_batch_tokens
        if asked != "auto":
            return asked
        cuts_alone = has_fixed_order(self.config) and not given_size(self.config)
        return SMALL_BUDGET if self.device.type == "cpu" or cuts_alone else LARGE_BUDGET

    def layout(self, smallest: int = 1) -> Layout:
        fixed = self.micro_batches if has_fixed_order(self.config) else None
        return Layout(self.topology.size, self.accumulation, smallest, fixed, self.micro_batch_tokens)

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
        each, tokens = f"{self.micro_batch_size:.4g}", self.micro_batch_tokens
        if tokens and self.micro_batches == 1:
            return f"global batch {size} on {ranks}, cut to {tokens:,} tokens at a time"
        budget = f", cut further to {tokens:,} tokens at a time" if tokens else ""
        if self.micro_batches % self.topology.size:
            return f"global batch {size} = {self.micro_batches} x {each} on {ranks}{budget}"
        return f"global batch {size} = {ranks} x {self.accumulation} x {each}{budget}"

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


def given_size(config: Config) -> int | None:
    """`data.micro_batch_size`, if it is a number."""
    return None if config.data.micro_batch_size == "auto" else config.data.micro_batch_size


def accumulation(config: Config, ranks: int) -> int:
    size = given_size(config)
    return math.ceil(config.data.global_batch_size / (ranks * size)) if size else config.trainer.accumulate_grad_batches


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}{'es' if noun.endswith('ch') else 's'}"
