"""Finding the samples that the weights have seen in today's data, and what follows where that cannot be done."""

import math
from collections.abc import Iterator
from functools import cached_property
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
from samestep.engine.task import Task, output_names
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
