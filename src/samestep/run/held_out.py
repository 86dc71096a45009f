"""Taking validation samples from the training split: a share of it, or one of its folds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samestep.config.schema import KEYS
from samestep.data.digests import digest
from samestep.data.division import Division, choose, draw, find_units
from samestep.data.groups import read_groups
from samestep.data.identity import PATIENCE
from samestep.data.samples import Samples
from samestep.data.subsets import Subset
from samestep.engine.settings import TaskConfig
from samestep.errors import UserError
from samestep.run.recognition import UNSCORED, TrainingSplit

PLAIN = "held out from train (data.val_fraction)"
UNEVEN = 1.5  # A part that is so many times its share, or so small a fraction of it, gets a note.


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
        yield f"note     {len(units) - len(sizes):,} of {len(units):,} samples are copies, and stay with their first"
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
            names = read_groups(splits[split], config.data, column, split).names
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
                f"'data.{split}_files=[]'."
            )
        yield f"warning: {problem}, which flatters the scores."


def unused_fraction(config: TaskConfig, held_out: HeldOut | None) -> Iterator[str]:
    if config.data.val_fraction == KEYS["data.val_fraction"].default:
        return
    if config.data.folds:
        yield "warning: data.val_fraction has no effect, because data.folds takes the place of the hold-out."
    elif not held_out:
        yield "warning: data.val_fraction has no effect, because the data has a validation split."
