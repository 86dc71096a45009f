"""Texts, tokenised once and padded per micro-batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from samestep.data.digests import digest
from samestep.data.samples import Samples
from samestep.data.tables import Table
from samestep.data.tables.columns import Column
from samestep.data.text.tokens import Encoded, Source, cached_tokens, file_digest


def table_source(table: Table, *columns: Column, nested: bool = False) -> Source:
    key = digest(file_digest(table.path), table.suffix, repr((columns, table.dialect)))
    return Source(table.path, key, lambda: table.rows(*columns, nested=nested), table.notes)


def list_source(name: str, rows: list[list[Any]]) -> Source:
    return Source(name, digest(repr(rows)), lambda: iter(rows))


class Texts(Samples):
    """Token ids lie end to end in one mapped file, which ranks and workers share."""

    lengths: np.ndarray

    def __init__(
        self,
        source: Source,
        encode: Callable[[list[list[Any]]], Encoded],
        tokenizer: Any,
        cache_dir: str | None,
        pad_left: bool,
    ) -> None:
        self.source_name = source.name
        self.arrays, self.about = cached_tokens(source, encode, cache_dir)
        self.lengths = self.arrays["lengths"]
        self.padding, self.pad_left = tokenizer.pad_token_id, pad_left

    def number_labels(self, classes_of: Callable[[list[str], object], np.ndarray]) -> None:
        self.classes = classes_of(self.about["labels"], self.source_name)[self.arrays["codes"]]

    def __len__(self) -> int:
        return len(self.lengths)

    def load(self, index: int, augment: bool) -> tuple[slice, int]:
        end = int(self.arrays["ends"][index])
        return slice(end - int(self.lengths[index]), end), -1 if self.classes is None else int(self.classes[index])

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

    def preview(self, index: int) -> dict[str, str]:
        ends = self.arrays["opening_ends"]
        return {"text": self.arrays["openings"][ends[index - 1] if index else 0 : ends[index]].tobytes().decode()}

    def notes(self) -> list[str]:
        count, name = self.about["truncated"], self.source_name.rpartition("/")[2]
        cut = f" to {self.lengths.max()} tokens (data.max_length)" if count else ""
        return [*self.about["notes"], f"{count:,} of {len(self):,} texts in {name} are truncated{cut}"]
