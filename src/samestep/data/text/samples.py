"""Texts, tokenised once and padded per micro-batch."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from samestep.data.account import Account
from samestep.data.digests import digest
from samestep.data.samples import Samples
from samestep.data.tables import Table
from samestep.data.tables.columns import Column
from samestep.data.text.excerpts import Excerpts
from samestep.data.text.tokens import Encoded, Source, cached_tokens, file_digest, remark_notes


def table_source(
    table: Table, *columns: Column, nested: bool = False, rows: Callable[[], Iterator[list[Any]]] | None = None
) -> Source:
    """`rows` reads the table in another way than `table.rows`."""
    key = digest(*map(file_digest, table.paths), table.suffix, repr((columns, table.dialect)))
    rows = rows or (lambda: table.rows(*columns, nested=nested))
    return Source(name=table.name, key=key, rows=rows, notes=table.notes, account=table.account)


def list_source(name: str, rows: list[list[Any]]) -> Source:
    return Source(name=name, key=digest(repr(rows)), rows=lambda: iter(rows))


class Texts(Samples):
    """Token ids lie end to end in one mapped file, which ranks and workers share."""

    lengths: np.ndarray
    unanswered = 0  # rows that the split leaves out, because they have nothing to learn from

    def __init__(
        self,
        source: Source,
        encode: Callable[[list[list[Any]]], Encoded],
        tokenizer: Any,
        cache_dir: str | None,
        pad_left: bool,
    ) -> None:
        self.source_name = source.name
        self.names = source.names
        self.files = source.account().files
        self.source, self.encode, self.tokenizer = source, encode, tokenizer
        self.arrays, self.about = cached_tokens(source, encode, cache_dir)
        self.excerpts = Excerpts(source, self.arrays, tokenizer)
        self.lengths = self.arrays["lengths"]
        self.truncated = self.arrays.get("cut", np.zeros(len(self.lengths), bool))
        self.are_windows: bool = self.about["pieces"]  # of running text, which an edit shifts
        self.padding, self.pad_left = tokenizer.pad_token_id, pad_left

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker that is spawned needs the tokens alone."""
        unneeded = ("source", "encode", "tokenizer", "excerpts")
        return {name: value for name, value in vars(self).items() if name not in unneeded}

    @property
    def first_cut(self) -> int | None:
        return int(self.truncated.argmax()) if self.truncated.any() else None

    def cut_off(self, indices: Sequence[int]) -> list[list[int]]:
        """The first tokens that data.max_length took from each of these rows, which are read again to tell."""
        found: dict[int, list[int]] = {int(index): [] for index in indices if self.truncated[index]}
        for index, row in enumerate(islice(self.source.rows(), max(found, default=-1) + 1)):
            if index in found and (dropped := self.encode([row]).dropped):
                found[index] = dropped[0]
        return [found.get(int(index), []) for index in indices]

    def __len__(self) -> int:
        return len(self.lengths)

    def name(self, index: int) -> str:
        return self.names[index] if self.names else str(index)

    def span(self, index: int) -> slice:
        """Where a row's tokens lie in the arrays."""
        end = int(self.arrays["ends"][index])
        return slice(end - int(self.arrays["lengths"][index]), end)

    def load(self, index: int, augment: bool) -> Any:
        return self.span(index), -1

    def collate(self, samples: list[Any]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        spans, classes = zip(*samples, strict=True)
        lengths = np.array([span.stop - span.start for span in spans])
        mask = np.arange(max(lengths.max(), 1)) < lengths[:, None]
        if self.pad_left:
            mask = mask[:, ::-1].copy()
        inputs = {"attention_mask": torch.from_numpy(mask).long()}
        for key, name, padding in [("input_ids", "tokens", self.padding), ("token_type_ids", "types", 0)]:
            if name in self.arrays:
                padded = np.full(mask.shape, padding, np.int64)
                padded[mask] = np.concatenate([self.arrays[name][span] for span in spans])
                inputs[key] = torch.from_numpy(padded)
        return inputs, torch.tensor(classes)

    def fingerprint(self) -> str:
        return self.about["fingerprint"]

    def sample_hashes(self) -> np.ndarray:
        return self.arrays["marks"]

    def account(self) -> Account | None:
        """The cache may have been filled from a copy of the files under other names."""
        return Account(**self.about["account"] | {"files": self.files}) if self.files else None

    def preview(self, index: int) -> dict[str, str]:
        return {"text": self.excerpts.of(index)}

    def notes(self) -> list[str]:
        count = int(self.truncated.sum())
        truncated = f"{count:,} of {len(self):,} texts in {self.source_name.rpartition('/')[2]} are truncated"
        if count:
            truncated += f" to {self.lengths.max()} tokens (data.max_length)"
        return [*self.about["notes"], *remark_notes(self.about["remarks"], self.source_name), truncated]
