"""Reading from a path or an fsspec URL, and trying again when a read fails in passing."""

import contextlib
import errno
import io
import os
import posixpath
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import unquote

import fsspec
import tenacity
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from samestep.errors import UserError, how_to_install

T = TypeVar("T")
About = dict[str, Any]  # an entry, as fsspec describes it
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


def _may_pass(error: BaseException) -> bool:
    is_lasting = isinstance(error, (UserError, *LASTING)) or getattr(error, "errno", None) in LASTING_CODES
    return isinstance(error, Exception) and not is_lasting


RETRYING = tenacity.Retrying(
    retry=tenacity.retry_if_exception(_may_pass),
    wait=tenacity.wait_chain(*map(tenacity.wait_fixed, PAUSES)),
    stop=tenacity.stop_after_attempt(len(PAUSES) + 1),
    reraise=True,
)


def with_retries(path: str, attempt: Callable[[], T]) -> T:
    try:
        return RETRYING(attempt)
    except UserError:
        raise
    except Exception as error:  # Each storage library has errors of its own.
        kind = Unreadable if _lies_with_the_file(path, error) else StorageError
        if _may_pass(error):
            raise kind(f"cannot read {path} in {len(PAUSES) + 1} tries: {error}") from error
        raise kind(f"cannot read {path}: {getattr(error, 'strerror', None) or type(error).__name__}.") from error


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
    if is_url(path):
        return io.BufferedReader(_RemoteFile(path), 2**16)
    return LOCAL.open(path)


def read(path: str, start: int = 0, size: int | None = None, listed: int | None = None) -> bytes:
    """`listed` is the size of the whole file, if a listing has told it, which spares a request."""
    content = _fetch(path, start, size, listed)
    if size is not None and len(content) > size:
        return content[start : start + size]
    return content


def _fetch(path: str, start: int, size: int | None, listed: int | None) -> bytes:
    """A web server that knows no ranges gives the whole file, which is then more than `size`."""
    bounds = {} if size is None else {"start": start, "end": start + size}

    def attempt() -> bytes:
        with _connected(path) as (system, key):
            content = system.cat_file(key, **bounds)
        if len(content) != (listed if size is None else size):
            due = (_info(path)["size"] or 0) - start
            if size is not None:
                due = min(due, size)
            if len(content) < due:
                raise ShortRead(f"only {len(content):,} of {due:,} bytes arrived.")
        return content

    return with_retries(path, attempt)


class _RemoteFile(AbstractBufferedFile):
    """Each block is a read of its own, so a failure in the middle of a large table is tried again from there."""

    def __init__(self, url: str) -> None:
        self.whole = b""  # from a web server that tells no size, or knows no ranges
        size = with_retries(url, lambda: _info(url))["size"]
        if size is None:
            self.whole = read(url)
            size = len(self.whole)
        super().__init__(fs=None, path=url, block_size=BLOCK, size=size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        if not self.whole:
            due = min(end, self.size) - start
            content = _fetch(self.path, start, due, listed=None)
            if len(content) == due:
                return content
            if len(content) != self.size:
                raise StorageError(f"{self.path} changed while it was read. Run the command again.")
            self.whole = content
        return self.whole[start:end]


def stat(path: str) -> File:
    return _described(path, with_retries(path, lambda: _info(path)))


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
    if _remembered is None:
        return with_retries(folder, attempt)
    key = (folder.rstrip("/"), version)
    if key not in _remembered:
        _remembered[key] = with_retries(folder, attempt)
    return _remembered[key]


def children(folder: str) -> dict[str, bool] | None:
    """For each visible name in a folder, whether it is a folder too. None if `folder` is a file."""
    if not is_url(folder):
        if with_retries(folder, Path(folder).is_file):
            return None
        return dict(_entries_here(folder))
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
    """fsspec's `ls` would ask for each file's size too, which takes minutes on a cluster's file system."""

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
            try:
                found = os.stat(path)  # noqa: PTH116
            except OSError:  # A broken link is listed, and named if it is ever read.
                found = with_retries(path, partial(os.lstat, path))
            yield File(prefix + name, found.st_size, str(found.st_mtime_ns))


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


def _remote_entries(folder: str) -> dict[str, About]:
    def attempt() -> dict[str, About]:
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


def _info(path: str) -> About:
    with _connected(path) as (system, key):
        try:
            return system.info(key)
        except FileNotFoundError as error:
            cause = error.__cause__  # Over HTTP, fsspec takes any failure for a missing file.
            if _is_web(path) and cause and getattr(cause, "status", None) not in (404, 410):
                raise cause from None
            raise


def _described(name: str, about: About) -> File:
    return File(name, about["size"] or 0, next((str(about[field]) for field in STAMPS if about.get(field)), ""))


class _LocalFiles(AbstractFileSystem):
    """fsspec's own would rewrite a path that begins with ~ or file:, and would round a file's time."""

    def open(self, path: str, *_: Any, **__: Any) -> IO[bytes]:
        return open(path, "rb", io.DEFAULT_BUFFER_SIZE)  # noqa: PTH123

    def info(self, path: str, **_: Any) -> About:
        found = os.stat(path)  # noqa: PTH116
        return {"size": found.st_size, "mtime": str(found.st_mtime_ns)}


LOCAL = _LocalFiles()


@contextlib.contextmanager
def _connected(url: str) -> Iterator[tuple[Any, str]]:
    """Asked for at each use, because a connection survives neither a reset nor the fork of a loader worker."""
    if not is_url(url):
        yield LOCAL, url
        return
    try:
        system, key = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        hint = f" {how_to_install('s3')}" if url.startswith("s3") else ""
        raise UserError(f"cannot open {url}: {str(error).rstrip('.')}.{hint}") from error
    try:
        yield system, key
    except LASTING:
        raise
    except Exception:
        system.clear_instance_cache()
        raise
