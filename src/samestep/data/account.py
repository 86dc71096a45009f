"""What a split was made from, and what was left out of it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from samestep.errors import UserError


class Account(NamedTuple):
    files: Sequence[str]  # every file that is read. A folder stands for all that is in it
    columns: Sequence[str] = ()
    other_columns: Sequence[str] = ()  # those that nothing reads
    left_out: Mapping[str, int] = {}  # rows, by a reason that completes "3 rows of train left out: ..."
    unlabelled_rows: Sequence[int] = ()  # the positions, among a table's rows, of those that are no sample
    splits_left_out: bool = False  # A table for all splits was read without the rows of those that are turned off.

    def labelled_rows(self) -> Iterator[bool]:
        """Whether each of a table's rows is a sample."""
        unlabelled = set(self.unlabelled_rows)
        return (row not in unlabelled for row in count())


class NoLabels(UserError):
    """A split has no labels at all. Training goes on without such a test split, and says so."""

    def __init__(self, path: str, message: str | None = None) -> None:
        """`path` is what `predict` takes as its input."""
        self.path = path
        super().__init__(message or f"{path} has no labels. Add them, or give it to `predict` as input={path}")
