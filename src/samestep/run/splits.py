"""From a task's splits to the data module."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from samestep.batching.loader import eval_batch_size
from samestep.batching.settings import BatchSettings
from samestep.batching.timeline import count
from samestep.config import project
from samestep.config.folds import division_of
from samestep.data.account import NoLabels
from samestep.data.digests import digest
from samestep.data.file_names import NAMES
from samestep.data.hub_configs import describe_config
from samestep.data.identity import Keys, Source, keys_of, union
from samestep.data.samples import Samples, spread
from samestep.data.seen import NO_KEYS, Seen
from samestep.data.sources import describe_sources, describe_unused
from samestep.data.splits import hub_config
from samestep.data.storage import filesystem
from samestep.data.storage.filesystem import is_url
from samestep.data.subsets import Subset
from samestep.engine.settings import TaskConfig
from samestep.engine.task import Task, output_names
from samestep.errors import UserError
from samestep.run.held_out import (
    HeldOut,
    both_sides,
    check_groups_apart,
    divide,
    nothing_to_score,
    passed_over_warning,
    unused_fraction,
)
from samestep.run.reading import OtherShape, read_split
from samestep.run.recognition import OPAQUE, Doubt, doubt_about, find_trained, root_digest, split_name, training_keys
from samestep.run.unknown_tokens import unknown_tokens


class Splits(dict[str, Samples]):
    """The samples that a run uses, and what was found out in choosing them."""

    def __init__(self) -> None:
        super().__init__()
        self.unlabelled: NoLabels | None = None  # why the test split is not among them
        self.remarks: list[str] = []
        self.held_out: HeldOut | None = None  # if the validation samples are from the training split
        self.passed_over: tuple[str, ...] = ()  # the files of a validation split whose place a fold takes
        self.contents: dict[str, str | None] = {}  # each split's Keys.content
        self.overlap: dict[str, np.ndarray] = {}  # for val and test, whether each sample is in train too
        self.seen = Seen()  # by the weights, once they have been trained on these splits
        self.doubt: Doubt | None = None  # why the hold-out may have samples that the first weights were trained on


@filesystem.remembering()
def read_splits(task: Task, seen: Seen | None = None) -> tuple[Splits, str]:
    """The splits, and the fingerprint of the training split before any hold-out. `seen` is of the first weights."""
    seen, config, splits = seen or Seen(), task.config, Splits()
    own = _read_all(task, splits)
    whole, found = own["train"], fingerprint(task, own["train"])
    keys = training_keys(task, whole, seen, found)
    as_before = seen.ignores_copies and found == seen.data
    splits.remarks += check_groups_apart(own, config, refuse=not as_before)
    held = np.zeros(len(whole), bool)
    if "val" not in own and not whole.loader_settings:
        held_out = divide(whole, keys, config, seen, as_before)
        if config.trainer.limit_val_batches:
            splits.doubt = doubt_about(seen, keys, found)
        if config.trainer.limit_val_batches or held_out.held.any():
            splits.held_out, held = held_out, held_out.held
            splits.remarks += held_out.remarks
            own["train"], own["val"] = both_sides(whole, held_out)
    splits.remarks += unused_fraction(config, splits.held_out)
    splits["train"], splits.contents["train"] = own["train"], keys.content

    division = splits.held_out and splits.held_out.division._asdict()
    training = keys.key_set(~held)
    splits.seen = Seen(
        trained=union(seen.trained, training),
        held=union(seen.held if division and division == seen.division else NO_KEYS, keys.key_set(held)),
        division=division,
        data=found,
        root=root_digest(config),
        by_content=keys.by_content,
        opaque=keys.source in (Source.TRANSFORMS, Source.POSITION),
        sizes={"train": len(keys.key_set())},
        ignores_copies=splits.held_out.ignores_copies if splits.held_out else as_before,
    )
    for split in [name for name in ("val", "test") if name in own]:
        if split == "val" and splits.held_out:
            its_keys = keys.part(held)
            trained = its_keys.among(seen.trained)
        else:
            its_keys = keys_of(own[split], split_name(config, split))
            trained = find_trained(split, its_keys, seen, splits.remarks)
            if splits.seen.opaque and not its_keys.among(training).any():
                splits.remarks.append(f"note     {split} is not searched for training samples: {OPAQUE}")
        # A run that began with trained samples in a split goes on with them, as it does with the user's own overlap.
        overlap = its_keys.among(training) | (trained & as_before)
        _add_scored(splits, split, own[split], its_keys, overlap, trained & ~overlap, config)
    return splits, found


def _read_all(task: Task, splits: Splits) -> dict[str, Samples]:
    """The splits that the data brings, as far as the run uses them."""
    data = task.config.data
    if data.root and not is_url(data.root) and not Path(data.root).exists():
        raise UserError(f"data.root={data.root} does not exist on this node. Mount or copy it there.")
    whole = read_split(task, "train")
    if not whole:
        names = [*(filesystem.children(data.root) or {})] if data.root else []
        shown = ", ".join(names[:8]) + (", ..." if names[8:] else "")
        raise UserError(
            f"data.root={data.root} has no training split. It needs train/<class>/ folders, a table such as "
            f"train.csv, or data.train_files. It holds: {shown or 'nothing'}"
        )
    own = {"train": whole, "val": read_split(task, "val", splits.remarks)}
    val = own["val"]
    if val and division_of(task.config).folds:
        account = val.account()
        splits.passed_over = tuple(account.files) if account else ()
        splits.remarks.append(passed_over_warning(val))
        del own["val"]
    try:
        if task.config.trainer.limit_test_batches:
            own["test"] = read_split(task, "test", splits.remarks)
    except NoLabels as error:
        splits.unlabelled = error
    return {split: samples for split, samples in own.items() if samples}


def _add_scored(
    splits: Splits,
    split: str,
    samples: Samples,
    keys: Keys,
    overlap: np.ndarray,
    trained: np.ndarray,
    config: TaskConfig,
) -> None:
    """A split keeps its `overlap` with train. What only earlier runs were `trained` on is left out."""
    seen, limit = splits.seen, config.trainer[f"limit_{split}_batches"]
    splits.contents[split] = keys.content
    splits.seen = seen._replace(
        trained=union(seen.trained, keys.key_set(trained)) if trained.any() else seen.trained,
        held=union(seen.held, keys.key_set(~trained)) if seen.opaque else seen.held,
        overlap=union(seen.overlap, keys.key_set(overlap)),
        sizes={**seen.sizes, split: len(keys.key_set(~trained))},
    )
    if limit and trained.all():
        raise nothing_to_score(split, f"Replace that split, or leave it out with trainer.limit_{split}_batches=0.")
    if limit and trained.any():
        splits.remarks.append(left_out_warning(split, trained))
        samples, overlap = Subset(samples, np.flatnonzero(~trained)), overlap[~trained]
    part = splits[split] = limited(samples, limit, config.data)
    splits.overlap[split] = overlap[spread(len(samples), len(part))]


def left_out_warning(split: str, trained: np.ndarray) -> str:
    return (
        f"warning: {trained.sum():,} of {len(trained):,} {split} samples are not scored, because the weights were, "
        "or may have been, trained on them."
    )


def overlap_warning(split: str, samples: Samples, overlap: np.ndarray) -> Iterator[str]:
    if overlap.any():
        rest = "" if overlap.all() else " The result also has them without those, as *_without_overlap."
        yield (
            f"warning: {overlap.sum():,} of {len(samples):,} {split} samples are also in train, which flatters the "
            f"scores. One is sample {samples.name(int(overlap.argmax()))}.{rest}"
        )


def fingerprint(task: Task, samples: Samples) -> str:
    return f"{len(samples)} samples with digest {digest(samples.fingerprint(), output_names(task.card))[:12]}"


def limited(samples: Samples, limit: float, data: BatchSettings) -> Samples:
    """Lightning's limit_val_batches counts per rank. Here it picks samples, the same at any rank count."""
    size = count(limit, len(samples))
    if isinstance(limit, int):
        size *= eval_batch_size(samples, data)
    return samples if size >= len(samples) else Subset(samples, spread(len(samples), max(size, 1)))


@filesystem.remembering()
def describe_data(task: Task, splits: Splits) -> list[str]:
    """All that the console says of the data before training."""
    root, unlabelled, held_out = task.config.data.root, splits.unlabelled, splits.held_out
    words = held_out.words if held_out else ""
    lines = [*describe_sources(splits, root, words, division_of(task.config).group_column), *splits.remarks]
    if isinstance(unlabelled, OtherShape):
        lines.append(f"note     test is not scored, because {unlabelled}")
    elif unlabelled:
        run = task.config.get("run_dir") or "RUN_DIR"
        keys = shlex.join([f"ckpt_path={run}", f"input={unlabelled.path}", "output=predictions.csv"])
        lines.append(f"test     has no labels, so it is not scored. To predict it: {project.command} predict {keys}")
    accounts = [samples.account() for samples in splits.values()]
    named = [*splits.passed_over, *([unlabelled.path] if unlabelled else [])]
    lines += describe_unused(accounts, root, named)
    if root and all(accounts):
        with filesystem.unless_unfit():  # A task of the user's may not have asked for the README.
            free = [split for split in NAMES if task.config.data[f"{split}_files"] is None]
            lines += describe_config(root, hub_config(root, task.config.data), free)
    for split in NAMES:
        if task.config.data[f"{split}_files"] and not any(accounts):
            lines.append(f"warning: data.{split}_files has no effect, unless the task reads it with Table.find.")
    lines += task.describe_data(splits)
    lines += unknown_tokens(splits, task.config.model.name)
    lines += dict.fromkeys(f"note     {note}" for samples in splits.values() for note in samples.notes())
    for split, overlap in splits.overlap.items():
        lines += overlap_warning(split, splits[split], overlap)
    return lines


def describe_root(task: Task, splits: dict[str, Samples]) -> str:
    config = task.config
    if splits["train"].loader_settings:
        source = config.data._target_ or config.model._target_
    else:
        source = config.data.root or "embedded"
    return f"data     {source}: {describe_splits(splits)}"


def describe_splits(splits: dict[str, Samples]) -> str:
    return ", ".join(f"{len(samples):,} {split}" for split, samples in splits.items())
