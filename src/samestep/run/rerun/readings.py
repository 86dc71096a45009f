"""Why data that has not changed may be other data than in a run of an earlier release, which misread some."""

from samestep.config.schema import Config
from samestep.data.file_names import FORMATS, is_plain
from samestep.data.samples import Samples
from samestep.data.splits import find_tables
from samestep.data.storage import filesystem
from samestep.data.subsets import origin
from samestep.run.corrections import corrected
from samestep.run.directory import Earlier
from samestep.run.rerun.changes import Change
from samestep.settings import Rule

FIRST_FORMATS = (*FORMATS, ".txt", ".tab", ".json", ".ndjson")
OTHER_FILES = "other files may be found, and data.train_files, data.val_files and data.test_files choose them"


def with_reasons(changes: list[Change], earlier: Earlier, config: Config, splits: dict[str, Samples]) -> list[Change]:
    """The changes, with what is read otherwise now. Only the first release kept no fingerprint of validation data."""
    account = splits["train"].account()
    if not account:
        return changes
    if "val" in earlier.inputs:
        return _explained(changes, corrected(earlier.inputs, splits))
    changes = _explained(changes, [*account.corrections, OTHER_FILES])
    val = splits.get("val")
    own = val.account() if val and origin(val) is not origin(splits["train"]) else None
    if own and _may_be_new(own.files[0], account.files[0], config):
        why = ", if the run's version overlooked it. 'data.val_files=[]' goes on as before"
        changes.append(Change("data.root", "held out", own.files[0], Rule.REFUSED, "the validation data", why))
    return changes


def _explained(changes: list[Change], reasons: list[str]) -> list[Change]:
    why = f", as this version reads it otherwise than the run's did ({'; '.join(reasons)})" if reasons else ""
    return [change._replace(why=why) if change.key in ("data.root", "val", "test") else change for change in changes]


def _may_be_new(val: str, train: str, config: Config) -> bool:
    """The first release's fingerprint has the held-out samples too, so it does not show if they are now trained on.

    Of validation tables, it surely knew a plain val.csv beside a plain train.csv, and what a task's own code reads.
    """
    root = str(config.data.root)
    if all(is_plain(path, root) and path.lower().endswith(FIRST_FORMATS) for path in (val, train)):
        return False
    with filesystem.unless_unfit():
        return bool(config.data["val_files"]) or val in find_tables(root, "val", config.data)
    return False
