"""Rates as people read them. Files for programs, and commands that rerun a job, keep the exact values."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

DECIMAL = re.compile(r"-?(\d+\.\d+)(e[-+]?\d+)?")
MOST_TYPED = 6  # significant digits. A value with more was drawn by a search, or computed.
ARE_ROUNDED = "swept values are rounded here, and exact in summary.csv"


def rounded(rate: float) -> str:
    """Three significant digits, as in 0.000318, 3.18e-05 and 12.5. From 100 on, a whole number such as 1,234."""
    if math.isfinite(rate) and abs(rate) >= 100:
        return f"{rate:,.0f}"
    return f"{rate:.3g}"


def rounded_if_speed(name: str, value: Any) -> Any:
    """For a table of scores, whose other numbers have four decimals."""
    if name.endswith("_per_second") and isinstance(value, float) and math.isfinite(value):
        return rounded(value)
    return value


def with_rounded_settings(rows: Sequence[dict[str, Any]], keys: Iterable[str]) -> list[dict[str, Any]]:
    """A copy of a sweep's table, for people."""
    shown = [dict(row) for row in rows]
    for key in keys:
        having = [row for row in shown if key in row]
        for row, value in zip(having, rounded_settings([row[key] for row in having]), strict=True):
            row[key] = value
    return shown


def rounded_settings(values: Sequence[str]) -> list[str]:
    """The values of one key, with as many digits as keep them apart. What a person may have typed stays as it is."""
    for digits in range(3, 17):
        shown = [rounded_setting(value, digits) for value in values]
        if len(set(shown)) == len(set(values)):
            return shown
    return list(values)


def rounded_setting(value: str, digits: int = 3) -> str:
    found = DECIMAL.fullmatch(value)
    if not found or len(found[1].replace(".", "").strip("0")) <= MOST_TYPED:
        return value
    number = float(value)
    if 0.9 < number < 1:  # A decay such as 0.99943 is told by what follows its nines.
        digits += int(-math.log10(1 - number))
    whole_digits = len(f"{abs(number):.0f}")
    return f"{number:.{max(digits, whole_digits)}g}"
