"""Finding wanted columns among a table's headings."""

from collections.abc import Iterator, Sequence
from typing import Any

from samestep.errors import UserError

Column = str | tuple[str, ...]  # a name, or several of which the first that is present counts
Rows = Iterator[tuple[str, list[Any]]]  # where each row is, and its wanted cells


class MissingColumn(UserError):
    found = ""  # the headings, in words


def positions(column: Column, found: Sequence[str]) -> list[int]:
    """An exact match comes before one that differs in case or spacing."""
    for name in [column] if isinstance(column, str) else column:
        exact = [place for place, heading in enumerate(found) if heading == name]
        if near := exact or [place for place, heading in enumerate(found) if _plain(heading) == _plain(name)]:
            return near
    return []


def find_columns(columns: Sequence[Column], found: Sequence[str], source: object) -> list[int]:
    places = [positions(column, found) for column in columns]
    for column, matches in zip(columns, places, strict=True):
        if len(matches) > 1:
            raise UserError(f"{source} has {len(matches)} columns named {found[matches[0]]!r}. Rename all but one.")
        if not matches:
            headings = ", ".join(repr(heading[:40]) for heading in found[:30])
            error = MissingColumn(
                f"{source} has no column {first_name(column)!r}. It has: {headings}. "
                "Add a header row, or choose with data.text_column, data.image_column and data.label_column."
            )
            error.found = headings
            raise error
    return [matches[0] for matches in places]


def first_name(column: Column) -> str:
    return column if isinstance(column, str) else column[0]


def _plain(heading: str) -> str:
    return heading.strip(" \t\xa0\ufeff").casefold()
