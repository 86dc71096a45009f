"""The samples of token classification. A sample is a whole sentence, however long it is."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from samestep.data.text.excerpts import excerpt
from samestep.data.text.samples import Texts
from samestep.data.text.tags import UNLABELLED, Scheme
from samestep.data.text.tokens import Source
from samestep.data.text.windows import Aligned, Windows, Words
from samestep.data.text.words import Sentence, WordEncoder, located_words
from samestep.errors import UserError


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
