"""Finding the samples that the weights have seen in today's data, and what follows where that cannot be done."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from samestep import redact
from samestep.data.digests import digest
from samestep.data.identity import Keys, Source, keys_by_position, keys_of
from samestep.data.samples import Samples
from samestep.data.seen import Seen
from samestep.data.storage.filesystem import is_url
from samestep.engine.settings import TaskConfig
from samestep.engine.task import Task
from samestep.errors import UserError


class Doubt(NamedTuple):
    """Why some of a data set's samples may have been trained on, though their keys do not say so."""

    cause: str
    refused: bool  # if the data is the earlier run's own, changed
    elsewhere: bool  # It also holds for a data set in another place.

    def check(self, config: TaskConfig, seen: Seen, resumed: bool = False) -> Iterator[str]:
        """Yields the warning, if one is enough."""
        is_own = resumed or (config.data.root and root_digest(config) == seen.root)
        problem = f"samples that the weights were trained on could be scored, because {self.cause}"
        if is_own and self.refused:
            raise UserError(f"{problem}. Restore the data, or add a validation split of samples that are new.")
        if is_own or self.elsewhere:
            yield f"warning: {problem}."


def doubt_about(seen: Seen, keys: Keys, fingerprint: str) -> Doubt | None:
    """`keys` and `fingerprint` are those of today's training split."""
    if seen.by_content and not len(seen.trained):  # The weights are new.
        return None
    if fingerprint == seen.data:
        return None
    if not len(seen.trained):
        cause = "their checkpoint has no record of them, and their data is not there as it was"
        return Doubt(cause, refused=True, elsewhere=True)
    if not (seen.by_content and keys.by_content):
        cause = "the data is other than theirs, and cannot be compared without sample_hashes()"
        return Doubt(cause, refused=True, elsewhere=True)
    if keys.among(seen.trained).any():
        return None
    if keys.source is Source.LOADING:
        cause = "none is found again without sample_hashes(), as when a task scales its samples by the whole data set"
        return Doubt(cause, refused=True, elsewhere=False)
    return Doubt("none is found again, as when all were edited or saved anew", refused=False, elsewhere=False)


def training_keys(task: Task, whole: Samples, seen: Seen, fingerprint: str) -> Keys:
    """Data that the weights know gets the kind of keys that it had then."""
    name = f"train in {task.config.data.root}"
    if fingerprint != seen.data or not len(seen.trained):
        return keys_of(whole, name)
    if seen.by_content:
        return keys_of(whole, f"all of {name}", patience=math.inf)
    return keys_by_position(whole)


def root_digest(config: TaskConfig) -> str:
    root = config.data.root
    return digest(str(Path(root).resolve()) if root and not is_url(root) else redact.comparable(root))
