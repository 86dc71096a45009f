"""CSV and TSV as people save them: any usual separator, title rows above the header, blank rows."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from samestep.data.splits.file_names import table_suffix
from samestep.data.tables.columns import Column, count_present, positions_as_headings
from samestep.data.tables.table_file import (
    ABOVE_HEADER,
    HEADER_WITHIN,
    REPEATED_HEADER,
    Record,
    Scan,
    TextTableFile,
    picked,
)
from samestep.errors import UserError

SEPARATORS = ",;\t|"
TAB_WORDS = {"tab": "\t", "\\t": "\t"}  # as people type it in a command
NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas are text
FIELD_LIMIT = 2**24  # characters


class Header(NamedTuple):
    line: int  # 0 if the file has none
    separator: str
    cells: list[str]


class DelimitedFile(TextTableFile):
    def __init__(self, path: str, dialect: Mapping[str, Any], keeps_returns: bool) -> None:
        super().__init__(path, dialect, keeps_returns)
        csv.field_size_limit(FIELD_LIMIT)
        self.separator: str | None = TAB_WORDS.get(dialect["separator"], dialect["separator"])
        self.quoted: bool | None = dialect["quoted"]
        self._quoting: dict[int, bool] = {}  # of a TSV, by its header's line. It takes two passes to find

    def headings(self, expected: Sequence[Column]) -> list[str]:
        return self.header(expected).cells

    def header(self, expected: Sequence[Column]) -> Header:
        return self._header(self._top(), expected)

    def records(self, scan: Scan) -> Iterator[Record]:
        top = self._top()
        header = self._header(top, scan.required)
        positions = scan.positions(header.cells, self.path)  # A missing column comes before a bad row.
        quoted = self._is_quoted(top, header)
        for line in top[: max(header.line - 1, 0)]:
            if line.strip(f"{SEPARATORS} \r\n"):
                scan.left_out[ABOVE_HEADER] += 1
        for number, row in self._rows(top, header, quoted, scan.left_out):
            yield Record(f"{self.path}, line {number}", picked(row, positions))

    def is_blank(self) -> bool:
        return not any(line.strip() for line in self.text.lines())

    def _top(self) -> list[str]:
        return list(islice(self.text.lines(), HEADER_WITHIN))

    def _header(self, top: list[str], expected: Sequence[Column]) -> Header:
        names = self.dialect.get("names")  # A data set's README gives them, in place of any header.
        if self.has_header and not names:
            return self._find_header(top, expected)
        separator, width = self._find_separator(top)
        if not names:
            return Header(line=0, separator=separator, cells=positions_as_headings(width))
        if len(names) != width:
            raise UserError(
                f"{self.path} has {width} columns, and README.md names {len(names)}. "
                "Fix the names, or set data.separator."
            )
        return Header(line=int(self.has_header), separator=separator, cells=names)

    def _find_header(self, top: list[str], expected: Sequence[Column]) -> Header:
        """The first line that names the columns. Failing that, the likeliest one, for the error to list."""
        candidates = []
        for number, line in enumerate(top, 1):
            for separator in self.separator or SEPARATORS:
                cells: list[str] = next(_reader([line[:100_000]], separator), [])
                if any(cells):
                    candidates.append(Header(line=number, separator=separator, cells=cells))
        if not candidates:
            raise UserError(f"{self.path} has no rows.")
        best = max(candidates, key=lambda header: (count_present(expected, header.cells), len(header.cells) > 1))
        if len(best.cells) == 1 and not self.separator:
            return best._replace(separator=NO_SEPARATOR)
        return best._replace(cells=next(_reader([top[best.line - 1]], best.separator)))

    def _find_separator(self, top: list[str]) -> tuple[str, int]:
        """Without a header, it is the one that gives the first rows equally many cells. Returns their count too."""
        given = self.separator
        if not given and table_suffix(self.path) in (".tsv", ".tab"):
            given = "\t"  # Its one column may hold commas.
        widths = {separator: self._widths(top, separator) for separator in given or SEPARATORS}
        usual = {separator: Counter(found).most_common(1)[0][0] for separator, found in widths.items()}
        parting = [separator for separator in widths if usual[separator] > 1]
        even = [separator for separator in parting if len(set(widths[separator])) == 1]
        if given:
            fitting = [given]
        elif "\t" in parting:  # Texts seldom hold a tab.
            fitting = ["\t"]
        else:
            fitting = even or parting or [NO_SEPARATOR]
        if len(fitting) > 1:
            raise UserError(f"{self.path} could be separated by {' or '.join(map(repr, fitting))}. Set data.separator.")
        return fitting[0], usual.get(fitting[0], 1)

    def _widths(self, top: list[str], separator: str) -> list[int]:
        quoted = separator != "\t" if self.quoted is None else self.quoted
        widths = [len(row) for row in _reader(top, separator, quoted) if _filled_width(row)]
        if not widths:
            raise UserError(f"{self.path} has no rows.")
        if len(top) == HEADER_WITHIN and len(widths) > 1:
            widths.pop()  # The last row may go on below.
        return widths

    def _is_quoted(self, top: list[str], header: Header) -> bool:
        if self.quoted is not None:
            return self.quoted
        if header.separator != "\t":
            return True
        if header.line not in self._quoting:
            self._quoting[header.line] = self._find_quoting(top, header)
        return self._quoting[header.line]

    def _find_quoting(self, top: list[str], header: Header) -> bool:
        """Spreadsheets quote a TSV's cells, but many data sets hold quotation marks as plain text."""
        as_text, has_bare_mark = 0, False
        try:
            for _, row in self._rows(top, header, quoted=False, left_out=Counter()):
                as_text += 1
                has_bare_mark = has_bare_mark or any('"' in cell and not cell.lstrip().startswith('"') for cell in row)
        except UserError:
            return True
        if has_bare_mark:
            return False
        try:
            as_quoted = sum(1 for _ in self._rows(top, header, quoted=True, left_out=Counter()))
        except UserError:
            return False
        if as_quoted != as_text:
            raise UserError(
                f"{self.path} has {as_quoted} rows if quotation marks enclose cells, and {as_text} if they are text. "
                "Set data.quoted=true or data.quoted=false."
            )
        return True

    def _rows(
        self, top: list[str], header: Header, quoted: bool, left_out: Counter[str]
    ) -> Iterator[tuple[int, list[str]]]:
        """Each row's line and cells."""
        shown = [top[header.line - 1]] if header.line else top
        is_typed_by_hand = all(f"{header.separator} " in line for line in shown if line.strip())
        lines = islice(self.text.lines(), header.line, None)
        reader = _reader(lines, header.separator, quoted, skips_spaces=is_typed_by_hand, strict=True)
        width = _filled_width(header.cells)
        number = header.line + 1
        try:
            for row in reader:
                filled = _filled_width(row)
                if header.line and row == header.cells:  # as in files that were joined
                    left_out[REPEATED_HEADER] += 1
                elif filled:
                    if len(row) != len(header.cells) and not filled <= width <= len(row):
                        others = "under a header of" if header.line else "where other rows have"
                        raise csv.Error(f"{len(row)} cells {others} {len(header.cells)}, from {row[0][:30]!r} on")
                    yield number, row
                number = header.line + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{self.path}, line {number}: {error}. Remove a line that is no row. Put a text with a separator in "
                "double quotes, and double the quotes within it. If the file quotes no cell, set data.quoted=false."
            ) from error


def _reader(
    lines: Iterable[str], separator: str, quoted: bool = True, skips_spaces: bool = True, strict: bool = False
) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=skips_spaces, strict=strict)


def _filled_width(cells: list[str]) -> int:
    """Spreadsheets add empty cells to a row's end, and DOS a Ctrl-Z to the file's."""
    width = len(cells)
    while width and not cells[width - 1].strip(" \t\xa0\x1a"):
        width -= 1
    return width
