"""Reading columns of a CSV, TSV, JSONL or Parquet file. Cells stay the text that was typed."""

import csv
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from samestep.errors import UserError

FORMATS = (".csv", ".tsv", ".jsonl", ".parquet")
FIELD_LIMIT = 2**24

Rows = Iterator[tuple[str, list[Any]]]  # where each row is, and its cells


def read_table(path: Path, columns: Sequence[str]) -> list[list[str]]:
    """One list of cells for each of `columns`."""
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise UserError(f"{path} is not a table. These are read: {', '.join(FORMATS)}.")
    reader = {".jsonl": _jsonl, ".parquet": _parquet}.get(suffix, _delimited)
    table: list[list[str]] = [[] for _ in columns]
    try:
        for place, cells in reader(path, columns):
            for column, cell, kept in zip(columns, cells, table, strict=True):
                if cell is None or not str(cell).strip():
                    raise UserError(f"{path}, {place}: the {column!r} cell is empty. Fill it or remove the row.")
                if isinstance(cell, list | dict):
                    raise UserError(f"{path}, {place}: {column!r} holds a {type(cell).__name__}, not one value.")
                kept.append(str(cell))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if not table[0]:
        raise UserError(f"{path} has no rows.")
    return table


def _positions(columns: Sequence[str], found: Sequence[str], source: object) -> list[int]:
    for column in columns:
        if column not in found:
            raise UserError(
                f"{source} has no column {column!r}. It has: {', '.join(map(repr, found))}. "
                "Choose with data.text_column and data.label_column."
            )
    return [found.index(column) for column in columns]


def _delimited(path: Path, columns: Sequence[str]) -> Rows:
    csv.field_size_limit(FIELD_LIMIT)
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",", strict=True)
        try:
            header = next(reader, [])
            positions = _positions(columns, header, path)
            for row in filter(None, reader):
                if len(row) != len(header):
                    raise csv.Error(f"{len(row)} cells under a header of {len(header)}")
                yield f"line {reader.line_num}", [row[position] for position in positions]
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}. Check the row's quotes.") from error


def _jsonl(path: Path, columns: Sequence[str]) -> Rows:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = dict(json.loads(line, parse_int=str, parse_float=str))
            except (ValueError, TypeError) as error:
                raise UserError(f"{path}, line {number}: not one JSON object ({error}).") from error
            _positions(columns, list(row), f"{path}, line {number},")
            yield f"line {number}", [row[column] for column in columns]


def _parquet(path: Path, columns: Sequence[str]) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        _positions(columns, file.schema_arrow.names, path)
        rows = (row for batch in file.iter_batches(columns=list(columns)) for row in batch.to_pylist())
        for number, row in enumerate(rows):
            yield f"row {number}", [row[column] for column in columns]
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from error
