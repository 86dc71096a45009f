"""Telling the configs that this user has trained with from those that came with someone else's checkpoint.

Only the first kind may have its ${oc.env:...} read without `trust_checkpoint`. For each there is an empty file, named
by its digest, so a checkpoint whose config was edited is no longer the user's own.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from samestep import redact
from samestep.config.schema import Config


def for_checkpoint(config: Config) -> dict[str, Any]:
    """The config without its secrets, which is noted as this user's own if opening it will raise the question."""
    values = redact.stored(config.plain())
    if "${" in repr(values) or "://" in repr(values):
        with contextlib.suppress(OSError, RuntimeError):  # Without a home, `eval` names the keys to repeat.
            mark = _mark(values)
            mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            mark.touch()
    return values


def is_own(values: dict[str, Any]) -> bool:
    try:
        return _mark(values).exists()
    except (OSError, RuntimeError):
        return False


def _mark(values: dict[str, Any]) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "samestep", "own-configs-1", hashlib.sha256(ascii(values).encode()).hexdigest())
