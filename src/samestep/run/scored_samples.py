"""The samples that `eval` scores: as a rule, none that the weights were trained on."""

import logging

import numpy as np

from samestep.data.division import Division, find_units, in_units_of
from samestep.data.groups import read_groups
from samestep.data.samples import Samples
from samestep.data.seen import Seen
from samestep.data.storage import filesystem
from samestep.data.subsets import Subset
from samestep.engine.protocols import WrapsModule
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.run.held_out import check_groups_apart, hold_out, nothing_to_score
from samestep.run.reading import read_split
from samestep.run.recognition import TrainingSplit, find_trained, own_split_keys, root_digest
from samestep.run.splits import Scored

log = logging.getLogger(__name__)
FIX = "Point data.root at other samples, or score these with split=train."


@filesystem.remembering()
def find_scored(task: Task, split: str, seen: Seen) -> Scored:
    scored = _trained(task, seen) if split == "train" else _untrained(task, split, seen)
    return scored.limited(task.config.trainer[f"limit_{split}_batches"] or 1.0, task.config.data)


def _trained(task: Task, seen: Seen) -> Scored:
    """Without the run's hold-out."""
    whole = read_split(task, "train")
    if not whole:
        raise _no_split(task, "train")
    train = TrainingSplit(task, whole, seen)
    kept = train.trained | ~train.known
    return _all_of(Subset(whole, np.flatnonzero(kept)) if kept.any() else whole)


def _untrained(task: Task, split: str, seen: Seen) -> Scored:
    """A fold comes before the data's own validation split, as in training."""
    division = Division.of(task.config.data)
    _check_as_trained(division, seen)
    folded = split == "val" and division.folds
    whole = read_split(task, "train") if folded else None
    own = read_split(task, split)
    if own and not whole:
        return _own(task, split, own, seen)
    if isinstance(task, WrapsModule):
        raise UserError(f"there is no {split}_dataloader, or the module has no step for it.")
    whole = whole or read_split(task, "train")
    if not whole:
        raise _no_split(task, split)

    train = TrainingSplit(task, whole, seen)
    is_as_trained = train.is_unchanged or not seen.data  # For new weights, any data is.
    is_related = train.known.any()
    same_place = seen.root == root_digest(task.config)
    if own and not is_as_trained and not is_related:
        log.info("note     this is not the data that the run was trained on, so no fold is taken from it")
        return _own(task, split, own, seen)
    if split == "test" and (is_as_trained or same_place):
        raise _no_split(task, split)
    if doubt := train.doubt():
        for warning in doubt.check(task.config, seen):
            log.warning(warning)
    if is_as_trained or (is_related and (same_place or folded)):
        return _held_out(train)
    # Of another data set that has no such split, all but what the weights were trained on, and its groups.
    trained = train.trained
    if trained.any() and division.group_column is not None:
        groups = read_groups(whole, task.config.data, division.group_column)
        trained = in_units_of(trained, find_units(train.keys, groups.numbers()))
    return _without(split, _all_of(whole), trained, [])


def _own(task: Task, split: str, samples: Samples, seen: Seen) -> Scored:
    """Of a split that the data brings."""
    if not seen.root:  # The weights are new.
        return _all_of(samples)
    remarks: list[str] = []
    if task.config.data.group_column is not None:
        whole = read_split(task, "train")
        if whole and TrainingSplit(task, whole, seen).is_unchanged:
            remarks += check_groups_apart({"train": whole, split: samples}, task.config, refuse=not seen.ignores_copies)
    keys = own_split_keys(task.config, split, samples)
    overlap = keys.among(seen.overlap)
    trained = find_trained(split, keys, seen._replace(ignores_copies=False), remarks)
    return _without(split, Scored(samples, overlap), trained & ~overlap, remarks)


def _held_out(train: TrainingSplit) -> Scored:
    held_out = hold_out(train)
    if not held_out.held.any():
        raise nothing_to_score(train.config.data.root or "the embedded data", FIX)
    if held_out.words:
        log.info(f"val      {held_out.words}")
    for remark in held_out.remarks:
        log.info(remark)
    return Scored(Subset(train.samples, np.flatnonzero(held_out.held)), train.trained[held_out.held])


def _all_of(samples: Samples) -> Scored:
    return Scored(samples, overlap=np.zeros(len(samples), bool))


def _without(split: str, scored: Scored, trained: np.ndarray, remarks: list[str]) -> Scored:
    if trained.all():
        raise nothing_to_score(f"the {split} data", FIX)
    scored = scored.without(trained, split, remarks)
    for remark in remarks:
        log.warning(remark)
    return scored


def _check_as_trained(division: Division, seen: Seen) -> None:
    """A key may be unset, to score a split of the data's own."""
    for name in ("folds", "fold"):
        was = (seen.division or {}).get(name)
        if was is not None and getattr(division, name) not in (None, was):
            raise UserError(
                f"data.{name} was {was} in this run. With another value, samples that it was trained on would be "
                "scored. Leave it out."
            )


def _no_split(task: Task, split: str) -> UserError:
    return UserError(f"{task.config.data.root or 'the embedded data'} has no {split} split. Point data.root at one.")
