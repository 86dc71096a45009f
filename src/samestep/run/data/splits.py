"""Reading a task's splits for a run, and what the console says of them."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samestep.batching.loader import eval_batch_size
from samestep.batching.settings import BatchSettings
from samestep.batching.timeline import count
from samestep.config import project
from samestep.data.account import NoLabels
from samestep.data.extras import account_of, loader_settings_of
from samestep.data.identity import NO_KEYS, Keys, Seen, Source, union
from samestep.data.samples import Samples, Subset, as_samples, spread
from samestep.data.settings import SourceSettings, named_sets
from samestep.data.sources import check_parts, describe_source, describe_unused
from samestep.data.splits import DataRoot, find_tables
from samestep.data.splits.file_names import NAMES, is_plain
from samestep.data.splits.hub_configs import describe_config
from samestep.data.splits.sets import is_further, sets_of, stage_of
from samestep.data.storage import filesystem
from samestep.data.tables import Table
from samestep.data.tables.columns import MissingColumn, matching
from samestep.data.text.samples import unknown_tokens
from samestep.engine.protocols import read_and_inspect
from samestep.engine.settings import TaskConfig
from samestep.engine.task import Task
from samestep.errors import UserError, first_few
from samestep.run.data.further_sets import read_further_sets
from samestep.run.data.held_out import (
    OPAQUE,
    PLAIN,
    Doubt,
    HeldOut,
    TrainingSplit,
    check_groups_apart,
    find_trained,
    hold_out,
    nothing_to_score,
    own_split_keys,
    root_digest,
    unused_fraction,
)


class OtherShape(NoLabels):
    """A test table that the run's keys cannot read, for `predict` either."""


@filesystem.remembering()
def read_split(task: Task, split: str, remarks: list[str] | None = None) -> Samples | None:
    """A table that is not the split after all is named in `remarks`."""
    data = task.config.data
    try:
        samples = as_samples(read_and_inspect(task, split))
    except UserError as error:
        paths = _tables_to_blame(error, data, split)
        if not paths:
            raise
        if split == "test" and isinstance(error, MissingColumn) and _lacks_labels(data):
            raise OtherShape(paths[0], f"{paths[0]} lacks the training table's columns.") from error
        if not _is_something_else(data, split, paths[0]):
            raise UserError(f"{error} If that is no {split} split, set 'data.{split}_files=[]'.") from error
        if remarks is not None:
            remarks.append(f"warning: what looks like a {split} split is not used, because {error}")
        return None
    if samples:
        check_parts(samples, split, data)
    return samples


def _tables_to_blame(error: UserError, data: SourceSettings, split: str) -> list[str]:
    """The tables that were taken for the split by their names alone, if the fault may be that they are none."""
    if split == "train" or not data.root or data[f"{split}_files"] is not None or filesystem.is_fault(error):
        return []
    if split == "test" and isinstance(error, NoLabels):
        return []
    with filesystem.unless_unfit():
        return find_tables(data.root, split, data)
    return []


def _lacks_labels(data: SourceSettings) -> bool:
    """As GLUE's test.tsv does. Without a header, only the number of columns can tell."""
    ours, theirs = _headings(data, "train"), _headings(data, "test")
    if data.header:
        return not matching(data.label_column, theirs)
    return len(theirs) < len(ours)


def _is_something_else(data: SourceSettings, split: str, path: str) -> bool:
    """Beside a plain train.csv, test_data.csv or test/results.json may be anything, unless two columns agree."""
    root = DataRoot(str(data.root), data)
    train = root.tables("train")
    if not train or not is_plain(train[0], root.path) or is_plain(path, root.path) or root.chosen(split):
        return False
    ours, theirs = ({name.casefold() for name in _headings(data, each)} for each in ("train", split))
    return len(ours & theirs) < min(len(ours), 2) or not ours


def _headings(data: SourceSettings, split: str) -> list[str]:
    with filesystem.unless_unfit():
        table = Table.find(data, split)
        return table.headings() if table else []
    return []


class Scored(NamedTuple):
    """The samples of a split that are scored."""

    samples: Samples
    overlap: np.ndarray  # whether each is in train too

    def without(self, trained: np.ndarray, split: str, remarks: list[str]) -> "Scored":
        if not trained.any():
            return self
        remarks.append(
            f"warning: {trained.sum():,} of {len(trained):,} {split} samples are not scored, because the weights were, "
            "or may have been, trained on them."
        )
        return self._at(np.flatnonzero(~trained))

    def limited(self, limit: float, data: BatchSettings) -> "Scored":
        """Lightning's limit_val_batches counts per rank. Here it picks samples, the same at any rank count."""
        size = count(limit, len(self.samples))
        if isinstance(limit, int):
            size *= eval_batch_size(self.samples, data)
        if size >= len(self.samples):
            return self
        return self._at(spread(len(self.samples), max(size, 1)))

    def _at(self, indices: np.ndarray) -> "Scored":
        return Scored(Subset(self.samples, indices), self.overlap[indices])


class Splits(dict[str, Samples]):
    """The samples that a run uses, and what was found out in choosing them."""

    def __init__(self) -> None:
        super().__init__()
        self.unlabelled: NoLabels | None = None  # why the test split is not among them
        self.remarks: list[str] = []
        self.held_out: HeldOut | None = None  # if the validation samples are from the training split
        self.passed_over: tuple[str, ...] = ()  # the files of a validation split whose place a fold takes
        self.contents: dict[str, str | None] = {}  # each split's Keys.content
        self.overlap: dict[str, np.ndarray] = {}  # for each scored set, whether each sample is in train too
        self.seen = Seen()  # by the weights, once they have been trained on these splits
        self.doubt: Doubt | None = None  # why the hold-out may have samples that the first weights were trained on


@filesystem.remembering()
def read_splits(task: Task, seen: Seen | None = None) -> tuple[Splits, str]:
    """The splits, and the fingerprint of the training split before any hold-out. `seen` is of the first weights."""
    seen = seen or Seen()
    config = task.config
    splits = Splits()
    own = _read_all(task, splits)
    train = TrainingSplit(task, own["train"], seen)
    splits.contents["train"] = train.keys.content
    splits.remarks += check_groups_apart(own, config, refuse=not train.ignores_copies)
    held = np.zeros(len(train.samples), bool)
    if "val" not in own and not loader_settings_of(train.samples):
        held_out = hold_out(train)
        if config.trainer.limit_val_batches:
            splits.doubt = train.doubt()
        if config.trainer.limit_val_batches or held_out.held.any():
            held = held_out.held
            splits.held_out = held_out
            splits.remarks += held_out.remarks
            own["train"], own["val"] = held_out.both_sides(train.samples)
    splits.remarks += unused_fraction(config, splits.held_out)
    splits["train"] = own["train"]

    training = train.keys.key_set(~held)
    splits.seen = _seen_after(train, training, splits.held_out)
    for split in [*sorted(sets_of(own, "val"), key=is_further), *sets_of(own, "test")]:
        if split == "val" and splits.held_out:
            keys = train.keys.part(held)
            trained = train.trained[held]
        else:
            keys = own_split_keys(config, split, own[split])
            trained = find_trained(split, keys, seen, splits.remarks)
            if splits.seen.opaque and not keys.among(training).any():
                splits.remarks.append(f"note     {split} is not searched for training samples: {OPAQUE}")
        # A run that began with trained samples in a split goes on with them, as it does with the user's own overlap.
        overlap = keys.among(training) | (trained & train.ignores_copies)
        _add_scored(splits, split, Scored(own[split], overlap), keys, trained & ~overlap, config)
    return splits, train.fingerprint


def _read_all(task: Task, splits: Splits) -> dict[str, Samples]:
    """The splits that the data brings, as far as the run uses them."""
    data = task.config.data
    if data.root and not filesystem.is_url(data.root) and not Path(data.root).exists():
        raise UserError(f"data.root={data.root} does not exist on this node. Mount or copy it there.")
    train = read_split(task, "train")
    if not train:
        names = list(filesystem.children(data.root) or {}) if data.root else []
        raise UserError(
            f"data.root={data.root} has no training split. It needs train/<class>/ folders, a table such as "
            f"train.csv, or data.train_files. It holds: {first_few(names, 8) or 'nothing'}"
        )
    own = {"train": train}
    val = read_split(task, "val", splits.remarks)
    if val and data.folds:
        if account := account_of(val):
            splits.passed_over = tuple(account.files)
        splits.remarks.append(
            f"warning: the data's own validation split of {len(val):,} samples is not used, because a fold of train "
            "takes its place. To cross-validate over both, join them, as with data.train_files=[...] data.val_files=[]."
        )
    elif val:
        own["val"] = val
    if task.config.trainer.limit_val_batches:
        own |= read_further_sets(task, "val")
    elif named_sets(data):
        splits.remarks.append("warning: data.val_sets is not scored, because of trainer.limit_val_batches=0.")
    try:
        if task.config.trainer.limit_test_batches and (test := read_split(task, "test", splits.remarks)):
            own |= {"test": test} | read_further_sets(task, "test")
    except NoLabels as error:
        splits.unlabelled = error
    return own


def _seen_after(train: TrainingSplit, training: np.ndarray, held_out: HeldOut | None) -> Seen:
    """By the weights, once they have been trained on the key set `training`."""
    keys = train.keys
    seen = Seen(
        trained=union(train.seen.trained, training),
        data=train.fingerprint,
        root=root_digest(train.config),
        by_content=keys.by_content,
        opaque=keys.source in (Source.TRANSFORMS, Source.POSITION),
        sizes={"train": len(keys.key_set())},
        ignores_copies=train.ignores_copies,
    )
    if not held_out:
        return seen
    division = held_out.division._asdict()
    held_before = train.seen.held if division == train.seen.division else NO_KEYS
    held = union(held_before, keys.key_set(held_out.held))
    return seen._replace(held=held, division=division, ignores_copies=held_out.ignores_copies)


def _add_scored(
    splits: Splits, split: str, scored: Scored, keys: Keys, trained: np.ndarray, config: TaskConfig
) -> None:
    """A split keeps its overlap with train. What only earlier runs were `trained` on is left out."""
    splits.contents[split] = keys.content
    splits.seen = splits.seen.with_scored(split, keys, trained, scored.overlap)
    key = f"limit_{stage_of(split)}_batches"
    limit = config.trainer[key]
    if limit and trained.all():
        raise nothing_to_score(split, f"Replace that split, or leave it out with trainer.{key}=0.")
    if limit:
        scored = scored.without(trained, split, splits.remarks)
    splits[split], splits.overlap[split] = scored.limited(limit, config.data)


def overlap_warning(split: str, samples: Samples, overlap: np.ndarray) -> Iterator[str]:
    if overlap.any():
        rest = "" if overlap.all() else " The result also has them without those, as *_without_overlap."
        yield (
            f"warning: {overlap.sum():,} of {len(samples):,} {split} samples are also in train, which flatters the "
            f"scores. One is sample {samples.name(int(overlap.argmax()))}.{rest}"
        )


@filesystem.remembering()
def describe_data(task: Task, splits: Splits) -> list[str]:
    """All that the console says of the data before training."""
    config = task.config
    lines = [
        *_describe_sources(config, splits),
        *splits.remarks,
        *_describe_unlabelled(config, splits.unlabelled),
        *_describe_unread(config, splits),
        *task.describe_data(splits),
        *unknown_tokens(splits, config.model.name),
        *dict.fromkeys(f"note     {note}" for samples in splits.values() for note in samples.notes()),
    ]
    for split, overlap in splits.overlap.items():
        lines += overlap_warning(split, splits[split], overlap)
    return lines


def _describe_sources(config: TaskConfig, splits: Splits) -> Iterator[str]:
    for split, samples in splits.items():
        if split == "val" and splits.held_out:
            if account_of(samples) or splits.held_out.words:
                yield f"val      {splits.held_out.words or PLAIN}"
        elif split == "train" and config.data.group_column is not None:
            yield from describe_source(split, samples, config.data.root, also_used=[config.data.group_column])
        else:
            yield from describe_source(split, samples, config.data.root)


def _describe_unlabelled(config: TaskConfig, test: NoLabels | None) -> Iterator[str]:
    if isinstance(test, OtherShape):
        yield f"note     test is not scored, because {test}"
    elif test:
        run = config.get("run_dir") or "RUN_DIR"
        keys = shlex.join([f"ckpt_path={run}", f"input={test.path}", "output=predictions.csv"])
        yield f"test     has no labels, so it is not scored. To predict it: {project.command} predict {keys}"


def _describe_unread(config: TaskConfig, splits: Splits) -> Iterator[str]:
    """What no split was made from. That is known only if every split has an account."""
    data = config.data
    accounts = [account for samples in splits.values() if (account := account_of(samples))]
    if data.root and len(accounts) == len(splits):
        named = list(splits.passed_over)
        if splits.unlabelled:
            named.append(splits.unlabelled.path)
        yield from describe_unused(accounts, data.root, named)
        with filesystem.unless_unfit():  # A task of the user's may not have asked for the README.
            root = DataRoot(data.root, data)
            yield from describe_config(root.path, root.config, [split for split in NAMES if not root.is_given(split)])
    for split in NAMES:
        if data[f"{split}_files"] and not accounts:
            yield f"warning: data.{split}_files has no effect, unless the task reads it with Table.find."


def describe_root(task: Task, splits: dict[str, Samples]) -> str:
    config = task.config
    if loader_settings_of(splits["train"]):
        source = config.data._target_ or config.model._target_
    else:
        source = config.data.root or "built-in data"
    return f"data     {source}: {describe_splits(splits)}"


def describe_splits(splits: dict[str, Samples]) -> str:
    return ", ".join(f"{len(samples):,} {split}" for split, samples in splits.items())
