"""From a task's splits to the data module."""

import contextlib
import posixpath
import shlex
from pathlib import Path

from samestep.batching.loader import DataModule, eval_batch_size
from samestep.batching.settings import BatchSettings
from samestep.batching.timeline import count
from samestep.config import project
from samestep.config.folds import division_of
from samestep.data.account import NoLabels
from samestep.data.digests import digest
from samestep.data.file_names import NAMES, SPLIT_OF, starts_with_split
from samestep.data.overview import overview
from samestep.data.plain_splits import plain_table
from samestep.data.samples import Samples, as_samples, spread
from samestep.data.sources import describe_sources, describe_unused
from samestep.data.splits import find_tables
from samestep.data.storage import filesystem
from samestep.data.storage.filesystem import is_url
from samestep.data.subsets import Subset
from samestep.distributed import cores
from samestep.engine.batch_norm import has_batch_norm
from samestep.engine.evaluation import passes
from samestep.engine.task import Task, output_names
from samestep.errors import UserError
from samestep.run.held_out import HeldOut, check_division, divide, division_remarks, passed_over_warning
from samestep.run.job import Job


class Splits(dict[str, Samples]):
    unlabelled: NoLabels | None = None  # why the test split is not among them
    warnings: tuple[str, ...] = ()
    held_out: HeldOut | None = None  # if the validation samples are from the training split
    passed_over: tuple[str, ...] = ()  # the files of a validation split whose place a fold takes


def read_splits(task: Task) -> tuple[Splits, str]:
    """The splits, and the fingerprint of the training split before any hold-out."""
    data, trainer = task.config.data, task.config.trainer
    if data.root and not is_url(data.root) and not Path(data.root).exists():
        raise UserError(f"data.root={data.root} does not exist on this node. Mount or copy it there.")
    whole = as_samples(task.read("train"))
    if not whole:
        raise UserError(
            f"data.root={data.root} has no training split. It needs train/<class>/ folders, a table such as "
            "train.csv, or data.train_files."
        )
    splits = Splits()
    train, val = whole, read_optional(task, "val", splits)
    check_division(task)
    if val and division_of(task.config).folds:
        account = val.account()
        splits.passed_over = tuple(account.files) if account else ()
        splits.warnings += (passed_over_warning(val),)
        val = None
    if not val and not task.brings_loaders:
        splits.held_out = divide(whole, task.config)
        train, val = splits.held_out.train, splits.held_out.val
    splits.warnings += tuple(division_remarks(task.config, splits.held_out))
    splits["train"] = train
    if val:
        splits["val"] = limited(val, trainer.limit_val_batches, data)
    try:
        test = read_optional(task, "test", splits) if trainer.limit_test_batches else None
    except NoLabels as error:
        test, splits.unlabelled = None, error
    if test:
        splits["test"] = limited(test, trainer.limit_test_batches or 0, data)
    return splits, fingerprint(task, whole)


def read_optional(task: Task, split: str, splits: Splits | None = None) -> Samples | None:
    """Beside train.csv, a file such as test_data.csv may be anything. If it does not fit, it is left with a warning."""
    data = task.config.data
    try:
        return as_samples(task.read(split))
    except UserError as error:
        root = data.root if data[f"{split}_files"] is None else None
        if not root or (isinstance(error, NoLabels) and split == "test") or not _is_only_likely(root, split):
            raise
        if splits is not None:
            splits.warnings += (f"warning: what looks like a {split} split is not used, because {error}",)
        return None


def _is_only_likely(root: str, split: str) -> bool:
    """Whether the training table has a plain name, and this split's tables lie in a folder or have more to theirs."""
    train = plain_table(root, "train")
    if not train or not starts_with_split(posixpath.basename(train)):
        return False
    with contextlib.suppress(UserError):  # There are several.
        names = [posixpath.relpath(path, root) for path in find_tables(root, split)]
        return bool(names) and ("/" in names[0] or not starts_with_split(names[0]))
    return not any(SPLIT_OF.get(name.lower().partition(".")[0]) == split for name in filesystem.children(root) or {})


def fingerprint(task: Task, samples: Samples) -> str:
    return f"{len(samples)} samples with digest {digest(samples.fingerprint(), output_names(task.card))[:12]}"


def limited(samples: Samples, limit: float, data: BatchSettings) -> Samples:
    """Lightning's limit_val_batches counts per rank. Here it picks samples, the same at any rank count."""
    size = count(limit, len(samples))
    if isinstance(limit, int):
        size *= eval_batch_size(samples, data)
    return samples if size >= len(samples) else Subset(samples, spread(len(samples), max(size, 1)))


def build_data(job: Job, task: Task, splits: dict[str, Samples]) -> DataModule:
    layout = job.layout(smallest=2 if has_batch_norm(task.model) else 1)
    workers = cores.workers(job.config.data.num_workers, job.topology, job.device)
    return DataModule(
        splits, job.config.data, job.config.seed, layout, workers, lambda size: passes(task.metrics(), size)
    )


def describe_data(task: Task, splits: dict[str, Samples]) -> list[str]:
    """All that the console says of the data before training."""
    root, unlabelled = task.config.data.root, getattr(splits, "unlabelled", None)
    held_out = getattr(splits, "held_out", None)
    how = (held_out.words, division_of(task.config).group_column) if held_out else ()
    lines = [*describe_sources(splits, root, *how), *getattr(splits, "warnings", ())]
    if unlabelled:
        run = task.config.get("run_dir") or "RUN_DIR"
        keys = shlex.join([f"ckpt_path={run}", f"input={unlabelled.path}", "output=predictions.csv"])
        lines.append(f"test     has no labels, so it is not scored. To predict it: {project.command} predict {keys}")
    accounts = [samples.account() for samples in splits.values()]
    named = [*getattr(splits, "passed_over", ()), *([unlabelled.path] if unlabelled else [])]
    lines += describe_unused(accounts, root, named)
    for split in NAMES:
        if task.config.data[f"{split}_files"] and not any(accounts):
            lines.append(f"warning: data.{split}_files has no effect, unless the task reads it with Table.find.")
    return [*lines, *task.describe_data(splits), *overview(splits)]


def describe_root(task: Task, splits: dict[str, Samples]) -> str:
    config = task.config
    source = config.data._target_ or config.model._target_ if task.brings_loaders else config.data.root or "embedded"
    return f"data     {source}: {describe_splits(splits)}"


def describe_splits(splits: dict[str, Samples]) -> str:
    return ", ".join(f"{len(samples):,} {split}" for split, samples in splits.items())
