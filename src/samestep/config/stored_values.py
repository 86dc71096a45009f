"""The values by which a checkpoint's config reaches outside its file, and whether that config is the user's own.

Only a config that this user has trained with may have its ${oc.env:...} read without `trust_checkpoint`. For each there
is an empty file, named by its digest, so a checkpoint whose config was edited is no longer the user's own.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samestep import redact
from samestep.config.schema import Config
from samestep.errors import UserError
from samestep.formats import Entry, outdated_reading
from samestep.settings import is_within

REMOTE = re.compile(r"\s*(?!file:///)\S*://")
OF_THE_DATA = ("data.root", "data.train_files", "data.val_files", "data.test_files", "data.val_sets")
TRUST = "set trust_checkpoint=true, or pass trust=True to samestep.load"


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


class StoredValues:
    def __init__(self, path: Path, entry: Entry, *, trust: bool, reads_data: bool) -> None:
        """`reads_data` says that the command reads the checkpoint's data."""
        self.path, self.trust, self.reads_data = path, trust, reads_data
        self.vouched = trust or is_own(entry.config)
        self.warnings: list[str] = []
        if entry.read_by:
            self.warnings.append(f"{outdated_reading(entry.read_by)}.")

    def to_use(self, stored: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
        """The dotted keys of `stored`, with the values to run with. `asked` is the command line's and conf/'s."""
        redact.learn_stored(stored)  # Not every file was written without its secrets.
        values = with_secrets_of(stored, asked)
        for name, value in stored.items():
            if name not in asked or values[name] != asked[name]:
                values[name] = self._settled(name, value)
        return values

    def _settled(self, name: str, value: Any) -> Any:
        address = next((leaf for _, leaf in redact.leaves(value) if isinstance(leaf, str) and REMOTE.match(leaf)), None)
        if address and not self.trust:
            if is_within(name, *OF_THE_DATA) and not self.reads_data:
                return None
            if (is_within(name, "data") and self.reads_data) or not self.vouched:
                raise UserError(
                    f"{self.path} names {name}={address} and a checkpoint may not choose what is fetched. "
                    f"Repeat {name} on the command line, with its credentials if it needs any, or {TRUST}."
                )
        return redact.map_leaves(value, lambda _, leaf: self._filled(name, leaf))

    def _filled(self, name: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        variables = redact.REFERENCE.findall(value)
        if "${" in redact.REFERENCE.sub("", value) and not self.vouched:  # Hydra resolves it when it builds a part.
            raise UserError(
                f"{self.path} names {name}={value} and so could read your environment. "
                f"Repeat {name} on the command line, or {TRUST}."
            )
        if variables and self.vouched and all(variable in os.environ for variable in variables):
            redact.learn({name: value})
            return redact.REFERENCE.sub(lambda found: os.environ[found[1]], value)
        if not redact.is_withheld(value):
            return value
        if not variables:
            fix = "repeat it on the command line"
        elif self.vouched:
            fix = f"set {' and '.join(variables)} in the environment"
        else:
            fix = f"repeat it on the command line. To let the checkpoint read your {' and '.join(variables)}, {TRUST}"
        self.warnings.append(
            f"{name} is a secret that {self.path} does not hold, and is {redact.HIDDEN} here. If it is needed, {fix}."
        )
        return redact.HIDDEN


def with_secrets_of(stored: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """`stored`, with the value of `live` for each dotted key at which the two differ by a secret alone."""
    before, now = redact.comparable(stored), redact.comparable(live)
    same = [name for name in stored if name in live and stored[name] != live[name] and before[name] == now[name]]
    return {**stored, **{name: live[name] for name in same}}
