"""Why data that has not changed may be other data than in a run of an earlier release, which misread some."""

import posixpath
from collections.abc import Sequence

from samestep.config.schema import Config
from samestep.data.plain_splits import plain_table
from samestep.data.samples import Samples
from samestep.data.splits import find_tables
from samestep.data.tables import Table
from samestep.run.corrections import corrected
from samestep.run.directory import Earlier
from samestep.run.rerun.changes import Change
from samestep.settings import Rule


def with_reasons(changes: list[Change], earlier: Earlier, config: Config, splits: dict[str, Samples]) -> list[Change]:
    """The changes, with what is read otherwise now. Only the first release kept no fingerprint of validation data."""
    account = splits["train"].account()
    if not account:
        return changes
    if "val" in earlier.inputs:
        later = [words for words in account.corrections if "data.train_on_all_rows" in words]
        return _explained(changes, ([] if "copies" in earlier.inputs else later) + corrected(earlier.inputs, splits))
    reasons = list(account.corrections)
    root = str(config.data.root)
    plain = plain_table(root, "train") if _was_found(account.files, "train", config) else None
    if plain and [plain] != [*account.files]:
        name, now = posixpath.basename(plain), Table(account.files).name
        reasons.append(f"the split is now {posixpath.relpath(now, root)}. data.train_files={name} reads as before")
    changes = _explained(changes, reasons)
    val = splits["val"].account() if "val" in splits else None
    if val and (val.overlooked or (_was_found(val.files, "val", config) and not plain_table(root, "val"))):
        now = posixpath.relpath(val.files[0], root)
        why = ", as the run's version overlooked it. 'data.val_files=[]' goes on as before"
        changes.append(Change("data.root", "held out from train", now, Rule.REFUSED, "the validation data", why))
    return changes


def _explained(changes: list[Change], reasons: list[str]) -> list[Change]:
    why = f", as this version reads it otherwise than the run's did ({'; '.join(reasons)})" if reasons else ""
    return [change._replace(why=why) if change.key in ("data.root", "val", "test") else change for change in changes]


def _was_found(files: Sequence[str], split: str, config: Config) -> bool:
    """By their names, and not through a key or by a task's own code."""
    root = config.data.root
    return (
        bool(root) and config.data[f"{split}_files"] is None and [*files] == find_tables(str(root), split, config.data)
    )
