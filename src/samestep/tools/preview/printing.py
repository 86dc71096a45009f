"""A batch for the console: tokens as text with the targets in brackets, and any other contents as a table."""

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch

from samestep.report.console import table, visible

BROKEN = "\ufffd"  # what a decoder gives for a part of a character
MOST_BYTES = 4  # of a character, each of which can be a token


def brackets(encoding: str | None) -> tuple[str, str]:
    """Ones that texts seldom hold, if the console can show them."""
    return ("⟦", "⟧") if (encoding or "utf").lower().startswith("utf") else ("[[", "]]")


def marked(
    tokenizer: Any, tokens: list[int], targets: list[bool], cut_off: list[int], marks: tuple[str, str]
) -> tuple[str, str]:
    """The row's text with each run of `targets` between `marks`, and the text of the tokens that were cut off.

    Decoding each run by itself would break a character that spans several tokens, and lose the spaces that some
    tokenizers put between them. So all is decoded at once, and a run's place is found by decoding up to it. A
    character counts as a target if any of its tokens is one, and as kept if any of them is kept.
    """
    whole = [*tokens, *_whole_characters(tokenizer, tokens, cut_off)]
    text = _decode(tokenizer, whole)
    kept = _offset(tokenizer, whole, text, len(tokens), 1)
    parts, done, first = [], 0, 0
    for is_target, run in groupby(targets):
        last = first + len(list(run))
        if is_target:
            start = max(_offset(tokenizer, whole, text, first, -1), done)
            end = max(_offset(tokenizer, whole, text, last, 1), start)
            parts += [text[done:start], marks[0], text[start:end], marks[1]]
            done = end
        first = last
    return "".join([*parts, text[done:kept]]), text[kept:]


def indented(text: str, closing_mark: str) -> str:
    r"""A line break is shown as \n, and then breaks the line. A closing mark stays with the target that it ends."""
    lines = "\\n\n".join(map(visible, text.split("\n"))).replace(f"\n{closing_mark}", f"{closing_mark}\n")
    return "    " + lines.removesuffix("\n").replace("\n", "\n    ")


def _decode(tokenizer: Any, tokens: list[int]) -> str:
    return tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _offset(tokenizer: Any, tokens: list[int], text: str, count: int, direction: int) -> int:
    """Where in `text` the first `count` tokens end. From within a character, it moves on in that direction."""
    for moved in range(MOST_BYTES):
        beginning = _decode(tokenizer, tokens[: max(count + direction * moved, 0)])
        if text.startswith(beginning):
            return len(beginning)
    pairs = zip(text, _decode(tokenizer, tokens[:count]), strict=False)  # This decoder alters what came before.
    return next((place for place, (ours, theirs) in enumerate(pairs) if ours != theirs), len(text))


def _whole_characters(tokenizer: Any, tokens: list[int], cut_off: list[int]) -> list[int]:
    """`cut_off` is only a beginning, which can end within a character."""
    for end in range(len(cut_off), max(len(cut_off) - MOST_BYTES, 0), -1):
        if not _decode(tokenizer, [*tokens, *cut_off[:end]]).endswith(BROKEN):
            return cut_off[:end]
    return cut_off


MOST_ITEMS = 8  # of a list, that get a row each


def contents(batch: Any) -> str:
    return table([["name", "shape", "type", "values"], *_rows("batch", batch)])


def _rows(name: str, value: Any) -> Iterator[list[str]]:
    if isinstance(value, torch.Tensor | np.ndarray):
        shape = "nested" if getattr(value, "is_nested", False) else " x ".join(map(str, value.shape))
        yield [name, shape or "scalar", str(value.dtype).removeprefix("torch."), _range(value)]
    elif isinstance(value, Mapping) and value:
        for key, part in value.items():
            yield from _rows(f"{name}[{key!r}]", part)
    elif dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        for field in getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]:
            yield from _rows(f"{name}.{field}", getattr(value, field))
    elif isinstance(value, list | tuple):
        if all(isinstance(part, str | bytes | int | float) for part in value):
            yield [name, str(len(value)), type(value).__name__, _beginning(value)]
            return
        for number, part in enumerate(value[:MOST_ITEMS]):
            yield from _rows(f"{name}[{number}]", part)
        if len(value) > MOST_ITEMS:
            yield [f"{name}[{MOST_ITEMS}:]", str(len(value) - MOST_ITEMS), type(value).__name__, "not shown"]
    else:
        yield [name, "", type(value).__name__, _beginning(value)]


def _range(array: torch.Tensor | np.ndarray) -> str:
    if isinstance(array, torch.Tensor):
        if array.is_nested:
            array = torch.cat([part.flatten() for part in array.unbind()])
        if array.dtype == torch.bfloat16:  # NumPy has none.
            array = array.float()
        array = array.to_dense().numpy(force=True)
    if array.dtype.kind not in "biuf" or not array.size:
        return _beginning(array.ravel()[:MOST_ITEMS].tolist())
    if array.dtype.kind != "f":
        return f"{array.min()} to {array.max()}"
    finite = array[np.isfinite(array)]
    parts = [f"{finite.min():.4g} to {finite.max():.4g}, mean {finite.mean(dtype=float):.4g}"] if finite.size else []
    if finite.size < array.size:
        parts.append(f"{array.size - finite.size:,} NaN or infinite")
    return ", ".join(parts)


def _beginning(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else f"{text[:57]}..."
