"""Tokenising texts of any length in bounded memory. A tokenizer needs some hundred bytes for each character."""

from collections.abc import Iterator
from typing import Any

LONG = 2**15  # characters. A shorter text is tokenised whole.
LONGEST = 2**21  # What has given too few tokens by here is no running text, and the rest is dropped.
PIECE, CONTEXT = 2**18, 256


def token_ids(tokenizer: Any, text: str | list[str]) -> Any:
    """Without special tokens."""
    return tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def shortened(tokenizer: Any, text: str, tokens: int | None, keep_end: bool = False) -> str:
    """Enough of the text's beginning for `tokens` tokens, and as many to spare, so that the cut changes none."""
    if tokens is None or len(text) <= LONG:
        return text
    size = 16 * tokens
    while size < len(text):
        part = text[-size:] if keep_end else text[:size]
        if size >= LONGEST or len(token_ids(tokenizer, part)) > 2 * tokens + 16:
            return part
        size *= 2
    return text


def shortened_row(tokenizer: Any, texts: list[str], tokens: int | None) -> list[str]:
    """One text or a pair, as far as truncation to `tokens` needs them.

    A tokenizer builds every combination of what it cuts off the two texts of a pair, so those are cut closer.
    """
    keep_end = tokenizer.truncation_side == "left"
    parts = [shortened(tokenizer, text, tokens, keep_end) for text in texts]
    if not (tokens and tokenizer.is_fast and len(texts) == 2 and len(texts[0]) * len(texts[1]) > (8 * tokens) ** 2):
        return parts
    offsets = tokenizer(parts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)["offset_mapping"]
    sizes = [len(spans) * len(text) / len(part) for text, part, spans in zip(texts, parts, offsets, strict=True)]
    longer = 0 if sizes[0] > sizes[1] else 1  # Truncation gives an odd token to the longer text, so it stays that.
    for position, spans in enumerate(offsets):
        kept = tokens + (32 if position == longer else 16)
        if len(spans) <= kept:
            continue
        if keep_end:
            parts[position] = parts[position][spans[-kept][0] :]
        else:
            parts[position] = parts[position][: spans[kept][0]]
    return parts


def all_token_ids(tokenizer: Any, text: str) -> list[int]:
    """The tokens of the whole text, found a piece at a time. Equal ids share one object, as there can be millions."""
    if len(text) <= 2 * PIECE:
        return token_ids(tokenizer, text)
    ids: dict[int, int] = {}
    return [ids.setdefault(token, token) for piece in _pieces(tokenizer, text) for token in piece]


def _pieces(tokenizer: Any, text: str) -> Iterator[list[int]]:
    """Each piece is tokenised behind the end of the one before, whose tokens are then dropped."""
    start = 0
    while start < len(text):
        end = _between_tokens(tokenizer, text, start + PIECE)
        context = text[max(start - CONTEXT, 0) : start]
        yield token_ids(tokenizer, context + text[start:end])[len(token_ids(tokenizer, context)) :]
        start = end


def _between_tokens(tokenizer: Any, text: str, near: int) -> int:
    """A place from `near` on where what follows does not change the tokens before: as a rule, the end of a word."""
    if near + CONTEXT >= len(text):
        return len(text)
    for position in sorted(range(near, near + CONTEXT), key=lambda at: text[at] != " " or text[at - 1].isspace()):
        before = token_ids(tokenizer, text[position - CONTEXT : position])
        if token_ids(tokenizer, text[position - CONTEXT : position + CONTEXT])[: len(before)] == before:
            return position
    return near
