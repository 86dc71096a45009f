"""What the console says of a run's arithmetic. It promises no equal bits, which only the steps can show."""

import math
import os
from collections.abc import Iterator

from samestep.batching.butterfly import traffic
from samestep.batching.tree import most_sums
from samestep.distributed import cores
from samestep.run.job import Job, counted
from samestep.run.training.resolve import Run

MANY_GRADIENTS = 3  # partial sums, from which on their memory is worth a word
MUCH_TRAFFIC = 1.5  # times a ring all-reduce's


def describe_order(run: Run) -> Iterator[str]:
    job, earlier = run.job, run.start.continued
    k, tokens = job.arithmetic.micro_batches, job.arithmetic.micro_batch_tokens
    yield from _on_overruled_keys(job)
    if not job.arithmetic.fixed_order:
        if earlier and earlier.unordered_by_default and not job.config.trainer.deterministic:
            yield (
                "order    not fixed, as when this run began: the sum of the gradients depends on the number of ranks. "
                "trainer.deterministic=auto fixes the order from here on"
            )
        return

    yield f"order    fixed: {_what_is_fixed(k, tokens)}, even after a resume on more or fewer ranks"
    if earlier and earlier.micro_batches is None:
        yield (
            "warning: the checkpoint does not record K, the number of micro-batches in a step, and its run's "
            "config.yaml is not beside it. K may have been different."
        )
    if tokens:
        yield from _on_few_tokens(run)
    else:
        yield from _on_idle_ranks(job)
    if job.topology.size > 1:
        yield from _on_traffic(run)
    yield from _on_partial_sums(job)
    yield from _on_threads(job)


def _what_is_fixed(k: int, tokens: int | None) -> str:
    if tokens:
        return "each step adds up its micro-batches in the same order"
    if k == 1:
        return "each step is computed as K = 1 micro-batch"
    return f"each step adds up its K = {k} micro-batches in the same order"


def _on_overruled_keys(job: Job) -> Iterator[str]:
    trainer, size, k = job.config.trainer, job.config.data.micro_batch_size, job.arithmetic.micro_batches
    is_overruled = trainer.accumulate_grad_batches not in (1, k / job.topology.size)
    if trainer.micro_batches:
        if size:
            yield f"note     trainer.micro_batches={k} is used instead of data.micro_batch_size"
        elif is_overruled:
            yield f"note     trainer.micro_batches={k} is used instead of trainer.accumulate_grad_batches"
    elif is_overruled and job.kept.micro_batches:
        yield f"note     the run keeps its K of {k}, so trainer.accumulate_grad_batches has no effect"
    elif is_overruled:
        yield (
            "warning: trainer.accumulate_grad_batches has no effect, because the micro-batches must not depend on "
            "the number of ranks. Set trainer.micro_batches, data.micro_batch_tokens or data.micro_batch_size instead."
        )


def _on_idle_ranks(job: Job) -> Iterator[str]:
    ranks, k = job.topology.size, job.arithmetic.micro_batches
    even = ranks * job.accumulation
    if k < even:
        fewer = [count for count in range(1, ranks) if k % count == 0]
        more = [count for count in range(ranks + 1, k + 1) if k % count == 0]
        *others, last = fewer[-1:] + more[:1]
        suitable = " or ".join([*map(str, others), counted(last, "rank")])
        yield (
            f"note     {ranks} ranks cannot share K = {counted(k, 'micro-batch')} evenly, so {1 - k / even:.0%} of the "
            f"hardware idles. Use {suitable}, or set trainer.micro_batches={even}, which changes the bits"
        )


def _on_few_tokens(run: Run) -> Iterator[str]:
    """Under a token budget, each step has its own number of micro-batches."""
    ranks = run.job.topology.size
    batch = next(run.data.plan.batches(0))
    count = len(run.data.layout.cut(batch, run.splits["train"].lengths))
    if count < ranks and run.job.arithmetic.micro_batches < ranks:
        yield (
            f"note     the first step has {counted(count, 'micro-batch')} for {ranks} ranks, so some ranks idle. "
            f"To use them all, set trainer.micro_batches={ranks}, which changes the bits"
        )


def _on_traffic(run: Run) -> Iterator[str]:
    """Of the first step, since a token budget gives each its own number of micro-batches."""
    topology, k = run.job.topology, run.job.arithmetic.micro_batches
    ranks, batch = topology.size, next(run.data.plan.batches(0))

    def traffic_with(count: int) -> float:
        leaves = len(run.data.layout._replace(fixed=count).cut(batch, run.splits["train"].lengths))
        return round(traffic(leaves, ranks, math.gcd(ranks, topology.local_size)), 1)

    if traffic_with(k) < MUCH_TRAFFIC:
        return
    unit, count = "rank", ranks
    if topology.nodes > 1:
        unit, count = "node", topology.nodes
    line = f"note     with K = {k}, a {unit} sends {traffic_with(k)} times the bytes of a ring all-reduce."
    # Those that leave no rank idle, the nearest first.
    others = [each for each in (ranks * run.job.accumulation, k - k % ranks, ranks) if 0 < each <= len(batch)]
    better = min([k, *others], key=traffic_with)
    if better != k:
        line += f" With trainer.micro_batches={better}, which changes the bits, it is {traffic_with(better)} times."
    if traffic_with(better) >= MUCH_TRAFFIC and count.bit_count() > 1:
        fewer = 2 ** (count.bit_length() - 1)
        line += f" Gradients are added in pairs, so {fewer} or {2 * fewer} {unit}s suit it better than {count}."
    yield line.removesuffix(".")


def _on_partial_sums(job: Job) -> Iterator[str]:
    """Where a kept K gives a rank many micro-batches that nobody has asked for."""
    if not job.kept.micro_batches:
        return
    gradients = most_sums(job.arithmetic.micro_batches, job.topology.size)
    if gradients >= MANY_GRADIENTS:
        yield (
            f"note     with its K of {job.arithmetic.micro_batches}, a rank holds up to {gradients} gradients at once. "
            "A lower trainer.micro_batches needs fewer, for larger micro-batches, and changes the bits"
        )


def _on_threads(job: Job) -> Iterator[str]:
    threads, share = job.arithmetic.threads, cores.cores_per_rank(job.topology)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    leaves_cores = threads < share and job.kept.threads and not (asked or job.config.trainer.threads)
    if threads > share or (leaves_cores and job.device.type == "cpu"):
        yield (
            f"note     each rank has {counted(threads, 'thread')} for its {counted(share, 'core')}. "
            f"trainer.threads={share} may be faster, and changes the bits"
        )
    if asked not in ("", str(threads)):
        yield f"note     threads change the bits, so trainer.threads={threads} overrides OMP_NUM_THREADS={asked}"
