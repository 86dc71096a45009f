"""The predictions file, as CSV, TSV, JSONL or Parquet."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from samestep.atomic import replacing
from samestep.data.samples import Samples
from samestep.report.cells import as_json
from samestep.report.parquet import write_parquet
from samestep.report.spreadsheet import spreadsheet_cell

SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # JSON allows these in a text, but many readers end a line there.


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
        is_ascii = _write_delimited(staged, rows, "\t" if suffix == ".tsv" else ",", excel)
    return [] if is_ascii or excel else [f"{path.name} is UTF-8, which Excel misreads unless predict.excel=true"]


def write_predictions(path: Path, batches: list[dict[str, list[Any]]], inputs: Samples) -> None:
    """For batches that are in memory: one row for each input, in input order. `id` arrives as the sample's index."""
    found = {index: rest for batch in batches for index, *rest in zip(*batch.values(), strict=True)}
    skipped = [None] * (len(batches[0]) - 1)
    rows = [[inputs.name(index), *found.get(index, skipped)] for index in range(len(inputs))]
    write_rows(path, Rows(list(batches[0]), lambda: rows))


def _write_jsonl(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for row in rows.read():
            line = as_json(dict(zip(rows.names, row, strict=True)))
            file.write(LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", line) + "\n")


def _write_delimited(path: Path, rows: Rows, separator: str, excel: bool) -> bool:
    """Returns whether all of it is ASCII."""
    carried, is_ascii = [name in rows.carried for name in rows.names], True
    with path.open("w", encoding="utf-8-sig" if excel else "utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(spreadsheet_cell(name, carried=True, excel=False) for name in rows.names)
        for row in rows.read():
            cells = [spreadsheet_cell(cell, own, excel) for cell, own in zip(row, carried, strict=True)]
            is_ascii = is_ascii and all(cell.isascii() for cell in cells if isinstance(cell, str))
            writer.writerow(cells)
    return is_ascii and all(str(name).isascii() for name in rows.names)
