"""Scoring a split again without the samples that are also in train."""

from collections.abc import Sequence

import numpy as np
from lightning import Callback

from samestep.batching.loader import DataModule
from samestep.callbacks.signals import Signals
from samestep.data.samples import Samples
from samestep.data.subsets import Subset
from samestep.engine.task import Task
from samestep.run.job import Job
from samestep.run.trainer import build_trainer, loading_of
from samestep.scores.names import numbers

SUFFIX = "_without_overlap"


def without_overlap(splits: dict[str, Samples], overlap: dict[str, np.ndarray]) -> dict[str, Samples]:
    """The rest of each split that has some of its samples in train, and not all."""
    partly = [split for split, shared in overlap.items() if shared.any() and not shared.all()]
    return {split: Subset(splits[split], np.flatnonzero(~overlap[split])) for split in partly}


def score_again(job: Job, task: Task, split: str, samples: Samples, callbacks: Sequence[Callback]) -> dict[str, float]:
    """On every rank at once. The task's own scores stay as they are."""
    scores, latest = task.scores, task.logged_values.latest
    data = DataModule({split: samples}, loading_of(job, task))
    trainer = build_trainer(job, [*callbacks, Signals(job.stop, None)])
    (trainer.test if split == "test" else trainer.validate)(task, data, verbose=False)
    found = {f"{name}{SUFFIX}": value for name, value in numbers(task.scores).items()}
    task.scores, task.logged_values.latest = scores, latest
    return found
