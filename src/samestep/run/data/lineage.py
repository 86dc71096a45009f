"""Which samples a job's first weights have seen, and which `eval` may therefore score."""

import contextlib
import copy
import logging
from pathlib import Path
from typing import Any

import numpy as np

from samestep.checkpoint import format as checkpoint
from samestep.checkpoint.first_weights import open_start
from samestep.config.schema import Config, rule_of
from samestep.data.columns import read_groups
from samestep.data.identity import NO_KEYS, Seen
from samestep.data.samples import Samples, Subset
from samestep.data.splits.hold_out import Division, find_units, in_units_of
from samestep.data.storage import filesystem
from samestep.data.storage.filesystem import is_url
from samestep.engine.protocols import WrapsModule
from samestep.engine.settings import names_weights
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.formats import Entry
from samestep.run.data.further_sets import read_further_sets
from samestep.run.data.held_out import (
    TrainingSplit,
    check_groups_apart,
    find_trained,
    hold_out,
    nothing_to_score,
    own_split_keys,
    root_digest,
)
from samestep.run.data.splits import Scored, read_split, read_splits
from samestep.run.directory import Earlier, read_config
from samestep.run.tasks import build_task, wraps_module
from samestep.settings import FREE

log = logging.getLogger(__name__)
FIX = "Point data.root at other samples, or score these with split=train."


def seen_at_start(config: Config, resumed: Path | None) -> Seen:
    """Of the checkpoint that a training run is `resumed` from, or else of its first weights."""
    if resumed:
        return seen_by(Entry.of(checkpoint.load(resumed, config.trust_checkpoint)), config)
    return seen_by_first_weights(config)


def seen_by_finished(config: Config, earlier: Earlier, saved: dict[str, Any] | None) -> Seen:
    """Enough to split the same data as a finished run did. `saved` is its last checkpoint, unless that is deleted."""
    packed = Entry.of(saved).seen if saved else None
    if packed:
        return Seen.unpacked(packed)
    if earlier.ignores_copies:
        return unrecorded(earlier.config, earlier.inputs.get("train"))
    return seen_by_first_weights(config)


def seen_by_first_weights(config: Config) -> Seen:
    """For a new run, and for `eval` without a checkpoint. Other files of weights do not tell."""
    trust = config.trust_checkpoint
    seen = Seen()
    if config.init_from:
        seen = seen_by(Entry.of(open_start(config.init_from, trust)), config)
    elif names_weights(config.model.weights):
        with contextlib.suppress(UserError):
            seen = seen_by(Entry.of(checkpoint.load(Path(str(config.model.weights)).expanduser(), trust)), config)
    elif config.data.folds and config.run_dir:
        return _of_the_other_folds(config)
    if not len(seen.trained):
        seen = seen._replace(data=None)
    return seen._replace(ignores_copies=False)


def _of_the_other_folds(config: Config) -> Seen:
    """The jobs of a sweep must deal the same folds, so if its first one ignores copies, all do."""
    sweep = Path(config.run_dir).parent
    if (sweep / "sweep.json").exists() and (first := min(sweep.glob("*/config.yaml"), default=None)):
        _, record = read_config(first)
        if record.ignores_copies and "train" in record.inputs:
            return unrecorded(config, record.inputs["train"])
    return Seen()


def seen_by(entry: Entry, config: Config) -> Seen:
    """This may build a task, so it comes before the job's own is read."""
    if entry.seen:
        return Seen.unpacked(entry.seen)
    if wraps_module(config) and config.seed == entry.config["seed"]:
        return Seen()  # Its loaders are not built a second time, unless another seed could split their data anew.
    return _drawn_again(entry, config)


def unrecorded(earlier: Config, fingerprint: str | None) -> Seen:
    """For a run without a record: enough to draw its hold-out again, from the very same data."""
    division = Division.of(earlier.data)._asdict()
    return Seen(division=division, data=fingerprint, root=root_digest(earlier), ignores_copies=True)


def _drawn_again(entry: Entry, config: Config) -> Seen:
    """The record of a checkpoint that has none. It needs the run's data, where it was or where it is now."""
    earlier = Config(entry.config)
    seen = unrecorded(earlier, entry.data)
    if earlier.init_from:
        with contextlib.suppress(UserError):  # It may be gone.
            parent = seen_by_first_weights(config.replace({"init_from": earlier.init_from}))
            seen = seen._replace(trained=parent.trained)
    for keys in _ways_to_read(earlier, config):
        with contextlib.suppress(UserError, OSError):
            task = build_task(config.replace(keys), copy.deepcopy(entry.card))
            task.continue_from(entry.card)
            splits, fingerprint = read_splits(task, seen)
            if fingerprint == seen.data:
                return splits.seen._replace(root=seen.root)
    return seen._replace(trained=NO_KEYS, by_content=False)


def _ways_to_read(earlier: Config, config: Config) -> list[dict[str, Any]]:
    """The changes to `config` under which it may read the data as the `earlier` run did."""
    # Sections can name code, and so stay those of the command.
    kept = {f"data.{name}": value for name, value in earlier.data.items() if not isinstance(value, dict)}
    kept = {name: value for name, value in kept.items() if name not in ("data._target_", "data.cache_dir")}
    division = {f"data.{name}": value for name, value in Division.of(earlier.data)._asdict().items()}
    kept |= division | {"seed": earlier.seed, "trainer.limit_val_batches": 1.0, "trainer.limit_test_batches": 1.0}
    # The command may have a key, such as data.decimal, that reads the files as the run's version did.
    given = {name: value for name, value in config.flat().items() if name in kept and rule_of(name) == FREE}
    ways = [kept | {"data.root": config.data.root}, kept | given | division]
    if not is_url(earlier.data.root or ""):  # Only the command may name a URL.
        ways.append(kept)
    return [keys for number, keys in enumerate(ways) if keys not in ways[:number]]


@filesystem.remembering()
def find_scored(task: Task, split: str, seen: Seen) -> dict[str, Scored]:
    """The split, and any further sets that are scored with it."""
    if split == "train":
        sets = {split: _trained(task, seen)}
    else:
        sets = {split: _untrained(task, split, seen)}
        sets |= {name: _own(task, name, samples, seen) for name, samples in read_further_sets(task, split).items()}
    limit = task.config.trainer[f"limit_{split}_batches"] or 1.0
    return {name: scored.limited(limit, task.config.data) for name, scored in sets.items()}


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
        raise nothing_to_score(train.config.data.root or "the built-in data", FIX)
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
    return UserError(f"{task.config.data.root or 'the built-in data'} has no {split} split. Point data.root at one.")
