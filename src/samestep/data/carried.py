"""The columns of an input table that predictions carry along. The table is read again for them, a row at a time."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from samestep.data.account import Account
from samestep.data.extras import account_of, first_rows_of
from samestep.data.file_names import table_suffix
from samestep.data.samples import Samples
from samestep.data.splits import input_tables
from samestep.data.subsets import origin, positions
from samestep.data.tables import Table, arrow
from samestep.data.tables.columns import Column, MissingColumn, find_columns, matching
from samestep.errors import UserError


def check_columns(path: str | None, data: Mapping[str, Any], names: Sequence[str]) -> None:
    """What the headers tell, before the input is read."""
    for part in _table(None, path, data).parts():
        if _has_fixed_columns(part.path) and not part.files[0].is_blank():
            try:
                find_columns(names, part.headings(*names), part.path)
            except MissingColumn as error:
                raise _missing(error, part.path) from None


class CarriedColumns:
    def __init__(self, samples: Samples, data: Mapping[str, Any], names: Sequence[str], path: str | None) -> None:
        """Reads the table once, to check it. `path` is where the samples come from, if they do not tell."""
        self.samples = samples
        self.whole = whole = origin(samples)
        self.names = names
        account = account_of(samples)
        self.table = _table(account, path, data)
        self.used: list[Column] = []  # By these, the reader finds the header below any title rows.
        if account and account.columns and all(map(_is_delimited, self.table.paths)):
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
        if not all(table_suffix(path) in arrow.SUFFIXES for path in self.table.paths):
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
        if all(map(_has_fixed_columns, self.table.paths)):
            records = self.table.records(*self.used, *self.names)
        else:
            records = self.table.records(optional=self.names)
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


def _has_fixed_columns(path: str) -> bool:
    return "json" not in table_suffix(path)


def _is_delimited(path: str) -> bool:
    return _has_fixed_columns(path) and table_suffix(path) not in arrow.SUFFIXES


def _missing(error: MissingColumn, source: str) -> UserError:
    return UserError(f"predict.columns names {error.column!r}, which {source} lacks. It has: {error.found}.")
