"""Anchors with their positives and hard negatives. Each text is tokenised, batched and encoded by itself."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep.data.digests import digest
from samestep.data.samples import Samples
from samestep.data.tables import Table
from samestep.data.tables.cells import is_blank
from samestep.data.tables.columns import Column, MissingColumn
from samestep.data.text.samples import Texts, table_source
from samestep.data.text.settings import PairSettings
from samestep.data.text.tokens import Encoded, Source
from samestep.errors import UserError
from samestep.seeds import derive

ANCHOR, POSITIVE, NEGATIVE = range(3)
ROLES = ("anchor", "positive", "negative")
QUERY, DOCUMENT = "query", "document"  # An anchor gets the prompt of a query, and the others that of a document.
NEGATIVE_HEADING = re.compile(r"\s*negative(_\d+)?\s*", re.IGNORECASE)


def find_pairs(data: PairSettings, split: str) -> Source | None:
    """Return the rows of `split` under `data.root`, or None if there is no such split.

    Each row is `[anchor, positive, *negatives]`, with None for a negative that it lacks.
    """
    table = Table.find(data, split)
    if not table:
        return None
    pair: list[Column] = [data.anchor_column, data.positive_column]
    negatives = _negative_columns(table, data)
    columns = [*pair, *negatives]
    if len(set(map(str, columns))) < len(columns):
        raise UserError(
            f"data.anchor_column, data.positive_column and data.negative_column name a column twice: {columns}. "
            "Give each its own."
        )
    required = columns if split == "train" and data.negative_column is not None else pair

    def rows() -> Iterator[list[Any]]:
        try:
            for where, cells in table.records(*required, optional=columns[len(required) :]):
                yield [
                    None if column in negatives and is_blank(cell) else table.text(cell, column, where)
                    for column, cell in zip(columns, cells, strict=True)
                ]
        except MissingColumn as error:
            raise error.fixed_by("data.anchor_column, data.positive_column and data.negative_column") from None

    source = table_source(table, *columns, rows=rows)
    return source._replace(key=digest(source.key, len(required)))


def _negative_columns(table: Table, data: PairSettings) -> list[Column]:
    """In JSON, the first row may lack a negative that later ones have."""
    given = data.negative_column
    if given is not None:
        return [*given] if isinstance(given, list) else [given]
    pair = [data.anchor_column, data.positive_column]
    headings = [heading for heading in table.headings(*pair) if NEGATIVE_HEADING.fullmatch(heading)]
    return [heading for heading in headings or ["negative"] if heading not in pair]


class PairBatch(NamedTuple):
    """Texts of any role and of any rows."""

    inputs: dict[str, torch.Tensor]
    roles: torch.Tensor
    keys: torch.Tensor  # equal for texts that have the same tokens


class Pairs(Texts):
    """A sample is a row. The token cache has an entry for each of its `width` texts, which is empty if one is lacking.

    A row counts as a copy of another that has its anchor, so that no anchor is both trained on and scored.
    """

    def __init__(
        self, rows: Source, encode: Callable[[list[list[Any]]], Encoded], tokenizer: Any, cache_dir: str | None
    ) -> None:
        """`encode` gets entries of [text, QUERY or DOCUMENT], and returns the second cells as labels."""

        def entries() -> Iterator[list[Any]]:
            for anchor, *others in rows.rows():
                yield [anchor, QUERY]
                yield from ([text, DOCUMENT] for text in others)

        super().__init__(rows._replace(rows=entries), encode, tokenizer, cache_dir, pad_left=False)
        count = int(np.count_nonzero(self.arrays["codes"] == 0))  # The first label is that of the anchors.
        self.width = len(self.lengths) // count
        self.lengths = self.lengths.reshape(count, -1).max(1)
        self.truncated = self.truncated.reshape(count, -1).max(1)

    def pieces(self) -> Samples:
        return _Pieces(self)

    def load(self, index: int, augment: bool) -> list[tuple[slice, int]]:
        return [self.load_text(entry) for entry in self.entries(index)]

    def entries(self, index: int) -> list[int]:
        """Those of the texts that a row has."""
        return [entry for entry in range(index * self.width, (index + 1) * self.width) if self.arrays["lengths"][entry]]

    def load_text(self, entry: int) -> tuple[slice, int]:
        return self.span(entry), min(entry % self.width, NEGATIVE)

    def collate(self, samples: list[Any]) -> Any:
        texts = [text for row in samples for text in row]
        keys = [derive(self.arrays["tokens"][span].tobytes().hex()) for span, _ in texts]
        return PairBatch(*super().collate(texts), torch.tensor(keys))

    def sample_hashes(self) -> np.ndarray:
        return super().sample_hashes()[:: self.width]

    def preview(self, index: int) -> dict[str, str]:
        return super().preview(index * self.width)

    def notes(self) -> list[str]:
        lengths, name = self.arrays["lengths"], self.source_name.rpartition("/")[2]
        negatives = int(np.count_nonzero(lengths)) - 2 * len(self)
        return [
            f"{name} has {len(self):,} pairs and {negatives:,} hard negatives",
            *self.notes_on(int(self.arrays["cut"].sum()), 2 * len(self) + negatives),
        ]


class _Pieces(Samples):
    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs
        self.lengths = pairs.arrays["lengths"]

    def __len__(self) -> int:
        return len(self.pairs) * self.pairs.width

    def load(self, index: int, augment: bool) -> tuple[slice, int]:
        return self.pairs.load_text(index)

    def collate(self, samples: list[Any]) -> PairBatch:
        return self.pairs.collate([samples])
