"""Columns that go with a table's samples: the one that groups them, and those that predictions carry along."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import MAX_PREC, Context, Decimal
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from samestep.data.account import Account
from samestep.data.extras import account_of, first_rows_of, groups_of
from samestep.data.samples import Samples, origin, positions
from samestep.data.settings import SourceSettings
from samestep.data.splits import input_tables
from samestep.data.tables import Table, arrow
from samestep.data.tables.columns import Column, MissingColumn, find_columns, matching
from samestep.data.tables.json_rows import JsonFile
from samestep.data.tables.table_file import Record
from samestep.errors import UserError

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?", re.ASCII)
EXACTLY = Context(MAX_PREC)
OWN_WAY = "A data set of your own can define groups_by(column), which returns each sample's group."


class Groups(NamedTuple):
    as_written: np.ndarray  # each sample's, numbered from 0 by their spelling
    names: list[str]  # of each spelling. Those of one number, or of one text in Unicode, are equal here
    notes: list[str]  # what the console should say of how they were found

    def numbers(self) -> np.ndarray:
        """Each sample's group, numbered from 0."""
        return _numbered(self.names)[0][self.as_written]


def read_groups(samples: Samples, data: SourceSettings, column: str, split: str = "train") -> Groups:
    whole = origin(samples)
    groups = _read_groups(whole, data, column, split)
    if samples is whole:
        return groups
    numbers, kept = _numbered(groups.as_written[positions(samples)].tolist())
    return Groups(numbers, [groups.names[number] for number in kept], groups.notes)


def _read_groups(whole: Samples, data: SourceSettings, column: str, split: str) -> Groups:
    own = groups_of(whole, column)
    if own is not None:
        return _groups(own, [])
    account = account_of(whole)
    table = Table.of(account, data) if account else Table.find(data, split)
    if not table:
        raise UserError(
            f"data.group_column={column} needs a table with that column, and the {split} samples come from none. "
            f"List them in one, such as {split}.csv. {OWN_WAY}"
        )
    assumed = f"the samples are taken to be the rows of {table.name}, in order. If not, define groups_by(column)"
    try:
        return _groups(_cells(table, column, whole, data), [] if account else [assumed])
    except MissingColumn as error:
        lack = str(error).partition(" It has: ")[0]  # It names the file, and in JSON the line.
        raise UserError(f"data.group_column: {lack} It has: {error.found}.") from error


def _groups(cells: Iterable[Any], notes: list[str]) -> Groups:
    numbers, spellings = _numbered(cells)
    return Groups(numbers, list(map(_name, spellings)), notes)


def _name(spelling: Any) -> str:
    """One empty cell in a column of whole numbers is enough for pandas to write 6.0 for 6."""
    text = unicodedata.normalize("NFC", str(spelling))
    if NUMBER.fullmatch(text):
        return format(Decimal(text).normalize(EXACTLY), "f")
    return text


def _cells(table: Table, column: str, whole: Samples, data: SourceSettings) -> Iterator[str]:
    """From the rows that became samples. A data set that does not tell which may have left out the unlabelled ones."""

    def records(*label: Column) -> Iterator[Record]:
        for record in compress(table.records(column, *label), first_rows_of(whole)):
            if not label or record.cells[1] not in (None, -1):
                yield record

    label: list[Column] = []
    count = sum(1 for _ in records())
    if count != len(whole) and isinstance(data.label_column, str | int) and table.label_names(data.label_column):
        label = [data.label_column]
        count = sum(1 for _ in records(*label))
    if count != len(whole):
        raise UserError(
            f"data.group_column={column} cannot be matched with the samples: the task made {len(whole):,} of the "
            f"{count:,} rows of {table.name}. {OWN_WAY}"
        )
    return (table.text(cells[0], column, where).strip() for where, cells in records(*label))


def _numbered(names: Iterable[Any]) -> tuple[np.ndarray, list[Any]]:
    """A number for each name, and the distinct names in the order of their numbers."""
    numbers: dict[Any, int] = {}
    return np.fromiter((numbers.setdefault(name, len(numbers)) for name in names), np.int64), list(numbers)


def check_columns(path: str | None, data: Mapping[str, Any], names: Sequence[str]) -> None:
    """What the headers tell, before the input is read."""
    for file in _table(None, path, data).files:
        if not isinstance(file, JsonFile) and not file.is_blank():
            try:
                find_columns(names, file.headings(names), file.path)
            except MissingColumn as error:
                raise _missing(error, file.path) from None


class CarriedColumns:
    def __init__(self, samples: Samples, data: Mapping[str, Any], names: Sequence[str], path: str | None) -> None:
        """Reads the table once, to check it. `path` is where the samples come from, if they do not tell."""
        self.samples = samples
        self.whole = whole = origin(samples)
        self.names = names
        account = account_of(samples)
        self.table = _table(account, path, data)
        self.used: list[Column] = []  # By these, the reader finds the header below any title rows.
        if (
            account
            and account.columns
            and not any(isinstance(file, JsonFile | arrow.ArrowFile) for file in self.table.files)
        ):
            self.used = [tuple(account.columns)]
        count = sum(1 for _ in self._all_rows())
        seen = self.table.account()
        for name in names:
            if not matching(name, seen.columns):
                found = ", ".join(repr(heading[:40]) for heading in [*seen.columns, *seen.other_columns][:30])
                raise UserError(
                    f"predict.columns names {name!r}, which no row of {self.table.name} has. It has: {found}."
                )
        if count != len(whole):
            raise UserError(
                f"predict.columns needs one sample for each row, and the {count:,} rows of {self.table.name} "
                f"gave {len(whole):,}. Leave it out."
            )

    def rows(self) -> Iterator[list[Any]]:
        """The cells of each sample, in order."""
        wanted = np.zeros(len(self.whole), bool)
        wanted[positions(self.samples)] = True
        try:
            yield from (cells for cells, keep in zip(self._all_rows(), wanted, strict=True) if keep)
        except ValueError as error:
            raise UserError(f"{self.table.name} changed while it was predicted. Run the command again.") from error

    def types(self) -> dict[str, Any]:
        """The Arrow type of each column that has the same plain one in all files."""
        if not all(isinstance(file, arrow.ArrowFile) for file in self.table.files):
            return {}
        schemas = [arrow.schema(path) for path in self.table.paths]
        types = {}
        for name in self.names:
            first, *others = (schema.types[matching(name, schema.names)[0]] for schema in schemas)
            is_plain = "extension<" not in str(first) and "dictionary<" not in str(first)
            if is_plain and all(other == first for other in others):
                types[name] = first
        return types

    def _all_rows(self) -> Iterator[list[Any]]:
        """A row of a JSON file may leave a key out."""
        if any(isinstance(file, JsonFile) for file in self.table.files):
            records = self.table.records(optional=self.names)
        else:
            records = self.table.records(*self.used, *self.names)
        try:
            yield from (record.cells[len(self.used) :] for record in compress(records, first_rows_of(self.whole)))
        except MissingColumn as error:
            raise _missing(error, self.table.name) from None


def _table(account: Account | None, path: str | None, data: Mapping[str, Any]) -> Table:
    table = Table.of(account or Account(input_tables(path) if path else []), data)
    if not table:
        raise UserError(
            f"predict.columns takes columns from a table, and {path or 'the input'} is not read as one. "
            "Give a table as the input, or set predict.columns=[]"
        )
    return table


def _missing(error: MissingColumn, source: str) -> UserError:
    return UserError(f"predict.columns names {error.column!r}, which {source} lacks. It has: {error.found}.")
