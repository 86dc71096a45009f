"""The predictions file, as CSV, TSV, JSONL or Parquet."""

import base64
import csv
import json
import math
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samestep.atomic import replacing
from samestep.data.tables.cells import NumberText

FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]*$)")  # how a cell that a spreadsheet would run begins
# Some spreadsheets first trim a cell, or take the full-width signs too. Programs read a task's columns
# as they are, so this holds for those only with predict.excel.
ANY_FORMULA = re.compile(r"[\t\r]|\s*([=@\uff1d\uff20\uff0b\uff0d]|[+-](?!([\d.]*|\d[\d.,]*([eE][+-]?\d+)?)\s*$))")
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
CONVERTED = re.compile(
    "|".join(
        [
            r"0\d+|\+\d+",  # A postcode or a phone number would lose its start,
            r"\d{12,}|\d+e\d+",  # a long id or a code its digits,
            rf"\d{{1,4}}[-/]\d{{1,2}}|{MONTH}[- ]?\d{{1,2}}|\d{{1,2}}[- ]?{MONTH}",  # and 3-4 or SEPT2 would be a date.
        ]
    ),
    re.IGNORECASE,
)
HALF_CHARACTERS = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # The others stand for the bytes of a file's name.
GROUP_BYTES = 2**23  # of the rows that are in memory at once, roughly
SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # JSON allows these in a text, but many readers end a line there.


def as_number(cell: Any) -> Any:
    """The number that a cell was in a JSON table, whose reader gives it as it was typed. Any other cell as it is."""
    return json.loads(cell) if isinstance(cell, NumberText) else cell


def as_json(cell: Any) -> str:
    return json.dumps(_plain(cell), ensure_ascii=False)


def as_text(cell: Any) -> str:
    """JSON, without the quotes around a text."""
    plain = _plain(cell)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _plain(value: Any) -> Any:
    """In JSON's types. It has neither NaN nor infinity, so those become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return as_number(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if hasattr(value, "tolist"):  # an array or a tensor
        return _plain(value.tolist())
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


class Guarded(str):
    """A text that has been given its apostrophe."""


def spreadsheet_cell(cell: Any, carried: bool, excel: bool) -> Any:
    """`carried` says that it comes from the user's table. A number is left as it is, and a list becomes JSON."""
    if isinstance(cell, list | tuple | dict | bytes) or getattr(cell, "ndim", 0) > 0:
        cell = as_text(cell)
    if not isinstance(cell, str):
        return cell
    if not cell.isascii():
        cell = HALF_CHARACTERS.sub("\ufffd", cell)
    at_risk = (ANY_FORMULA if carried or excel else FORMULA).match(cell) or (excel and CONVERTED.fullmatch(cell))
    return Guarded(f"'{cell}") if at_risk else cell


def write_parquet(
    path: Path, names: Sequence[str], read: Callable[[], Iterable[Sequence[Any]]], known: Mapping[str, Any]
) -> list[str]:
    """`known` has the Arrow types of some columns. Returns notes for the console."""
    import pyarrow
    import pyarrow.parquet

    types = {name: known.get(name, pyarrow.null()) for name in names}
    mixed = []
    for group in _groups(read()):
        for name, cells in zip(names, group, strict=True):
            if name not in known and name not in mixed:
                try:
                    types[name] = _widened(types[name], cells)
                except (pyarrow.ArrowException, OverflowError, UnicodeError):
                    types[name] = pyarrow.string()
                    mixed.append(name)
    schema = pyarrow.schema([(str(name), kind) for name, kind in types.items()])
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in _groups(read()):
            columns = [
                pyarrow.array(map(_text if name in mixed else _value, cells), types[name])
                for name, cells in zip(names, group, strict=True)
            ]
            writer.write_table(pyarrow.table(columns, schema=schema))
    return [f"no one Parquet type holds all the values of {name}, so they are written as texts" for name in mixed]


def _widened(kind: Any, cells: Sequence[Any]) -> Any:
    """The type that holds these cells, and all that `kind` does."""
    import pyarrow

    found = pyarrow.array([_value(cell) for cell in cells]).type
    if "struct<>" in str(found):
        raise pyarrow.ArrowNotImplementedError("Parquet has no type for an empty object")
    schemas = [pyarrow.schema([("column", each)]) for each in (kind, found)]
    return pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]


def _value(cell: Any) -> Any:
    if isinstance(cell, np.ndarray) and cell.ndim == 1:  # It keeps its type, so an embedding stays float32.
        return cell
    return cell.tolist() if hasattr(cell, "tolist") else as_number(cell)


def _text(cell: Any) -> str | None:
    return None if cell is None else as_text(cell).encode(errors="backslashreplace").decode()


def _groups(rows: Iterable[Sequence[Any]]) -> Iterator[list[tuple[Any, ...]]]:
    """The columns of some rows at a time."""
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += _size(row)
        if size >= GROUP_BYTES:
            yield list(zip(*group, strict=True))
            group, size = [], 0
    if group:
        yield list(zip(*group, strict=True))


def _size(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sys.getsizeof(value) + sum(map(_size, value.values() if isinstance(value, dict) else value))
    return max(sys.getsizeof(value), getattr(value, "nbytes", 0))


class Rows(NamedTuple):
    names: Sequence[str]
    read: Callable[[], Iterable[Sequence[Any]]]  # a new pass over the rows. None is an empty cell
    carried: Collection[str] = ()  # the columns that come from the user's table
    types: Mapping[str, Any] = {}  # Arrow's, for the columns that had one there


def write_rows(path: Path, rows: Rows, excel: bool = False) -> list[str]:
    """The suffix chooses the format, and any other gives CSV. Returns notes for the console."""
    suffix = path.suffix.lower()
    with replacing(path) as staged:
        if suffix == ".parquet":
            return write_parquet(staged, rows.names, rows.read, rows.types)
        if suffix == ".jsonl":
            _write_jsonl(staged, rows)
            return []
        return [f"{path.name} {note}" for note in _write_delimited(staged, rows, suffix, excel)]


def _write_jsonl(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for row in rows.read():
            line = as_json(dict(zip(rows.names, row, strict=True)))
            file.write(LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", line) + "\n")


def _write_delimited(path: Path, rows: Rows, suffix: str, excel: bool) -> list[str]:
    """Returns notes, which continue the file's name."""
    carried = [name in rows.carried for name in rows.names]
    header = [spreadsheet_cell(name, carried=True, excel=False) for name in rows.names]
    body = ([spreadsheet_cell(*pair, excel) for pair in zip(row, carried, strict=True)] for row in rows.read())
    is_ascii, guarded = True, 0
    with path.open("w", encoding="utf-8-sig" if excel else "utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",")
        for cells in chain([header], body):
            is_ascii = is_ascii and all(cell.isascii() for cell in cells if isinstance(cell, str))
            guarded += sum(isinstance(cell, Guarded) for cell in cells)
            writer.writerow(cells)
    notes = []
    if guarded:
        notes.append(
            f"has {guarded:,} {'cell' if guarded == 1 else 'cells'} with an added apostrophe, as in '+ve, so that "
            "a spreadsheet keeps them as text. JSONL (.jsonl) has the exact values"
        )
    if not (is_ascii or excel):
        notes.append("is UTF-8, which Excel misreads unless predict.excel=true")
    return notes
