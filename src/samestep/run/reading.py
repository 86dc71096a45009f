"""Reading one of a task's splits, and telling a file that only resembles one."""

import contextlib
import posixpath

from samestep.data.account import NoLabels
from samestep.data.file_names import SPLIT_OF, starts_with_split
from samestep.data.plain_splits import plain_table
from samestep.data.samples import Samples, as_samples
from samestep.data.settings import SourceSettings
from samestep.data.sources import check_parts
from samestep.data.splits import find_tables
from samestep.data.storage import filesystem
from samestep.data.tables import Table
from samestep.engine.task import Task
from samestep.errors import UserError


def read_split(task: Task, split: str, remarks: list[str] | None = None) -> Samples | None:
    """Beside train.csv, a file such as test_data.csv may be anything. Without train's columns, it is not that split."""
    data = task.config.data
    try:
        samples = as_samples(task.read(split))
    except UserError as error:
        root = data.root if split != "train" and data[f"{split}_files"] is None else None
        if not root or (isinstance(error, NoLabels) and split == "test") or not _is_only_likely(root, split):
            raise
        if _has_the_training_columns(data, split):
            raise UserError(f"{error} If that is no {split} split, set 'data.{split}_files=[]'.") from error
        if remarks is not None:
            remarks.append(f"warning: what looks like a {split} split is not used, because {error}")
        return None
    if samples:
        check_parts(samples, split, data)
    return samples


def _is_only_likely(root: str, split: str) -> bool:
    """Whether the training table has a plain name, and this split's tables lie in a folder or have more to theirs."""
    train = plain_table(root, "train")
    if not train or not starts_with_split(posixpath.basename(train)):
        return False
    with contextlib.suppress(UserError):  # There are several.
        names = [posixpath.relpath(path, root) for path in find_tables(root, split)]
        return bool(names) and ("/" in names[0] or not starts_with_split(names[0]))
    return not any(SPLIT_OF.get(name.lower().partition(".")[0]) == split for name in filesystem.children(root) or {})


def _has_the_training_columns(data: SourceSettings, split: str) -> bool:
    """Two of them are enough, since either table may have columns that nothing reads."""
    with contextlib.suppress(UserError):
        tables = [Table.find(data, name) for name in ("train", split)]
        ours, theirs = ({name.casefold() for name in table.headings()} if table else set() for table in tables)
        return len(ours & theirs) >= min(len(ours), 2)
    return False
