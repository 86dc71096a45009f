"""Reading one of a task's splits, and telling a file that only resembles one."""

from samestep.data.account import NoLabels
from samestep.data.file_names import is_plain
from samestep.data.samples import Samples, as_samples
from samestep.data.settings import SourceSettings
from samestep.data.sources import check_parts
from samestep.data.splits import DataRoot, find_tables
from samestep.data.storage import filesystem
from samestep.data.tables import Table
from samestep.data.tables.columns import MissingColumn, matching
from samestep.engine.protocols import read_and_inspect
from samestep.engine.task import Task
from samestep.errors import UserError


class OtherShape(NoLabels):
    """A test table that the run's keys cannot read, for `predict` either."""


@filesystem.remembering()
def read_split(task: Task, split: str, remarks: list[str] | None = None) -> Samples | None:
    """A table that is not the split after all is named in `remarks`."""
    data = task.config.data
    try:
        samples = as_samples(read_and_inspect(task, split))
    except UserError as error:
        paths = _tables_to_blame(error, data, split)
        if not paths:
            raise
        if split == "test" and isinstance(error, MissingColumn) and _lacks_labels(data):
            raise OtherShape(paths[0], f"{paths[0]} lacks the training table's columns.") from error
        if not _is_something_else(data, split, paths[0]):
            raise UserError(f"{error} If that is no {split} split, set 'data.{split}_files=[]'.") from error
        if remarks is not None:
            remarks.append(f"warning: what looks like a {split} split is not used, because {error}")
        return None
    if samples:
        check_parts(samples, split, data)
    return samples


def _tables_to_blame(error: UserError, data: SourceSettings, split: str) -> list[str]:
    """The tables that were taken for the split by their names alone, if the fault may be that they are none."""
    if split == "train" or not data.root or data[f"{split}_files"] is not None or filesystem.is_fault(error):
        return []
    if split == "test" and isinstance(error, NoLabels):
        return []
    with filesystem.unless_unfit():
        return find_tables(data.root, split, data)
    return []


def _lacks_labels(data: SourceSettings) -> bool:
    """As GLUE's test.tsv does. Without a header, only the number of columns can tell."""
    ours, theirs = _headings(data, "train"), _headings(data, "test")
    if data.header:
        return not matching(data.label_column, theirs)
    return len(theirs) < len(ours)


def _is_something_else(data: SourceSettings, split: str, path: str) -> bool:
    """Beside a plain train.csv, test_data.csv or test/results.json may be anything, unless two columns agree."""
    root = DataRoot(str(data.root), data)
    train = root.tables("train")
    if not train or not is_plain(train[0], root.path) or is_plain(path, root.path) or root.chosen(split):
        return False
    ours, theirs = ({name.casefold() for name in _headings(data, each)} for each in ("train", split))
    return len(ours & theirs) < min(len(ours), 2) or not ours


def _headings(data: SourceSettings, split: str) -> list[str]:
    with filesystem.unless_unfit():
        table = Table.find(data, split)
        return table.headings() if table else []
    return []
