"""Tables of images: the column of paths or bytes, its rows, and each node's copy of the bytes.

A Parquet or Arrow file can only be read from front to back, and training needs its rows in a random order. So each node
streams the images once into one flat file in its cache, from which any image takes a single read.
"""

import errno
import json
import logging
import os
import posixpath
import shutil
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from samestep import redact
from samestep.data.account import Account
from samestep.data.digests import digest
from samestep.data.splits.file_names import is_image
from samestep.data.storage import cache, filesystem
from samestep.data.tables import Table, arrow
from samestep.data.tables.answers import Answers
from samestep.data.tables.columns import Column, first_name, matching
from samestep.data.tables.table_file import Record
from samestep.data.tables.text_file import TextFile
from samestep.errors import UserError

log = logging.getLogger(__name__)

PATH_COLUMNS = ("image", "path", "file", "filename", "file_name", "filepath", "file_path", "image_path", "img")
FORMAT = 5
IMAGES, ROWS = "images", "rows.jsonl"
TAIL = 2**16  # bytes; a Parquet file ends with a description of all its parts
REPORT_EVERY = 10  # seconds


class Row(NamedTuple):
    table: str  # the file
    where: str  # the file and the line
    path: str
    label: str
    # Of an image that the table holds as bytes, in its copy:
    offset: int = -1
    size: int = 0
    checksum: int = 0


class Part(NamedTuple):
    """The rows of a table whose paths begin with one of `starts`, or else all the others."""

    starts: tuple[str, ...]
    is_within: bool
    root: str

    def has(self, path: Any) -> bool:
        path = plain_path(str(path)).removeprefix("./")
        return (path.startswith(self.starts) or below(self.root, path).startswith(self.starts)) == self.is_within


def plain_path(cell: str) -> str:
    return cell.strip().replace("\\", "/")


def below(top: str, path: str) -> str:
    """What follows the name of the folder `top`, with which a table's paths may begin."""
    return f"/{path}".partition(f"/{posixpath.basename(top.rstrip('/'))}/")[2]


def image_column_of(table: Table, chosen: Column | None) -> Column:
    """A column of images comes before one of paths, which often holds only the names that they once had."""
    if chosen is not None and chosen != "":
        return chosen
    if table.suffix in arrow.SUFFIXES:
        features = arrow.features(table.path)
        names = [name for name, about in features.items() if isinstance(about, dict) and about.get("_type") == "Image"]
        if len(names) == 1:
            return names[0]
        for name in ("image", "img"):
            if holds_bytes(table, name):
                return name
    return PATH_COLUMNS


def holds_bytes(table: Table, column: Column) -> bool:
    """Whether the column is binary, or has the `bytes` and `path` in which Hugging Face's `datasets` keeps images."""
    import pyarrow

    if table.suffix not in arrow.SUFFIXES:
        return False
    schema = arrow.schema(table.path)
    kinds = [schema.types[position] for position in matching(column, schema.names)]
    return any(pyarrow.types.is_struct(kind) or "binary" in str(kind) for kind in kinds)


def is_annotations(path: str) -> bool:
    """Tiny ImageNet's val_annotations.txt has no header. Each line is a file, its class and a box, between tabs."""
    if not posixpath.basename(path).lower().endswith("annotations.txt"):
        return False
    return is_image(next(TextFile(path).lines(), "").partition("\t")[0])


class ImageTable(Table):
    """A table whose images are taken as they are stored, while its labels are read as any table's."""

    def __init__(
        self, table: Table, image_column: Column | None, label_column: Column | None, part: Part | None
    ) -> None:
        super().__init__(table.paths, table.dialect)
        self.part = part
        self.image_column = image_column_of(table, image_column)
        self.label_column = label_column
        if self.image_column == label_column:
            raise UserError(f"data.image_column and data.label_column are both {label_column}. Change one.")

    def records(self, *columns: Column, optional: Sequence[Column] = ()) -> Iterator[Record]:
        records = super().records(*columns, optional=optional)
        return (record for record in records if not self.part or self.part.has(record.cells[0]))

    def text(self, cell: Any, column: Column, where: str) -> Any:
        if column == self.image_column:
            return Record(where, [cell])
        return super().text(cell, column, where)

    def images(self) -> Iterator[tuple[str, str, Any, str]]:
        """The file, the place, the image cell and the label of each row that counts."""
        if self.label_column is None:
            rows = self.rows(self.image_column)
        else:
            rows = self.labelled(self.image_column, self.label_column)
        paths = iter(self.paths)
        path = next(paths)
        for cells in rows:
            record: Any = cells[0]
            where, image = record.where, record.cells[0]
            while not where.startswith(f"{path}, "):
                path = next(paths)
            yield path, where, image, "".join(cells[1:]).strip()

    def path_rows(self) -> Iterator[Row]:
        for path, where, image, label in self.images():
            yield Row(path, where, super().text(image, self.image_column, where), label)


class Copy(NamedTuple):
    folder: Path
    account: Account  # without its files
    tables: list[str]  # The copy has only their numbers, because a URL may hold a password.

    @property
    def images(self) -> str:
        return str(self.folder / IMAGES)

    def rows(self) -> Iterator[Row]:
        with (self.folder / ROWS).open() as file:
            for number, line, *fields in map(json.loads, file):
                yield Row(self.tables[number], self.tables[number] + line, *fields)


def copy_of(table: ImageTable, cache_dir: str | None) -> Copy:
    """The first process on the node to ask makes the copy. It serves until a file of the table changes."""
    files = [filesystem.stat(path) for path in table.paths]
    left_out = [*table.without, *(table.dialect.get("missing_labels") or ())]
    source = digest(FORMAT, [*map(redact.urls, table.paths)], table.image_column, table.label_column, *left_out)
    tails = (filesystem.read(file.name, max(file.size - TAIL, 0), min(file.size, TAIL)) for file in files)
    column: Any = table.label_column
    names = [table.label_names(column)] if isinstance(column, Answers) else []  # They may come from another file.
    version = digest([(file.size, file.stamp) for file in files], [zlib.crc32(tail) for tail in tails], *names)
    size = sum(file.size for file in files)

    def write(folder: Path) -> cache.About:
        if table.label_column is not None:  # A split without labels shows in that column alone.
            next(table.copy().labelled(table.label_column))
        if shutil.disk_usage(folder).free < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder.parent))
        _write(folder, table)
        return {"format": FORMAT, "account": table.account()._replace(files=())}

    try:
        folder, about = cache.prepared(cache_dir, "images", source, write, version)
        return Copy(folder, Account(*about["account"]), table.paths)
    except (OSError, UserError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, OSError) and not isinstance(error, filesystem.StorageError):
            place = cause.filename or cache_dir or "the cache"
            raise filesystem.StorageError(
                f"cannot copy the {size / 1e6:,.0f} MB of images in {table.name} to {place}: {cause.strerror}. "
                "Set data.cache_dir to a folder with room."
            ) from error
        raise


def read_copy(copy: str, offset: int, size: int) -> bytes:
    """A failure here lies with the cache, so it must not pass for a bad image and be skipped."""
    problem = f"the cached images in {Path(copy).parent} have been removed or damaged. Run the same command again."
    try:
        content = filesystem.read(copy, offset, size)
    except filesystem.Unreadable as error:
        raise UserError(problem) from error
    if len(content) != size:
        raise UserError(problem)
    return content


def _write(folder: Path, table: ImageTable) -> None:
    offset, reported = 0, time.monotonic()
    numbers = {path: number for number, path in enumerate(table.paths)}
    with (folder / IMAGES).open("wb") as images, (folder / ROWS).open("w") as rows:
        for number, (file, where, cell, label) in enumerate(table.images()):
            content, path = _content_and_path(cell, table.image_column, where)
            if path and not content:
                row = Row(file, where, path, label)
            else:
                row = Row(file, where, path, label, offset, len(content), zlib.crc32(content))
                offset += images.write(content)
            rows.write(json.dumps([numbers[file], where.removeprefix(file), *row[2:]]) + "\n")
            if time.monotonic() - reported > REPORT_EVERY:
                log.info(f"images   {number:,} rows of {table.name} copied to {folder.parent}")
                reported = time.monotonic()


def _content_and_path(cell: Any, column: Column, where: str) -> tuple[bytes, str]:
    if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:
        content, path = cell.get("bytes"), cell.get("path")
    else:
        content, path = (None, cell) if isinstance(cell, str) else (cell, None)
    if not isinstance(content, bytes | None) or not isinstance(path, str | None):
        raise UserError(
            f"{where}: the {first_name(column)!r} cell holds a {type(cell).__name__}, not one image. "
            "Choose another column with data.image_column."
        )
    return content or b"", path or ""
