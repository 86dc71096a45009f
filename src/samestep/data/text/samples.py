"""Texts, tokenised once and padded per micro-batch, and what there is to tell of their tokens."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from samestep.data.account import Account
from samestep.data.digests import digest
from samestep.data.samples import Samples, origin, positions, spread
from samestep.data.tables import Table
from samestep.data.tables.columns import Column
from samestep.data.text.tokens import Encoded, Source, cached_tokens, file_digest, mark_of, remark_notes
from samestep.errors import UserError

EXCERPT = 240  # characters
MOST_ROWS = 50_000  # that are read again for excerpts
PATIENCE = 1.5  # seconds. The other ranks are waiting, and the source may be slow or gone by now.

INPUT_TRUNCATED, ANSWER_TRUNCATED = "input_truncated", "answer_truncated"  # columns of the predictions
TOLERATED = 0.1  # the share of unknown tokens. English with some emoji and foreign names stays well below it
BLOCK, MOST_BLOCKS = 4096, 256  # a large file is judged by so many evenly spaced blocks of tokens


def excerpt(cells: list[Any]) -> str:
    return "\n".join(text if len(text) <= EXCERPT else f"{text[:EXCERPT]}..." for text in map(str, cells))


def table_source(
    table: Table, *columns: Column, nested: bool = False, rows: Callable[[], Iterator[list[Any]]] | None = None
) -> Source:
    """`rows` reads the table in another way than `table.rows`."""
    key = digest(*map(file_digest, table.paths), table.suffix, repr((columns, table.dialect)))
    rows = rows or (lambda: table.rows(*columns, nested=nested))
    return Source(name=table.name, key=key, rows=rows, notes=table.notes, account=table.account)


def list_source(name: str, rows: list[list[Any]]) -> Source:
    """Return a `Source` for rows that you hold in a list. `name` is what messages call them."""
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
        self.lengths = self.arrays["lengths"]
        self.truncated = self.arrays.get("cut", np.zeros(len(self.lengths), bool))
        self.are_windows: bool = self.about["pieces"]  # of running text, which an edit shifts
        self.padding, self.pad_left = tokenizer.pad_token_id, pad_left

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker that is spawned needs the tokens alone."""
        unneeded = ("source", "encode", "tokenizer", "_excerpts")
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
        """A row that has not been read again, or has changed since, is decoded from its tokens."""
        if index in self._excerpts:
            return {"text": self._excerpts[index]}
        tokens = self.arrays["tokens"][self.span(index)].tolist()
        return {"text": excerpt([self.tokenizer.decode(tokens, skip_special_tokens=True)])}

    @cached_property
    def _excerpts(self) -> dict[int, str]:
        """They are read from the source, so that the cache holds none."""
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

    def notes(self) -> list[str]:
        return self.notes_on(int(self.truncated.sum()), len(self))

    def notes_on(self, count: int, texts: int) -> list[str]:
        """`count` of so many `texts` are truncated."""
        truncated = f"{count:,} of {texts:,} texts in {self.source_name.rpartition('/')[2]} are truncated"
        if count:
            truncated += f" to {self.lengths.max()} tokens (data.max_length)"
        return [*self.about["notes"], *remark_notes(self.about["remarks"], self.source_name), truncated]


class TextBatch(NamedTuple):
    """What `batch_of` makes of texts that a Python program holds."""

    inputs: dict[str, torch.Tensor]
    truncated: list[bool]


def are_truncated(samples: Samples, indices: ArrayLike) -> np.ndarray:
    """A flag for each of the `indices`. `samples` are `Texts`, or a part of them."""
    whole = origin(samples)
    assert isinstance(whole, Texts)
    return whole.truncated[positions(samples, indices)]


def unknown_tokens(splits: Mapping[str, Samples], model_name: object) -> list[str]:
    """A warning that covers each file with too many, or none."""
    files = {whole.source_name: whole for whole in map(origin, splits.values()) if isinstance(whole, Texts)}
    shares = []
    for name, texts in files.items():
        share = _unknown_share(texts)
        if share > TOLERATED:
            shares.append(f"{share:.0%} of the tokens of {name.rpartition('/')[2]}")
    if not shares:
        return []
    return [
        f"warning: {' and '.join(shares)} are unknown to the tokenizer of model.name={model_name}, so the model "
        "cannot tell those words apart. Choose a model.name for the data's language, or a multilingual one."
    ]


def _unknown_share(texts: Texts) -> float:
    """Among the text's own tokens, and so without such as [CLS]."""
    tokenizer, tokens = texts.tokenizer, texts.arrays["tokens"]
    unknown = _unknown_id(tokenizer)
    if unknown is None:
        return 0
    starts = BLOCK * spread(-(-len(tokens) // BLOCK), MOST_BLOCKS)
    sample = np.concatenate([tokens[start : start + BLOCK] for start in starts])
    count = int(np.count_nonzero(sample == unknown))
    known = int(np.count_nonzero(~np.isin(sample, [unknown, *tokenizer.all_special_ids])))
    return count / max(count + known, 1)


def _unknown_id(tokenizer: Any) -> int | None:
    """GPT-2's tokenizer knows every byte, and names its end-of-text token as the unknown one."""
    vocabulary = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    token = getattr(vocabulary, "unk_token", None) or getattr(tokenizer, "unk_token", None)
    if token is None or token in (tokenizer.eos_token, tokenizer.bos_token):
        return None
    return tokenizer.convert_tokens_to_ids(token)
