"""Taking validation samples from the training split: a share of it, or one of its folds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samestep.config.checks import own_loaders_refusal
from samestep.config.folds import division_of, left_to_task
from samestep.config.schema import KEYS
from samestep.data.digests import digest
from samestep.data.folds import hold_out_groups, take_fold
from samestep.data.groups import read_groups
from samestep.data.samples import Samples
from samestep.data.subsets import hold_out
from samestep.engine.settings import TaskConfig
from samestep.engine.task import Task

UNEVEN = 1.5  # A part that is so many times its share, or so small a fraction of it, gets a note.


class HeldOut(NamedTuple):
    train: Samples
    val: Samples
    words: str = ""  # how they were divided, unless by the plain hold-out
    groups: str | None = None  # a fingerprint of the samples' groups
    notes: tuple[str, ...] = ()


def check_division(task: Task) -> None:
    given = [name for name, value in division_of(task.config)._asdict().items() if value is not None]
    if given and task.brings_loaders:
        raise own_loaders_refusal(f"data.{given[0]}")


def divide(whole: Samples, config: TaskConfig) -> HeldOut:
    data, (folds, fold, column) = config.data, division_of(config)
    if column is None and not folds:
        return HeldOut(*hold_out(whole, data.val_fraction, data.split_seed))
    words = f"fold {fold} of train's {folds} (data.fold)" if folds else "held out from train (data.val_fraction)"
    if column is None:
        return HeldOut(*take_fold(whole, folds, fold, data.split_seed, None), words)
    groups, notes = read_groups(whole, data, column)
    if folds:
        train, val = take_fold(whole, folds, fold, data.split_seed, groups)
    else:
        train, val = hold_out_groups(whole, data.val_fraction, data.split_seed, groups)
    sizes = np.bincount(groups)
    words += f": {len(np.unique(groups[val.indices])):,} of the {len(sizes):,} groups by {column}"
    found, share = len(val) / len(whole), 1 / folds if folds else data.val_fraction
    if not 1 / UNEVEN < found / share < UNEVEN:
        notes.append(
            f"val has {found:.0%} of the samples instead of {share:.0%}, because groups stay whole. "
            f"The largest has {sizes.max():,} samples"
        )
    return HeldOut(train, val, words, f"{len(sizes)} groups with digest {digest(groups)[:12]}", tuple(notes))


def passed_over_warning(val: Samples) -> str:
    return (
        f"warning: the data's own validation split of {len(val):,} samples is not used, because a fold of train takes "
        "its place. To cross-validate over both, join them, as with data.train_files=[...] data.val_files=[]."
    )


def division_remarks(config: TaskConfig, held_out: HeldOut | None) -> Iterator[str]:
    """For the console. `held_out` is None if the data's own validation split is used."""
    division = division_of(config)
    for name in left_to_task(config):
        yield f"note     data.{name} is left to {config.task._target_}, whose source reads a key of that name"
    if division.folds and config.data.val_fraction != KEYS["data.val_fraction"].default:
        yield "warning: data.val_fraction has no effect, because data.folds takes the place of the hold-out."
    if division.group_column is not None and not held_out:
        yield "warning: data.group_column has no effect without data.folds, because the data has a validation split."
    for note in held_out.notes if held_out else ():
        yield f"note     {note}"
