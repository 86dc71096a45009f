"""Where a user finds a sample: its file, or its line in a table."""

import contextlib
from collections.abc import Iterable
from functools import cached_property
from itertools import compress
from typing import Any

from samestep import redact
from samestep.data.extras import account_of, first_rows_of
from samestep.data.samples import Samples, origin, positions
from samestep.data.settings import SourceSettings
from samestep.data.tables import Table
from samestep.errors import UserError

MOST_ROWS = 500_000  # that are read again for their lines, while the other ranks wait


class Places:
    def __init__(self, samples: Samples, data: SourceSettings) -> None:
        self.samples = samples
        self.whole: Any = origin(samples)
        self.data = data

    def of(self, indices: Iterable[int]) -> list[str]:
        return [redact.urls(self._place(int(positions(self.samples, index)))) for index in indices]

    def _place(self, position: int) -> str:
        if callable(getattr(type(self.whole), "path", None)):
            return str(self.whole.path(position))
        name = str(self.whole.name(position))
        if name != str(position):
            return name
        if self._lines:
            return self._lines[position]
        return f"index {position}"

    @cached_property
    def _lines(self) -> list[str]:
        """Empty unless each sample is one row of a table."""
        account = account_of(self.whole)
        if not account or len(self.whole) > MOST_ROWS or getattr(self.whole, "are_windows", False):
            return []
        with contextlib.suppress(UserError, OSError):  # The source may be gone by now.
            table = Table.of(account, self.data)
            records = table.records(*account.columns[:1]) if table else []
            lines = [record.where for record in compress(records, first_rows_of(self.whole))]
            if len(lines) == len(self.whole):
                return lines
        return []
