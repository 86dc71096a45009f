"""The beginnings of texts, for the report. They are read again from their source, so that the cache holds none."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from samestep.data.text.tokens import OPENING, Source, mark_of
from samestep.errors import UserError


class Excerpts:
    """Rows that are asked for in ascending order take one pass."""

    def __init__(self, source: Source, arrays: dict[str, np.ndarray], tokenizer: Any) -> None:
        self.source, self.arrays, self.tokenizer = source, arrays, tokenizer
        self.rows: Iterator[tuple[int, list[Any]]] = iter(())
        self.last: int | None = None

    def of(self, index: int) -> str:
        """If the source no longer has the row, its tokens are decoded."""
        row = self._row(index)
        cells = row[:-1] if "codes" in self.arrays else row
        if mark_of(cells) != self.arrays["marks"][index]:
            end = self.arrays["ends"][index]
            tokens = self.arrays["tokens"][end - self.arrays["lengths"][index] : end]
            cells = [self.tokenizer.decode(tokens.tolist(), skip_special_tokens=True)]
        return "\n".join(text if len(text) <= OPENING else f"{text[:OPENING]}..." for text in map(str, cells))

    def _row(self, index: int) -> list[Any]:
        with contextlib.suppress(UserError):
            if self.last is None or index <= self.last:
                self.rows = enumerate(self.source.rows())
            self.last = index
            return next((row for number, row in self.rows if number == index), [])
        return []
