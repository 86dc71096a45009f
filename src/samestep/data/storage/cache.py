"""A node's cache, which one user's ranks, workers and jobs share.

All of it lies in one folder that we make, mark and keep private, and nothing is deleted outside that.
It holds two things: what is `prepared` from a data set, such as tokens, and the `Cache` of files from slow storage.
"""

import contextlib
import fcntl
import json
import os
import queue
import re
import shutil
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any

from samestep import atomic
from samestep.data.settings import parse_size
from samestep.data.storage import filesystem
from samestep.data.storage.shared import locked
from samestep.errors import UserError
from samestep.seeds import derive

TAG, ABOUT, FILES = "CACHEDIR.TAG", "about.json", "files-1"
# Backup programs know the first line, and pass over the folder.
TAG_TEXT = b"Signature: 8a477f597d28d172789f06886806bc55\n# A cache of samestep, format 1. It may be deleted.\n"
PREPARED = re.compile(r"[0-9a-f]{24}(-[0-9a-f]{24})?")
ENTRY = re.compile(r"[0-9a-f]{32}(\.partial)?")
UNUSED = 30 * 86400  # seconds after which something prepared is removed
ABANDONED = 60  # seconds after which a temporary cache that no job holds is removed
BLOCK = 2**23
PREFETCH_THREADS = 16
UNLESS_HELD = fcntl.LOCK_EX | fcntl.LOCK_NB

About = dict[str, Any]
_temporary: Path | None = None


def home(cache_dir: str | Path | None) -> Path:
    """Our folder within `data.cache_dir`. Each user has one, so that several can name the same scratch disk."""
    if _temporary:
        return _claimed(_temporary)
    parent = Path(cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "samestep"))
    if not cache_dir:
        parent.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.suppress(PermissionError):
            parent.chmod(0o700)  # It may have been made for all to read.
    folder = _claimed(parent / f"samestep-cache-{os.getuid()}")
    _take_over(parent, folder)
    return folder


@contextlib.contextmanager
def temporary(cache_dir: str | None, job: str) -> Iterator[None]:
    """Within it, a folder that the last of the node's ranks removes takes the cache's place. They share `job`."""
    global _temporary
    parent, prefix = Path(cache_dir or tempfile.gettempdir()), "samestep-temporary-"
    for left in parent.glob(f"{prefix}*"):  # by a job that was killed
        with contextlib.suppress(OSError):
            if _is_marked(left) and time.time() - (left / TAG).stat().st_mtime > ABANDONED:
                with locked(left / TAG, "rb+", UNLESS_HELD):
                    shutil.rmtree(left)
    try:
        folder = _claimed(parent / f"{prefix}{job}")
    except OSError as error:
        raise UserError(f"cannot write in {parent}: {error.strerror}. Set data.cache_dir.") from error
    _temporary = folder
    try:
        with locked(folder / TAG, "rb+", fcntl.LOCK_SH, if_possible=True):
            yield
    finally:
        _temporary = None
        with contextlib.suppress(OSError):  # Another rank still holds it.
            with locked(folder / TAG, "rb+", UNLESS_HELD, if_possible=True):
                pass  # NFS removes no folder while a file in it is open.
            shutil.rmtree(folder)


def prepared(
    cache_dir: str | None, kind: str, source: str, write: Callable[[Path], About], version: str = ""
) -> tuple[Path, About]:
    """The folder that `write` has filled, and what it returned. The first process on the node to ask has it written.

    `source` and `version` are digests. A new version takes the place of the source's others.
    """
    place = home(cache_dir) / kind
    place.mkdir(0o700, exist_ok=True)
    folder = place / (f"{source}-{version}" if version else source)
    with locked(place / f"{source}.lock", if_possible=True):
        about = _about(folder)
        if not about:
            _clear_away(place, source)
            with atomic.replacing(folder) as staged:
                staged.mkdir(0o700)
                about = write(staged) | {"sizes": {path.name: path.stat().st_size for path in staged.iterdir()}}
                (staged / ABOUT).write_text(json.dumps(about))
                _make_private(staged)
        with contextlib.suppress(OSError):
            os.utime(folder)
    return folder, about


def versions(cache_dir: str | None, kind: str, source: str) -> list[Path]:
    """What has been prepared of a source, from which a new version may take the parts that still hold."""
    return [folder for folder in (home(cache_dir) / kind).glob(f"{source}-*") if _about(folder)]


def _claimed(folder: Path) -> Path:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    is_in_use = any(path.name != TAG for path in folder.iterdir())  # The mark is the first thing that we put there.
    if (is_in_use and not _is_marked(folder)) or not _is_mine(folder):
        raise UserError(f"{folder} is not a cache that samestep made for you. Move it, or set another data.cache_dir.")
    if folder.stat().st_mode & 0o077:
        with contextlib.suppress(PermissionError):  # Some file systems have no permissions.
            folder.chmod(0o700)
    with os.fdopen(os.open(folder / TAG, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as tag:
        tag.write(TAG_TEXT)  # Each time, or a scratch disk's cleaner would take it for unused.
    return folder


def _is_marked(folder: Path) -> bool:
    return (folder / TAG).is_file() and (folder / TAG).read_bytes() == TAG_TEXT


def _is_mine(folder: Path) -> bool:
    if folder.lstat().st_uid == os.getuid():
        return True
    with tempfile.TemporaryFile(dir=folder) as probe:  # A mount may show another owner for all that we make.
        return os.fstat(probe.fileno()).st_uid == folder.lstat().st_uid


def _make_private(folder: Path) -> None:
    with contextlib.suppress(PermissionError):
        folder.chmod(0o700)
        for path in folder.iterdir():
            path.chmod(0o600)


def _about(folder: Path) -> About | None:
    """None unless the folder is whole."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        about = json.loads((folder / ABOUT).read_text())
        if all((folder / name).stat().st_size == size for name, size in about["sizes"].items()):
            return about
    return None


def _is_unused(folder: Path) -> bool:
    return time.time() - folder.stat().st_mtime > UNUSED


def _clear_away(place: Path, source: str) -> None:
    """Earlier versions of this source, what a kill left of one, and what nobody uses."""
    for path in place.iterdir():
        with contextlib.suppress(OSError):
            is_ours = PREPARED.fullmatch(path.name) or atomic.is_leftover(path)
            if is_ours and (source in path.name or _is_unused(path)):
                shutil.rmtree(path)


def _take_over(parent: Path, folder: Path) -> None:
    """Entries of format 1 lie directly in `parent`, among whatever else is there, and are for all to read."""
    for path in (*parent.glob("tokens/*"), *parent.glob("images/" + "?" * 24 + "-*")):
        with contextlib.suppress(OSError):
            about = _about(path) if PREPARED.fullmatch(path.name) else None
            if about and about.get("format") == 1 and {*os.listdir(path)} == {ABOUT, *about["sizes"]}:  # noqa: PTH208
                _make_private(path)
                if "openings" in about["sizes"] or _is_unused(path):  # Those are excerpts, which nothing reads now.
                    shutil.rmtree(path)
    with contextlib.suppress(OSError):
        names = {path.name for path in (parent / FILES).iterdir()}
        if "used" in names and all(map(ENTRY.fullmatch, names - {"used"})):
            (parent / FILES).chmod(0o700)
            (parent / FILES).rename(folder / FILES)


class Cache:
    """An entry is filled under the name `<key>.partial`, whose lock says that someone is at it, and is then renamed.

    Its modification time is its last use. Readers check a checksum, so nothing is synced to the disk.
    """

    def __init__(self, folder: str | Path, limit: object = None) -> None:
        self.limit = parse_size(limit) or sys.maxsize
        self.folder = Path(os.devnull, FILES)  # Nothing can be kept there.
        try:
            self.folder = home(folder) / FILES
            self.folder.mkdir(0o700, exist_ok=True)
        except OSError as error:
            if not Path(folder).is_dir() or isinstance(error, PermissionError):  # A full disk is no error.
                raise UserError(f"cannot write in data.cache_dir={folder}: {error.strerror}.") from error
        with contextlib.suppress(OSError):
            self._reserve(0, None)  # The limit may be lower than the last job's.

    def entry(self, *version: str | int) -> Path:
        return self.folder / f"{derive(ascii(version)):016x}{derive(0, ascii(version)):016x}"

    def file(self, path: str, size: int, stamp: str | int) -> bytes:
        """A small file, whole. Its entry ends with its checksum."""
        entry = self.entry(path, size, stamp)
        kept = self.read(entry, 0, size + 4)
        if kept:
            if zlib.crc32(kept[:-4]).to_bytes(4) == kept[-4:]:
                return kept[:-4]
            self.drop(entry)
        fetched = []

        def blocks() -> Iterator[bytes]:
            fetched.append(filesystem.read(path, listed=size))
            yield fetched[0] + zlib.crc32(fetched[0]).to_bytes(4)

        self._fill(entry, size + 4, blocks)
        return fetched[0] if fetched else filesystem.read(path, listed=size)

    def fetch(self, entry: Path, path: str, size: int) -> None:
        """Copy a large file in, if there is room."""
        self._fill(
            entry, size, lambda: (filesystem.read(path, at, min(BLOCK, size - at)) for at in range(0, size, BLOCK))
        )

    def read(self, entry: Path, start: int, size: int) -> bytes | None:
        """Waits for a fill that is under way. None if the entry is absent."""
        with contextlib.suppress(OSError):
            if not entry.exists():
                with contextlib.suppress(FileNotFoundError), locked(entry.with_suffix(".partial"), "rb+"):
                    pass
            with entry.open("rb", buffering=0) as file:
                self.touch(entry)
                return os.pread(file.fileno(), size, start)
        return None

    def touch(self, entry: Path) -> bool:
        with contextlib.suppress(OSError):
            os.utime(entry)
            return True
        return False

    def drop(self, entry: Path) -> None:
        with contextlib.suppress(OSError):
            entry.unlink()

    def _fill(self, entry: Path, size: int, blocks: Callable[[], Iterator[bytes]]) -> None:
        filling = entry.with_suffix(".partial")
        with contextlib.suppress(OSError), locked(filling) as file:  # The disk may be full.
            if not os.path.samestat(os.fstat(file.fileno()), filling.stat()):
                return  # The process that we waited for has renamed or removed it.
            is_whole = False
            try:
                if not entry.exists() and self._reserve(size, file):
                    with filling.open("rb+") as target:
                        written = sum(target.write(block) for block in blocks())
                    is_whole = written == size
            finally:
                if is_whole:
                    filling.replace(entry)
                else:
                    filling.unlink(missing_ok=True)

    def _reserve(self, size: int, file: IO[bytes] | None) -> bool:
        """Count `size` as used, and give `file` that size. The count errs only upward, and each eviction mends it."""
        disk = shutil.disk_usage(self.folder)
        if disk.free - size < min(disk.total // 20, 2**31) and file:  # Checkpoints may need this disk too.
            return False
        if size > self.limit:
            return False
        with locked(self.folder / "used") as ledger:
            ledger.seek(0)
            text = ledger.read()
            if text.isdigit() and int(text) + size <= self.limit:
                used = int(text)
            else:
                used = self._evict(self.limit - max(size, self.limit // 50))
            fits = used + size <= self.limit
            ledger.truncate(0)
            ledger.write(b"%d" % (used + size if fits else used))
            if fits and file:
                file.truncate(size)
            return fits

    def _evict(self, target: int) -> int:
        """Remove the least recently used entries, down to `target` bytes. Returns the bytes left."""
        found = {}
        for item in os.scandir(self.folder):
            if ENTRY.fullmatch(item.name):
                path = Path(item.path)
                for candidate in (path, path.with_suffix("")):  # A fill may end meanwhile.
                    with contextlib.suppress(FileNotFoundError):
                        about = candidate.stat()
                        found[about.st_ino] = (about.st_mtime_ns, about.st_size, candidate)
                        break
        used = sum(size for _, size, _ in found.values())
        for _, size, path in sorted(found.values()):
            if used <= target:
                break
            with contextlib.suppress(OSError), locked(path, "rb+", UNLESS_HELD):  # unless it is being filled
                path.unlink()
                used -= size
        return used


def in_background(work: Callable[[], object]) -> None:
    """Have a thread fill the cache while earlier steps train."""
    _waiting(os.getpid()).put(work)


@cache
def _waiting(_pid: int) -> queue.SimpleQueue:
    """Daemon threads: unlike an executor's, they do not hold up the exit of a job that was told to stop."""
    waiting: queue.SimpleQueue = queue.SimpleQueue()

    def serve() -> None:
        while True:
            with contextlib.suppress(UserError):  # The step that needs the file reports it.
                waiting.get()()

    for _ in range(PREFETCH_THREADS):
        threading.Thread(target=serve, name="fill cache", daemon=True).start()
    return waiting
