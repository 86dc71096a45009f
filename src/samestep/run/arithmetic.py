"""Choosing a job's arithmetic from its config and its devices."""

import math

import torch

from samestep.batching.arithmetic import Arithmetic
from samestep.config.schema import Config
from samestep.distributed import cores
from samestep.distributed.topology import Topology
from samestep.engine.collectives import gather
from samestep.engine.settings import layout_dependent

SMALL_BUDGET, LARGE_BUDGET = 512, 8192  # tokens. Smaller micro-batches would leave a CPU, or a GPU, underused.


def resolve_arithmetic(
    config: Config, topology: Topology, device: torch.device, kept_micro_batches: int | None = None
) -> Arithmetic:
    """On every rank at once. `kept_micro_batches` is the K of a run that is resumed."""
    # Whether the same command is to give the same bits on any number of ranks.
    portable = bool(config.trainer.deterministic) and not layout_dependent(config)
    fixed_order = portable
    if fixed_order and kept_micro_batches:  # Only the fixed order takes a K that the ranks do not divide.
        micro_batches = kept_micro_batches
    else:
        micro_batches = _micro_batches(config, topology.size, portable)
    return Arithmetic(
        fixed_order=fixed_order,
        micro_batches=micro_batches,
        micro_batch_tokens=_token_budget(config, device, portable),
        threads=_threads(config, topology, portable),
        deterministic_kernels=config.trainer.deterministic,
    )


def _micro_batches(config: Config, ranks: int, portable: bool) -> int:
    if portable and given_size(config):
        return accumulation(config, ranks=1)
    if portable and config.data.micro_batch_tokens:
        return 1
    return ranks * accumulation(config, ranks)


def _token_budget(config: Config, device: torch.device, portable: bool) -> int | None:
    """Where nothing else cuts the batch, it is small enough to give many ranks a share."""
    asked = config.data.micro_batch_tokens
    if asked != "auto":
        return asked
    if device.type == "cpu" or (portable and not given_size(config)):
        return SMALL_BUDGET
    return LARGE_BUDGET


def _threads(config: Config, topology: Topology, portable: bool) -> int:
    if config.trainer.threads:
        return config.trainer.threads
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
    size = given_size(config)
    if size and config.data.global_batch_size:
        return math.ceil(config.data.global_batch_size / (ranks * size))
    return config.trainer.accumulate_grad_batches
