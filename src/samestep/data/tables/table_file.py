"""What a table asks of each of its files. Each format has a subclass."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samestep.data.tables.columns import Column, find_columns, matching
from samestep.data.tables.text_file import TextFile

HEADER_WITHIN = 30  # rows
ABOVE_HEADER, REPEATED_HEADER = "above the header", "a repeat of the header"  # reasons to leave a row out


class Record(NamedTuple):
    where: str  # the file and the line
    cells: list[Any]


@dataclass
class Scan:
    """One pass over a table: the columns that it wants, and what it finds beside their cells."""

    required: Sequence[Column] = ()
    optional: Sequence[Column] = ()
    is_used: dict[str, bool] = field(default_factory=dict)  # for each heading that was seen
    left_out: Counter[str] = field(default_factory=Counter)  # rows that are not blank, by the reason

    def positions(self, headings: Sequence[str], source: str) -> list[int | None]:
        """Of the required columns, and then of the optional ones, which are None where they are absent."""
        found: list[int | None] = [*find_columns(self.required, headings, source)]
        for column in self.optional:
            if matching(column, headings):
                found += find_columns([column], headings, source)
            else:
                found.append(None)
        for position, heading in enumerate(headings):
            if heading.strip():
                self.is_used[heading] = self.is_used.get(heading, False) or position in found
        return found


def picked(cells: Sequence[Any], positions: Sequence[int | None]) -> list[Any]:
    return [None if position is None else cells[position] for position in positions]


class TableFile:
    keys: tuple[str, ...] = ()  # those of `data` that have an effect on the format

    def __init__(self, path: str, dialect: Mapping[str, Any]) -> None:
        self.path = path
        self.dialect = dialect
        self.has_header = dialect.get("header") is not False

    def headings(self, expected: Sequence[Column]) -> list[str]:
        """The columns that are `expected` tell the header from a title."""
        raise NotImplementedError

    def records(self, scan: Scan) -> Iterator[Record]:
        raise NotImplementedError

    def is_blank(self) -> bool:
        """Whether it lacks even the header that its format needs. Spark leaves such parts."""
        return False

    def notes(self) -> list[str]:
        """For the console, once the rows have been read."""
        return []


class TextTableFile(TableFile):
    keys = ("encoding", "separator", "quoted")

    def __init__(self, path: str, dialect: Mapping[str, Any], keeps_returns: bool) -> None:
        super().__init__(path, dialect)
        self.text = TextFile(path, dialect["encoding"], keeps_returns)

    def notes(self) -> list[str]:
        return self.text.notes()
