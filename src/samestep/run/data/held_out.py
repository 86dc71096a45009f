"""What the first weights know of the training split, and which of its samples a run may therefore hold out."""

import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samestep import redact
from samestep.config.schema import KEYS
from samestep.data.columns import read_groups
from samestep.data.digests import digest
from samestep.data.identity import PATIENCE, Keys, Seen, Source, keys_by_position, keys_of
from samestep.data.samples import Samples, Subset
from samestep.data.splits.hold_out import Division, choose, draw, find_units
from samestep.data.splits.sets import leaving_out, stage_of
from samestep.data.storage.filesystem import is_url
from samestep.engine.settings import TaskConfig
from samestep.engine.task import Task, output_names
from samestep.errors import UserError
from samestep.run.data.further_sets import settings_for

NO_RECORD = "their checkpoint has no record of them, and their data is not there as it was"
OPAQUE = "those have random transforms, or load slowly. Give the data sets sample_hashes()."
UNSCORED = "train without scores, by trainer.limit_val_batches=0."
PLAIN = "held out from train (data.val_fraction)"
UNEVEN = 1.5  # A part that is so many times its share, or so small a fraction of it, gets a note.


class Doubt(NamedTuple):
    """Why some of a data set's samples may have been trained on, though their keys do not say so."""

    cause: str
    refused: bool = True  # if the data is the earlier run's own, changed
    elsewhere: bool = True  # It also holds for a data set in another place.
    is_own: bool = False  # wherever it lies

    def check(self, config: TaskConfig, seen: Seen, resumed: bool = False) -> Iterator[str]:
        """Yields the warning, if one is enough."""
        is_own = self.is_own or resumed or (config.data.root and root_digest(config) == seen.root)
        problem = f"samples that the weights were trained on could be scored, because {self.cause}"
        if is_own and self.refused:
            raise UserError(f"{problem}. Restore the data, add a validation split of new samples, or {UNSCORED}")
        if is_own or self.elsewhere:
            yield f"warning: {problem}."


class TrainingSplit:
    """The whole training split, before any hold-out, and what weights that have `seen` some samples know of it."""

    def __init__(self, task: Task, samples: Samples, seen: Seen) -> None:
        self.config = task.config
        self.samples = samples
        self.seen = seen
        content = digest(samples.fingerprint(), output_names(task.card))
        self.fingerprint = f"{len(samples)} samples with digest {content[:12]}"
        self.is_unchanged = self.fingerprint == seen.data
        self.ignores_copies = seen.ignores_copies and self.is_unchanged  # Its run did, and goes on as it began.

    @cached_property
    def keys(self) -> Keys:
        """Data that the weights know gets the kind of keys that it had then."""
        name = _split_name(self.config, "train")
        if not self.is_unchanged or not len(self.seen.trained):
            return keys_of(self.samples, name)
        if self.seen.by_content:
            return keys_of(self.samples, f"all of {name}", patience=math.inf)
        return keys_by_position(self.samples)

    @cached_property
    def trained(self) -> np.ndarray:
        """Whether the weights were trained on each sample."""
        return self.keys.among(self.seen.trained)

    @cached_property
    def known(self) -> np.ndarray:
        """Whether each sample was trained on or held out."""
        return self.trained | self.keys.among(self.seen.held)

    def doubt(self) -> Doubt | None:
        """About a hold-out."""
        keys, seen, known = self.keys, self.seen, self.known
        are_new_weights = seen.by_content and not len(seen.trained)
        if are_new_weights or self.is_unchanged:
            return None
        if not len(seen.trained):
            return Doubt(NO_RECORD)
        if not (seen.by_content and keys.by_content):
            return Doubt("the data is other than theirs, and cannot be compared without sample_hashes()")
        before = seen.sizes["train"]
        # Text that is appended changes the last window, so one may be lost.
        if keys.source is Source.WINDOWS and not known.all() and before - len(keys.key_set(known)) > 1:
            return Doubt("running text is cut into other windows than theirs", is_own=bool(known.any()))
        if known.any():
            return None
        if keys.source is Source.HASHES:
            return Doubt("none is found again, as when all were edited or saved anew", refused=False, elsewhere=False)
        cause = "none is found again without sample_hashes(), as when a task's transforms or its scaling have changed"
        now = len(keys.key_set())
        # Of as many samples as before, the same positions are held out. Nearly as many are likely an edited copy.
        return Doubt(cause, refused=now != before, is_own=abs(now - before) <= before / 10)


def own_split_keys(config: TaskConfig, split: str, samples: Samples) -> Keys:
    """Of a validation or test split that the data brings."""
    return keys_of(samples, _split_name(config, split))


def find_trained(split: str, keys: Keys, seen: Seen, remarks: list[str]) -> np.ndarray:
    """Whether each sample of a split that the data brings was trained on, or must be taken to have been."""
    trained = keys.among(seen.trained)
    scored = keys.among(seen.held)
    warning = f"warning: {split} is not compared with the samples of the weights' training"
    if not seen.by_content and not len(seen.trained) and not seen.ignores_copies:
        remarks.append(f"{warning}: {NO_RECORD}.")
    elif not keys.by_content and len(seen.trained) and not seen.opaque:
        remarks.append(f"{warning}: its own are random, or load slowly. Give the data set sample_hashes().")
    elif seen.opaque and split in seen.sizes and not (trained | scored).any():
        remarks.append(f"{warning}: {OPAQUE}")
    elif seen.opaque and 0 < len(keys.key_set(scored)) < seen.sizes.get(split, 0) * 2 / 3:
        return trained | ~scored  # The data has been split anew, as by random_split with another seed.
    return trained


def _split_name(config: TaskConfig, split: str) -> str:
    """A job can also read the data of an earlier run, from another place or under another seed."""
    return f"{split} in {config.data.root} with seed {config.seed}"


def root_digest(config: TaskConfig) -> str:
    root = config.data.root
    if root and not is_url(root):
        return digest(str(Path(root).resolve()))
    return digest(redact.comparable(root))


class HeldOut(NamedTuple):
    held: np.ndarray  # for each sample of the training split
    division: Division
    words: str  # how they were divided, unless by the plain hold-out
    groups: str | None  # a fingerprint of the samples' groups
    remarks: list[str]  # for the console
    ignores_copies: bool  # as in Seen

    def both_sides(self, whole: Samples) -> tuple[Subset, Subset]:
        """The training and the validation samples."""
        if not self.held.any():
            what = "the hold-out, or on another of its group" if self.groups else "the hold-out"
            raise nothing_to_score(what, f"Add a validation split, or {UNSCORED}")
        if self.held.all():
            raise UserError("every sample was held out before, so none is left to train on. Add some.")
        return Subset(whole, np.flatnonzero(~self.held)), Subset(whole, np.flatnonzero(self.held))


def hold_out(train: TrainingSplit) -> HeldOut:
    """What a run from these weights holds out. For new weights, what any run on this data does."""
    division = Division.of(train.config.data)
    column = division.group_column
    groups = None if column is None else read_groups(train.samples, train.config.data, column)
    classes = train.samples.classes
    if classes is None:
        classes = np.zeros(len(train.samples), np.int8)
    ignores_copies = train.ignores_copies and division._asdict() == train.seen.division
    if ignores_copies:
        units = groups.as_written if groups else np.arange(len(classes))
        held = draw(classes, units, division)
    else:
        units = find_units(train.keys, groups.numbers() if groups else None)
        held = choose(classes, train.keys, units, division, train.seen)

    words = ""
    if division.folds:
        words = f"fold {division.fold} of train's {division.folds} (data.fold)"
    fingerprint = None
    remarks = []
    if groups:
        words = f"{words or PLAIN}: {len(np.unique(units[held])):,} of the {units.max() + 1:,} groups by {column}"
        fingerprint = f"{len(groups.names)} groups with digest {digest(groups.as_written)[:12]}"
        remarks = [f"note     {note}" for note in groups.notes]
    remarks += _remarks(train, held, units, division)
    return HeldOut(
        held=held, division=division, words=words, groups=fingerprint, remarks=remarks, ignores_copies=ignores_copies
    )


def _remarks(train: TrainingSplit, held: np.ndarray, units: np.ndarray, division: Division) -> Iterator[str]:
    if not train.keys.by_content:
        yield (
            f"warning: the samples cannot be compared within {PATIENCE:.0f} s, or are random, so equal ones could be "
            "on both sides of the hold-out. Give the data set sample_hashes()."
        )
    sizes = np.bincount(units)
    if division.group_column is None and len(sizes) < len(units):
        copies = len(units) - len(sizes)
        yield f"note     {copies:,} of {len(units):,} samples are copies of others, and stay in the same split as those"
    if train.trained.any() and division._asdict() != train.seen.division:
        yield (
            f"warning: the weights were trained on {train.trained.sum():,} of these {len(units):,} samples, so "
            f"data.val_fraction, data.split_seed and data.fold choose only among the others. val has {held.sum():,}."
        )
    elif not 1 / UNEVEN < held.mean() / division.share < UNEVEN and sizes.max() > 1:
        cause = "copies stay together" if division.group_column is None else "groups stay whole"
        yield (
            f"note     val has {held.mean():.0%} of the samples instead of {division.share:.0%}, because {cause}. "
            f"The largest has {sizes.max():,} samples"
        )


def nothing_to_score(what: str, fix: str) -> UserError:
    return UserError(f"the weights were trained on every sample of {what}, so none is left to score. {fix}")


def check_groups_apart(splits: dict[str, Samples], config: TaskConfig, refuse: bool) -> Iterator[str]:
    """For the splits that the data brings. Yields warnings: a run that began before this check must still resume."""
    column = config.data.group_column
    if column is None or len(splits) == 1:
        return
    try:
        trained = set(read_groups(splits["train"], config.data, column).names)
    except UserError:
        if refuse:
            raise
        return
    for split in [name for name in splits if name != "train"]:
        try:
            names = read_groups(splits[split], settings_for(config.data, split), column, stage_of(split)).names
        except UserError as error:
            yield f"warning: {split} is not checked for groups that are also in train. {error}"
            continue
        shared = [name for name in dict.fromkeys(names) if name in trained]
        if not shared:
            continue
        problem = f"train and {split} share {len(shared):,} of the groups in data.group_column={column}"
        if refuse:
            raise UserError(
                f"{problem}, such as {shared[0]!r}. Keep each group in one split, or leave that split out with "
                f"'{leaving_out(split)}'."
            )
        yield f"warning: {problem}, which flatters the scores."


def unused_fraction(config: TaskConfig, held_out: HeldOut | None) -> Iterator[str]:
    if config.data.val_fraction == KEYS["data.val_fraction"].default:
        return
    if config.data.folds:
        yield "warning: data.val_fraction has no effect, because data.folds takes the place of the hold-out."
    elif not held_out:
        yield "warning: data.val_fraction has no effect, because the data has a validation split."
