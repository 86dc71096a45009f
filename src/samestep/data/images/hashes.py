"""A number for each image that depends on its bytes alone: the same in a folder, in a table and in a shard.

Files are read whole, because any part of two images can be equal. The cache remembers the numbers of a large data set,
and a file is read again only if its time stamps have changed.
"""

import contextlib
import logging
import os
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from samestep import redact
from samestep.data.digests import digest
from samestep.data.images.listing import Listing
from samestep.data.storage import cache, filesystem
from samestep.data.storage.shared import compute_once
from samestep.errors import UserError
from samestep.seeds import derive

log = logging.getLogger(__name__)
FORMAT = 1
CHEAP_FILES, CHEAP_BYTES = 2000, 2**26  # So much on a local disk is read each time.
CHUNK = 4096  # files
REPORT_EVERY = 10  # seconds
NO_STAMP = derive("")


def content_hashes(sizes: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    """From each image's size and CRC-32, which shards and the copies of tables hold."""
    return sizes.astype(np.uint64) << np.uint64(32) | checksums.astype(np.uint64)


def file_hashes(files: Listing, read: Callable[[int], bytes], cache_dir: str | None) -> np.ndarray:
    """A file that is missing or empty gets a hash of its name."""
    listed = digest(files.folder, files.names, files.sizes, files.stamps)
    return compute_once(f"hash {listed}", lambda: {"hashes": _hashes(files, read, cache_dir)})["hashes"]


def _hashes(files: Listing, read: Callable[[int], bytes], cache_dir: str | None) -> np.ndarray:
    if files.copy:
        hashes = content_hashes(files.sizes, files.checksums)
        loose = np.flatnonzero(files.offsets < 0)
    else:
        hashes = np.zeros(len(files.names), np.uint64)
        loose = np.arange(len(hashes))
    is_cheap = len(loose) <= CHEAP_FILES and files.sizes[loose].sum() <= CHEAP_BYTES
    if not len(loose) or (is_cheap and not filesystem.is_url(files.path(loose[0]))):
        hashes[loose] = _read(files, loose, read)
    else:
        hashes[loose] = _remembered(files, loose, read, cache_dir)
    for index in np.flatnonzero(hashes == 0).tolist():
        hashes[index] = derive(ascii(redact.urls(files.name(index))))
    return hashes


def _remembered(files: Listing, indices: np.ndarray, read: Callable[[int], bytes], cache_dir: str | None) -> np.ndarray:
    """Without a cache that can be written, they are only slower."""
    keys = np.fromiter((_version(files, index) for index in indices.tolist()), np.uint64)
    hashes = np.zeros(len(keys), np.uint64)
    source = digest(FORMAT, *map(redact.urls, [files.folder, *files.account.files]))
    with contextlib.suppress(OSError, ValueError, EOFError):
        for folder in cache.versions(cache_dir, "hashes", source):
            old_keys, old_hashes = np.load(folder / "hashes.npy")
            places = np.searchsorted(old_keys, keys).clip(max=len(old_keys) - 1)
            hashes = np.where((old_keys[places] == keys) & (keys != 0), old_hashes[places], hashes)
    unknown = np.flatnonzero(hashes == 0)
    hashes[unknown] = _read(files, indices[unknown], read)
    table = np.stack([keys, hashes])[:, np.argsort(keys)]

    def write(folder: Path) -> cache.About:
        np.save(folder / "hashes.npy", table)
        return {"format": FORMAT}

    with contextlib.suppress(OSError, UserError):
        cache.prepared(cache_dir, "hashes", source, write, digest(table))
    return hashes


def _version(files: Listing, index: int) -> int:
    """Changes when the file does, or is 0 if nothing would tell. `cp -p` keeps the other time stamp, but not ctime."""
    path = files.path(index)
    if filesystem.is_url(path):
        stamp = int(files.stamps[index])
        if stamp == NO_STAMP:
            return 0
        return derive(ascii(redact.urls(files.name(index))), int(files.sizes[index]), stamp)
    try:
        about = os.stat(path)  # noqa: PTH116
    except OSError:
        return 0
    return derive(ascii(path), about.st_size, about.st_mtime_ns, about.st_ctime_ns)


def _read(files: Listing, indices: np.ndarray, read: Callable[[int], bytes]) -> np.ndarray:
    def measure(part: np.ndarray) -> list[tuple[int, int]]:
        return [_size_and_checksum(read, index) for index in part.tolist()]

    found, reported = np.zeros((len(indices), 2), np.uint64), time.monotonic()
    with ThreadPoolExecutor(filesystem.THREADS) as pool:
        for start in range(0, len(indices), CHUNK):
            parts = pool.map(measure, np.array_split(indices[start : start + CHUNK], filesystem.THREADS))
            found[start : start + CHUNK] = [pair for part in parts for pair in part]
            if time.monotonic() - reported > REPORT_EVERY:
                done = min(start + CHUNK, len(indices))
                log.info(f"images   {done:,} of {len(indices):,} files of {files.source} hashed")
                reported = time.monotonic()
    return content_hashes(found[:, 0], found[:, 1])


def _size_and_checksum(read: Callable[[int], bytes], index: int) -> tuple[int, int]:
    try:
        content = read(index)
    except filesystem.Unreadable:  # It is named when it is loaded.
        content = b""
    return len(content), zlib.crc32(content)
