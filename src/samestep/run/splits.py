"""From a task's splits to the data module."""

from pathlib import Path

from samestep.batching.cut import Layout
from samestep.batching.loader import DataModule, eval_batch_size
from samestep.batching.settings import BatchSettings
from samestep.batching.timeline import count
from samestep.data.digests import digest
from samestep.data.samples import Samples, as_samples, spread
from samestep.data.storage.filesystem import is_url
from samestep.data.subsets import Subset, hold_out
from samestep.distributed import cores
from samestep.engine.batch_norm import has_batch_norm
from samestep.engine.evaluation import passes
from samestep.engine.settings import has_fixed_order
from samestep.engine.task import Task, output_names
from samestep.errors import UserError
from samestep.run.job import Job


def read_splits(task: Task) -> tuple[dict[str, Samples], str]:
    """The splits, and the fingerprint of the training split before any hold-out."""
    data, trainer = task.config.data, task.config.trainer
    if data.root and not is_url(data.root) and not Path(data.root).exists():
        raise UserError(f"data.root={data.root} does not exist on this node. Mount or copy it there.")
    whole = as_samples(task.read("train"))
    if not whole:
        raise UserError(f"data.root={data.root} has no training split. It needs train/<class>/ folders, or train.csv.")
    train, val = whole, as_samples(task.read("val"))
    if not val and not task.brings_loaders:
        train, val = hold_out(whole, data.val_fraction, data.split_seed)
    splits = {"train": train}
    if val:
        splits["val"] = limited(val, trainer.limit_val_batches, data)
    test = as_samples(task.read("test")) if trainer.limit_test_batches else None
    if test:
        splits["test"] = limited(test, trainer.limit_test_batches or 0, data)
    return splits, fingerprint(task, whole)


def fingerprint(task: Task, samples: Samples) -> str:
    return f"{len(samples)} samples with digest {digest(samples.fingerprint(), output_names(task.card))[:12]}"


def limited(samples: Samples, limit: float, data: BatchSettings) -> Samples:
    """Lightning's limit_val_batches counts per rank. Here it picks samples, the same at any rank count."""
    size = count(limit, len(samples))
    if isinstance(limit, int):
        size *= eval_batch_size(samples, data)
    return samples if size >= len(samples) else Subset(samples, spread(len(samples), max(size, 1)))


def build_data(job: Job, task: Task, splits: dict[str, Samples]) -> DataModule:
    fixed = job.micro_batches if has_fixed_order(job.config) else None
    layout = Layout(job.topology.size, job.accumulation, 2 if has_batch_norm(task.model) else 1, fixed)
    workers = cores.workers(job.config.data.num_workers, job.topology, job.device)
    return DataModule(
        splits, job.config.data, job.config.seed, layout, workers, lambda size: passes(task.metrics(), size)
    )


def describe_splits(splits: dict[str, Samples]) -> str:
    return ", ".join(f"{len(samples):,} {split}" for split, samples in splits.items())
