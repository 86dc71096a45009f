"""Finding the samples that the weights have seen in today's data, and what follows where that cannot be done."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samestep import redact
from samestep.data.digests import digest
from samestep.data.identity import Keys, Source, keys_by_position, keys_of
from samestep.data.samples import Samples
from samestep.data.seen import Seen
from samestep.data.storage.filesystem import is_url
from samestep.engine.settings import TaskConfig
from samestep.engine.task import Task
from samestep.errors import UserError

NO_RECORD = "their checkpoint has no record of them, and their data is not there as it was"
OPAQUE = "those have random transforms, or load slowly. Give the data sets sample_hashes()."
UNSCORED = "train without scores, by trainer.limit_val_batches=0."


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


def doubt_about(seen: Seen, keys: Keys, fingerprint: str) -> Doubt | None:
    """For a hold-out. `keys` and `fingerprint` are those of today's training split."""
    if seen.by_content and not len(seen.trained):  # The weights are new.
        return None
    if fingerprint == seen.data:
        return None
    if not len(seen.trained):
        return Doubt(NO_RECORD)
    if not (seen.by_content and keys.by_content):
        return Doubt("the data is other than theirs, and cannot be compared without sample_hashes()")
    known = keys.among(seen.trained) | keys.among(seen.held)
    if keys.source is Source.WINDOWS and not known.all():
        lost = seen.sizes["train"] - len(keys.key_set(known))
        if lost > 1:  # Text that is appended changes the last window.
            return Doubt("running text is cut into other windows than theirs", is_own=bool(known.any()))
    if known.any():
        return None
    if keys.source is Source.HASHES:
        return Doubt("none is found again, as when all were edited or saved anew", refused=False, elsewhere=False)
    cause = "none is found again without sample_hashes(), as when a task's transforms or its scaling have changed"
    now, before = len(keys.key_set()), seen.sizes["train"]
    # Of as many samples as before, the same positions are held out. Nearly as many are likely an edited copy.
    return Doubt(cause, refused=now != before, is_own=abs(now - before) <= before / 10)


def find_trained(split: str, keys: Keys, seen: Seen, remarks: list[str]) -> np.ndarray:
    """Whether each sample of a split that the data brings was trained on, or must be taken to have been."""
    trained, scored = keys.among(seen.trained), keys.among(seen.held)
    if not seen.by_content and not len(seen.trained) and not seen.ignores_copies:
        remarks.append(f"warning: {split} is not compared with the samples of the weights' training: {NO_RECORD}.")
    elif seen.opaque and split in seen.sizes and not (trained | scored).any():
        remarks.append(f"warning: {split} is not compared with the samples of the weights' training: {OPAQUE}")
    elif seen.opaque and 0 < len(keys.key_set(scored)) < seen.sizes.get(split, 0) * 2 / 3:
        return trained | ~scored  # The data has been split anew, as by random_split with another seed.
    return trained


def training_keys(task: Task, whole: Samples, seen: Seen, fingerprint: str) -> Keys:
    """Data that the weights know gets the kind of keys that it had then."""
    name = split_name(task.config, "train")
    if fingerprint != seen.data or not len(seen.trained):
        return keys_of(whole, name)
    if seen.by_content:
        return keys_of(whole, f"all of {name}", patience=math.inf)
    return keys_by_position(whole)


def split_name(config: TaskConfig, split: str) -> str:
    """For `keys_of`. A job can also read the data of an earlier run, from another place or under another seed."""
    return f"{split} in {config.data.root} with seed {config.seed}"


def root_digest(config: TaskConfig) -> str:
    root = config.data.root
    return digest(str(Path(root).resolve()) if root and not is_url(root) else redact.comparable(root))
