"""From a task's splits to the data module."""

import contextlib
import math
import posixpath
import shlex
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from samestep import redact
from samestep.batching.loader import DataModule, eval_batch_size
from samestep.batching.settings import BatchSettings
from samestep.batching.timeline import count
from samestep.config import project
from samestep.config.folds import division_of
from samestep.data.account import NoLabels
from samestep.data.digests import digest
from samestep.data.file_names import NAMES, SPLIT_OF, starts_with_split
from samestep.data.identity import Keys, keys_by_position, keys_of, union
from samestep.data.plain_splits import plain_table
from samestep.data.samples import DatasetSamples, Samples, as_samples, spread
from samestep.data.seen import NO_KEYS, Seen
from samestep.data.settings import SourceSettings
from samestep.data.sources import check_parts, describe_sources, describe_unused
from samestep.data.splits import find_tables
from samestep.data.storage import filesystem
from samestep.data.storage.filesystem import is_url
from samestep.data.subsets import Subset, origin
from samestep.data.tables import Table
from samestep.distributed import cores
from samestep.engine.batch_norm import has_batch_norm
from samestep.engine.evaluation import passes
from samestep.engine.settings import TaskConfig
from samestep.engine.task import Task, output_names
from samestep.errors import UserError
from samestep.run.held_out import (
    HeldOut,
    check_division,
    check_groups_apart,
    divide,
    nothing_to_score,
    passed_over_warning,
    unused_fraction,
)
from samestep.run.job import Job


class Splits(dict[str, Samples]):
    """The samples that a run uses, and what was found out in choosing them."""

    def __init__(self) -> None:
        super().__init__()
        self.unlabelled: NoLabels | None = None  # why the test split is not among them
        self.remarks: list[str] = []
        self.held_out: HeldOut | None = None  # if the validation samples are from the training split
        self.passed_over: tuple[str, ...] = ()  # the files of a validation split whose place a fold takes
        self.contents: dict[str, str] = {}  # for the splits that are known by content, a digest of all their samples
        self.overlap: dict[str, np.ndarray] = {}  # for val and test, whether each sample is in train too
        self.seen = Seen()  # by the weights, once they have been trained on these splits
        self.may_hold_trained = False  # The hold-out may have samples that the first weights were trained on.


@filesystem.remembering()
def read_splits(task: Task, seen: Seen | None = None) -> tuple[Splits, str]:
    """The splits, and the fingerprint of the training split before any hold-out. `seen` is of the first weights."""
    seen, config, splits = seen or Seen(), task.config, Splits()
    own = _read_all(task, splits)
    whole, found = own["train"], fingerprint(task, own["train"])
    keys = training_keys(task, whole, seen, found)
    as_before = seen.ignores_copies and found == seen.data
    splits.remarks += check_groups_apart(own, config, refuse=not as_before)
    splits["train"], held = whole, np.zeros(len(whole), bool)
    if "val" not in own and not task.brings_loaders:
        splits.held_out = divide(whole, keys, config, seen, as_before)
        splits.may_hold_trained = not can_tell(seen, keys, found)
        splits.remarks += splits.held_out.remarks
        held = splits.held_out.held
        if not held.any():
            what = "the hold-out" if splits.held_out.groups is None else "the hold-out, or on another of its group"
            raise nothing_to_score(what, "Add a validation split, or start from other weights.")
        if held.all():
            raise UserError("every sample was held out before, so none is left to train on. Add some.")
        splits["train"], own["val"] = Subset(whole, np.flatnonzero(~held)), Subset(whole, np.flatnonzero(held))
    splits.remarks += unused_fraction(config, splits.held_out)
    _note_content(splits, "train", whole, keys)

    training, overlap = keys.key_set(~held), NO_KEYS
    for split in [name for name in ("val", "test") if name in own]:
        if split == "val" and splits.held_out:
            its_keys = Keys(keys.values[held], keys.by_content)
        else:
            its_keys = keys_of(own[split], f"{split} in {config.data.root}")
        in_train = its_keys.among(training)
        overlap = union(overlap, its_keys.key_set(in_train))
        _add_scored(splits, split, own[split], in_train, its_keys.among(seen.trained) & ~in_train, config)
        _note_content(splits, split, own[split], its_keys)

    division = splits.held_out and splits.held_out.division._asdict()
    splits.seen = Seen(
        trained=union(seen.trained, training),
        held=union(seen.held if division == seen.division else NO_KEYS, keys.key_set(held)),
        overlap=overlap,
        division=division,
        data=found,
        root=root_digest(config),
        by_content=keys.by_content,
        ignores_copies=splits.held_out.ignores_copies if splits.held_out else as_before,
    )
    return splits, found


def _read_all(task: Task, splits: Splits) -> dict[str, Samples]:
    """The splits that the data brings, as far as the run uses them."""
    data = task.config.data
    if data.root and not is_url(data.root) and not Path(data.root).exists():
        raise UserError(f"data.root={data.root} does not exist on this node. Mount or copy it there.")
    whole = read_optional(task, "train")
    if not whole:
        raise UserError(
            f"data.root={data.root} has no training split. It needs train/<class>/ folders, a table such as "
            "train.csv, or data.train_files."
        )
    own = {"train": whole, "val": read_optional(task, "val", splits)}
    check_division(task)
    val = own["val"]
    if val and division_of(task.config).folds:
        account = val.account()
        splits.passed_over = tuple(account.files) if account else ()
        splits.remarks.append(passed_over_warning(val))
        del own["val"]
    try:
        if task.config.trainer.limit_test_batches:
            own["test"] = read_optional(task, "test", splits)
    except NoLabels as error:
        splits.unlabelled = error
    return {split: samples for split, samples in own.items() if samples}


def training_keys(task: Task, whole: Samples, seen: Seen, found: str) -> Keys:
    """`found` is the fingerprint of `whole`. Data that the weights know gets the kind of keys that it had then."""
    name = f"train in {task.config.data.root}"
    if found != seen.data or not len(seen.trained):
        return keys_of(whole, name)
    return keys_of(whole, f"all of {name}", patience=math.inf) if seen.by_content else keys_by_position(whole)


def can_tell(seen: Seen, keys: Keys, found: str) -> bool:
    """Whether the samples that the weights were trained on can be found in the data with these keys and fingerprint."""
    if seen.by_content and not len(seen.trained):
        return True
    return found == seen.data or (seen.by_content and keys.by_content)


def check_known(config: TaskConfig, seen: Seen, resumed: bool = False) -> str:
    """Where `can_tell` is false. Refuses what is the earlier run's own data, changed, and warns of any other."""
    cause = "which samples the weights were trained on cannot be told, because"
    if not len(seen.trained):
        cause += " their checkpoint has no record of them, and their data is not there as it was"
    else:
        cause += " the data is other than theirs, and cannot be compared without sample_hashes()"
    if resumed or (config.data.root and root_digest(config) == seen.root):
        raise UserError(
            f"{cause}. Some could be scored. Restore the data, or add a validation split of samples that are new."
        )
    return f"warning: {cause}. The scores hold only if none of those samples is in this data."


def root_digest(config: TaskConfig) -> str:
    root = config.data.root
    return digest(str(Path(root).resolve()) if root and not is_url(root) else redact.comparable(root))


def _add_scored(
    splits: Splits, split: str, samples: Samples, in_train: np.ndarray, trained: np.ndarray, config: TaskConfig
) -> None:
    """A split keeps what the user has also put in train. What only earlier runs were `trained` on is left out."""
    if trained.all():
        raise nothing_to_score(split, f"Replace that split, or leave it out with 'data.{split}_files=[]'.")
    if trained.any():
        splits.remarks.append(left_out_warning(split, trained))
        samples, in_train = Subset(samples, np.flatnonzero(~trained)), in_train[~trained]
    part = splits[split] = limited(samples, config.trainer[f"limit_{split}_batches"], config.data)
    splits.overlap[split] = in_train[spread(len(samples), len(part))]


def left_out_warning(split: str, trained: np.ndarray) -> str:
    return (
        f"warning: {trained.sum():,} of {len(trained):,} {split} samples are not scored, because the weights were "
        "trained on them."
    )


def overlap_warning(split: str, samples: Samples, overlap: np.ndarray) -> Iterator[str]:
    if overlap.any():
        rest = "" if overlap.all() else " The result also has them without those, as *_without_overlap."
        yield (
            f"warning: {overlap.sum():,} of {len(samples):,} {split} samples are also in train, which flatters the "
            f"scores. One is sample {samples.name(int(overlap.argmax()))}.{rest}"
        )


def _note_content(splits: Splits, split: str, samples: Samples, keys: Keys) -> None:
    """A data set with a `fingerprint` of its own, and no hashes, has said itself what counts as a change."""
    whole = origin(samples)
    source = whole.dataset if isinstance(whole, DatasetSamples) else whole
    has_own = getattr(type(source), "fingerprint", Samples.fingerprint) is not Samples.fingerprint
    if keys.by_content and not (has_own and type(whole).sample_hashes is Samples.sample_hashes):
        splits.contents[split] = digest(keys.values)[:12]


def read_optional(task: Task, split: str, splits: Splits | None = None) -> Samples | None:
    """Beside train.csv, a file such as test_data.csv may be anything. Without train's columns, it is not that split."""
    data = task.config.data
    try:
        samples = as_samples(task.read(split))
    except UserError as error:
        root = data.root if split != "train" and data[f"{split}_files"] is None else None
        if not root or (isinstance(error, NoLabels) and split == "test") or not _is_only_likely(root, split):
            raise
        if _has_the_training_columns(data, split):
            raise UserError(f"{error} If that is no {split} split, set 'data.{split}_files=[]'.") from error
        if splits is not None:
            splits.remarks.append(f"warning: what looks like a {split} split is not used, because {error}")
        return None
    if samples:
        check_parts(samples, split, data)
    return samples


def _is_only_likely(root: str, split: str) -> bool:
    """Whether the training table has a plain name, and this split's tables lie in a folder or have more to theirs."""
    train = plain_table(root, "train")
    if not train or not starts_with_split(posixpath.basename(train)):
        return False
    with contextlib.suppress(UserError):  # There are several.
        names = [posixpath.relpath(path, root) for path in find_tables(root, split)]
        return bool(names) and ("/" in names[0] or not starts_with_split(names[0]))
    return not any(SPLIT_OF.get(name.lower().partition(".")[0]) == split for name in filesystem.children(root) or {})


def _has_the_training_columns(data: SourceSettings, split: str) -> bool:
    """Two of them are enough, since either table may have columns that nothing reads."""
    with contextlib.suppress(UserError):
        tables = [Table.find(data, name) for name in ("train", split)]
        ours, theirs = ({name.casefold() for name in table.headings()} if table else set() for table in tables)
        return len(ours & theirs) >= min(len(ours), 2)
    return False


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


def describe_data(task: Task, splits: Splits) -> list[str]:
    """All that the console says of the data before training."""
    root, unlabelled, held_out = task.config.data.root, splits.unlabelled, splits.held_out
    words = held_out.words if held_out else ""
    lines = [*describe_sources(splits, root, words, division_of(task.config).group_column), *splits.remarks]
    if unlabelled:
        run = task.config.get("run_dir") or "RUN_DIR"
        keys = shlex.join([f"ckpt_path={run}", f"input={unlabelled.path}", "output=predictions.csv"])
        lines.append(f"test     has no labels, so it is not scored. To predict it: {project.command} predict {keys}")
    accounts = [samples.account() for samples in splits.values()]
    named = [*splits.passed_over, *([unlabelled.path] if unlabelled else [])]
    lines += describe_unused(accounts, root, named)
    for split in NAMES:
        if task.config.data[f"{split}_files"] and not any(accounts):
            lines.append(f"warning: data.{split}_files has no effect, unless the task reads it with Table.find.")
    lines += task.describe_data(splits)
    lines += dict.fromkeys(f"note     {note}" for samples in splits.values() for note in samples.notes())
    for split, overlap in splits.overlap.items():
        lines += overlap_warning(split, splits[split], overlap)
    return lines


def describe_root(task: Task, splits: dict[str, Samples]) -> str:
    config = task.config
    source = config.data._target_ or config.model._target_ if task.brings_loaders else config.data.root or "embedded"
    return f"data     {source}: {describe_splits(splits)}"


def describe_splits(splits: dict[str, Samples]) -> str:
    return ", ".join(f"{len(samples):,} {split}" for split, samples in splits.items())
