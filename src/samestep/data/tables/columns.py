"""Finding wanted columns among a table's headings. Those of a table without a header are its positions."""

from collections.abc import Sequence

from samestep.errors import UserError

Column = str | int | tuple[str, ...]  # a name, a position, or several names of which the first that is present counts
USUAL_KEYS = "data.text_column, data.image_column and data.label_column"


class MissingColumn(UserError):
    column: Column = ""
    found = ""  # the headings, in words

    def fixed_by(self, keys: str) -> "MissingColumn":
        """For a reader whose columns are chosen with other keys than the usual ones."""
        self.args = (str(self).replace(USUAL_KEYS, keys),)
        return self


def matching(column: Column, headings: Sequence[str]) -> list[int]:
    """An exact match comes before one that differs in case or spacing."""
    if not isinstance(column, str | int | tuple | list):
        raise UserError(f"{column} is no column's name. Check the keys data.*_column.")
    for name in _names(column):
        exact = [position for position, heading in enumerate(headings) if heading == name]
        near = exact or [position for position, heading in enumerate(headings) if _plain(heading) == _plain(name)]
        if near:
            return near
    return []


def count_present(columns: Sequence[Column], headings: Sequence[str]) -> int:
    return sum(bool(matching(column, headings)) for column in columns)


def find_columns(columns: Sequence[Column], headings: Sequence[str], source: object) -> list[int]:
    positions = []
    for column in columns:
        matches = matching(column, headings)
        if len(matches) > 1:
            raise UserError(f"{source} has {len(matches)} columns named {headings[matches[0]]!r}. Rename all but one.")
        if not matches:
            found = listed(headings)
            error = MissingColumn(f"{source} has no column {first_name(column)!r}. It has: {found}. {_fix(headings)}")
            error.column, error.found = column, found
            raise error
        positions.append(matches[0])
    return positions


def first_name(column: Column) -> str:
    return _names(column)[0]


def listed(names: Sequence[str]) -> str:
    """For a message."""
    return ", ".join(repr(name[:40]) for name in names[:30])


def positions_as_headings(count: int) -> list[str]:
    return [str(position) for position in range(count)]


def _names(column: Column) -> list[str]:
    if isinstance(column, tuple | list):
        return [str(name) for name in column]
    return [str(column)]


def _fix(headings: Sequence[str]) -> str:
    if list(headings) == positions_as_headings(len(headings)):
        return f"Give {USUAL_KEYS} such positions. If there should be more, set data.separator."
    return (
        f"Choose with {USUAL_KEYS}. If it has no header, set data.header=false, and give those keys positions from 0."
    )


def _plain(heading: str) -> str:
    return heading.strip(" \t\xa0\ufeff").casefold()
