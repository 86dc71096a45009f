"""The predictions file, as CSV, TSV, JSONL or Parquet."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from samestep.atomic import replacing
from samestep.report.cells import as_json
from samestep.report.parquet import write_parquet
from samestep.report.spreadsheet import Guarded, spreadsheet_cell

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
