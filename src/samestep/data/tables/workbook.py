"""The table on a sheet of an Excel or OpenDocument workbook, which is in memory as a whole."""

import contextlib
import io
import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import python_calamine as calamine

from samestep.data.splits.file_names import table_suffix
from samestep.data.storage import filesystem
from samestep.data.tables.cells import NumberText
from samestep.data.tables.columns import Column, count_present, listed, matching, positions_as_headings
from samestep.data.tables.table_file import ABOVE_HEADER, HEADER_WITHIN, REPEATED_HEADER, Record, Scan, TableFile
from samestep.errors import UserError

# openpyxl and XlsxWriter compute no formula. They save nothing or 0 as its result, which calamine reads as if typed.
TO_BE_COMPUTED = b'fullCalcOnLoad="1"'
WITHOUT_RESULT = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>]*><f\b[^<]*(?:</f>)?<v(?: ?/>|>0?</v>)')
UNCOMPUTED = object()  # such a cell
COVERED = object()  # a cell that is merged with the one to its left


class Sheet(NamedTuple):
    name: str
    rows: dict[int, list[Any]]  # those that are not blank, by the number that the sheet shows
    tops: dict[tuple[int, Any], int]  # for the row and the position of a merged cell, the row in which it begins


class Header(NamedTuple):
    sheet: Sheet
    row: int  # 0 if the sheet has none
    cells: list[str]


class Workbook(TableFile):
    keys = ("sheet",)
    _read_from: Sheet | None = None

    def headings(self, expected: Sequence[Column]) -> list[str]:
        return self._header(expected).cells

    def records(self, scan: Scan) -> Iterator[Record]:
        header = self._header(scan.required)
        positions = scan.positions(header.cells, self.path)
        sheet = self._read_from = header.sheet
        for number, row in sheet.rows.items():
            if number < header.row:
                scan.left_out[ABOVE_HEADER] += 1
            elif number == header.row or any(sheet.tops.get((number, at)) == header.row for at in positions):
                continue  # A heading may span two rows.
            elif row == sheet.rows.get(header.row):
                scan.left_out[REPEATED_HEADER] += 1
            else:
                where = f"{self.path}, sheet {sheet.name!r}, row {number}"
                cells = [None if at is None else _checked(row[at], header.cells[at], where) for at in positions]
                yield Record(where, cells)

    def notes(self) -> list[str]:
        if self._read_from is None or len(self._sheets) == 1:
            return []
        others = listed([sheet.name for sheet in self._sheets if sheet is not self._read_from])
        name = posixpath.basename(self.path)
        return [f"{name} is read from the sheet {self._read_from.name!r}, and not {others} (data.sheet)."]

    def _header(self, expected: Sequence[Column]) -> Header:
        """The first row that names the columns, on the only sheet that does. Else the likeliest, for an error."""

        def merit(header: Header) -> tuple[int, bool]:
            return count_present(expected, header.cells), sum(map(bool, header.cells)) > 1

        headers = [max(self._possible_headers(sheet), key=merit) for sheet in self._sheets]
        best = max(headers, key=merit)
        most = count_present(expected, best.cells)
        fitting = [header.sheet.name for header in headers if count_present(expected, header.cells) == most]
        if most and len(fitting) > 1:
            raise UserError(f"in {self.path}, the sheets {listed(fitting)} could each be the table. Set data.sheet.")
        return best

    def _possible_headers(self, sheet: Sheet) -> Iterator[Header]:
        for number, row in islice(sheet.rows.items(), HEADER_WITHIN):
            if self.has_header:
                yield Header(sheet, row=number, cells=[str(_value(cell)) if _is_filled(cell) else "" for cell in row])
            else:
                yield Header(sheet, row=0, cells=positions_as_headings(len(row)))

    @cached_property
    def _sheets(self) -> list[Sheet]:
        """The chosen one, or else all that are visible and not blank."""
        content = filesystem.read(self.path)
        try:
            with calamine.load_workbook(io.BytesIO(content)) as book:
                sheets = [self._read(book, name) for name in self._names(book)]
                for sheet in sheets:
                    _mark_uncomputed(sheet, content, book.sheet_names.index(sheet.name) + 1)
        except calamine.CalamineError as error:
            raise UserError(
                f"{self.path} cannot be read as a workbook: {str(error).rstrip('.')}. If it is damaged or has a "
                "password, copy the table into a new one. If it has another format, give it that suffix."
            ) from None
        if not any(sheet.rows for sheet in sheets):
            raise UserError(f"{self.path} has no rows. If they are on a hidden sheet or another one, set data.sheet.")
        return [sheet for sheet in sheets if sheet.rows]

    def _names(self, book: calamine.CalamineWorkbook) -> list[str]:
        sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
        chosen = self.dialect.get("sheet")
        if chosen is None:
            return [sheet.name for sheet in sheets if sheet.visible == calamine.SheetVisibleEnum.Visible]
        names = [sheet.name for sheet in sheets]
        found = matching(chosen, names)
        if not found:
            raise UserError(f"data.sheet={chosen} is not in {self.path}, which has the sheets {listed(names)}.")
        return [names[position] for position in found]

    def _read(self, book: calamine.CalamineWorkbook, name: str) -> Sheet:
        tells_merges = table_suffix(self.path) != ".ods"
        sheet = book.get_sheet_by_name(name, load_merged_cells=tells_merges)
        grid: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
        rows = {number: row for number, row in enumerate(grid, 1) if any(map(_is_filled, row))}
        if not tells_merges:
            return Sheet(name, rows, tops={})
        tops = {}
        for (top, left), (bottom, right) in sheet.merged_cell_ranges:
            for number, row in enumerate(grid[top : bottom + 1], top + 1):  # A cell belongs to each row that it spans.
                if left < len(row) and _is_filled(grid[top][left]):
                    row[left], tops[number, left] = grid[top][left], top + 1
                    row[left + 1 : right + 1] = [COVERED] * len(row[left + 1 : right + 1])
        return Sheet(name, rows, tops)


def _mark_uncomputed(sheet: Sheet, content: bytes, number: int) -> None:
    """`content` is the whole workbook's, and `number` counts its sheets from 1."""
    with contextlib.suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(io.BytesIO(content)) as parts:
        if TO_BE_COMPUTED in parts.read("xl/workbook.xml"):
            for letters, digits in WITHOUT_RESULT.findall(parts.read(f"xl/worksheets/sheet{number}.xml")):
                position = sum((letter - 64) * 26**power for power, letter in enumerate(letters[::-1])) - 1
                if position < len(sheet.rows.get(int(digits), ())):
                    sheet.rows[int(digits)][position] = UNCOMPUTED


def _is_filled(cell: Any) -> bool:
    return cell not in (None, COVERED, UNCOMPUTED) and bool(str(cell).strip())


def _value(cell: Any) -> Any:
    """A workbook stores every number as a float. A date becomes a text such as 2024-01-31."""
    if cell is None or isinstance(cell, bool):
        return cell
    if isinstance(cell, int | float):
        return NumberText(str(cell).removesuffix(".0"))
    return str(cell)


def _checked(cell: Any, heading: str, where: str) -> Any:
    if isinstance(cell, calamine.CellError):
        problem = f"holds the error {cell.value}. Fix the row."
    elif cell is UNCOMPUTED:
        problem = (
            "is a formula without a result. "
            "Open the workbook in a spreadsheet program and save it, or write the values."
        )
    elif cell is COVERED:
        problem = "is merged with the one to its left. Unmerge them, or remove the row."
    else:
        return _value(cell)
    raise UserError(f"{where}: the {heading!r} cell {problem}")
