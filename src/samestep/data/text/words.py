"""From a text to its words, and from words to a model's tokens."""

import json
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

from tokenizers import Regex, pre_tokenizers

from samestep.data.text.tokens import Encoded

Sentence = str | Sequence[str]  # a raw text, or words
SPLITTER = pre_tokenizers.Sequence(
    [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Split(Regex(r"\p{Han}"), "isolated")]
)


def located_words(sentence: Sentence) -> tuple[str, list[tuple[int, int]]]:
    """The text, and where each word starts and ends in it. Words that come as a list are joined by spaces.

    A raw text is split as BERT splits it: at spaces, and around each punctuation mark and each Chinese character.
    """
    if isinstance(sentence, str):
        return sentence, [span for _, span in SPLITTER.pre_tokenize_str(sentence)]
    starts = accumulate((len(word) + 1 for word in sentence), initial=0)
    return " ".join(sentence), [(start, start + len(word)) for start, word in zip(starts, sentence, strict=False)]


def words_of(sentence: Sentence) -> Sequence[str]:
    if not isinstance(sentence, str):
        return sentence
    return [sentence[start:end] for start, end in located_words(sentence)[1]]


class WordEncoder:
    """Each word is tokenised by itself, as with `is_split_into_words`, which not every tokenizer has."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.unknown = tokenizer.pad_token_id if tokenizer.unk_token_id is None else tokenizer.unk_token_id
        both, first, second = self._ids(["a b", "a", "b"])
        self.space = "" if both == first + second else " "  # where the space before a word is part of its tokens

    def __call__(self, rows: list[list[Any]]) -> Encoded:
        """A row is a sentence, and then its tags if it has any. `types` marks the first token of each word.

        A word of which the tokenizer leaves nothing, such as a zero-width space, becomes the unknown token.
        """
        sentences = [words_of(row[0]) for row in rows]
        distinct = list(dict.fromkeys(chain.from_iterable(sentences)))
        found = self._ids([self.space + word for word in distinct]) if distinct else []
        pieces = {word: ids or [self.unknown] for word, ids in zip(distinct, found, strict=True)}
        tokens = [[token for word in words for token in pieces[word]] or [self.unknown] for words in sentences]
        firsts = [[int(not at) for word in words for at in range(len(pieces[word]))] or [0] for words in sentences]
        tags = [tag for row in rows for tags in row[1:] for tag in tags]
        return Encoded(tokens, 0, firsts, tags, kept=[json.dumps(row[0], ensure_ascii=False) for row in rows])

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
