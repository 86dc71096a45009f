"""What `trainer.deterministic=true` makes of a job: its K, and what it has to say at the start."""

import math
import os
from collections.abc import Iterator

import torch

from samestep.config.schema import Config
from samestep.engine.settings import has_fixed_order, layout_dependent
from samestep.run.job import Job, counted, given_size


def kept_micro_batches(config: Config, earlier: Config, had: int | None) -> int | None:
    """The K of the run that is resumed, unless the command now asks for another."""
    if not has_fixed_order(config):
        return None
    if config.data.micro_batch_size:
        same_batch = config.data.global_batch_size in (None, earlier.data.global_batch_size)
        return had if same_batch and config.data.micro_batch_size == earlier.data.micro_batch_size else None
    return had if config.trainer.accumulate_grad_batches in (1, earlier.trainer.accumulate_grad_batches) else None


def remarks(job: Job, resumed: bool, had: int | None) -> Iterator[str]:
    """For the console. A `resumed` run `had` that K, if it is known."""
    config, ranks, k = job.config, job.topology.size, job.micro_batches
    if not config.trainer.deterministic:
        return
    if not has_fixed_order(config):
        yield (
            f"warning: with {' and '.join(layout_dependent(config))}, the result depends on the layout. "
            "trainer.deterministic then only chooses deterministic kernels."
        )
        return
    tokens = job.micro_batch_tokens
    if tokens and k == 1:
        yield f"order    fixed, for micro-batches of up to {tokens:,} tokens: the same bits on any number of ranks"
    else:
        yield f"order    fixed, for K = {counted(k, 'micro-batch')}: {_how_to_repeat(job)}"
    idle = 1 - k / (ranks * job.accumulation)
    if idle and not tokens:
        even = [count for count in range(1, k + 1) if k % count == 0]
        near = [*[count for count in even if count < ranks][-1:], *[count for count in even if count > ranks][:1]]
        yield (
            f"note     {ranks} ranks do not divide K = {k}, so {idle:.0%} of the hardware idles. "
            f"None would on {' or '.join(map(str, near))}"
        )
    if resumed and had is None:
        yield "warning: the checkpoint does not tell its K, and its run's config.yaml is not beside it. It may differ."
    elif resumed and had != k:
        yield f"warning: K was {had} and is now {k}, as the command asks, so this is another run from here on."
    elif tokens and k == 1:
        if config.trainer.accumulate_grad_batches != 1:
            yield (
                "warning: trainer.accumulate_grad_batches has no effect, because in the fixed order the cut must not "
                "depend on the ranks. Set data.micro_batch_tokens or data.micro_batch_size instead."
            )
    elif not config.data.micro_batch_size and config.trainer.accumulate_grad_batches not in (1, k / ranks):
        yield f"note     the run keeps its K of {k}, in place of trainer.accumulate_grad_batches"
    threads, asked = torch.get_num_threads(), os.environ.get("OMP_NUM_THREADS", "")
    if asked not in ("", str(threads)):
        yield f"note     threads change the bits, so trainer.threads={threads} holds and not OMP_NUM_THREADS={asked}"
    if config.strategy.compile:
        yield "warning: strategy.compile chooses kernels by the shapes that a rank meets, which can change the bits."
    if config.trainer.get("benchmark") and job.device.type != "cpu":
        yield "warning: trainer.benchmark chooses kernels by their speed, which can change the bits. Set it to false."


def _how_to_repeat(job: Job) -> str:
    size, k, asked = job.config.data.global_batch_size, job.micro_batches, given_size(job.config)
    if asked and math.ceil(size / asked) == k:
        return "the same bits on any number of ranks"
    fitting = math.ceil(size / k)
    if math.ceil(size / fitting) == k:
        return f"a resume keeps it, and a new run gives the same bits with data.micro_batch_size={fitting}"
    return "a resume keeps it, and a new run gives the same bits if its ranks x accumulation is the same"
