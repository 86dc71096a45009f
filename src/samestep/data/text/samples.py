"""Texts, tokenised once and padded per micro-batch."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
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
from samestep.data.text.folders import folder_source as folder_source
from samestep.data.text.tokens import Encoded, Source, cached_tokens, file_digest


def table_source(
    table: Table, *columns: Column, nested: bool = False, rows: Callable[[], Iterator[list[Any]]] | None = None
) -> Source:
    """`rows` reads the table in another way than `table.rows`."""
    key = digest(*map(file_digest, table.paths), table.suffix, repr((columns, table.dialect)))
    return Source(table.name, key, rows or (lambda: table.rows(*columns, nested=nested)), table.notes, table.account)


def labelled_source(table: Table, *columns: Column) -> Source:
    """The last column is the label. Its names, and the rows that have none, are taken from the table's metadata."""
    source = table_source(table, *columns, rows=lambda: table.labelled(*columns))
    return source._replace(key=digest(source.key, "labelled"), label_names=table.label_names(columns[-1]))


def list_source(name: str, rows: list[list[Any]]) -> Source:
    return Source(name, digest(repr(rows)), lambda: iter(rows))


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
        self.files = source.account().files if source.account else None
        self.source, self.encode, self.tokenizer = source, encode, tokenizer
        self.arrays, self.about = cached_tokens(source, encode, cache_dir)
        self.excerpts = Excerpts(source, self.arrays, tokenizer)
        self.lengths = self.arrays["lengths"]
        self.first_cut: int | None = self.about.get("first_cut")
        self.are_windows: bool = self.about.get("pieces", False)  # of running text, which an edit shifts
        self.padding, self.pad_left = tokenizer.pad_token_id, pad_left

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker that is spawned needs the tokens alone."""
        unneeded = ("source", "encode", "tokenizer", "excerpts")
        return {name: value for name, value in vars(self).items() if name not in unneeded}

    def number_labels(self, classes_of: Callable[[list[str], object], np.ndarray]) -> None:
        self.classes = classes_of(self.about["labels"], self.source_name)[self.arrays["codes"]]

    @cached_property
    def truncated(self) -> np.ndarray:
        """A flag for each row. Where the encoder has only counted them, they are the rows that fill the limit."""
        if "cut" in self.arrays:
            return self.arrays["cut"]
        return (self.lengths == self.lengths.max()) & bool(self.about["truncated"])

    def cut_off(self, indices: Sequence[int]) -> list[list[int]]:
        """The first tokens that data.max_length took from each of these rows, which are read again to tell."""
        wanted = {int(index) for index in indices if self.first_cut is not None and index >= self.first_cut}
        rows = enumerate(islice(self.source.rows(), max(wanted, default=-1) + 1))
        dropped = {index: self.encode([row]).dropped for index, row in rows if index in wanted}
        return [(dropped.get(int(index)) or [[]])[0] for index in indices]

    def __len__(self) -> int:
        return len(self.lengths)

    def name(self, index: int) -> str:
        return self.names[index] if self.names else str(index)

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

    def account(self) -> Account | None:
        """The cache may have been filled from a copy of the files under other names."""
        return Account(**self.about.get("account", {}) | {"files": self.files}) if self.files else None

    def preview(self, index: int) -> dict[str, str]:
        if "openings" not in self.arrays:
            return {"text": self.excerpts.of(index)}
        ends = self.arrays["opening_ends"]
        return {"text": self.arrays["openings"][ends[index - 1] if index else 0 : ends[index]].tobytes().decode()}

    def notes(self) -> list[str]:
        count, name = self.about["truncated"], self.source_name.rpartition("/")[2]
        cut = f" to {self.lengths.max()} tokens (data.max_length)" if count else ""
        remarks = [f"{rows:,} rows of {name} {words}" for words, rows in self.about.get("remarks", {}).items()]
        return [*self.about["notes"], *remarks, f"{count:,} of {len(self):,} texts in {name} are truncated{cut}"]
