"""Images that a Parquet or Arrow table holds as bytes.

Such a file can only be read from front to back, and training needs its rows in a random order. So each node streams
the images once into one flat file in its cache, from which any image takes a single read.
"""

import contextlib
import errno
import json
import logging
import os
import shutil
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from samestep import atomic
from samestep.data.account import Account
from samestep.data.digests import digest
from samestep.data.images.table_rows import ImageTable, Row
from samestep.data.storage import filesystem
from samestep.data.storage.shared import locked
from samestep.data.tables import Table
from samestep.data.tables.answers import Answers
from samestep.data.tables.columns import Column, first_name
from samestep.errors import UserError

log = logging.getLogger(__name__)
FORMAT = 1
IMAGES, ROWS, ABOUT = "images", "rows.jsonl", "about.json"
TAIL = 2**16  # bytes; a Parquet file ends with a description of all its parts
UNUSED_DAYS = 30
REPORT_EVERY = 10  # seconds


class Copy(NamedTuple):
    folder: Path
    account: Account

    @property
    def images(self) -> str:
        return str(self.folder / IMAGES)

    def rows(self) -> Iterator[Row]:
        with (self.folder / ROWS).open() as file:
            yield from (Row(*json.loads(line)) for line in file)


def copy_of(table: ImageTable, cache_dir: str | None) -> Copy:
    """The first process on the node to ask makes the copy. It serves until a file of the table changes."""
    home = Path(cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "samestep"), "images")
    files = [filesystem.stat(path) for path in table.paths]
    source = digest(FORMAT, table.paths, table.image_column, table.label_column)
    tails = (filesystem.read(file.name, max(file.size - TAIL, 0), min(file.size, TAIL)) for file in files)
    column: Any = table.label_column
    names = [table.label_names(column)] if isinstance(column, Answers) else []  # They may come from another file.
    folder = home / f"{source}-{digest(files, [zlib.crc32(tail) for tail in tails], *names)}"
    size = sum(file.size for file in files)
    try:
        home.mkdir(parents=True, exist_ok=True)
        with locked(home / f"{source}.lock"):
            if not _is_whole(folder):
                if table.label_column is not None:  # A split without labels shows in that column alone.
                    next(Table(table.paths, table.dialect).labelled(table.label_column))
                _clear_away(home, source)
                if shutil.disk_usage(home).free < size:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                with atomic.replacing(folder) as staged:
                    staged.mkdir()
                    _write(staged, table)
            with contextlib.suppress(OSError):
                os.utime(folder)
            return Copy(folder, Account(*json.loads((folder / ABOUT).read_text())["account"]))
    except (OSError, UserError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, OSError) and not isinstance(error, filesystem.StorageError):
            raise filesystem.StorageError(
                f"cannot copy the {size / 1e6:,.0f} MB of images in {table.name} to {home}: {cause.strerror}. "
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


def _is_whole(folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        sizes = json.loads((folder / ABOUT).read_text())["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    return False


def _clear_away(home: Path, source: str) -> None:
    """Earlier copies of this table, what a kill left of one, and copies that nobody uses."""
    for path in home.iterdir():
        with contextlib.suppress(OSError):
            if source in path.name or time.time() - path.stat().st_mtime > UNUSED_DAYS * 86400:
                shutil.rmtree(path)


def _write(folder: Path, table: ImageTable) -> None:
    offset, reported = 0, time.monotonic()
    with (folder / IMAGES).open("wb") as images, (folder / ROWS).open("w") as rows:
        for number, (file, where, cell, label) in enumerate(table.images()):
            content, path = _content_and_path(cell, table.image_column, where)
            if path and not content:
                row = Row(file, where, path, label)
            else:
                row = Row(file, where, path, label, offset, len(content), zlib.crc32(content))
                offset += images.write(content)
            rows.write(json.dumps(row) + "\n")
            if time.monotonic() - reported > REPORT_EVERY:
                log.info(f"images   {number:,} rows of {table.name} copied to {folder.parent}")
                reported = time.monotonic()
    sizes = {name: (folder / name).stat().st_size for name in (IMAGES, ROWS)}
    (folder / ABOUT).write_text(json.dumps({"format": FORMAT, "account": table.account(), "sizes": sizes}))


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
