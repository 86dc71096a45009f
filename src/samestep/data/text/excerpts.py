"""The beginnings of texts, for the report. They are read again from their source, so that the cache holds none."""

import contextlib
import threading
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from samestep.data.text.tokens import Source, mark_of
from samestep.errors import UserError

EXCERPT = 240  # characters
MOST_ROWS = 50_000
PATIENCE = 1.5  # seconds. The other ranks are waiting, and the source may be slow or gone by now.


class Excerpts:
    def __init__(self, source: Source, arrays: dict[str, np.ndarray], tokenizer: Any) -> None:
        self.source, self.arrays, self.tokenizer = source, arrays, tokenizer

    def of(self, index: int) -> str:
        """A row that has not been read, or has changed since, is decoded from its tokens."""
        if index in self._read:
            return self._read[index]
        end = self.arrays["ends"][index]
        tokens = self.arrays["tokens"][end - self.arrays["lengths"][index] : end]
        return excerpt([self.tokenizer.decode(tokens.tolist(), skip_special_tokens=True)])

    @cached_property
    def _read(self) -> dict[int, str]:
        found: dict[int, str] = {}

        def read() -> None:
            rows = zip(islice(self.source.rows(), MOST_ROWS), self.arrays["marks"], strict=False)
            with contextlib.suppress(UserError):
                for index, (row, mark) in enumerate(rows):
                    cells = row[:-1] if "codes" in self.arrays else row
                    if mark_of(cells) == mark:
                        found[index] = excerpt(cells)

        reader = threading.Thread(target=read, name="read excerpts", daemon=True)
        reader.start()
        reader.join(PATIENCE)
        return found


def excerpt(cells: list[Any]) -> str:
    return "\n".join(text if len(text) <= EXCERPT else f"{text[:EXCERPT]}..." for text in map(str, cells))
