"""The rows of a JSON file: an object on each line, or one array of them. Neither is ever in memory as a whole."""

import json
import re
from collections.abc import Iterator
from typing import Any

from samestep.data.tables.text_file import LINE_LIMIT, TextFile
from samestep.errors import UserError


class TypedFloat(float):
    """A number that knows how it was written, for where it turns out to be a text: 1.50 is not 1.5."""

    def __init__(self, typed: str) -> None:
        self.typed = typed


class NumberText(str):
    """A whole cell that the file has as a number, as it was typed."""


PIECE = 2**16  # characters
PLAIN = json.JSONDecoder(strict=False, parse_float=TypedFloat)
NUMBERS = (int, float, TypedFloat)
AS_TYPED = json.JSONDecoder(strict=False, parse_int=NumberText, parse_float=NumberText)
SPACE = re.compile(r"\s*")
FORM = "Write one {...} on each line, or one array of them."


def json_rows(file: TextFile, header: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Where each row is, and its cells. Without a `header`, a row may be a list."""
    opening = ""
    for piece in file.pieces(PIECE):
        opening += "".join(piece[:4096].split())
        if len(opening) > 1:
            break
    is_array = opening.startswith(("[{", "[[", "[]")) or (header and opening.startswith("["))
    for where, row, text in _items(file) if is_array else _lines(file):
        if isinstance(row, list):
            if header:
                raise UserError(
                    f"{file.path}, {where}: not one JSON object, but a list. {FORM} Or set data.header=false, and "
                    "give the column keys positions from 0."
                )
            row = {str(position): cell for position, cell in enumerate(row)}
            text = json.dumps(row)
        if not isinstance(row, dict):
            raise UserError(f"{file.path}, {where}: not one JSON object. {FORM}")
        if any(type(cell) in NUMBERS for cell in row.values()):  # A whole cell is a text or a label.
            typed = AS_TYPED.decode(text)
            row = {key: typed[key] if type(cell) in NUMBERS else cell for key, cell in row.items()}
        yield where, row


def _lines(file: TextFile) -> Iterator[tuple[str, Any, str]]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            try:
                row = PLAIN.decode(line)
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{file.path}, line {number}: not one JSON object ({_cause(error, line)}). {FORM}"
                ) from error
            yield f"line {number}", row, line


def _items(file: TextFile) -> Iterator[tuple[str, Any, str]]:
    """`text` holds the part of the array that has been read and not yet decoded, from `position` on."""
    pieces = file.pieces(PIECE)
    text, position, number = "", 0, 0

    def read_more() -> bool:
        nonlocal text, position
        parts, size = [text[position:]], 0
        for piece in pieces:
            parts.append(piece)
            size += len(piece)
            if size >= max(PIECE, len(parts[0])):
                break
        text, position = "".join(parts), 0
        return size > 0

    def next_sign() -> str:
        nonlocal position
        while True:
            position = SPACE.match(text, position).end()  # type: ignore[union-attr]
            if position < len(text) or not read_more():
                return text[position : position + 1]

    while next_sign() == ("," if number else "["):
        position += 1
        if next_sign() == "]":
            break
        number += 1
        while True:
            try:
                row, end = PLAIN.raw_decode(text, position)
                break
            except (ValueError, RecursionError) as error:
                if len(text) - position > LINE_LIMIT or not read_more():
                    cause = _cause(error, text)
                    raise UserError(f"{file.path}, item {number}: not one JSON object ({cause}). Mend it.") from error
        yield f"item {number}", row, text[position:end]
        position = end
    closed = next_sign() == "]"
    position += closed
    if not closed or next_sign():
        raise UserError(f"{file.path}, after item {number}: a comma or the array's end is missing, or more follows it.")


def _cause(error: Exception, text: str) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "too deep or too long"
    near = text[max(error.pos - 20, 0) : error.pos + 20].strip()
    return f"{error.msg.removesuffix(' at')}, in {near!r}"
