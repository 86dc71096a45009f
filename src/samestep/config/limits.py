"""The counts past which a job would hang or fill the memory before its first step."""

import contextlib
import math

import psutil
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, RangeSweep
from hydra.errors import HydraException

from samestep.config.schema import Config
from samestep.errors import UserError

MOST_MICRO_BATCHES = 4096  # of one rank in one step
LIMITS = {  # for each key, its largest value and what it counts
    "trainer.accumulate_grad_batches": (
        MOST_MICRO_BATCHES,
        "It is the number of micro-batches into which each rank cuts its share of data.global_batch_size",
    ),
    "trainer.devices": (256, "It is the number of ranks on one node, and each is a process"),
    "trainer.threads": (1024, "It is the number of threads of each rank. Leave it out to use the rank's cores"),
    "data.num_workers": (256, "It is the number of loader processes of each rank. auto chooses it by the cores"),
    "data.image_size": (8192, "It is the side of the model's input in pixels"),
    "data.shard_streams": (65_536, "It is the number of groups of shards that are read at once. Try auto"),
    "shard.workers": (1024, "It is the number of processes that pack. auto gives one to each core"),
    "sweep.parallel": (1024, "It is the number of trials that are submitted at once"),
}
MOST_JOBS = 10_000
RANK_BYTES = 200 * 10**6  # less than a process needs for itself to import torch and Lightning


def check_limits(config: Config) -> None:
    values = config.flat()
    for name, (most, meaning) in LIMITS.items():
        value = values.get(name)
        if isinstance(value, int) and value > most:
            raise UserError(f"{name}={value} is past its limit of {most:,}. {meaning}.")
    ranks, memory = config.trainer.devices, psutil.virtual_memory().total
    if isinstance(ranks, int) and not config.cluster and ranks * RANK_BYTES > memory:
        raise UserError(
            f"trainer.devices={ranks} starts as many processes, and they do not fit this machine's "
            f"{memory / 1e9:.0f} GB of memory. Use fewer, with trainer.accumulate_grad_batches for the same step."
        )


def check_derived_accumulation(config: Config, ranks: int) -> None:
    whole, part = config.data.global_batch_size, config.data.micro_batch_size
    if whole and isinstance(part, int) and whole > part * ranks * MOST_MICRO_BATCHES:
        raise UserError(
            f"data.micro_batch_size={part} cuts data.global_batch_size={whole} into {whole // (part * ranks):,} "
            f"micro-batches for each rank, which is past the limit of {MOST_MICRO_BATCHES:,}. Raise the first, or "
            "lower the second."
        )


def check_sweep_size(arguments: list[str]) -> None:
    """Before Hydra lists the jobs."""
    counts = {argument: _count_values(argument) for argument in arguments}
    jobs = math.prod(counts.values())
    if jobs > MOST_JOBS:
        raise UserError(
            f"this sweep has {jobs:,} jobs, which is past the limit of {MOST_JOBS:,}. "
            f"Give fewer values than {max(counts, key=counts.__getitem__)}, or search with sweep=optuna."
        )


def _count_values(argument: str) -> int:
    with contextlib.suppress(HydraException):  # It is a flag, or Hydra will explain it.
        value = OverridesParser.create().parse_override(argument).value()
        if isinstance(value, RangeSweep) and value.step:
            return max(1, math.ceil(((value.stop or 0) - (value.start or 0)) / value.step))
        if isinstance(value, ChoiceSweep):
            return len(value.list)
    return 1
