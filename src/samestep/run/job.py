"""What a command is given on each rank, and the arithmetic that follows from its config and devices."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from samestep.batching.arithmetic import Arithmetic
from samestep.batching.cut import Layout
from samestep.collectives import gather
from samestep.config.schema import Config
from samestep.distributed import cores
from samestep.distributed.hardware import device_name
from samestep.distributed.topology import Topology
from samestep.distributed.watchdog import Watchdog
from samestep.engine.settings import fixes_order
from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.report.rounding import rounded
from samestep.run.directory import RunDirectory
from samestep.run.tasks import wraps_module

SMALL_BUDGET, LARGE_BUDGET = 512, 8192  # tokens. Smaller micro-batches would leave a CPU, or a GPU, underused.


class Kept(NamedTuple):
    """What a run that is continued has chosen earlier."""

    micro_batches: int | None = None
    threads: int | None = None


NOTHING_KEPT = Kept()


def resolve_arithmetic(
    config: Config, topology: Topology, device: torch.device, kept: Kept = NOTHING_KEPT
) -> Arithmetic:
    """On every rank at once."""
    mode = config.trainer.deterministic
    fixed_order = fixes_order(config)
    portable = fixed_order and mode != "auto"  # The same command is to give the same bits on any number of ranks.
    given = config.trainer.micro_batches or kept.micro_batches
    micro_batches = given or _micro_batches(config, topology.size, portable)
    if not fixed_order and micro_batches % topology.size:
        raise UserError(
            f"{topology.size} ranks do not divide trainer.micro_batches={micro_batches}, as they must without the "
            f"fixed order. Set a multiple of {topology.size}."
        )
    return Arithmetic(
        fixed_order=fixed_order,
        micro_batches=micro_batches,
        micro_batch_tokens=_token_budget(config, device),
        threads=config.trainer.threads or kept.threads or _threads(topology, portable),
        deterministic_kernels="warn" if mode == "auto" else mode,
    )


def _micro_batches(config: Config, ranks: int, portable: bool) -> int:
    if portable and given_size(config):
        return accumulation(config, ranks=1)
    if portable and config.data.micro_batch_tokens:
        return 1
    return ranks * accumulation(config, ranks)


def _token_budget(config: Config, device: torch.device) -> int | None:
    asked = config.data.micro_batch_tokens
    if asked != "auto":
        return asked
    if device.type == "cpu":
        return SMALL_BUDGET
    return LARGE_BUDGET


def _threads(topology: Topology, portable: bool) -> int:
    if portable:
        return 1
    return min(gather(cores.threads(topology)))


def given_size(config: Config) -> int | None:
    """`data.micro_batch_size`, if it is a number."""
    if config.data.micro_batch_size == "auto":
        return None
    return config.data.micro_batch_size


def accumulation(config: Config, ranks: int) -> int:
    """The micro-batches of each rank. A LightningModule has no global batch size until its loader is read."""
    if config.trainer.micro_batches:
        return math.ceil(config.trainer.micro_batches / ranks)
    size = given_size(config)
    if size and config.data.global_batch_size:
        return math.ceil(config.data.global_batch_size / (ranks * size))
    return config.trainer.accumulate_grad_batches


class Job(NamedTuple):
    config: Config
    topology: Topology
    device: torch.device
    arithmetic: Arithmetic
    directory: RunDirectory
    watchdog: Watchdog
    stop: StopRequest
    kept: Kept = NOTHING_KEPT

    def with_settings(self, settings: Mapping[str, Any]) -> "Job":
        """The same job, with a copy of its config in which these dotted keys are set."""
        return self._replace(config=self.config.replace(settings))

    def with_arithmetic(self) -> "Job":
        """On every rank at once, when more is known of the batches than the command told."""
        arithmetic = resolve_arithmetic(self.config, self.topology, self.device, self.kept)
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
        """For the console, as in "64 samples = 2 ranks x 1 micro-batch x 32 samples"."""
        ranks = counted(self.topology.size, "rank")
        k, tokens = self.arithmetic.micro_batches, self.arithmetic.micro_batch_tokens
        whole = counted(self.config.data.global_batch_size, "sample")
        if tokens and k == 1:
            return f"{whole} on {ranks}, in micro-batches of up to {tokens:,} tokens"
        size = counted(round(self.micro_batch_size), "sample")
        if self.config.data.global_batch_size % k:
            size = f"{rounded(self.micro_batch_size)} samples on average"
        if k % self.topology.size:
            text = f"{whole} = {counted(k, 'micro-batch')} x {size}, shared among {ranks}"
        else:
            text = f"{whole} = {ranks} x {counted(self.accumulation, 'micro-batch')} x {size}"
        if tokens:
            text += f", split further to stay within {tokens:,} tokens"
        return text

    def recorded_batch(self) -> str:
        """As `about.layout` holds it in config.yaml and in checkpoints. This is a released format."""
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
