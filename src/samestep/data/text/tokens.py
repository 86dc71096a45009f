"""Tokenising in bounded memory, and the token cache: flat files that are written once, and that every process maps."""

import contextlib
import hashlib
import logging
import socket
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samestep import redact
from samestep.data.account import Account
from samestep.data.digests import digest
from samestep.data.storage import cache, filesystem
from samestep.data.storage.shared import compute_once
from samestep.errors import UserError
from samestep.seeds import derive

log = logging.getLogger(__name__)

LONG = 2**15  # characters. A shorter text is tokenised whole.
LONGEST = 2**21  # What has given too few tokens by here is no running text, and the rest is dropped.
PIECE, CONTEXT = 2**18, 256

FORMAT = 5
FILES = {
    "tokens": np.int32,
    "types": np.uint8,
    "lengths": np.int32,
    "ends": np.int64,
    "codes": np.int32,
    "marks": np.int64,  # a hash of each row, without its label
    "kept": np.uint8,
    "kept_ends": np.int64,
    "cut": np.bool_,
}
CHUNK_ROWS, CHUNK_CHARACTERS = 2048, 2**21
LONGEST_NORMALISED = 2**20  # characters. A list of its words takes many times the memory of a text
REPORT_EVERY = 10  # seconds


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


@dataclass
class Encoded:
    """What a task makes of some rows."""

    tokens: list[list[int]]
    _: KW_ONLY
    types: Sequence[list[int]] | None = None  # a small number for each token, such as its sentence
    labels: Sequence[str] | None = None
    cut: Sequence[bool] = ()  # whether each row was truncated
    dropped: Sequence[list[int]] | None = None  # the first tokens that were cut off each row
    kept: Sequence[str] = ()  # a text for each row, if the task needs one beside the tokens
    remarks: Counter[str] = field(default_factory=Counter)  # rows, by words that complete "3 rows of train.jsonl ..."
    pieces: bool = False  # whether `tokens` are pieces of running text, and not one list for each row


def truncated_tokens(tokenizer: Any, rows: list[list[str]], limit: int | None) -> Encoded:
    """Of rows that have one text each, or a pair."""
    columns = shortened_columns(tokenizer, rows, limit)
    found = tokenizer(*columns, truncation=True, max_length=limit, return_attention_mask=False)
    types = found.get("token_type_ids") if len(columns) == 2 else None
    cut = were_truncated(tokenizer, found, columns, limit)
    return Encoded(found["input_ids"], types=types, cut=cut, dropped=_dropped(found))


def shortened_columns(tokenizer: Any, rows: list[list[str]], limit: int | None) -> list[list[str]]:
    """The rows' texts as columns, without the parts that truncation would drop anyway."""
    return [list(column) for column in zip(*(shortened_row(tokenizer, row, limit) for row in rows), strict=True)]


def were_truncated(tokenizer: Any, found: Any, columns: list[list[str]], limit: int | None) -> list[bool]:
    """`found` is the tokenizer's result. Only those written in Rust tell what they cut, so others cut again."""
    if found.encodings:
        return [bool(encoding.overflowing) for encoding in found.encodings]
    if not limit:
        return [False] * len(columns[0])
    longer = tokenizer(*columns, truncation=True, max_length=limit + 1)["input_ids"]
    return [len(tokens) > limit for tokens in longer]


def _dropped(found: Any) -> list[list[int]] | None:
    """The first tokens that truncation took from each text. Only the tokenizers written in Rust tell."""
    if not found.encodings:
        return None
    dropped = []
    for encoding in found.encodings:
        tokens = []
        for part in encoding.overflowing[:1]:
            tokens = [token for token, text in zip(part.ids, part.sequence_ids, strict=True) if text is not None]
        dropped.append(tokens[:64])
    return dropped


class Source(NamedTuple):
    """Rows of text that are not tokenised yet. Make one with `list_source`, and pass it to a task's `tokenise`.

    Attributes:
        name: What messages call the rows, such as their file's path.
        key: A text that changes whenever the rows do. Their tokens are cached under it.
        rows: A function that returns an iterator over the rows.
    """

    name: str
    key: str  # covers the content, and all that decides how it is read and encoded
    rows: Callable[[], Iterator[list[Any]]]
    notes: Callable[[], list[str]] = list
    account: Callable[[], Account] = lambda: Account(files=())  # Before the rows are read, only its files are known.
    label_names: list[str] | None = None  # what the labels stand for, if they are numbers
    names: list[str] | None = None  # each row's `id` in predictions, in place of its number
    first_rows: Callable[[], Iterator[bool]] | None = None  # whether each row of its table begins a sample


def remark_notes(remarks: Mapping[str, int], path: str) -> list[str]:
    return [f"{rows:,} rows of {path.rpartition('/')[2]} {words}" for words, rows in remarks.items()]


def file_digest(path: str) -> str:
    def compute() -> str:
        with filesystem.open_file(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    found = compute_once(
        f"{socket.gethostname()} {path}", lambda: {"digest": np.array([filesystem.with_retries(path, compute)])}
    )
    return str(found["digest"][0])


def cached_tokens(
    source: Source, encode: Callable[[list[list[Any]]], Encoded], cache_dir: str | None
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays named in FILES, and what about.json holds."""
    key = digest(FORMAT, *FILES, source.key)
    try:
        folder, about = cache.prepared(cache_dir, "tokens", key, lambda staged: _write(staged, source, encode))
        filled = [name for name in FILES if about["sizes"][name]]
        return {name: np.asarray(np.memmap(folder / name, FILES[name], "r")) for name in filled}, about
    except (OSError, UserError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, OSError) and not isinstance(error, filesystem.StorageError):
            place = cause.filename or cache_dir or "the cache"
            raise UserError(f"cannot keep tokens in {place}: {cause.strerror}. Set data.cache_dir.") from error
        raise


def mark_of(cells: list[Any]) -> int:
    """Rows share it if they differ only in their spaces, in Unicode's spelling, or in the order of keys."""
    return derive(repr(_normal(cells)))


def _normal(cell: Any) -> Any:
    if isinstance(cell, str) and len(cell) <= LONGEST_NORMALISED:
        return " ".join(unicodedata.normalize("NFC", cell).split())
    if isinstance(cell, Mapping):
        return {name: _normal(cell[name]) for name in sorted(cell, key=str) if cell[name] is not None}
    if isinstance(cell, list | tuple):
        return [_normal(item) for item in cell]
    return cell


def _write(folder: Path, source: Source, encode: Callable[[list[list[Any]]], Encoded]) -> dict[str, Any]:
    labels: dict[str, int] = {}
    remarks: Counter[str] = Counter()
    hashers = {name: hashlib.sha256() for name in FILES}
    rows = tokens = 0
    pieces = False
    reported = time.monotonic()
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in FILES}
        for chunk in _chunks(source.rows()):
            encoded = encode(chunk)
            lengths = [len(ids) for ids in encoded.tokens]
            if encoded.pieces or len(lengths) != len(chunk):
                pieces = True
                identities = [[ids] for ids in encoded.tokens]
            elif encoded.labels:
                identities = [row[:-1] for row in chunk]
            else:
                identities = chunk
            kept = [text.encode() for text in encoded.kept]
            values: dict[str, Any] = {
                "tokens": chain.from_iterable(encoded.tokens),
                "types": chain.from_iterable(encoded.types or ()),
                "lengths": lengths,
                "ends": tokens + np.cumsum(lengths),
                "codes": (labels.setdefault(label, len(labels)) for label in encoded.labels or ()),
                "marks": map(mark_of, identities),
                "kept": b"".join(kept),
                "kept_ends": files["kept"].tell() + np.cumsum([len(text) for text in kept]),
                "cut": encoded.cut,
            }
            for name, kind in FILES.items():
                content = np.fromiter(values[name], kind).tobytes()
                files[name].write(content)
                hashers[name].update(content)
            remarks += encoded.remarks
            rows += len(chunk)
            tokens += sum(lengths)
            if time.monotonic() - reported > REPORT_EVERY:
                log.info(f"tokens   {rows:,} rows of {source.name} done")
                reported = time.monotonic()
    if not tokens:
        raise UserError(f"{source.name} holds no text.")
    return {
        "format": FORMAT,
        "labels": list(labels),
        "pieces": pieces,
        "notes": [redact.urls(note) for note in source.notes()],
        "remarks": remarks,
        "account": source.account()._replace(files=())._asdict(),
        "fingerprint": digest([*labels], *(hashers[name].digest() for name in ("tokens", "types", "lengths", "codes"))),
    }


def _chunks(rows: Iterator[list[Any]]) -> Iterator[list[list[Any]]]:
    chunk, characters = [], 0
    for row in rows:
        chunk.append(row)
        characters += sum(len(str(cell)) for cell in row)
        if len(chunk) == CHUNK_ROWS or characters > CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
