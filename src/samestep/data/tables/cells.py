"""What a table's cell holds: a text, a number as people type it, a written list, or nothing."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from samestep.data.tables.columns import Column, first_name
from samestep.data.tables.spellings import folded_label
from samestep.errors import UserError

# The whole part, with the sign between its thousands; the decimals, after their mark; the exponent.
NUMERAL = r"([-+]?(?:\d*|[1-9]\d{0,2}([%s '])\d{3}(?:\2\d{3})*))(?:[%s](\d*))?([eE][-+]?\d+)?"
NUMERALS = {"point": re.compile(NUMERAL % (",", ".")), "comma": re.compile(NUMERAL % (".", ","))}
PLAIN_SIGNS = str.maketrans("\u2212\u2013\xa0\u2009\u202f\u2019", "--   '")
CURRENCY = re.compile("[$\xa2-\xa5\u20a0-\u20c0]")
BESIDE_A_NUMBER = re.compile(rf"(?<![\d.,]){CURRENCY.pattern} ?| ?{CURRENCY.pattern}$")


def readings(text: str) -> dict[str, float]:
    """The number under each decimal mark that fits. 1.200 has two readings, and 12 the same one twice."""
    text, found = BESIDE_A_NUMBER.sub("", text.translate(PLAIN_SIGNS).strip()), {}
    for name, numeral in NUMERALS.items():
        if parts := numeral.fullmatch(text):
            whole, between, decimals, exponent = parts.groups("")
            if (decimals or whole.lstrip("+-")) and not (between and exponent):
                found[name] = float(f"{whole.replace(between, '')}.{decimals}{exponent}")
    return {name: number for name, number in found.items() if math.isfinite(number)}


def currency_of(text: str) -> str:
    return "".join(CURRENCY.findall(text))


class TypedFloat(float):
    """A number that knows how it was written, for where it turns out to be a text: 1.50 is not 1.5."""

    def __init__(self, typed: str) -> None:
        self.typed = typed


class NumberText(str):
    """A whole cell that the file has as a number, as it was typed."""


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell != cell  # pandas writes NaN for a missing value.


def is_blank(cell: Any) -> bool:
    return is_empty(cell) or cell == []


def has_half_a_character(text: str) -> bool:
    """JSON can spell one half of a surrogate pair."""
    return not text.isascii() and len(text.encode(errors="ignore").decode()) < len(text)


def cell_text(cell: Any, column: Column, where: object) -> str:
    if is_empty(cell):
        problem = "is empty"
    elif isinstance(cell, bool):
        return str(cell).lower()
    elif isinstance(cell, list | dict | bytes):
        problem = f"holds a {type(cell).__name__}, not one value"
    elif has_half_a_character(str(cell)):
        problem = "holds half of a character"
    else:
        return str(cell)
    raise UserError(f"{where}: the {first_name(column)!r} cell {problem}. Fix or remove the row.")


def parsed(cell: Any) -> Any:
    """The list or dict that a text spells, as JSON or as pandas writes it into a CSV. Any other value as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell, strict=False)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell.strip())
    return cell


def spelling(cell: Any) -> str:
    """What is compared with data.missing_labels."""
    return "" if is_empty(cell) else _spelt(str(cell))


@lru_cache(maxsize=1024)
def _spelt(text: str) -> str:
    """1.000e+00 and 1,0 are 1, and 01 is a code."""
    numbers = set(readings(text).values())
    text = text.strip()
    if len(numbers) == 1 and not re.match(r"0\d", text):
        return f"{numbers.pop() + 0.0:.17g}"
    return folded_label(text)


def missing_labels(data: Mapping[str, Any]) -> tuple[str, ...] | None:
    """Hydra reads null and NaN as values, which then stand for their names too."""
    given = data.get("missing_labels")
    if given is None:
        return None
    names = ["null" if item is None else str(item) for item in given]
    return tuple(sorted({spelling(label) for label in [*given, *names]}))
