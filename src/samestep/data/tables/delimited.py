"""CSV and TSV as people save them: any usual separator, title rows above the header, blank rows."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from samestep.data.file_names import table_suffix
from samestep.data.tables.columns import Column, matching, positions_as_headings
from samestep.errors import UserError

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas are text
HEADER_WITHIN = 30  # lines
FIELD_LIMIT = 2**24  # characters

Lines = Callable[[], Iterator[str]]  # a new pass over the file


class Header(NamedTuple):
    line: int  # 0 if the file has none
    separator: str
    cells: list[str]


class Delimited:
    def __init__(
        self,
        name: str,
        lines: Lines,
        columns: Sequence[Column],
        separator: str | None,
        quoted: bool | None,
        has_header: bool,
    ) -> None:
        csv.field_size_limit(FIELD_LIMIT)
        self.name, self.lines, self.quoted = name, lines, quoted
        self.top = list(islice(lines(), HEADER_WITHIN))
        separator = "\t" if separator in ("tab", "\\t") else separator
        if has_header:
            self.header = _find_header(name, self.top, columns, separator)
        else:
            by_suffix = "\t" if table_suffix(name) in (".tsv", ".tab") else None  # One column of it may hold commas.
            self.header = _without_header(name, self.top, separator or by_suffix, quoted)

    def rows(self, left_out: Counter[str]) -> Iterator[tuple[int, list[str]]]:
        """Each row's line and cells. Lines that are not blank and give no row are counted in `left_out`."""
        quoted = self.quoted
        if quoted is None:
            quoted = self.header.separator != "\t" or _has_quoting(self.name, self.lines, self.header)
        titles = [line for line in self.top[: max(self.header.line - 1, 0)] if line.strip(f"{SEPARATORS} \r\n")]
        if titles:
            left_out["above the header"] += len(titles)
        return _rows(self.name, self.lines, self.header, quoted, left_out)


def _without_header(name: str, top: list[str], separator: str | None, quoted: bool | None) -> Header:
    """The separator is the one that gives the first rows equally many cells. Texts seldom hold a tab, so it leads."""
    widths = {}
    for choice in separator or SEPARATORS:
        encloses = choice != "\t" if quoted is None else quoted
        reader = csv.reader(
            top, delimiter=choice, quoting=csv.QUOTE_MINIMAL if encloses else csv.QUOTE_NONE, skipinitialspace=True
        )
        rows = [row for row in reader if _width(row)]
        if not rows:
            raise UserError(f"{name} has no rows.")
        widths[choice] = [len(row) for row in (rows[:-1] if len(top) == HEADER_WITHIN and rows[1:] else rows)]
    usual = {choice: Counter(found).most_common(1)[0][0] for choice, found in widths.items()}
    parting = [choice for choice in widths if usual[choice] > 1]
    even = [choice for choice in parting if len(set(widths[choice])) == 1]
    fitting = [separator] if separator else ["\t"] if "\t" in parting else even or parting or [NO_SEPARATOR]
    if len(fitting) > 1:
        raise UserError(f"{name} could be separated by {' or '.join(map(repr, fitting))}. Set data.separator.")
    return Header(0, fitting[0], positions_as_headings(usual.get(fitting[0], 1)))


def _find_header(name: str, top: list[str], columns: Sequence[Column], separator: str | None) -> Header:
    """The first line that names the columns. Failing that, the likeliest one, for the error to list."""
    choices = separator or SEPARATORS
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


def _rows(
    name: str, lines: Lines, header: Header, quoted: bool, left_out: Counter[str] | None = None
) -> Iterator[tuple[int, list[str]]]:
    source = lines()
    top = islice(source, header.line - 1, header.line) if header.line else islice(lines(), HEADER_WITHIN)
    reader = csv.reader(
        source,
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=all(f"{header.separator} " in line for line in top if line.strip()),  # typed by hand
        strict=True,
    )
    width, line = _width(header.cells), header.line + 1
    try:
        for row in reader:
            filled = _width(row)
            if header.line and row == header.cells:  # as in files that were joined
                if left_out is not None:
                    left_out["a repeat of the header"] += 1
            elif filled:
                if len(row) != len(header.cells) and not filled <= width <= len(row):
                    others = "under a header of" if header.line else "where other rows have"
                    raise csv.Error(f"{len(row)} cells {others} {len(header.cells)}, from {row[0][:30]!r} on")
                yield line, row
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: {error}. Remove a line that is no row. Put a text with a separator in double "
            "quotes, and double the quotes within it. If the file quotes no cell, set data.quoted=false."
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
