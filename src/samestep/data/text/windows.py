"""Batches of sentences. One that is too long for the model becomes overlapping windows, so that no word is lost."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep.errors import UserError

OVERLAP = 0.25  # the least share of a window that the next one repeats


class Aligned(NamedTuple):
    """One sentence."""

    tokens: np.ndarray  # without special ones
    firsts: np.ndarray  # for each word, the position of its first token
    tags: np.ndarray
    written: str  # the text or the list of words, as JSON


class Words(NamedTuple):
    """Those of a batch. Each tensor has a value for each word, in order."""

    positions: torch.Tensor  # of its first token, counted through all the padded windows
    tags: torch.Tensor
    sentences: torch.Tensor  # the position of its sentence in the batch
    written: list[str]  # for each sentence, as in `Aligned`


class Windows:
    def __init__(self, tokenizer: Any, limit: int | None) -> None:
        added, plain = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (True, False))
        start = added.index(plain[0]) if plain else len(added) // 2
        self.before, self.after = added[:start], added[start + len(plain) :]  # such as [CLS] and [SEP]
        self.special, self.padding = len(added) - len(plain), tokenizer.pad_token_id
        self.room = (limit or 10**9) - self.special  # for a sentence's own tokens
        if self.room < 1:
            raise UserError(f"data.max_length={limit} leaves no room beside {self.special} special tokens. Raise it.")
        self.stride = max(math.floor(self.room * (1 - OVERLAP)), 1)

    def count(self, tokens: Any) -> Any:
        """The windows for a sentence of so many tokens, or for each in an array."""
        return 1 + np.ceil(np.maximum(tokens - self.room, 0) / self.stride).astype(np.int64)

    def cost(self, tokens: np.ndarray) -> np.ndarray:
        """The tokens that the model gets for each sentence."""
        return self.count(tokens) * (np.minimum(tokens, self.room) + self.special)

    def batch(self, sentences: Sequence[Aligned]) -> tuple[dict[str, torch.Tensor], Words]:
        width = min(max(len(sentence.tokens) for sentence in sentences), self.room) + self.special
        rows: list[np.ndarray] = []
        positions = []
        for tokens, firsts, _, _ in sentences:
            offset = len(rows) * width + len(self.before)
            if len(tokens) <= self.room:
                positions.append(offset + firsts)
                rows.append(tokens)
                continue
            # The windows are full and evenly spaced. Two neighbours share out their overlap at its middle, so each
            # word is read from one window: the one in which it has the most context.
            starts = np.linspace(0, len(tokens) - self.room, self.count(len(tokens))).round().astype(np.int64)
            window = np.searchsorted((starts[:-1] + self.room + starts[1:]) // 2, firsts, "right")
            positions.append(offset + window * width + firsts - starts[window])
            rows += [tokens[start : start + self.room] for start in starts]
        ids, lengths = np.full((len(rows), width), self.padding, np.int64), np.array([len(row) for row in rows])
        ids[:, : len(self.before)] = self.before
        for padded, row in zip(ids, rows, strict=True):
            end = len(self.before) + len(row)
            padded[len(self.before) : end], padded[end : end + len(self.after)] = row, self.after
        mask = np.arange(width) < lengths[:, None] + self.special
        words = Words(
            torch.from_numpy(np.concatenate(positions)),
            torch.from_numpy(np.concatenate([sentence.tags for sentence in sentences])),
            torch.from_numpy(np.repeat(np.arange(len(sentences)), [len(each) for each in positions])),
            [sentence.written for sentence in sentences],
        )
        return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask).long()}, words
