"""The text of one file, which may be compressed."""

import codecs
import contextlib
import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from functools import cached_property, partial
from typing import IO, Any

import chardet
import fsspec.compression
import fsspec.utils

from samestep.data.splits.file_names import parse
from samestep.data.storage import filesystem
from samestep.errors import UserError

LINE_LIMIT = 2**26  # characters
SAMPLE = 16_384  # bytes. chardet's statistics end here. Given more, it would name a code page from plain ASCII
ENCODINGS = "utf-8, gb18030, big5, cp932, cp949, cp1250, cp1251, cp1252 or mac_roman"
# ISO-2022 is valid UTF-8 too. Windows has a superset of each of the others.
EXCLUDED = ("iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "shift_jis_2004", "euc_kr", "tis-620")
WIDE = ("utf-16", "utf-32")
BY_PYARROW = {".zst": "zstd", ".lz4": "lz4"}  # fsspec would need a further package for each.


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
                raise UserError(f"data.encoding={self.chosen} is unknown. Try {ENCODINGS}.") from None
        with self._open() as file:
            sample = file.read(SAMPLE + 1)  # By the byte too many, chardet knows that a character may be cut.
        found = chardet.detect(
            sample,
            max_bytes=SAMPLE,
            encoding_era=chardet.EncodingEra.MODERN_WEB,
            exclude_encodings=EXCLUDED,
            compat_names=False,
        )
        name = codecs.lookup(found["encoding"] or "utf-8").name
        if sample[: SAMPLE - 3].isascii() and not name.startswith(WIDE):  # It has not seen one letter of a code page.
            return "utf-8"
        return name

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
        encoding = self.encoding
        number, begins = 1, True
        errors = "strict" if encoding.startswith(WIDE) else "surrogateescape"
        try:
            with self._open() as source, io.TextIOWrapper(source, encoding, errors, self.newline) as file:
                for piece in iter(partial(file.readline, size), ""):
                    piece.encode()  # fails on a byte that the encoding had no meaning for
                    yield piece.removeprefix("\ufeff") if begins else piece
                    begins = piece.endswith(("\n", "\r"))
                    number += begins
        except UnicodeError as error:
            fix = "Fix the line, or set data.encoding, as in data.encoding=cp1252 for Western Windows."
            if number == 1:
                fix += " If it is a workbook or an archive, give it its own suffix, or the suffix of its compression."
            raise UserError(f"{self.path}, line {number}: not {encoding} text. {fix}") from error

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        with filesystem.with_retries(self.path, lambda: filesystem.open_file(self.path)) as file:
            compression = parse(self.path).compression
            try:
                yield self._unpacked(file, compression) if compression else file
            except (UserError, UnicodeError):
                raise
            except Exception as error:  # Each compression has errors of its own.
                message = f"cannot read {self.path}: {str(error).rstrip('.')}."
                if compression:
                    message += " It is damaged, or not compressed as its name says. Fetch it again."
                raise filesystem.StorageError(message) from error

    def _unpacked(self, file: IO[bytes], suffix: str) -> IO[bytes]:
        if suffix in BY_PYARROW:
            import pyarrow

            return io.BufferedReader(pyarrow.CompressedInputStream(file, BY_PYARROW[suffix]))
        unpack = fsspec.compression.compr[fsspec.utils.compressions[suffix.removeprefix(".")]]
        if suffix != ".zip":
            return unpack(file, mode="rb")
        members = [member.filename for member in zipfile.ZipFile(file).infolist() if not member.is_dir()]
        names = [name for name in members if all(map(filesystem.visible, name.split("/")))]
        if len(names) != 1:  # fsspec would take the first without a word.
            raise UserError(f"{self.path} holds {len(names)} files, not one. Unpack it.")
        return unpack(file, mode="rb", filename=names[0])
