"""Each sample's group, such as its patient or its author, from the column that data.group_column names."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import MAX_PREC, Context, Decimal
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from samestep.data.extras import account_of, first_rows_of, groups_of
from samestep.data.samples import Samples
from samestep.data.settings import SourceSettings
from samestep.data.subsets import origin, positions
from samestep.data.tables import Table
from samestep.data.tables.columns import Column, MissingColumn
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
