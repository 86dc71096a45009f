"""Finding wanted columns among a table's headings. Those of a table without a header are its positions."""

from collections.abc import Sequence

from samestep.errors import UserError

Column = str | int | tuple[str, ...]  # a name, a position, or several names of which the first that is present counts


class MissingColumn(UserError):
    column: Column = ""
    found = ""  # the headings, in words


def matching(column: Column, found: Sequence[str]) -> list[int]:
    """An exact match comes before one that differs in case or spacing."""
    if not isinstance(column, str | int | tuple | list):
        raise UserError(f"{column} is no column's name. Check the keys data.*_column.")
    for name in map(str, column if isinstance(column, tuple | list) else [column]):
        exact = [position for position, heading in enumerate(found) if heading == name]
        near = exact or [position for position, heading in enumerate(found) if _plain(heading) == _plain(name)]
        if near:
            return near
    return []


def find_columns(columns: Sequence[Column], found: Sequence[str], source: object) -> list[int]:
    positions = [matching(column, found) for column in columns]
    for column, matches in zip(columns, positions, strict=True):
        if len(matches) > 1:
            raise UserError(f"{source} has {len(matches)} columns named {found[matches[0]]!r}. Rename all but one.")
        if not matches:
            headings = ", ".join(repr(heading[:40]) for heading in found[:30])
            error = MissingColumn(f"{source} has no column {first_name(column)!r}. It has: {headings}. {_fix(found)}")
            error.column, error.found = column, headings
            raise error
    return [matches[0] for matches in positions]


def first_name(column: Column) -> str:
    return str(column[0] if isinstance(column, tuple | list) else column)


def positions_as_headings(count: int) -> list[str]:
    return [str(position) for position in range(count)]


def _fix(found: Sequence[str]) -> str:
    keys = "data.text_column, data.image_column and data.label_column"
    if list(found) == positions_as_headings(len(found)):
        return f"Give {keys} such positions. If there should be more, set data.separator."
    return f"Choose with {keys}. If it has no header, set data.header=false, and give those keys positions from 0."


def _plain(heading: str) -> str:
    return heading.strip(" \t\xa0\ufeff").casefold()
