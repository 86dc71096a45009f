"""Each sample's group, such as its patient or its author, from the column that data.group_column names."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import MAX_PREC, Context, Decimal
from itertools import compress, repeat
from typing import Any, NamedTuple

import numpy as np

from samestep.data.images.samples import ImageFiles
from samestep.data.images.shared_table import shared_table
from samestep.data.images.table_rows import Part, image_column_of
from samestep.data.samples import DatasetSamples, Samples
from samestep.data.settings import ImageSettings
from samestep.data.subsets import Subset
from samestep.data.tables import Table
from samestep.data.tables.columns import MissingColumn
from samestep.data.tables.table import Record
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


def read_groups(samples: Samples, data: ImageSettings, column: str, split: str = "train") -> Groups:
    if isinstance(samples, Subset):
        whole = read_groups(samples.whole, data, column, split)
        numbers, kept = _numbered(whole.as_written[samples.indices].tolist())
        return Groups(numbers, [whole.names[number] for number in kept], whole.notes)
    source = samples.dataset if isinstance(samples, DatasetSamples) else samples
    own = source.groups_by(column) if hasattr(source, "groups_by") else None
    if own is not None:
        if len(own) != len(samples):
            raise UserError(f"{type(source).__name__}.groups_by gave {len(own):,} groups for {len(samples):,} samples.")
        return _groups(own.tolist() if hasattr(own, "tolist") else own, [])
    account = samples.account()
    table = Table.of(account, data) if account else Table.find(data, split)
    if not table:
        raise UserError(
            f"data.group_column={column} needs a table with that column, and the {split} samples come from none. "
            f"List them in one, such as {split}.csv. {OWN_WAY}"
        )
    assumed = f"the samples are taken to be the rows of {table.name}, in order. If not, define groups_by(column)"
    try:
        return _groups(_cells(table, column, samples, data, split), [] if account else [assumed])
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


def _cells(table: Table, column: str, samples: Samples, data: ImageSettings, split: str) -> Iterator[str]:
    """From the rows that became samples. Readers leave out those of other splits, and those marked as unlabelled."""
    part = shared_table(str(data.root), data).part(split) if isinstance(samples, ImageFiles) else None
    count = 0

    def first_rows(without_unlabelled: bool) -> Iterator[Record]:
        return compress(_records(table, column, data, part, without_unlabelled), samples.first_rows() or repeat(True))

    for without_unlabelled in (False, True):
        count = sum(1 for _ in first_rows(without_unlabelled))
        if count == len(samples):
            records = first_rows(without_unlabelled)
            return (table.text(cells[0], column, where).strip() for where, cells in records)
    raise UserError(
        f"data.group_column={column} cannot be matched with the samples: the task made {len(samples):,} of the "
        f"{count:,} rows of {table.name}. {OWN_WAY}"
    )


def _records(
    table: Table, column: str, data: ImageSettings, part: Part | None, without_unlabelled: bool
) -> Iterator[Record]:
    marks_rows = (
        without_unlabelled and isinstance(data.label_column, str | int) and table.label_names(data.label_column)
    )
    label = [data.label_column] if marks_rows else []
    image = [image_column_of(table, data.image_column)] if part else []
    for record in table.records(column, *label, *image):
        if (not label or record.cells[1] not in (None, -1)) and (not part or part.has(record.cells[-1])):
            yield record


def _numbered(names: Iterable[Any]) -> tuple[np.ndarray, list[Any]]:
    """A number for each name, and the distinct names in the order of their numbers."""
    numbers: dict[Any, int] = {}
    return np.fromiter((numbers.setdefault(name, len(numbers)) for name in names), np.int64), list(numbers)
