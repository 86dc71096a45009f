"""The samples that a run would begin with, loaded as training loads them, but with no model and in one process."""

import contextlib
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep.batching.cut import Part
from samestep.batching.loader import Steps, plan_for
from samestep.batching.timeline import Timeline
from samestep.config.schema import Config
from samestep.data.extras import pieces_of
from samestep.data.samples import Samples, spread
from samestep.distributed import hardware
from samestep.distributed.topology import Topology, asked_devices, find_topology
from samestep.errors import UserError
from samestep.run.job import Job, resolve_arithmetic
from samestep.run.launch.trial_runs import say_that_auto_is_not_tried


class Loaded(NamedTuple):
    """A micro-batch."""

    step: int | None  # from 0, or None if it is not from the plan
    number: int  # its place in the cut
    indices: list[int]  # in the split, without those that were skipped
    batch: Any


class Row(NamedTuple):
    """One sample of a micro-batch."""

    loaded: Loaded
    position: int

    @property
    def sample(self) -> int:
        return self.loaded.indices[self.position]


def planned_job(config: Config) -> Job:
    """The job that `train` would start, for the sizes of its batches. It has no directory, and cannot be run."""
    topology, trainer, gpus = find_topology(), config.trainer, 0
    with contextlib.suppress(UserError):  # The GPUs may be those of another machine.
        gpus = hardware.gpus(trainer)
    if not topology.launcher:
        each = asked_devices(trainer) or gpus
        nodes = 1 if trainer.num_nodes == "auto" else trainer.num_nodes
        topology = Topology(local_size=each or 1, size=nodes * (each or 1))
    absent: Any = None
    say_that_auto_is_not_tried(config)
    device = torch.device("cuda" if gpus else "cpu")
    arithmetic = resolve_arithmetic(config, topology, device)
    return Job(config, topology, device, arithmetic, absent, absent, absent).with_eval_batch_size()


def training_rows(job: Job, train: Samples, count: int) -> list[Row]:
    """Up to `count` samples of the first epoch, in the order of the steps."""
    config = job.config
    plan = plan_for(train, config.data, config.sampler, config.seed)
    timeline = Timeline.of(config.trainer, len(plan))
    batches = islice(plan.batches(0), max(min(timeline.steps_per_epoch, timeline.total), 1))
    steps = (_rows_of_step(job, train, step, batch) for step, batch in enumerate(batches))
    if not config.sampler.pool or train.lengths is None:
        return list(islice(chain.from_iterable(steps), count))
    # A bucketed batch holds samples of one length, which would tell little of the rest. So the steps take turns.
    turns = chain.from_iterable(zip_longest(*islice(steps, count)))
    return sorted(islice(filter(None, turns), count), key=lambda row: row.loaded.step or 0)


def evaluation_rows(samples: Samples, count: int) -> list[Row]:
    """Evenly spaced, because a split is often sorted by class."""
    return plain_rows(samples, spread(len(samples), count))


def plain_rows(samples: Samples, indices: np.ndarray) -> list[Row]:
    """These samples as one micro-batch, without augmentation."""
    return _load(samples, 0, None, Part(0, indices))


def _rows_of_step(job: Job, train: Samples, step: int, batch: np.ndarray) -> Iterator[Row]:
    for number, indices in enumerate(job.layout().cut(batch, train.lengths)):
        yield from _load(train, job.config.seed, step, Part(number, indices))


def _load(samples: Samples, seed: int, step: int | None, part: Part) -> list[Row]:
    micro = Steps(samples, seed).micro_batch(part, epoch=None if step is None else 0)
    if not micro.real:  # Every sample was skipped.
        return []
    loaded = Loaded(step, part.number, micro.samples.tolist(), micro.batch)
    positions = list(range(len(loaded.indices)))
    if pieces_of(samples):  # A sample's row is that of its first piece.
        positions = sorted({loaded.indices.index(sample) for sample in loaded.indices})
    return [Row(loaded, position) for position in positions]
