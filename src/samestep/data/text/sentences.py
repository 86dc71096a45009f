"""The samples of token classification: from a text to its words, their tokens, and overlapping windows."""

import json
import math
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Regex, pre_tokenizers

from samestep.data.embedded import docstrings
from samestep.data.text.samples import Texts, excerpt
from samestep.data.text.tags import UNLABELLED, Scheme
from samestep.data.text.tokens import Encoded, Source, token_ids
from samestep.errors import UserError

Sentence = str | Sequence[str] | dict[str, Any]  # a raw text, words, or what `cut` returns
SPLITTER = pre_tokenizers.Sequence(
    [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(Regex(r"\p{Han}"), "isolated")]
)
UNSPACED = re.compile(r"[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\uff66-\uff9f]")  # Thai to Khmer, and kana

OVERLAP = 0.25  # the least share of a window that the next one repeats
CODE_NAMES = re.compile(
    r"\b(?:(?P<standard>(?:RFC|PEP) ?\d+)|(?P<function>[A-Za-z_][\w.]*\(\))"
    r"|(?P<exception>[A-Z]\w*(?:Error|Exception)\b)|(?P<class>[A-Z][a-z]+[A-Z][A-Za-z]+\b))"
)


def cut(text: str, cuts: Sequence[int]) -> Sentence:
    """A raw text whose words also end at these positions."""
    return {"text": text, "cuts": sorted(cuts)} if cuts else text


def unspaced_cuts(text: str) -> list[int]:
    """Around each letter of the scripts that have no spaces between words. A letter keeps its marks."""
    edges = {edge for letter in UNSPACED.finditer(text) for edge in letter.span()}
    return [edge for edge in edges if edge < len(text) and not unicodedata.category(text[edge]).startswith("M")]


def located_words(sentence: Sentence) -> tuple[str, list[tuple[int, int]]]:
    """The text, and where each word starts and ends in it. Words that come as a list are joined by spaces.

    A raw text is split as BERT splits it: at spaces, and around each punctuation mark and each Chinese character.
    """
    if isinstance(sentence, str):
        return sentence, [span for _, span in SPLITTER.pre_tokenize_str(sentence)]
    if isinstance(sentence, dict):
        (text, whole), cuts = located_words(sentence["text"]), sentence["cuts"]
        edges = ([start, *cuts[bisect_right(cuts, start) : bisect_left(cuts, end)], end] for start, end in whole)
        return text, [part for word in edges for part in pairwise(word)]
    starts = accumulate((len(word) + 1 for word in sentence), initial=0)
    return " ".join(sentence), [(start, start + len(word)) for start, word in zip(starts, sentence, strict=False)]


def words_of(sentence: Sentence) -> Sequence[str]:
    if not isinstance(sentence, str | dict):
        return sentence
    text, words = located_words(sentence)
    return [text[start:end] for start, end in words]


class WordEncoder:
    """Each word is tokenised by itself, as with `is_split_into_words`, which not every tokenizer has."""

    def __init__(self, tokenizer: Any, cuts_unspaced: bool = False) -> None:
        """With `cuts_unspaced`, a raw text is cut as one with character spans is."""
        self.tokenizer, self.cuts_unspaced = tokenizer, cuts_unspaced
        self.unknown = tokenizer.pad_token_id if tokenizer.unk_token_id is None else tokenizer.unk_token_id
        both, first, second = token_ids(tokenizer, ["a b", "a", "b"])
        self.space = "" if both == first + second else " "  # where the space before a word is part of its tokens

    def __call__(self, rows: list[list[Any]]) -> Encoded:
        """A row is a sentence, and then its tags if it has any. `types` marks the first token of each word.

        A word of which the tokenizer leaves nothing, such as a zero-width space, becomes the unknown token.
        """
        written = [row[0] for row in rows]
        if self.cuts_unspaced:
            written = [cut(each, unspaced_cuts(each)) if isinstance(each, str) else each for each in written]
        sentences = list(map(words_of, written))
        distinct = list(dict.fromkeys(chain.from_iterable(sentences)))
        found = token_ids(self.tokenizer, [self.space + word for word in distinct]) if distinct else []
        pieces = {word: ids or [self.unknown] for word, ids in zip(distinct, found, strict=True)}
        tokens = [[token for word in words for token in pieces[word]] or [self.unknown] for words in sentences]
        firsts = [[int(not at) for word in words for at in range(len(pieces[word]))] or [0] for words in sentences]
        tags = [tag for row in rows for tags in row[1:] for tag in tags]
        kept = [json.dumps(each, ensure_ascii=False) for each in written]
        return Encoded(tokens, types=firsts, labels=tags, kept=kept)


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


class Sentences(Texts):
    """In the token cache, `types` marks the first token of each word, and `codes` has a tag for each word."""

    def __init__(self, source: Source, encode: WordEncoder, windows: Windows, cache_dir: str | None) -> None:
        super().__init__(source, encode, encode.tokenizer, cache_dir, pad_left=False)
        self.windows, self.own_lengths = windows, self.arrays["lengths"]
        self.lengths = windows.cost(self.own_lengths)
        self.word_counts = np.add.reduceat(self.arrays["types"], self.arrays["ends"] - self.own_lengths, dtype=np.int64)
        self.word_ends = np.cumsum(self.word_counts)
        self.found_tags: list[str] = self.about["labels"]  # as the files have them, in the order of `codes`
        self.tag_indices: np.ndarray | None = None  # the model's output for each of those
        self.respellings = ""  # in words, if the files spell some tags otherwise than the model

    def first_rows(self) -> Iterator[bool] | None:
        return self.source.first_rows() if self.source.first_rows else None

    def load(self, index: int, augment: bool) -> Any:
        span = self.span(index)
        firsts = np.flatnonzero(self.arrays["types"][span])
        if self.tag_indices is None:
            tags = np.full(len(firsts), UNLABELLED)
        else:
            end = int(self.word_ends[index])
            tags = self.tag_indices[self.arrays["codes"][end - len(firsts) : end]]
        return Aligned(tokens=self.arrays["tokens"][span], firsts=firsts, tags=tags, written=self._written(index))

    def _written(self, index: int) -> str:
        ends = self.arrays["kept_ends"]
        start = ends[index - 1] if index else 0
        return self.arrays["kept"][start : ends[index]].tobytes().decode()

    def collate(self, samples: list[Any]) -> Any:
        return self.windows.batch(samples)

    def expected_weight(self, indices: np.ndarray) -> float:
        return float(self.word_counts[indices].sum())

    def preview(self, index: int) -> dict[str, str]:
        text, _ = located_words(json.loads(self._written(index)))
        return {"text": excerpt([text])}

    def entity_counts(self, scheme: Scheme) -> np.ndarray:
        """Of each type."""
        assert self.tag_indices is not None
        tags, sentences = self.tag_indices[self.arrays["codes"]], np.repeat(np.arange(len(self)), self.word_counts)
        return np.bincount(scheme.entities(tags[tags >= 0], sentences[tags >= 0]).types, minlength=len(scheme.types))

    def notes(self) -> list[str]:
        notes, name = list(self.about["notes"]), self.source_name.rpartition("/")[2]
        long = int((self.own_lengths > self.windows.room).sum())
        if long:
            notes.append(
                f"{long:,} of {len(self):,} sentences in {name} exceed {self.windows.room + self.windows.special} "
                "tokens (data.max_length). They are read in overlapping windows, and lose no words"
            )
        if self.respellings:
            notes.append(f"in {name}, the tag {self.respellings}")
        return notes


def aligned(sentences: Sequence[Sentence], encode: WordEncoder) -> list[Aligned]:
    """Sentences without tags that a Python program holds."""
    for sentence in sentences:
        if not isinstance(sentence, Iterable) or not all(isinstance(word, str) for word in sentence):
            raise UserError(f"{repr(sentence)[:60]} is neither a text nor a list of words.")
    found = encode([[sentence if isinstance(sentence, str) else list(sentence)] for sentence in sentences])
    return [
        Aligned(np.array(tokens), firsts=np.flatnonzero(firsts), tags=np.full(sum(firsts), UNLABELLED), written=written)
        for tokens, firsts, written in zip(found.tokens, found.types or (), found.kept, strict=True)
    ]


def spans(words: Words, tags: np.ndarray, scheme: Scheme) -> list[list[tuple[dict[str, Any], np.ndarray]]]:
    """For each sentence of a batch, the entities that `tags` give. Each comes with its words' places in the batch."""
    located = [located_words(json.loads(written)) for written in words.written]
    offsets = [span for _, found in located for span in found]
    kept, sentences = np.flatnonzero(tags >= 0), words.sentences.cpu().numpy()
    found: list[list[tuple[dict[str, Any], np.ndarray]]] = [[] for _ in located]
    for first, last, kind in zip(*scheme.entities(tags[kept], sentences[kept]), strict=True):
        members = kept[first : last + 1]
        sentence, start, end = sentences[members[0]], offsets[members[0]][0], offsets[members[-1]][1]
        span = {"label": scheme.types[kind], "text": located[sentence][0][start:end], "start": start, "end": end}
        found[sentence].append((span, members))
    return found


def tagged_docstrings() -> list[list[list[str]]]:
    """Each row is a docstring's words, and then their tags in IOB2."""
    rows = []
    for text, _ in docstrings():
        words, tags, names = [], [], list(CODE_NAMES.finditer(text))
        for start, end in located_words(text)[1]:
            name = next((name for name in names if name.start() <= start < name.end()), None)
            words.append(text[start:end])
            if name is None:
                tags.append("O")
            elif start == name.start():
                tags.append(f"B-{name.lastgroup}")
            else:
                tags.append(f"I-{name.lastgroup}")
        rows.append([words, tags])
    return rows
