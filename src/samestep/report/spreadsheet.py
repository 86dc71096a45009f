"""Keeping a text a text when a spreadsheet opens the file. One that is at risk gets a leading apostrophe."""

import re
from typing import Any

from samestep.report.cells import as_text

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
