"""Reading from a path or an fsspec URL, and trying again when a read fails in passing."""

import errno
import io
import os
import posixpath
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from samestep.errors import UserError

T = TypeVar("T")
PAUSES = (0.1, 0.5, 2.0, 8.0)  # seconds before each further try
LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
LASTING_CODES = (errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO)
STAMPS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")


class StorageError(UserError):
    """A read or a copy failed, whatever the data holds."""


class Unreadable(StorageError):
    """One file is missing or damaged, as opposed to the storage being out of reach."""


class File(NamedTuple):
    name: str  # relative to the folder that was walked
    size: int
    stamp: str  # changes when the file does


def is_url(path: object) -> bool:
    return "://" in str(path)


def join(folder: str, name: str) -> str:
    return name if is_url(name) else posixpath.join(folder, name)


def visible(name: str) -> bool:
    return not name.startswith((".", "~$")) and name not in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def with_retries(path: str, attempt: Callable[[], T]) -> T:
    pauses = list(PAUSES)
    while True:
        try:
            return attempt()
        except UserError:
            raise
        except Exception as error:  # Each storage library has errors of its own.
            lasting = isinstance(error, LASTING) or getattr(error, "errno", None) in LASTING_CODES
            if lasting or not pauses:
                kind = Unreadable if _lies_with_the_file(path, error) else StorageError
                cause = getattr(error, "strerror", None) or type(error).__name__
                how = f": {cause}." if lasting else f" in {len(PAUSES) + 1} tries: {error}"
                raise kind(f"cannot read {path}{how}") from error
            time.sleep(pauses.pop(0))


def _lies_with_the_file(path: str, error: Exception) -> bool:
    """On a local path, any error does whose folder can still be read. At a URL it could be the credentials."""
    if isinstance(error, FileNotFoundError):
        return True
    if is_url(path) or not isinstance(error, OSError):
        return False
    try:
        with os.scandir(Path(path).parent) as entries:
            return any(entries)
    except OSError:
        return False


def open_file(path: str) -> IO[bytes]:
    if not is_url(path):
        return Path(path).open("rb")
    system, key = _remote(path)
    return io.BufferedReader(system.open(key, "rb"))  # fsspec's own readline takes no limit.


def read(path: str, start: int = 0, size: int | None = None) -> bytes:
    def attempt() -> bytes:
        if is_url(path):
            system, key = _remote(path)
            return system.cat_file(key) if size is None else system.cat_file(key, start=start, end=start + size)
        with open_file(path) as file:
            file.seek(start)
            return file.read(-1 if size is None else size)

    return with_retries(path, attempt)


def stat(path: str) -> File:
    if is_url(path):
        system, key = _remote(path)
        return _described(path, with_retries(path, lambda: system.info(key)))
    found = with_retries(path, Path(path).stat)
    return File(path, found.st_size, str(found.st_mtime_ns))


def children(folder: str) -> dict[str, bool] | None:
    """For each visible name in a folder, whether it is a folder too. None if `folder` is a file."""

    def attempt() -> dict[str, bool] | None:
        if not is_url(folder):
            return None if Path(folder).is_file() else {entry.name: _is_folder(entry) for entry in os.scandir(folder)}
        system, key = _remote(folder)
        if system.info(key)["type"] == "file":
            return None
        entries = [entry for entry in system.ls(key, detail=True) if entry["name"].rstrip("/") != key.rstrip("/")]
        return {posixpath.basename(entry["name"].rstrip("/")): entry["type"] != "file" for entry in entries}

    found = with_retries(folder, attempt)
    return found and {name: found[name] for name in sorted(found) if visible(name)}


def walk(folder: str, loops: list[str] | None = None) -> Iterator[File]:
    """The visible files at any depth, in no fixed order.

    A link back to a folder above it is an error, unless there is a list of `loops` to note it in.
    """
    if not is_url(folder):
        yield from _walk_here(Path(folder), "", (), loops)
        return
    system, key = _remote(folder)
    for name, about in with_retries(folder, lambda: system.find(key, detail=True)).items():
        inside = posixpath.relpath(name, key)
        if all(map(visible, inside.split("/"))):
            yield _described(inside, about)


def _walk_here(folder: Path, prefix: str, above: tuple[Path, ...], loops: list[str] | None) -> Iterator[File]:
    real = folder.resolve()
    if real in above:
        if loops is None:
            raise UserError(f"{folder} links back to a folder that holds it. Remove the link.")
        loops.append(str(folder))
        return
    for entry in with_retries(str(folder), lambda: list(os.scandir(folder))):
        if visible(entry.name) and _is_folder(entry):
            yield from _walk_here(folder / entry.name, f"{prefix}{entry.name}/", (*above, real), loops)
        elif visible(entry.name):
            try:
                found = entry.stat()
            except OSError:  # A broken link is listed, and named if it is ever read.
                found = entry.stat(follow_symlinks=False)
            yield File(prefix + entry.name, found.st_size, str(found.st_mtime_ns))


def _is_folder(entry: os.DirEntry) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself, or into a folder that may not be read
        return False


def _described(name: str, about: dict[str, Any]) -> File:
    return File(name, about["size"], next((str(about[field]) for field in STAMPS if about.get(field)), ""))


def _remote(url: str) -> tuple[Any, str]:
    """Asked for at each use, because a connection does not survive the fork of a loader worker."""
    import fsspec

    try:
        return fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        hint = " In the project's folder, run: pip install -e '.[s3]'" if url.startswith("s3") else ""
        raise UserError(f"cannot open {url}: {str(error).rstrip('.')}.{hint}") from error
