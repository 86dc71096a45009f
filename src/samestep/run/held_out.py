"""Taking validation samples from the training split: a share of it, or one of its folds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samestep.config.folds import division_of
from samestep.config.schema import KEYS
from samestep.data.digests import digest
from samestep.data.division import Division, choose, draw, find_units
from samestep.data.groups import read_groups
from samestep.data.identity import PATIENCE, Keys
from samestep.data.samples import Samples
from samestep.data.seen import Seen
from samestep.data.subsets import Subset
from samestep.engine.settings import TaskConfig
from samestep.errors import UserError
from samestep.run.recognition import UNSCORED

UNEVEN = 1.5  # A part that is so many times its share, or so small a fraction of it, gets a note.


class HeldOut(NamedTuple):
    held: np.ndarray  # for each sample of the training split
    division: Division
    words: str  # how they were divided, unless by the plain hold-out
    groups: str | None  # a fingerprint of the samples' groups
    remarks: list[str]  # for the console
    ignores_copies: bool  # as in Seen


def asked_division(config: TaskConfig) -> Division:
    return Division(config.data.val_fraction, config.data.split_seed, *division_of(config))


def divide(whole: Samples, keys: Keys, config: TaskConfig, seen: Seen, as_before: bool) -> HeldOut:
    """`as_before`: `seen` ignores copies, and was made of this very data."""
    division = asked_division(config)
    column = division.group_column
    groups = None if column is None else read_groups(whole, config.data, column)
    ignores_copies = as_before and division._asdict() == seen.division
    if ignores_copies:
        units = groups.as_written if groups else np.arange(len(whole))
        held = draw(whole, units, division)
    else:
        units = find_units(keys, groups.numbers() if groups else None)
        held = choose(whole, keys, units, division, seen)

    words = "held out from train (data.val_fraction)" if groups else ""
    if division.folds:
        words = f"fold {division.fold} of train's {division.folds} (data.fold)"
    remarks, fingerprint = [], None
    if groups:
        words += f": {len(np.unique(units[held])):,} of the {units.max() + 1:,} groups by {column}"
        fingerprint = f"{len(groups.names)} groups with digest {digest(groups.as_written)[:12]}"
        remarks = [f"note     {note}" for note in groups.notes]
    if not keys.by_content:
        remarks.append(
            f"warning: the samples cannot be compared within {PATIENCE:.0f} s, or are random, so equal ones could be "
            "on both sides of the hold-out. Give the data set sample_hashes()."
        )
    remarks += _remarks(held, units, division, seen, keys.among(seen.trained).sum())
    return HeldOut(held, division, words, fingerprint, remarks, ignores_copies)


def _remarks(held: np.ndarray, units: np.ndarray, division: Division, seen: Seen, trained: int) -> Iterator[str]:
    sizes, found = np.bincount(units), held.mean()
    if division.group_column is None and len(sizes) < len(units):
        yield f"note     {len(units) - len(sizes):,} of {len(units):,} samples are copies, and stay with their first"
    if trained and division._asdict() != seen.division:
        yield (
            f"warning: the weights were trained on {trained:,} of these {len(units):,} samples, so data.val_fraction, "
            f"data.split_seed and data.fold choose only among the others. val has {held.sum():,}."
        )
    elif not 1 / UNEVEN < found / division.share < UNEVEN and sizes.max() > 1:
        whole = "copies stay together" if division.group_column is None else "groups stay whole"
        yield (
            f"note     val has {found:.0%} of the samples instead of {division.share:.0%}, because {whole}. "
            f"The largest has {sizes.max():,} samples"
        )


def both_sides(whole: Samples, held_out: HeldOut) -> tuple[Subset, Subset]:
    """The training and the validation samples."""
    if not held_out.held.any():
        what = "the hold-out" if held_out.groups is None else "the hold-out, or on another of its group"
        raise nothing_to_score(what, f"Add a validation split, or {UNSCORED}")
    if held_out.held.all():
        raise UserError("every sample was held out before, so none is left to train on. Add some.")
    return Subset(whole, np.flatnonzero(~held_out.held)), Subset(whole, np.flatnonzero(held_out.held))


def nothing_to_score(what: str, fix: str) -> UserError:
    return UserError(f"the weights were trained on every sample of {what}, so none is left to score. {fix}")


def check_groups_apart(splits: dict[str, Samples], config: TaskConfig, refuse: bool) -> Iterator[str]:
    """For the splits that the data brings. Yields warnings: a run that began before this check must still resume."""
    column = division_of(config).group_column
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


def passed_over_warning(val: Samples) -> str:
    return (
        f"warning: the data's own validation split of {len(val):,} samples is not used, because a fold of train takes "
        "its place. To cross-validate over both, join them, as with data.train_files=[...] data.val_files=[]."
    )


def unused_fraction(config: TaskConfig, held_out: HeldOut | None) -> Iterator[str]:
    if config.data.val_fraction == KEYS["data.val_fraction"].default:
        return
    if division_of(config).folds:
        yield "warning: data.val_fraction has no effect, because data.folds takes the place of the hold-out."
    elif not held_out:
        yield "warning: data.val_fraction has no effect, because the data has a validation split."
