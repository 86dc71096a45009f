"""The report's table of scores for each class, label or entity type."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from samestep.report.page import Html, grid, tag
from samestep.report.records import are_numbers

LONGEST_TABLE = 1000  # rows
SCORES = {"f1": "F1", "precision": "precision", "recall": "recall", "average_precision": "average precision"}


def label_section(details: dict[str, Any], split: str, name: str) -> Iterator[Html]:
    f1, support = details.get(f"{split}/label_f1"), details.get(f"{split}/label_support")
    if not (f1 and are_numbers(f1, len(f1)) and are_numbers(support, len(f1))):
        return
    own_names = details.get(f"{split}/label_names") or details.get("label_names")
    yield tag("h2", f"Labels, {name}")
    yield from score_table(
        details, f"{split}/label", own_names or details.get("labels"), ("label", "labels"), "support"
    )


def score_table(
    details: dict[str, Any], prefix: str, names: Sequence[str] | None, nouns: tuple[str, str], counted: str
) -> Iterator[Html]:
    """From the lists `<prefix>_f1`, `<prefix>_support` and so on. `nouns` are the singular and plural for a row."""
    f1, support = details[f"{prefix}_f1"], [count or 0 for count in details[f"{prefix}_support"]]
    if not names or len(names) != len(f1):  # A task of the user's own need not name them.
        names = [str(number) for number in range(len(f1))]
    lists = {title: details.get(f"{prefix}_{kind}", []) for kind, title in SCORES.items()}
    columns = {title: values for title, values in lists.items() if are_numbers(values, len(f1))}
    order = sorted(range(len(f1)), key=lambda index: (not support[index], f1[index] or 0, -support[index]))
    absent = sum(not count for count in support)
    notes = [f"{len(order):,} {nouns[len(order) != 1]}, weakest first."]
    if absent:
        last = f"The last {absent:,} have" if absent > 1 else "The last has"
        notes.append(f"{last} no true case in this split.")
    if len(order) > LONGEST_TABLE:
        notes.append(f"These are the first {LONGEST_TABLE:,}, and details.json has all.")
    rows = []
    for index in order[:LONGEST_TABLE]:
        first, *others = (_share(column[index]) for column in columns.values())
        bar = tag("span", tag("i", style=f"width:{f1[index] or 0:.0%}"), class_="share")
        rows.append([names[index], Html(first + bar), *others, f"{support[index]:,.0f}"])
    yield tag("p", " ".join(notes))
    yield grid([nouns[0], *columns, counted], rows)


def _share(value: float | None) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{value:.4f}"
