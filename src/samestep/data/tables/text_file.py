"""The text of one file, which may be compressed."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import cached_property, partial
from typing import IO, Any

from samestep.data.splits.file_names import parse
from samestep.data.storage import filesystem
from samestep.data.tables import encodings
from samestep.errors import UserError

LINE_LIMIT = 2**26  # characters
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


class TextFile:
    def __init__(self, path: str, encoding: str | None = None, keeps_returns: bool = False) -> None:
        self.path, self.chosen = path, encoding
        self.newline = "" if keeps_returns else None

    @cached_property
    def encoding(self) -> str:
        if self.chosen:
            try:
                return codecs.lookup(self.chosen).name
            except LookupError:
                raise UserError(f"data.encoding={self.chosen} is unknown. Try {encodings.OTHERS}.") from None
        with self._open() as file:
            return codecs.lookup(encodings.detect(file)).name

    def guess(self) -> str | None:
        """The detected encoding unless it is UTF-8, with some words as it reads them, for a person to judge."""
        if self.chosen or self.encoding.startswith("utf-8"):
            return None
        found = (re.search(r".{0,12}[^\0-\x7f].{0,24}", piece) for piece in self.pieces(4096))
        words = next(filter(None, found), None)
        return f"{self.encoding}, as in {words[0].strip()!r}" if words else self.encoding

    def notes(self) -> list[str]:
        guess = self.guess()
        if not guess:
            return []
        return [f"{posixpath.basename(self.path)} is read as {guess}. If that is wrong, set data.encoding."]

    def names(self) -> list[str]:
        """Of a file with one on each line."""
        return [line.strip() for line in self.lines() if line.strip()]

    def lines(self) -> Iterator[str]:
        for number, line in enumerate(self.pieces(LINE_LIMIT), 1):
            if len(line) == LINE_LIMIT:
                raise UserError(f"{self.path}, line {number}: longer than {LINE_LIMIT:,} characters.")
            yield line

    def pieces(self, size: int) -> Iterator[str]:
        """Lines, and the parts of those that are longer than `size`."""
        number, encoding, begins = 1, self.encoding, True
        errors = "strict" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        try:
            with self._open() as source, io.TextIOWrapper(source, encoding, errors, self.newline) as file:
                for piece in iter(partial(file.readline, size), ""):
                    piece.encode()  # fails on a byte that the encoding had no meaning for
                    yield piece.removeprefix("\ufeff") if begins else piece
                    begins = piece.endswith(("\n", "\r"))
                    number += begins
        except UnicodeError as error:
            fix = "Mend the line, or set data.encoding, as in data.encoding=cp1252 for Western Windows."
            if number == 1:
                fix += " If it is a workbook or an archive, give it its own suffix, or the suffix of its compression."
            raise UserError(f"{self.path}, line {number}: not {encoding} text. {fix}") from error

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        with filesystem.with_retries(self.path, lambda: filesystem.open_file(self.path)) as file:
            compression = parse(self.path).compression
            try:
                yield _unpacked(file, compression, self.path) if compression else file
            except DAMAGE as error:
                fix = " It is damaged, or not compressed as its name says. Fetch it again." if compression else ""
                raise filesystem.StorageError(f"cannot read {self.path}: {str(error).rstrip('.')}.{fix}") from error


def _unpacked(file: IO[bytes], compression: str, path: str) -> Any:
    if compression == ".zip":
        archive = zipfile.ZipFile(file)
        names = [
            name for name in archive.namelist() if name[-1] != "/" and all(map(filesystem.visible, name.split("/")))
        ]
        if len(names) != 1:
            raise UserError(f"{path} holds {len(names)} files, not one. Unpack it.")
        return archive.open(names[0])
    if compression in (".zst", ".lz4"):
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd" if compression == ".zst" else "lz4"))
    return {".gz": gzip, ".bz2": bz2, ".xz": lzma}[compression].open(file)
