"""The samples that `eval` scores: as a rule, none that the weights were trained on."""

import logging

import numpy as np

from samestep.config.folds import division_of
from samestep.data.division import find_units, in_units_of
from samestep.data.groups import read_groups
from samestep.data.identity import Keys, keys_of
from samestep.data.samples import Samples, spread
from samestep.data.seen import Seen
from samestep.data.storage import filesystem
from samestep.data.subsets import Subset
from samestep.engine.protocols import WrapsModule
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.run.held_out import asked_division, check_groups_apart, divide, nothing_to_score
from samestep.run.reading import read_split
from samestep.run.recognition import doubt_about, find_trained, root_digest, split_name, training_keys
from samestep.run.splits import fingerprint, left_out_warning, limited

log = logging.getLogger(__name__)
FIX = "Point data.root at other samples, or score these with split=train."


@filesystem.remembering()
def find_scored(task: Task, split: str, seen: Seen) -> tuple[Samples, np.ndarray]:
    """The samples, and whether each is one that the run itself had in train and in this split."""
    samples, overlap = _trained(task, seen) if split == "train" else _untrained(task, split, seen)
    part = limited(samples, task.config.trainer[f"limit_{split}_batches"] or 1.0, task.config.data)
    return part, overlap[spread(len(samples), len(part))]


def _trained(task: Task, seen: Seen) -> tuple[Samples, np.ndarray]:
    """Without the run's hold-out."""
    whole = read_split(task, "train")
    if not whole:
        raise _no_split(task, "train")
    keys = training_keys(task, whole, seen, fingerprint(task, whole))
    kept = keys.among(seen.trained) | ~keys.among(seen.held)
    samples = Subset(whole, np.flatnonzero(kept)) if kept.any() else whole
    return samples, np.zeros(len(samples), bool)


def _untrained(task: Task, split: str, seen: Seen) -> tuple[Samples, np.ndarray]:
    """A fold comes before the data's own validation split, as in training."""
    _check_as_trained(task, seen)
    folded = split == "val" and division_of(task.config).folds
    whole = read_split(task, "train") if folded else None
    own = read_split(task, split)
    if own and not whole:
        return _own(task, split, own, seen)
    if isinstance(task, WrapsModule):
        raise UserError(f"there is no {split}_dataloader, or the module has no step for it.")
    whole = whole or read_split(task, "train")
    if not whole:
        raise _no_split(task, split)

    found = fingerprint(task, whole)
    keys = training_keys(task, whole, seen, found)
    known = found == seen.data or keys.among(seen.trained).any() or keys.among(seen.held).any()
    same_place = seen.root == root_digest(task.config)
    if own and seen.data and not known:
        log.info("note     this is not the data that the run was trained on, so no fold is taken from it")
        return _own(task, split, own, seen)
    if split == "test" and (not seen.data or found == seen.data or same_place):
        raise _no_split(task, split)
    doubt = doubt_about(seen, keys, found)
    for warning in doubt.check(task.config, seen) if doubt else ():
        log.warning(warning)
    if not seen.data or found == seen.data or (known and (same_place or folded)):
        return _held_out(task, whole, keys, seen, found)
    return _others(task, split, whole, keys, seen)


def _own(task: Task, split: str, samples: Samples, seen: Seen) -> tuple[Samples, np.ndarray]:
    if not seen.root:  # The weights are new.
        return samples, np.zeros(len(samples), bool)
    remarks: list[str] = []
    whole = read_split(task, "train") if division_of(task.config).group_column is not None else None
    if whole and fingerprint(task, whole) == seen.data:
        remarks += check_groups_apart({"train": whole, split: samples}, task.config, refuse=not seen.ignores_copies)
    keys = keys_of(samples, split_name(task.config, split))
    overlap = keys.among(seen.overlap)
    trained = find_trained(split, keys, seen._replace(ignores_copies=False), remarks)
    for remark in remarks:
        log.warning(remark)
    return _without(split, samples, trained & ~overlap, overlap)


def _held_out(task: Task, whole: Samples, keys: Keys, seen: Seen, found: str) -> tuple[Samples, np.ndarray]:
    """The part that a run from these weights would hold out. For new weights, that of any run on this data."""
    held_out = divide(whole, keys, task.config, seen, as_before=seen.ignores_copies and found == seen.data)
    if not held_out.held.any():
        raise nothing_to_score(task.config.data.root or "the embedded data", FIX)
    for line in [f"val      {held_out.words}", *held_out.remarks] if held_out.words else held_out.remarks:
        log.info(line)
    return Subset(whole, np.flatnonzero(held_out.held)), keys.among(seen.trained)[held_out.held]


def _others(task: Task, split: str, whole: Samples, keys: Keys, seen: Seen) -> tuple[Samples, np.ndarray]:
    """Of another data set that has no such split, all but what the weights were trained on, and its groups."""
    trained, column = keys.among(seen.trained), division_of(task.config).group_column
    if trained.any() and column is not None:
        trained = in_units_of(trained, find_units(keys, read_groups(whole, task.config.data, column).numbers()))
    return _without(split, whole, trained, np.zeros(len(whole), bool))


def _without(split: str, samples: Samples, trained: np.ndarray, overlap: np.ndarray) -> tuple[Samples, np.ndarray]:
    if trained.all():
        raise nothing_to_score(f"the {split} data", FIX)
    if not trained.any():
        return samples, overlap
    log.warning(left_out_warning(split, trained))
    return Subset(samples, np.flatnonzero(~trained)), overlap[~trained]


def _check_as_trained(task: Task, seen: Seen) -> None:
    """A key may be unset, to score a split of the data's own."""
    asked = asked_division(task.config)
    for name in ("folds", "fold") if seen.division else ():
        was, now = (seen.division or {})[name], getattr(asked, name)
        if was is not None and now not in (None, was):
            raise UserError(
                f"data.{name} was {was} in this run. With another value, samples that it was trained on would be "
                "scored. Leave it out."
            )


def _no_split(task: Task, split: str) -> UserError:
    return UserError(f"{task.config.data.root or 'the embedded data'} has no {split} split. Point data.root at one.")
