"""CSV and TSV as people save them: any usual separator, title rows above the header, blank rows."""

import csv
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from samestep.data.tables.columns import Column, Rows, find_columns, matching
from samestep.errors import UserError

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas are text
HEADER_WITHIN = 30  # lines
FIELD_LIMIT = 2**24  # characters

Lines = Callable[[], Iterator[str]]  # a new pass over the file


class Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]


def read_delimited(
    name: str, lines: Lines, columns: Sequence[Column], separator: str | None, quoted: bool | None
) -> Rows:
    csv.field_size_limit(FIELD_LIMIT)
    header = _find_header(name, list(islice(lines(), HEADER_WITHIN)), columns, separator)
    wanted = find_columns(columns, header.cells, name)
    if quoted is None:
        quoted = header.separator != "\t" or _has_quoting(name, lines, header)
    for line, row in _rows(name, lines, header, quoted):
        yield f"line {line}", [row[position] for position in wanted]


def _find_header(name: str, top: list[str], columns: Sequence[Column], separator: str | None) -> Header:
    """The first line that names the columns. Failing that, the likeliest one, for the error to list."""
    choices = "\t" if separator in ("tab", "\\t") else separator or SEPARATORS
    readings = (
        Header(number, choice, next(csv.reader([line[:100_000]], delimiter=choice, skipinitialspace=True), []))
        for number, line in enumerate(top, 1)
        for choice in choices
    )
    candidates = [header for header in readings if any(header.cells)]
    if not candidates:
        raise UserError(f"{name} has no rows.")

    def merit(header: Header) -> tuple[int, bool]:
        return sum(bool(matching(column, header.cells)) for column in columns), len(header.cells) > 1

    best = max(candidates, key=merit)
    if len(best.cells) == 1 and not separator:
        return best._replace(separator=NO_SEPARATOR)
    return best._replace(cells=next(csv.reader([top[best.line - 1]], delimiter=best.separator, skipinitialspace=True)))


def _rows(name: str, lines: Lines, header: Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    source = lines()
    (top,) = islice(source, header.line - 1, header.line)
    reader = csv.reader(
        source,
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=f"{header.separator} " in top,  # typed by hand
        strict=True,
    )
    width, line = _width(header.cells), header.line + 1
    try:
        for row in reader:
            filled = _width(row)
            if filled and row != header.cells:  # Joined files repeat their header.
                if len(row) != len(header.cells) and not filled <= width <= len(row):
                    raise csv.Error(f"{len(row)} cells under a header of {len(header.cells)}")
                yield line, row
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: {error}. Put a text with a separator in double quotes, and double the quotes "
            "within it. If the file quotes no cell, set data.quoted=false."
        ) from error


def _width(cells: list[str]) -> int:
    """Spreadsheets add empty cells to a row's end, and DOS a Ctrl-Z to the file's."""
    width = len(cells)
    while width and not cells[width - 1].strip(" \t\xa0\x1a"):
        width -= 1
    return width


def _has_quoting(name: str, lines: Lines, header: Header) -> bool:
    """Spreadsheets quote a TSV's cells, but many data sets hold quotation marks as plain text."""
    plain, bare = 0, False
    try:
        for _, row in _rows(name, lines, header, quoted=False):
            plain += 1
            bare = bare or any('"' in cell and not cell.lstrip().startswith('"') for cell in row)
    except UserError:
        return True
    try:
        as_quoted = sum(1 for _ in _rows(name, lines, header, quoted=True))
    except UserError:
        return False
    if as_quoted != plain and not bare:
        raise UserError(
            f"{name} has {as_quoted} rows if quotation marks enclose cells, and {plain} if they are text. "
            "Set data.quoted=true or data.quoted=false."
        )
    return not bare
