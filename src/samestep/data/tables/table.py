"""Reading columns of a table, a row at a time. It may be several files. Cells stay the text that was typed."""

import contextlib
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

from samestep.data.account import Account, NoLabels
from samestep.data.file_names import ALSO, FORMATS, SPLIT_OF, WORKBOOKS, parse, table_suffix
from samestep.data.hub_configs import with_options
from samestep.data.splits import find_tables, input_tables, turned_off
from samestep.data.storage import filesystem
from samestep.data.tables import arrow, workbook
from samestep.data.tables.answers import (
    A_TOTAL,
    Answers,
    LabelSets,
    is_empty,
    is_total,
    missing_labels,
    spelling,
)
from samestep.data.tables.columns import (
    Column,
    MissingColumn,
    find_columns,
    first_name,
    matching,
    positions_as_headings,
)
from samestep.data.tables.delimited import Delimited, Header
from samestep.data.tables.json_rows import json_rows
from samestep.data.tables.text_file import LINE_LIMIT as LINE_LIMIT
from samestep.data.tables.text_file import TextFile
from samestep.errors import UserError

DIALECT = ("encoding", "separator", "quoted")  # keys of `data` that settle how a file is read
USUAL_HEADINGS = ("text", "label", "image", "prompt", "id")
UNLABELLED, MARKED = "unlabelled (-1 or null)", "their label is in data.missing_labels"
SPLIT_COLUMN = "split"
NAMES_FILE = "labels.txt"  # beside a multi-label table: what its numbers stand for, a name on each line


class Record(NamedTuple):
    where: str  # the file and the line
    cells: list[Any]


class Table:
    def __init__(
        self,
        place: str | Path | Sequence[str | Path],
        data: Mapping[str, Any] | None = None,
        keeps_returns: bool = False,
    ) -> None:
        """`place` is a path or a URL, or a list of them, and `data` is the config's section of that name.

        With `keeps_returns`, a line within a quoted cell ends as it does in the file, and not always in LF.
        """
        self.paths = [str(place)] if isinstance(place, str | Path) else [str(path) for path in place]
        self.path = self.place = self.paths[0]
        self._data = data = with_options(self.path, data or {})
        self._keeps_returns = keeps_returns
        self.dialect = {key: data.get(key) for key in DIALECT}
        self.header = data.get("header") is not False
        if not self.header:
            self.dialect["header"] = False
        self.dialect |= {key: data[key] for key in ("sheet", "names") if data.get(key) is not None}
        self.missing = missing_labels(data)
        if self.missing:
            self.dialect["missing_labels"] = self.missing
        self.without: Sequence[str] = data.get("without_splits", ())
        if self.without:
            self.dialect["without_splits"] = self.without
        self.suffix = table_suffix(self.path)
        self._files: dict[str, TextFile] = {}
        self._workbooks: dict[str, workbook.Workbook] = {}
        for path in self.paths:
            suffix = table_suffix(path)
            if suffix in WORKBOOKS:
                self._workbooks[path] = workbook.Workbook(path, data.get("sheet"), self.header)
            elif suffix not in FORMATS + ALSO:
                raise UserError(f"{path} is not a table that can be read. Save it as one of: {', '.join(FORMATS)}.")
            elif suffix not in arrow.SUFFIXES:
                self._files[path] = TextFile(path, self.dialect["encoding"], keeps_returns)
        self._columns: dict[str, bool] = {}  # those that were seen, and whether each was used
        self._left_out: Counter[str] = Counter()
        self._names_files: list[str] = []
        self._unlabelled_rows: list[int] = []

    @classmethod
    def find(cls, data: Mapping[str, Any], split: str) -> Self | None:
        """The split's table under `data.root`, such as train.csv or dev-*.parquet. None if there is none."""
        paths = find_tables(data["root"], split, data) if data["root"] else []
        if not paths:
            return None
        return cls(paths, data).for_training(data) if split == "train" else cls(paths, data)

    @classmethod
    def of(cls, account: Account, data: Mapping[str, Any]) -> Self | None:
        """The table that samples were read from, with the same rows. None if they come from no table."""
        paths = [path for path in account.files if table_suffix(path) in FORMATS + ALSO]
        if paths[1:]:  # A file that only names the labels is no part of the table.
            paths = [path for path in paths if posixpath.basename(path) != NAMES_FILE]
        if not paths:
            return None
        table = cls(paths, data)
        return table.for_training(data) if account.splits_left_out else table

    def for_training(self, data: Mapping[str, Any]) -> Self:
        """Of one table for all splits, without the rows whose `split` column names a split that is turned off."""
        if not turned_off(data) or any(parse(path).split for path in self.paths):
            return self
        return type(self)(self.paths, {**self._data, "without_splits": turned_off(data)}, self._keeps_returns)

    @property
    def name(self) -> str:
        """The path, or a pattern for the files."""
        return self._pattern("*")

    @property
    def input(self) -> str:
        """What `predict` takes for these files and no others, or else for the first."""
        patterns = map(self._pattern, ("*", "[0-9]*")) if self.paths[1:] else ()
        with contextlib.suppress(UserError):  # The pattern matches nothing.
            return next((pattern for pattern in patterns if input_tables(pattern) == self.paths), self.path)
        return self.path

    def _pattern(self, wildcard: str) -> str:
        if len(self.paths) == 1:
            return self.path
        start = posixpath.commonprefix(self.paths).rstrip("0123456789")
        return f"{start}{wildcard}{self.path[self.path.lower().rindex(self.suffix) :]}"

    @property
    def encoding(self) -> str:
        return self._files[self.path].encoding if self.path in self._files else "utf-8"

    def is_blank(self, path: str) -> bool:
        """Spark leaves empty parts."""
        return path in self._files and not any(map(str.strip, self._files[path].lines()))

    def parts(self) -> list["Table"]:
        return [Table(path, self.dialect, self._keeps_returns) for path in self.paths]

    def lines(self) -> Iterator[str]:
        for file in self._files.values():
            yield from file.lines()

    def headings(self, *expected: Column) -> list[str]:
        """Of the first file, or of its first row if it is JSON. Columns that are `expected` tell a title from them."""
        if self.suffix in arrow.SUFFIXES:
            return arrow.schema(self.path).names
        if self.path in self._workbooks:
            return self._workbooks[self.path].header(expected).cells
        if "json" in self.suffix:
            return next((list(row) for _, row in json_rows(self._files[self.path], self.header)), [])
        return self._delimited(self.path, expected).header.cells

    def label_names(self, column: Column | Answers) -> list[str] | None:
        """What the column's numbers stand for, if the metadata that Hugging Face's `datasets` writes says so."""
        if isinstance(column, Answers):
            is_listed = isinstance(column, LabelSets) and len(column.columns) == 1
            return (self._described(column.columns[0], in_lists=True) or self._listed()) if is_listed else None
        return self._described(column, in_lists=False)

    def _listed(self) -> list[str] | None:
        folder = posixpath.dirname(self.path)
        path = filesystem.join(folder, NAMES_FILE)
        if NAMES_FILE not in (filesystem.children(folder) or {}) or path in self.paths:
            return None
        names = [line.strip() for line in TextFile(path, self.dialect["encoding"]).lines() if line.strip()]
        if all(re.search(r"\t|^\d+($|[\s,:])", name) for name in names):  # It is a table, or has numbers for names.
            return None
        self._names_files = [path]
        return names

    def _described(self, column: Column, in_lists: bool) -> list[str] | None:
        found = {}
        for path in self.paths:
            features = arrow.features(path) if table_suffix(path) in arrow.SUFFIXES else {}
            about = [list(features.values())[position] for position in matching(column, list(features))]
            if in_lists and about:  # a Sequence, a List, or a plain list with one feature
                about = about[0] if isinstance(about[0], list) else [about[0].get("feature", about[0])]
            if about and isinstance(about[0], dict) and about[0].get("_type") == "ClassLabel" and about[0].get("names"):
                found[tuple(map(str, about[0]["names"]))] = path
        if len(found) > 1:
            raise UserError(f"{' and '.join([*found.values()][:2])} name their labels differently. Keep one data set.")
        return [*next(iter(found))] if found else None

    def rows(self, *columns: Column, nested: bool = False) -> Iterator[list[Any]]:
        """Each row's cells in `columns`, as text. With `nested`, a cell may also be a list."""
        for where, cells in self.records(*columns):
            yield [
                cell if nested and cell and isinstance(cell, list) else self.text(cell, column, where)
                for column, cell in zip(columns, cells, strict=True)
            ]

    def labelled(self, *columns: Any) -> Iterator[list[str]]:
        """As `rows`, where the last column is the label. Rows that the metadata marks as unlabelled are left out."""
        if isinstance(columns[-1], Answers):
            yield from self._answered(columns[:-1], columns[-1])
            return
        named, kept = self.label_names(columns[-1]) is not None, 0

        def is_unlabelled(cells: list[Any]) -> bool:
            return (named and cells[-1] in (None, -1)) or bool(self.missing and spelling(cells[-1]) in self.missing)

        try:
            for where, cells in self._samples(columns, is_unlabelled):
                if not kept and is_empty(cells[-1]) and all(is_empty(row[-1]) for _, row in self.records(*columns)):
                    break
                if isinstance(cells[-1], list):
                    raise UserError(
                        f"{where}: the {first_name(columns[-1])!r} cell holds a list, not one value. "
                        "For several labels in a row, set task.problem=multilabel."
                    )
                yield [self.text(cell, column, where) for column, cell in zip(columns, cells, strict=True)]
                kept += 1
        except MissingColumn as error:
            if kept or error.column != columns[-1]:
                raise
            raise NoLabels(self.input, str(error)) from None
        if not kept:
            raise NoLabels(self.input)

    def _samples(self, columns: Sequence[Column], is_unlabelled: Callable[[list[Any]], bool]) -> Iterator[Record]:
        self._unlabelled_rows = []
        records = chain(self.records(*columns), [Record("", [])])
        for position, (record, following) in enumerate(pairwise(records)):
            is_last = record.where.rpartition(", ")[0] != following.where.rpartition(", ")[0]
            if is_last and is_total(record.cells, self._labels_in(record.where, columns)):
                self._left_out[A_TOTAL] += 1
            elif is_unlabelled(record.cells):
                self._left_out[MARKED if self.missing else UNLABELLED] += 1
            else:
                yield record
                continue
            self._unlabelled_rows.append(position)

    def _labels_in(self, where: str, columns: Sequence[Column]) -> Iterator[Any]:
        """The cells of the last column, in the whole file that a row is in."""
        for path in self.paths:
            if where.startswith(f"{path}, "):
                yield from (cells[-1] for _, cells in Table(path, self._data).records(*columns))

    def _answered(self, columns: Sequence[Column], answers: Answers) -> Iterator[list[str]]:
        names, count = self.label_names(answers), len(columns)
        try:
            if all(answers.is_missing(cells[count:]) for _, cells in self.records(*columns, *answers.columns)):
                raise NoLabels(self.input)
        except MissingColumn as error:
            if error.column != answers.columns[0]:
                raise
            raise NoLabels(self.input, str(error)) from None
        wanted = (*columns, *answers.columns)
        filled = (path for path in self._files if "json" not in table_suffix(path) and not self.is_blank(path))
        separators = {self._delimited(path, wanted).header.separator for path in islice(filled, 1)}
        answers = answers.for_table(self.name, (cells[count:] for _, cells in self.records(*wanted)), separators)
        for where, cells in self._samples(wanted, lambda cells: answers.is_unlabelled(cells[count:])):
            inputs = [self.text(cell, column, where) for column, cell in zip(columns, cells, strict=False)]
            yield [*inputs, answers.text(cells[count:], where, names)]

    def records(self, *columns: Column, optional: Sequence[Column] = ()) -> Iterator[Record]:
        """Each row's cells as they are stored, and then those in `optional`, which are None where they are absent."""
        self._left_out.clear()
        if not self.without:
            yield from self._records(columns, optional)
            return
        for where, (*cells, named) in self._records(columns, [*optional, SPLIT_COLUMN]):
            split = SPLIT_OF.get(str(named).strip().lower())
            if split in self.without:
                self._left_out[f"their {SPLIT_COLUMN} is {split}, and data.{split}_files=[]"] += 1
            else:
                yield Record(where, cells)

    def _records(self, columns: Sequence[Column], optional: Sequence[Column]) -> Iterator[Record]:
        empty = True
        for path in self.paths:
            keys: list[str] | None = None
            for where, headings, cells in self._cells(path, columns, optional):
                if headings != keys:
                    source = f"{path}, {where}," if "json" in table_suffix(path) else path
                    keys, wanted = headings, self._positions(headings, columns, optional, source)
                empty = False
                yield Record(f"{path}, {where}", [None if at is None else cells[at] for at in wanted])
        if empty:
            raise UserError(f"{self.name} has no rows.")

    def text(self, cell: Any, column: Column, where: str) -> str:
        problem = f"holds a {type(cell).__name__}, not one value" if isinstance(cell, list | dict | bytes) else ""
        text = str(cell).lower() if isinstance(cell, bool) else str(cell)
        if is_empty(cell):
            problem = "is empty"
        elif not text.isascii() and len(text.encode(errors="ignore").decode()) < len(text):
            problem = "holds half of a character"
        if problem:
            raise UserError(f"{where}: the {first_name(column)!r} cell {problem}. Mend or remove the row.")
        return text

    def notes(self) -> list[str]:
        guesses = {path: file.guess() for path, file in self._files.items()}
        notes = [
            f"{posixpath.basename(path)} is read as {guess}. If that is wrong, set data.encoding."
            for path, guess in guesses.items()
            if guess
        ]
        notes += [note for book in self._workbooks.values() for note in book.notes]
        name = posixpath.basename(self.path)
        takers = dict.fromkeys(DIALECT, bool(self._files)) | {"sheet": bool(self._workbooks)}
        for key, is_taken in takers.items():
            if self.dialect.get(key) is not None and not is_taken:
                notes.append(f"data.{key} has no effect on {name}.")
        if not self.header and "names" not in self.dialect:
            headings = self.headings()
            if headings != positions_as_headings(len(headings)):
                notes.append(f"data.header=false has no effect on {name}, which names its columns.")
            elif matching(USUAL_HEADINGS, [str(cell) for cell in next(self._cells(self.path, (), ()))[2]]):
                notes.append(f"the first row of {name} looks like a header, and data.header=false makes it a sample.")
        return notes

    def account(self) -> Account:
        """It is complete once the rows have been read."""
        used, others = ([name for name, is_used in self._columns.items() if is_used == side] for side in (True, False))
        return Account(
            files=[*self.paths, *self._names_files],
            columns=used,
            other_columns=others,
            left_out=dict(self._left_out),
            unlabelled_rows=self._unlabelled_rows,
            splits_left_out=any(reason.startswith(f"their {SPLIT_COLUMN} ") for reason in self._left_out),
        )

    def _positions(
        self, headings: list[str], columns: Sequence[Column], optional: Sequence[Column], source: str
    ) -> list[int | None]:
        found: list[int | None] = [*find_columns(columns, headings, source)]
        for column in optional:
            found.append(find_columns([column], headings, source)[0] if matching(column, headings) else None)
        for position, heading in enumerate(headings):
            if heading.strip():
                self._columns[heading] = self._columns.get(heading, False) or position in found
        return found

    def _cells(
        self, path: str, columns: Sequence[Column], optional: Sequence[Column]
    ) -> Iterator[tuple[str, list[str], list[Any]]]:
        """Where each row of a file is, its headings, and its cells."""
        suffix = table_suffix(path)
        if suffix in arrow.SUFFIXES:
            headings = arrow.schema(path).names
            wanted = [headings[at] for at in self._positions(headings, columns, optional, path) if at is not None]
            for number, row in enumerate(arrow.rows(path, wanted)):
                yield f"row {number}", headings, [row.get(heading) for heading in headings]
        elif path in self._workbooks:
            header = self._workbooks[path].header(columns)
            positions = [at for at in self._positions(header.cells, columns, optional, path) if at is not None]
            for where, values in self._workbooks[path].rows(header, positions, self._left_out):
                yield where, header.cells, values
        elif "json" in suffix:
            for where, row in json_rows(self._files[path], self.header):
                yield where, list(row), list(row.values())
        elif not self.paths[1:] or not self.is_blank(path):
            file = self._delimited(path, columns)
            self._positions(file.header.cells, columns, optional, path)  # A missing column comes before a bad row.
            for line, cells in file.rows(self._left_out):
                yield f"line {line}", file.header.cells, cells

    def _delimited(self, path: str, columns: Sequence[Column]) -> Delimited:
        lines, names = self._files[path].lines, self.dialect.get("names")
        has_names = self.header and not names
        file = Delimited(path, lines, columns, self.dialect["separator"], self.dialect["quoted"], has_names)
        if names:  # A data set's README gives them, in place of the first line if that is a header.
            if len(names) != len(file.header.cells):
                raise UserError(
                    f"{path} has {len(file.header.cells)} columns, and README.md names {len(names)}. "
                    "Mend the names, or set data.separator."
                )
            file.header = Header(int(self.header), file.header.separator, names)
        return file
