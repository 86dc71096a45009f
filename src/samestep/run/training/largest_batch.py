"""`data.micro_batch_size=auto`: trying the worst micro-batch before training, to find the largest that fits.

The trial builds a task and a model of its own, and drops them before the run's are built. Building those seeds the
random generators anew. So the trial changes no weight, no statistic and no draw.
"""

import contextlib
import copy
import gc
import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import psutil
import torch

from samestep.batching.cut import Part
from samestep.batching.loader import Steps
from samestep.batching.tree import most_sums
from samestep.collectives import gather
from samestep.config.checks import MOST_MICRO_BATCHES, check_derived_accumulation
from samestep.data.samples import Samples
from samestep.distributed.cores import return_freed_memory
from samestep.distributed.group import in_turn
from samestep.engine.deterministic import PoolingBySlices, choose_kernels
from samestep.engine.task import Task, has_plain_optimizer
from samestep.errors import UserError, is_out_of_memory
from samestep.parallel.batch_norm import has_batch_norm
from samestep.run.assembling import assemble
from samestep.run.data.splits import read_splits
from samestep.run.job import Job
from samestep.run.tasks import build_task
from samestep.run.trainer import precision_plugin

log = logging.getLogger(__name__)
SPARE = {"cpu": 0.25, "gpu": 0.05}  # the share of memory that is left free. On a CPU, loaders and saves need some.


def with_micro_batch_size(job: Job) -> Job:
    """On every rank at once. The job's config then has a number in the place of `auto`."""
    if job.config.trainer.micro_batches:  # It leaves nothing to choose.
        return job
    if job.config.data.micro_batch_size != "auto":
        check_derived_accumulation(job.config, job.topology.size)
        return job
    size, most = _try(job)
    gc.collect()
    return_freed_memory()
    if job.device.type != "cpu":
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
    if not size:
        raise UserError(
            "data.micro_batch_size=auto found that not even the smallest micro-batch fits beside the optimizer's "
            "state. Try strategy.activation_checkpointing=true, trainer.precision=bf16-mixed or smaller samples."
        )
    why = "a rank's whole share of the global batch" if size == most else "the largest that fits"
    log.info(f"note     data.micro_batch_size=auto chose {size}, {why}. A resume keeps it")
    if job.arithmetic.fixed_order and job.config.trainer.deterministic != "auto":
        log.warning(
            "warning: on other devices, data.micro_batch_size=auto may choose another size, which changes the bits. "
            f"For a command that gives the same bits on any, set data.micro_batch_size={size}."
        )
    return _with_size(job, size)


def _with_size(job: Job, size: int) -> Job:
    budget = job.config.data.micro_batch_tokens  # The default one would only cut what is now known to fit.
    chosen = {"data.micro_batch_size": size, "data.micro_batch_tokens": None if budget == "auto" else budget}
    return job.with_settings(chosen)


def _try(job: Job) -> tuple[int, int]:
    """The largest size that fits on every rank, or 0, and the largest that could be of use."""
    config = job.config.replace({"data.micro_batch_size": None, "strategy.compile": False, "data.eval_batch_size": 1})
    task = build_task(copy.deepcopy(config), None, job.topology, "downloaded for the trial")
    with in_turn(job.topology, name="read for the trial"):
        train = read_splits(task)[0]["train"]
    assemble(task, job.device).to(job.device).train()
    most = math.ceil(task.config.data.global_batch_size / job.topology.size)
    least = min(2 if has_batch_norm(task.model) else 1, most)
    # Only these sizes matter, because any other gives as many micro-batches as the next smaller of them.
    sizes = sorted({max(math.ceil(most / count), least) for count in range(1, min(most, MOST_MICRO_BATCHES) + 1)})
    gather(None)  # Every rank of the node has its model by now, and what is still free can be shared out.
    room = _room_on_cpu(job) if job.device.type == "cpu" else None

    @cache
    def fits(reserved: int, size: int) -> bool:
        return_freed_memory()
        return all(gather(_fits(job, task, train, size, reserved, room)))

    # Smaller micro-batches leave more partial sums, so the size that fits may call for a larger reserve.
    size, reserved = most, -1
    with _kernels_of_the_run(job, task):
        while size and (needed := _reserve(job, task, size)) > reserved:
            reserved = needed
            size = _largest(sizes[: sizes.index(size) + 1], partial(fits, reserved))
    return size, most


@contextlib.contextmanager
def _kernels_of_the_run(job: Job, task: Task) -> Iterator[None]:
    """Deterministic ones can need more memory. The run's model is then built as it would be without a trial."""
    before, deterministic = torch.get_deterministic_debug_mode(), job.arithmetic.deterministic_kernels
    choose_kernels(deterministic, job.device)
    if deterministic and job.device.type != "cpu":
        pooling = PoolingBySlices()
        pooling.find_layers(task)
        pooling.put_in()
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _reserve(job: Job, task: Task, size: int) -> int:
    """On every rank at once. The bytes that a step holds beside the one gradient that the trial makes."""
    gradient = sum(weight.nbytes for weight in task.parameters() if weight.requires_grad)
    states = 1 if job.config.optimizer.name == "SGD" and has_plain_optimizer(task) else 2
    arithmetic = _with_size(job, size).with_arithmetic().arithmetic
    if not arithmetic.fixed_order:
        return (states + 1) * gradient
    leaves = arithmetic.micro_batches
    if arithmetic.micro_batch_tokens:  # It may cut further.
        leaves = max(leaves, min(job.config.data.global_batch_size, MOST_MICRO_BATCHES))
    sums = max(most_sums(leaves, ranks) for ranks in range(1, job.topology.size + 1))  # A resume may have fewer.
    return (states + sums) * gradient


def _largest(sizes: list[int], fits: Callable[[int], bool]) -> int:
    """It goes up by doubling, so that no trial asks for far more memory than there is."""
    good, bad = -1, 0  # places in `sizes`
    while bad < len(sizes) and fits(sizes[bad]):
        good, bad = bad, max(bad + 1, min(bisect_left(sizes, 2 * sizes[bad]), len(sizes) - 1))
    first_bad = bisect_left(sizes, True, good + 1, bad, key=lambda size: not fits(size))
    return sizes[first_bad - 1] if first_bad else 0


def _fits(job: Job, task: Task, train: Samples, size: int, reserved: int, room: float | None) -> bool:
    """One forward and backward pass on the longest samples. `room` is the most that a CPU rank may hold."""
    longest = np.arange(min(size, len(train))) if train.lengths is None else np.argsort(train.lengths)[-size:]
    micro = Steps(train, job.config.seed).micro_batch(Part(0, longest), epoch=0)
    if room is None:
        reserved += int(SPARE["gpu"] * torch.get_device_module().get_device_properties(job.device).total_memory)
    try:
        ballast = torch.empty(reserved, dtype=torch.uint8, device=job.device)
        (micro,) = task.transfer_batch_to_device([micro], job.device, 0)
        with contextlib.nullcontext() if room is None else _within(room - ballast.nbytes):
            with precision_plugin(job.config.trainer.precision, job.device).forward_context():
                loss = task.stepper.measure(micro, size).loss
            loss.backward()
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, MemoryError) or is_out_of_memory(error)):
            raise
        return False
    finally:
        task.zero_grad()
        job.watchdog.activity.ticks += 1
    return True


def _room_on_cpu(job: Job) -> float:
    free = min([psutil.virtual_memory().available, *_free_in_cgroups()])
    return psutil.Process().memory_info().rss + free * (1 - SPARE["cpu"]) / job.topology.local_size


def _free_in_cgroups() -> Iterator[int]:
    """Under the limits of a container or a SLURM job. Cached files would be given up, and so count as free."""
    membership = Path("/proc/self/cgroup")
    own = Path("/sys/fs/cgroup", membership.read_text().rpartition("::/")[2].strip() if membership.exists() else "")
    for group in (own, *own.parents):
        with contextlib.suppress(OSError, ValueError):  # It is no group, or its limit is "max".
            used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            yield int((group / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"])


def _within(limit: float) -> contextlib.AbstractContextManager:
    """A CPU's allocator seldom fails, and the system kills the process instead. So this stops the pass in time."""
    process = psutil.Process()

    def check(tensor: torch.Tensor) -> torch.Tensor:
        if process.memory_info().rss > limit:
            raise MemoryError
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(check, check)
