"""Reading from a path or an fsspec URL, and trying again when a read fails in passing."""

import contextlib
import errno
import io
import os
import posixpath
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import unquote

from samestep.errors import UserError

T = TypeVar("T")
PAUSES = (0.1, 0.5, 2.0, 8.0)  # seconds before each further try
LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
LASTING_CODES = (errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO)
STAMPS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "Last-Modified", "created")
OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "abfs", "az")  # They list a whole tree in one go, and report any failure.
BLOCK = 2**22  # bytes of an open remote file that are fetched at once
THREADS = 8  # More connections at once are refused by sshd.

_remembered: dict[tuple[str, Any], Any] | None = None


class StorageError(UserError):
    """A read or a copy failed, whatever the data holds."""


class Unreadable(StorageError):
    """One file is missing or damaged, as opposed to the storage being out of reach."""


class ShortRead(Exception):
    """The storage gave fewer bytes than the file has."""


class File(NamedTuple):
    name: str  # relative to the folder that was walked
    size: int
    stamp: str  # changes when the file does


def is_fault(error: UserError) -> bool:
    """The next try may not have such a fault, so it must never decide which data is read."""
    return isinstance(error, StorageError) and not isinstance(error, Unreadable)


@contextlib.contextmanager
def unless_unfit() -> Iterator[None]:
    """Passes over a fault in a file, but never one of the storage or the cache."""
    try:
        yield
    except UserError as error:
        if is_fault(error):
            raise


def is_url(path: object) -> bool:
    return "://" in str(path)


def join(folder: str, name: str) -> str:
    return name if is_url(name) else posixpath.join(folder, name)


def normal(path: str) -> str:
    return path.rstrip("/") if is_url(path) else posixpath.normpath(path)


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
    return io.BufferedReader(_RemoteFile(path)) if is_url(path) else Path(path).open("rb")


def read(path: str, start: int = 0, size: int | None = None, listed: int | None = None) -> bytes:
    """`listed` is the size of the whole file, if a listing has told it, which spares a request."""
    content = _fetch(path, start, size, listed)
    if size is not None and len(content) > size:
        return content[start : start + size]
    return content


def _fetch(path: str, start: int, size: int | None, listed: int | None) -> bytes:
    """A web server that knows no ranges gives the whole file, which is then more than `size`."""

    def attempt() -> bytes:
        if is_url(path):
            with _connected(path) as (system, key):
                content = system.cat_file(key, **({} if size is None else {"start": start, "end": start + size}))
        else:
            with open_file(path) as file:
                file.seek(start)
                content = file.read(-1 if size is None else size)
        if len(content) != (listed if size is None else size):
            left = ((_info(path)["size"] or 0) if is_url(path) else Path(path).stat().st_size) - start
            due = left if size is None else min(left, size)
            if len(content) < due:
                raise ShortRead(f"only {len(content):,} of {due:,} bytes arrived.")
        return content

    return with_retries(path, attempt)


class _RemoteFile(io.RawIOBase):
    """Each block is a read of its own, so a failure in the middle of a large table is tried again from there."""

    def __init__(self, url: str) -> None:
        self.url, self.position = url, 0
        self.start, self.block = 0, b""
        self.size = with_retries(url, lambda: _info(url))["size"]
        if self.size is None:  # A web server need not tell it.
            self.block = read(url)
            self.size = len(self.block)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.size:
            return 0
        if not self.start <= self.position < self.start + len(self.block):
            start = self.position - self.position % BLOCK
            self.block = _fetch(self.url, start, min(BLOCK, self.size - start), None)
            self.start = 0 if len(self.block) == self.size else start
        part = memoryview(self.block)[self.position - self.start :][: len(buffer)]
        if not part:
            raise StorageError(f"{self.url} changed while it was read. Run the command again.")
        buffer[: len(part)] = part
        self.position += len(part)
        return len(part)


def stat(path: str) -> File:
    if is_url(path):
        return _described(path, with_retries(path, lambda: _info(path)))
    found = with_retries(path, Path(path).stat)
    return File(path, found.st_size, str(found.st_mtime_ns))


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Within it each folder is listed once, however many questions are asked about it."""
    global _remembered
    outer = _remembered
    _remembered = {} if outer is None else outer
    try:
        yield
    finally:
        _remembered = outer


def remembered(folder: str, version: object, attempt: Callable[[], T]) -> T:
    known, key = {} if _remembered is None else _remembered, (folder.rstrip("/"), version)
    if key not in known:
        known[key] = with_retries(folder, attempt)
    return known[key]


def children(folder: str) -> dict[str, bool] | None:
    """For each visible name in a folder, whether it is a folder too. None if `folder` is a file."""
    if not is_url(folder):
        return None if with_retries(folder, Path(folder).is_file) else dict(_entries_here(folder))
    if not remembered(folder, "kind", lambda: _is_remote_folder(folder)):
        return None
    return {name: about["type"] == "directory" for name, about in _remote_entries(folder).items()}


def subfolders(folder: str) -> list[str]:
    return [name for name, is_folder in (children(folder) or {}).items() if is_folder]


def file_names(folder: str) -> list[str]:
    return [name for name, is_folder in (children(folder) or {}).items() if not is_folder]


def walk(folder: str, loops: list[str] | None = None) -> Iterator[File]:
    """The visible files at any depth, in no fixed order.

    A link back to a folder above it is an error, unless there is a list of `loops` to note it in.
    """
    if not is_url(folder):
        yield from _walk_here(Path(folder), "", (), loops)
    elif folder.partition("://")[0] in OBJECT_STORES:
        yield from remembered(folder, "tree", lambda: _objects(folder))
    else:
        yield from _walk_remote(folder, "")


def _entries_here(folder: str) -> dict[str, bool]:
    def attempt() -> dict[str, bool]:
        with os.scandir(folder) as entries:
            return dict(sorted((entry.name, _is_folder(entry)) for entry in entries if visible(entry.name)))

    # A task may put files there between two questions.
    return remembered(folder, stat(folder).stamp, attempt)


def _walk_here(folder: Path, prefix: str, above: tuple[Path, ...], loops: list[str] | None) -> Iterator[File]:
    real = folder.resolve()
    if real in above:
        if loops is None:
            raise UserError(f"{folder} links back to a folder that holds it. Remove the link.")
        loops.append(str(folder))
        return
    for name, is_folder in _entries_here(str(folder)).items():
        if is_folder:
            yield from _walk_here(folder / name, f"{prefix}{name}/", (*above, real), loops)
        else:
            path = f"{folder}/{name}"
            found = with_retries(path, partial(_stat_or_link, path))
            yield File(prefix + name, found.st_size, str(found.st_mtime_ns))


def _stat_or_link(path: str) -> os.stat_result:
    """A broken link is listed, and named if it is ever read."""
    try:
        return os.stat(path)  # noqa: PTH116
    except OSError:
        return os.lstat(path)


def _is_folder(entry: os.DirEntry) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself, or into a folder that may not be read
        return False


def _objects(folder: str) -> list[File]:
    with _connected(folder) as (system, key):
        found = {posixpath.relpath(name, key): about for name, about in system.find(key, detail=True).items()}
    return [_described(name, about) for name, about in found.items() if all(map(visible, name.split("/")))]


def _walk_remote(folder: str, prefix: str) -> Iterator[File]:
    """fsspec's own `find` passes over a folder that it fails to list."""
    entries = _remote_entries(folder)
    files = {name: about for name, about in entries.items() if about["type"] != "directory"}

    def complete(name: str) -> None:
        with contextlib.suppress(Unreadable):
            files[name].update(with_retries(join(folder, name), lambda: _info(join(folder, name))))

    with ThreadPoolExecutor(THREADS) as pool:  # A web server's index gives only names.
        list(pool.map(complete, [name for name, about in files.items() if about.get("size") is None]))
    yield from (_described(prefix + name, about) for name, about in files.items())
    for name in entries:
        if name not in files:
            yield from _walk_remote(join(folder, name), f"{prefix}{name}/")


def _remote_entries(folder: str) -> dict[str, dict[str, Any]]:
    def attempt() -> dict[str, dict[str, Any]]:
        found = {}
        with _connected(folder) as (system, key):
            for about in system.ls(f"{key.rstrip('/')}/" if _is_web(folder) else key, detail=True):
                path = about["name"].rstrip("/")
                name = _linked_name(path, key) if _is_web(folder) else posixpath.basename(path)
                if path == key.rstrip("/") or not name or not visible(name):
                    continue
                if about["type"] == "link":
                    with contextlib.suppress(FileNotFoundError):
                        about = system.info(path)
                found[name] = dict(about)
        return dict(sorted(found.items()))

    return remembered(folder, "entries", attempt)


def _is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _linked_name(link: str, folder: str) -> str | None:
    """The entry that a link on a web server's index stands for. Others sort the index, or lead elsewhere."""
    name = link.removeprefix(f"{folder.rstrip('/')}/").removeprefix("./")
    if set(name) & set("/?#:"):
        return None
    return name if set(unquote(name)) & set("/?#%") else unquote(name)


def _is_remote_folder(url: str) -> bool:
    if not _is_web(url):
        return _info(url)["type"] != "file"
    about = {"url": url} if url.endswith("/") else _info(url)  # It has the address to which the server redirects.
    is_page = about.get("mimetype") == "text/html" and "." not in posixpath.basename(url)
    return is_page or about.get("url", "").endswith("/")


def _info(url: str) -> dict[str, Any]:
    with _connected(url) as (system, key):
        try:
            return system.info(key)
        except FileNotFoundError as error:
            cause = error.__cause__  # Over HTTP, fsspec takes any failure for a missing file.
            if _is_web(url) and cause and getattr(cause, "status", None) not in (404, 410):
                raise cause from None
            raise


def _described(name: str, about: dict[str, Any]) -> File:
    return File(name, about["size"] or 0, next((str(about[field]) for field in STAMPS if about.get(field)), ""))


@contextlib.contextmanager
def _connected(url: str) -> Iterator[tuple[Any, str]]:
    """Asked for at each use, because a connection survives neither a reset nor the fork of a loader worker."""
    import fsspec

    try:
        system, key = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        hint = " In the project's folder, run: pip install -e '.[s3]'" if url.startswith("s3") else ""
        raise UserError(f"cannot open {url}: {str(error).rstrip('.')}.{hint}") from error
    try:
        yield system, key
    except LASTING:
        raise
    except Exception:
        system.clear_instance_cache()
        raise
