"""A node's cache of files from slow storage, shared by ranks, workers and jobs.

An entry is filled under the name `<key>.partial`, whose lock says that someone is at it, and is then renamed.
Its modification time is its last use. Readers check a checksum, so nothing is synced to the disk.
"""

import contextlib
import fcntl
import os
import queue
import re
import shutil
import threading
import zlib
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import IO

from samestep.data.settings import parse_size
from samestep.data.storage import filesystem
from samestep.errors import UserError
from samestep.seeds import derive

BLOCK = 2**23
PREFETCH_THREADS = 16
ENTRY = re.compile(r"[0-9a-f]{32}(\.partial)?")


class Cache:
    def __init__(self, folder: str | Path, limit: object = None) -> None:
        self.folder, self.limit = Path(folder, "files-1"), parse_size(limit)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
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
            fetched.append(filesystem.read(path))
            yield fetched[0] + zlib.crc32(fetched[0]).to_bytes(4)

        self._fill(entry, size + 4, blocks)
        return fetched[0] if fetched else filesystem.read(path)

    def fetch(self, entry: Path, path: str, size: int) -> None:
        """Copy a large file in, if there is room."""
        self._fill(
            entry, size, lambda: (filesystem.read(path, at, min(BLOCK, size - at)) for at in range(0, size, BLOCK))
        )

    def read(self, entry: Path, start: int, size: int) -> bytes | None:
        """Waits for a fill that is under way. None if the entry is absent."""
        with contextlib.suppress(OSError):
            if not entry.exists():
                with contextlib.suppress(FileNotFoundError), _locked(entry.with_suffix(".partial"), "rb+"):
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
        partial = entry.with_suffix(".partial")
        with contextlib.suppress(OSError), _locked(partial, "ab+") as file:  # The disk may be full.
            if not os.path.samestat(os.fstat(file.fileno()), partial.stat()):
                return  # The process that we waited for has renamed or removed it.
            try:
                if not entry.exists() and self._reserve(size, file):
                    with partial.open("rb+") as target:
                        whole = sum(target.write(block) for block in blocks()) == size
                    if whole:
                        partial.replace(entry)
                        partial = Path()
            finally:
                if partial.name:
                    partial.unlink(missing_ok=True)

    def _reserve(self, size: int, file: IO[bytes] | None) -> bool:
        """Count `size` as used, and give `file` that size. The count errs only upward, and each eviction mends it."""
        disk = shutil.disk_usage(self.folder)
        if disk.free - size < min(disk.total // 20, 2**31) and file:  # Checkpoints may need this disk too.
            return False
        with _locked(self.folder / "used", "ab+") as ledger:
            ledger.seek(0)
            text = ledger.read()
            used = int(text) if text.isdigit() else None
            if self.limit is not None and size > self.limit:
                return False
            if used is None or (self.limit is not None and used + size > self.limit):
                used = self._evict(float("inf") if self.limit is None else self.limit - max(size, self.limit // 50))
            fits = self.limit is None or used + size <= self.limit
            ledger.truncate(0)
            ledger.write(b"%d" % (used + size if fits else used))
            if fits and file:
                file.truncate(size)
            return fits

    def _evict(self, target: float) -> int:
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
            with contextlib.suppress(OSError), _locked(path, "rb+", fcntl.LOCK_NB):  # unless it is being filled
                path.unlink()
                used -= size
        return used


@contextlib.contextmanager
def _locked(path: Path, mode: str, flags: int = 0) -> Iterator[IO[bytes]]:
    with path.open(mode, buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | flags)
        try:
            yield file
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough: a worker forked meanwhile holds the file too.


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
