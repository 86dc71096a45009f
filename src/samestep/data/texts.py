"""Texts, tokenised once and padded per micro-batch."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from samestep.data.samples import Samples, digest

CHUNK = 2048  # texts handed to the tokenizer at once


class Texts(Samples):
    """Token ids lie end to end in one array, which loader workers share without copying."""

    lengths: np.ndarray

    def __init__(
        self, texts: Sequence[str], classes: np.ndarray | None, tokenizer: Any, max_length: int | None
    ) -> None:
        self.classes = classes
        self.padding, self.pad_left = tokenizer.pad_token_id, tokenizer.padding_side == "left"
        tokens, lengths = [], []
        for first in range(0, len(texts), CHUNK):
            ids = tokenizer(texts[first : first + CHUNK], truncation=True, max_length=max_length)["input_ids"]
            tokens.append(np.fromiter(chain.from_iterable(ids), np.int32))
            lengths.append(np.fromiter(map(len, ids), np.int32))
        self.tokens, self.lengths = np.concatenate(tokens), np.concatenate(lengths)
        self.ends = np.cumsum(self.lengths, dtype=np.int64)

    def __len__(self) -> int:
        return len(self.lengths)

    def load(self, index: int, augment: bool) -> tuple[np.ndarray, int]:
        tokens = self.tokens[self.ends[index] - self.lengths[index] : self.ends[index]]
        return tokens, -1 if self.classes is None else int(self.classes[index])

    def collate(self, samples: list[Any]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        texts, classes = zip(*samples, strict=True)
        lengths = np.array([len(text) for text in texts])
        mask = np.arange(max(lengths.max(), 1)) < lengths[:, None]
        if self.pad_left:
            mask = mask[:, ::-1].copy()
        ids = np.full(mask.shape, self.padding, np.int64)
        ids[mask] = np.concatenate(texts)
        inputs = {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask).long()}
        return inputs, torch.tensor(classes)

    def fingerprint(self) -> str:
        return digest(self.tokens, self.lengths, self.classes)
