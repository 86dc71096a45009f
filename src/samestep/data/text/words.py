"""From a text to its words, and from words to a model's tokens."""

import json
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

from tokenizers import Regex, pre_tokenizers

from samestep.data.text.long_texts import token_ids
from samestep.data.text.tokens import Encoded

Sentence = str | Sequence[str] | dict[str, Any]  # a raw text, words, or what `cut` returns
SPLITTER = pre_tokenizers.Sequence(
    [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(Regex(r"\p{Han}"), "isolated")]
)
UNSPACED = re.compile(r"[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\uff66-\uff9f]")  # Thai to Khmer, and kana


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
