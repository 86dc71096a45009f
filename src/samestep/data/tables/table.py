"""Reading columns of a table, a row at a time. It may be several files. Cells stay the text that was typed."""

import contextlib
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, Self

from samestep.data.account import Account, NoLabels
from samestep.data.splits import find_tables, input_tables, turned_off
from samestep.data.splits.file_names import ALSO, FORMATS, SPLIT_OF, WORKBOOKS, parse, table_suffix
from samestep.data.splits.hub_configs import with_options
from samestep.data.storage import filesystem
from samestep.data.tables import arrow
from samestep.data.tables.answers import Answers, Classes, LabelSets, is_total
from samestep.data.tables.cells import cell_text, missing_labels
from samestep.data.tables.columns import Column, MissingColumn, matching, positions_as_headings
from samestep.data.tables.delimited import DelimitedFile
from samestep.data.tables.json_rows import JsonFile
from samestep.data.tables.table_file import Record, Scan, TableFile, TextTableFile
from samestep.data.tables.text_file import TextFile
from samestep.data.tables.workbook import Workbook
from samestep.errors import UserError

USUAL_HEADINGS = ("text", "label", "image", "prompt", "id")
SPLIT_COLUMN = "split"
NAMES_FILE = "labels.txt"  # beside a table: what its numbers stand for, a name on each line

# Reasons to leave a row out.
UNLABELLED = "unlabelled (-1 or null)"
MARKED = "their label is in data.missing_labels"
A_TOTAL = "a last row of totals"
OF_SPLIT = {split: f"their {SPLIT_COLUMN} is {split}, and data.{split}_files=[]" for split in SPLIT_OF.values()}


class Table:
    """A reader for a table in any supported format, such as CSV, JSONL, Parquet or a workbook.

    A table may consist of several files. `Table.find` gives you the one for a split. Name a column by its heading, by
    its position from 0, or by a tuple of headings, of which the first that exists is used.

    Args:
        place: A path or a URL, or a list of them.
        data: The config's `data` section, for keys such as `data.separator` and `data.encoding`.
        keeps_returns: Whether line ends within a quoted cell stay as in the file, instead of becoming LF.
    """

    def __init__(
        self,
        place: str | Path | Sequence[str | Path],
        data: Mapping[str, Any] | None = None,
        keeps_returns: bool = False,
    ) -> None:
        if isinstance(place, str | Path):
            place = [place]
        self.paths = [str(path) for path in place]
        self.path = self.paths[0]
        self.suffix = table_suffix(self.path)
        self.dialect = _dialect(with_options(self.path, data or {}))
        self.header = self.dialect.get("header") is not False
        self.without: Sequence[str] = self.dialect.get("without_splits", ())
        self.files = [_table_file(path, self.dialect, keeps_returns) for path in self.paths]
        self.left_out: Counter[str] = Counter()  # rows of the latest pass, by the reason
        self._keeps_returns = keeps_returns
        self._is_used: dict[str, bool] = {}  # for each heading that any pass has seen
        self._names_files: list[str] = []
        self._unlabelled_rows: list[int] = []

    @classmethod
    def find(cls, data: Mapping[str, Any], split: str) -> Self | None:
        """Return the split's table under `data.root`, such as `train.csv` or `dev-*.parquet`, or None if it has none.

        `data` is the config's `data` section.
        """
        paths = data["root"] and find_tables(data["root"], split, data)
        if not paths:
            return None
        table = cls(paths, data)
        return table.for_training(data) if split == "train" else table

    @classmethod
    def find_input(cls, data: Mapping[str, Any], path: str) -> Self | None:
        """Return the table at `path`, the `input` of `samestep predict`, or None for a folder without a table."""
        paths = input_tables(path)
        if paths or filesystem.children(path) is None:
            return cls(paths or path, data)
        return None

    @classmethod
    def of(cls, account: Account, data: Mapping[str, Any]) -> Self | None:
        """The table that samples were read from, with the same rows. None if they come from no table."""
        paths = [path for path in account.files if table_suffix(path) in FORMATS + ALSO]
        if len(paths) > 1:  # A file that only names the labels is no part of the table.
            paths = [path for path in paths if posixpath.basename(path) != NAMES_FILE]
        if not paths:
            return None
        table = cls(paths, data)
        return table.for_training(data) if account.splits_left_out else table

    def for_training(self, data: Mapping[str, Any]) -> Self:
        """Of one table for all splits, without the rows whose `split` column names a split that is turned off."""
        if not turned_off(data) or any(parse(path).split for path in self.paths):
            return self
        return type(self)(self.paths, self.dialect | {"without_splits": turned_off(data)}, self._keeps_returns)

    def copy(self) -> "Table":
        """To look at columns that are not to count as used."""
        return Table(self.paths, self.dialect, self._keeps_returns)

    @property
    def name(self) -> str:
        """The path, or a pattern for the files."""
        return self._pattern("*")

    @property
    def input(self) -> str:
        """What `predict` takes for these files and no others, or else for the first."""
        with contextlib.suppress(UserError):  # The pattern matches nothing.
            for pattern in (self._pattern("*"), self._pattern("[0-9]*")):
                if pattern == self.path or input_tables(pattern) == self.paths:
                    return pattern
        return self.path

    def _pattern(self, wildcard: str) -> str:
        if len(self.paths) == 1:
            return self.path
        start = posixpath.commonprefix(self.paths).rstrip("0123456789")
        return f"{start}{wildcard}{self.path[self.path.lower().rindex(self.suffix) :]}"

    # Rows.

    def headings(self, *expected: Column) -> list[str]:
        """Return the column names of the first file, or for JSON the keys of its first row.

        Give the columns that you expect, so that a title above the header is not mistaken for it.
        """
        return self.files[0].headings(expected)

    def rows(self, *columns: Column, nested: bool = False) -> Iterator[list[Any]]:
        """Yield each row as a list of its cells in `columns`, as text. With `nested`, a cell may also be a list."""
        for where, cells in self.records(*columns):
            yield [
                cell if nested and cell and isinstance(cell, list) else self.text(cell, column, where)
                for column, cell in zip(columns, cells, strict=True)
            ]

    def text(self, cell: Any, column: Column, where: str) -> str:
        return cell_text(cell, column, where)

    def records(self, *columns: Column, optional: Sequence[Column] = ()) -> Iterator[Record]:
        """Each row's cells as they are stored, and then those in `optional`, which are None where they are absent."""
        self.left_out.clear()
        if not self.without:
            yield from self._records(columns, optional)
            return
        for where, (*cells, name) in self._records(columns, [*optional, SPLIT_COLUMN]):
            split = SPLIT_OF.get(str(name).strip().lower(), "")
            if split in self.without:
                self.left_out[OF_SPLIT[split]] += 1
            else:
                yield Record(where, cells)

    def _records(self, columns: Sequence[Column], optional: Sequence[Column]) -> Iterator[Record]:
        scan = Scan(required=columns, optional=optional, is_used=self._is_used, left_out=self.left_out)
        records = chain.from_iterable(file.records(scan) for file in self._filled_files())
        first = next(records, None)
        if first is None:
            raise UserError(f"{self.name} has no rows.")
        yield first
        yield from records

    def _filled_files(self) -> Iterator[TableFile]:
        return (file for file in self.files if len(self.files) == 1 or not file.is_blank())

    # Labels.

    def labelled(self, *columns: Any) -> Iterator[list[str]]:
        """As `rows`, where the last column is the label, or is `Answers`. Unlabelled rows are left out."""
        *inputs, answers = columns
        names = self.label_names(answers)
        if not isinstance(answers, Answers):
            answers = Classes((answers,), self.dialect.get("missing_labels"), are_named=names is not None)
        wanted = [*inputs, *answers.columns]
        count = len(inputs)

        def answer_cells() -> Iterator[list[Any]]:
            return (cells[count:] for _, cells in self.records(*wanted))

        with self.needing_labels(answers.columns[0]):
            if all(map(answers.is_missing, answer_cells())):
                raise NoLabels(self.input)
        separators = (file.header(wanted).separator for file in self._filled_files() if isinstance(file, DelimitedFile))
        answers = answers.for_table(self.name, answer_cells(), separators)

        self._unlabelled_rows = []
        end = Record(where="", cells=[])
        for position, ((where, cells), following) in enumerate(pairwise(chain(self.records(*wanted), [end]))):
            ends_file = where.rpartition(", ")[0] != following.where.rpartition(", ")[0]
            if ends_file and is_total(cells, self._labels_in(where, wanted)):
                self._leave_out(position, A_TOTAL)
            elif answers.is_unlabelled(cells[count:]):
                self._leave_out(position, MARKED if "missing_labels" in self.dialect else UNLABELLED)
            else:
                texts = [self.text(cell, column, where) for column, cell in zip(inputs, cells, strict=False)]
                yield [*texts, answers.text(cells[count:], where, names)]
        if len(self._unlabelled_rows) == position + 1:
            raise NoLabels(self.input)

    @contextlib.contextmanager
    def needing_labels(self, column: Column) -> Iterator[None]:
        """Within it, the lack of this column means that the split has no labels."""
        try:
            yield
        except MissingColumn as error:
            if error.column != column:
                raise
            raise NoLabels(self.input, str(error)) from None

    def _leave_out(self, position: int, reason: str) -> None:
        self.left_out[reason] += 1
        self._unlabelled_rows.append(position)

    def _labels_in(self, where: str, columns: Sequence[Column]) -> Iterator[Any]:
        """The cells of the last column, in the whole file that a row is in."""
        for path in self.paths:
            if where.startswith(f"{path}, "):
                yield from (cells[-1] for _, cells in Table(path, self.dialect).records(*columns))

    def label_names(self, column: Column | Answers) -> list[str] | None:
        """What the column's numbers stand for, if the metadata that Hugging Face's `datasets` writes says so."""
        if not isinstance(column, Answers):
            return arrow.class_names(self.paths, column, in_lists=False)
        if isinstance(column, LabelSets) and len(column.columns) == 1:
            return arrow.class_names(self.paths, column.columns[0], in_lists=True) or self._listed_names()
        return None

    def _listed_names(self) -> list[str] | None:
        folder = posixpath.dirname(self.path)
        path = filesystem.join(folder, NAMES_FILE)
        if NAMES_FILE not in (filesystem.children(folder) or {}) or path in self.paths:
            return None
        names = TextFile(path, self.dialect["encoding"]).names()
        if all(re.search(r"\t|^\d+($|[\s,:])", name) for name in names):  # It is a table, or has numbers for names.
            return None
        self._names_files = [path]
        return names

    # What there is to tell, once the rows have been read.

    def notes(self) -> list[str]:
        notes = [note for file in self.files for note in file.notes()]
        name = posixpath.basename(self.path)
        for key in (*TextTableFile.keys, *Workbook.keys):
            if self.dialect.get(key) is not None and not any(key in file.keys for file in self.files):
                notes.append(f"data.{key} has no effect on {name}.")
        if not self.header and "names" not in self.dialect:
            headings = self.headings()
            if headings != positions_as_headings(len(headings)):
                notes.append(f"data.header=false has no effect on {name}, which names its columns.")
            elif self._begins_like_a_header(headings):
                notes.append(f"the first row of {name} looks like a header, and data.header=false makes it a sample.")
        return notes

    def _begins_like_a_header(self, positions: list[str]) -> bool:
        with filesystem.unless_unfit():  # A column that nothing reads may hold an error.
            for _, cells in islice(self.files[0].records(Scan(optional=positions)), 1):
                return bool(matching(USUAL_HEADINGS, [str(cell) for cell in cells]))
        return False

    def account(self) -> Account:
        """Return the files and columns that were read and the rows that were left out. Call it after reading."""
        return Account(
            files=[*self.paths, *self._names_files],
            columns=[heading for heading, is_used in self._is_used.items() if is_used],
            other_columns=[heading for heading, is_used in self._is_used.items() if not is_used],
            left_out=dict(self.left_out),
            unlabelled_rows=self._unlabelled_rows,
            splits_left_out=any(reason in self.left_out for reason in OF_SPLIT.values()),
        )


def _dialect(data: Mapping[str, Any]) -> dict[str, Any]:
    """The part of `data` that decides a table's rows. It can stand in the place of `data`."""
    dialect = {key: data.get(key) for key in TextTableFile.keys}
    if data.get("header") is False:
        dialect["header"] = False
    for key in ("sheet", "names"):
        if data.get(key) is not None:
            dialect[key] = data[key]
    if data.get("missing_labels"):
        dialect["missing_labels"] = missing_labels(data)
    if data.get("without_splits"):
        dialect["without_splits"] = data["without_splits"]
    return dialect


def _table_file(path: str, dialect: Mapping[str, Any], keeps_returns: bool) -> TableFile:
    suffix = table_suffix(path)
    if suffix not in FORMATS + ALSO:
        raise UserError(f"{path} is not a table that can be read. Save it as one of: {', '.join(FORMATS)}.")
    if suffix in WORKBOOKS:
        return Workbook(path, dialect)
    if suffix in arrow.SUFFIXES:
        return arrow.ArrowFile(path, dialect)
    if "json" in suffix:
        return JsonFile(path, dialect, keeps_returns)
    return DelimitedFile(path, dialect, keeps_returns)
