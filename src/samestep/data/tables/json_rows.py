"""The rows of a JSON file: an object on each line, or one array of them. Neither is ever in memory as a whole."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from samestep.data.tables.cells import NumberText, TypedFloat
from samestep.data.tables.columns import Column
from samestep.data.tables.table_file import Record, Scan, TextTableFile, picked
from samestep.data.tables.text_file import LINE_LIMIT, TextFile
from samestep.errors import UserError

PIECE = 2**16  # characters
PLAIN = json.JSONDecoder(strict=False, parse_float=TypedFloat)
AS_TYPED = json.JSONDecoder(strict=False, parse_int=NumberText, parse_float=NumberText)
NUMBERS = (int, float, TypedFloat)
SIGN = re.compile(r"\S")
FORM = "Write one {...} on each line, or one array of them."

Value = tuple[str, Any, str]  # where it is, the value, and its text


class JsonFile(TextTableFile):
    """Each row has headings of its own. Without a header, a row may be a list."""

    def headings(self, expected: Sequence[Column]) -> list[str]:
        return next((list(row) for _, row in self._rows()), [])

    def records(self, scan: Scan) -> Iterator[Record]:
        headings = None
        for where, row in self._rows():
            if list(row) != headings:
                headings = list(row)
                positions = scan.positions(headings, f"{where},")
            yield Record(where, picked(list(row.values()), positions))

    def _rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        values = _Array(self.text).items() if self._is_array() else _lines(self.text)
        for where, row, text in values:
            if isinstance(row, list):
                if self.has_header:
                    raise UserError(
                        f"{where}: not one JSON object, but a list. {FORM} Or set data.header=false, and give the "
                        "column keys positions from 0."
                    )
                row = {str(position): cell for position, cell in enumerate(row)}
                text = json.dumps(row)
            if not isinstance(row, dict):
                raise UserError(f"{where}: not one JSON object. {FORM}")
            numbers = [key for key, cell in row.items() if type(cell) in NUMBERS]
            if numbers:  # A whole cell is a text or a label.
                typed = AS_TYPED.decode(text)
                for key in numbers:
                    row[key] = typed[key]
            yield where, row

    def _is_array(self) -> bool:
        opening = ""
        for piece in self.text.pieces(PIECE):
            opening += "".join(piece[:4096].split())
            if len(opening) > 1:
                break
        return opening.startswith("[" if self.has_header else ("[{", "[[", "[]"))


def _lines(file: TextFile) -> Iterator[Value]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            where = f"{file.path}, line {number}"
            try:
                value = PLAIN.decode(line)
            except (ValueError, RecursionError) as error:
                raise UserError(f"{where}: not one JSON object ({_cause(error)}). {FORM}") from error
            yield where, value, line


class _Array:
    """It gives Python's decoder one item at a time, so that an array has the cells that the same lines would have.

    ijson would not: it refuses NaN, respells numbers, and turns half of a character into a question mark.
    """

    def __init__(self, file: TextFile) -> None:
        self.path = file.path
        self.pieces = file.pieces(PIECE)
        self.text = ""  # what has been read. It has been decoded up to `position`
        self.position = 0

    def items(self) -> Iterator[Value]:
        number = 0
        goes_on = self._take("[")
        while goes_on and self._next_sign() != "]":
            number += 1
            yield self._item(f"{self.path}, item {number}")
            goes_on = self._take(",")
        if not self._take("]") or self._next_sign():
            raise UserError(
                f"{self.path}, after item {number}: a comma or the array's end is missing, or more follows it."
            )

    def _item(self, where: str) -> Value:
        while True:
            start = self.position
            try:
                value, self.position = PLAIN.raw_decode(self.text, start)
                return where, value, self.text[start : self.position]
            except (ValueError, RecursionError) as error:
                if len(self.text) - start > LINE_LIMIT or not self._read_more():
                    raise UserError(f"{where}: not one JSON object ({_cause(error)}). Fix it.") from error

    def _take(self, sign: str) -> bool:
        is_next = self._next_sign() == sign
        self.position += is_next
        return is_next

    def _next_sign(self) -> str:
        """It skips whitespace, and is empty at the file's end."""
        while not (sign := SIGN.search(self.text, self.position)):
            self.position = len(self.text)
            if not self._read_more():
                return ""
        self.position = sign.start()
        return sign[0]

    def _read_more(self) -> bool:
        """What is left at least doubles, so that a long item is tried only a few times."""
        left = self.text[self.position :]
        pieces, size = [], 0
        for piece in self.pieces:
            pieces.append(piece)
            size += len(piece)
            if size >= max(PIECE, len(left)):
                break
        self.text, self.position = left + "".join(pieces), 0
        return size > 0


def _cause(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "too deep or too long"
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20].strip()
    return f"{error.msg.removesuffix(' at')}, in {near!r}"
