"""The token cache: a table is tokenised once, in bounded memory, into flat files that every process maps."""

import contextlib
import hashlib
import logging
import socket
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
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
FORMAT = 5
FILES = {
    "tokens": np.int32,
    "types": np.uint8,
    "lengths": np.int32,
    "ends": np.int64,
    "codes": np.int32,
    "marks": np.int64,  # a hash of each row, without its label
    "openings": np.uint8,  # only what a task has asked to be `kept`
    "opening_ends": np.int64,
    "cut": np.bool_,
}
CHUNK_ROWS, CHUNK_CHARACTERS = 2048, 2**21
LONGEST_NORMALISED = 2**20  # characters. A list of its words takes many times the memory of a text
OPENING = 240  # characters
REPORT_EVERY = 10  # seconds


class Encoded(NamedTuple):
    """What a task makes of some rows."""

    tokens: list[list[int]]
    truncated: int  # rows
    types: list[list[int]] | None = None  # a small number for each token, such as its sentence
    labels: list[str] | None = None
    dropped: list[list[int]] | None = None  # each row's tokens that data.max_length cut off, or the first of them
    remarks: Mapping[str, int] = {}  # rows, by words that complete "3 rows of train.jsonl ..."
    kept: list[str] | None = None  # a text for each row, if the task needs one beside the tokens
    cut: Collection[bool] = ()  # whether each row was truncated
    pieces: bool = False  # whether `tokens` are pieces of running text, and not one list for each row


class Source(NamedTuple):
    name: str
    key: str  # covers the content, and all that decides how it is read and encoded
    rows: Callable[[], Iterator[list[Any]]]
    notes: Callable[[], list[str]] = list
    account: Callable[[], Account] | None = None  # Only its files are known before the rows have been read.
    label_names: list[str] | None = None  # what the labels stand for, if they are numbers
    names: list[str] | None = None  # each row's `id` in predictions, in place of its number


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
    return [*map(_normal, cell)] if isinstance(cell, list | tuple) else cell


def _write(folder: Path, source: Source, encode: Callable[[list[list[Any]]], Encoded]) -> dict[str, Any]:
    labels: dict[str, int] = {}
    rows = truncated = end = 0
    remarks: Counter[str] = Counter()
    first_cut, pieces = None, False
    hashers, reported = {name: hashlib.sha256() for name in FILES}, time.monotonic()
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in FILES}
        for chunk in _chunks(source.rows()):
            encoded = encode(chunk)
            lengths = [len(tokens) for tokens in encoded.tokens]
            cells = [row[:-1] for row in chunk] if encoded.labels else chunk
            if encoded.pieces or len(lengths) != len(chunk):  # Only their tokens tell those apart.
                cells, pieces = [[tokens] for tokens in encoded.tokens], True
            openings = [text.encode() for text in encoded.kept or ()]
            values: dict[str, Any] = {
                "tokens": chain.from_iterable(encoded.tokens),
                "types": chain.from_iterable(encoded.types or ()),
                "lengths": lengths,
                "ends": end + np.cumsum(lengths),
                "codes": (labels.setdefault(label, len(labels)) for label in encoded.labels or ()),
                "marks": map(mark_of, cells),
                "openings": b"".join(openings),
                "opening_ends": files["openings"].tell() + np.cumsum([len(opening) for opening in openings]),
                "cut": encoded.cut,
            }
            for name, kind in FILES.items():
                content = np.fromiter(values[name], kind).tobytes()
                files[name].write(content)
                hashers[name].update(content)
            remarks.update(encoded.remarks)
            if first_cut is None:
                first_cut = next((rows + row for row, tokens in enumerate(encoded.dropped or ()) if tokens), None)
            rows, truncated, end = rows + len(chunk), truncated + encoded.truncated, end + sum(lengths)
            if time.monotonic() - reported > REPORT_EVERY:
                log.info(f"tokens   {rows:,} rows of {source.name} done")
                reported = time.monotonic()
    if not end:
        raise UserError(f"{source.name} holds no text.")
    account = source.account() if source.account else Account(())
    return {
        "format": FORMAT,
        "labels": list(labels),
        "truncated": truncated,
        "first_cut": first_cut,
        "pieces": pieces,
        "notes": [*map(redact.urls, source.notes())],
        "remarks": remarks,
        "account": account._replace(files=())._asdict(),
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
