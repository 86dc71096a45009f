"""From a task's splits to the data module."""

import math
from pathlib import Path

from samestep.data.cut import Layout
from samestep.data.digests import digest
from samestep.data.module import Data
from samestep.data.samples import Samples, Subset, hold_out, spread
from samestep.data.storage import is_url
from samestep.data.timeline import count
from samestep.engine.metrics import passes
from samestep.engine.norms import has_batch_norm
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.run import hardware
from samestep.run.rank import Job
from samestep.settings import Settings


def accumulation(config: Settings, ranks: int) -> int:
    if config.data.micro_batch_size:
        return math.ceil(config.data.global_batch_size / (ranks * config.data.micro_batch_size))
    return config.trainer.accumulate_grad_batches


def micro_batch_size(job: Job) -> float:
    return job.config.data.global_batch_size / (job.place.size * accumulation(job.config, job.place.size))


def with_eval_batch_size(job: Job) -> Job:
    """Settled here, it is saved with the config, and `eval` then needs no more memory than training did."""
    size = job.config.data.eval_batch_size or max(1, round(micro_batch_size(job)))
    return job._replace(config=job.config.replace({"data.eval_batch_size": size}))


def read_splits(task: Task) -> tuple[dict[str, Samples], str]:
    """The splits, and the fingerprint of the training split before any hold-out."""
    data = task.config.data
    if data.root and not is_url(data.root) and not Path(data.root).exists():
        raise UserError(f"data.root={data.root} does not exist on this node. Mount or copy it there.")
    if not (whole := task.read("train")):
        raise UserError(f"data.root={data.root} has no training split. It needs train/<class>/ folders, or train.csv.")
    train, val = (whole, val) if (val := task.read("val")) else hold_out(whole, data.val_fraction, data.split_seed)
    splits = {"train": train, "val": limited(val, task.config, "val")}
    if task.config.trainer.get("limit_test_batches", 1.0) and (test := task.read("test")):
        splits["test"] = limited(test, task.config, "test")
    return splits, fingerprint(task, whole)


def fingerprint(task: Task, samples: Samples) -> str:
    return f"{len(samples)} samples with digest {digest(samples.fingerprint(), task.card.get('labels'))[:12]}"


def limited(samples: Samples, config: Settings, split: str) -> Samples:
    """Lightning's limit_val_batches counts per rank. Here it picks samples, the same at any rank count."""
    limit = config.trainer.get(f"limit_{split}_batches", 1.0)
    size = count(limit, len(samples)) * (config.data.eval_batch_size if isinstance(limit, int) else 1)
    return samples if size >= len(samples) else Subset(samples, spread(len(samples), max(size, 1)))


def build_data(job: Job, task: Task, splits: dict[str, Samples]) -> Data:
    ranks = job.place.size
    layout = Layout(ranks, accumulation(job.config, ranks), smallest=2 if has_batch_norm(task.model) else 1)
    data = Data(job.config, splits, layout, hardware.workers(job.config, job.place, job.device))
    data.passes = lambda samples: passes(task.metrics(), samples)
    return data


def describe_splits(splits: dict[str, Samples]) -> str:
    return ", ".join(f"{len(samples):,} {split}" for split, samples in splits.items())
