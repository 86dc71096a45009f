"""Image data sets, the one that reads loose files, and the hashes by which an image is known again."""

import base64
import contextlib
import importlib.util
import io
import logging
import os
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from samestep import redact
from samestep.data.account import Account
from samestep.data.digests import digest
from samestep.data.images.decoding import UNREADABLE, Decoder, read_heic
from samestep.data.images.listing import Listing
from samestep.data.images.tables import image_column_of
from samestep.data.images.transforms import Pixels, Preprocessing, own_transform, prepare, stack
from samestep.data.samples import Samples, spread
from samestep.data.settings import ImageSettings
from samestep.data.splits.file_names import HEIC
from samestep.data.storage import cache, filesystem
from samestep.data.storage.cache import Cache, in_background
from samestep.data.storage.shared import compute_once
from samestep.data.tables import Table
from samestep.data.targets import TargetRows
from samestep.errors import UserError
from samestep.seeds import derive, reseed

log = logging.getLogger(__name__)

FORMAT = 1
CHEAP_FILES, CHEAP_BYTES = 2000, 2**26  # So much on a local disk is read each time.
CHUNK = 4096  # files
REPORT_EVERY = 10  # seconds
NO_STAMP = derive("")
PREVIEW_SIZE = 144


def content_hashes(sizes: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    """From each image's size and CRC-32: the same in a folder, in a table and in a shard."""
    return sizes.astype(np.uint64) << np.uint64(32) | checksums.astype(np.uint64)


def _hashes(files: Listing, read: Callable[[int], bytes], cache_dir: str | None) -> np.ndarray:
    """Files are read whole, because any part of two images can be equal. A missing or empty one is known by name."""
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
    """A file is read again only if its time stamps have changed, or if the cache cannot be written."""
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


class Images(Samples):
    """Batches are uint8, a quarter of the bytes of floats on the way to the device."""

    target_rows: TargetRows | None = None  # if its answers are sets of labels or numbers
    codes: np.ndarray | None = None  # each sample's place in `target_rows`

    def __init__(self, preprocessing: Preprocessing, data: ImageSettings) -> None:
        self.preprocessing = preprocessing
        self.skip = data.skip_bad_images
        self.decoder = Decoder(preprocessing.pixel_range or data.pixel_range, data.bands)
        self.augmentation = data.augment, data.random_erasing, data.mirror
        self.transforms = {True: own_transform(data, "train_transform"), False: own_transform(data, "eval_transform")}
        self.cache = Cache(data.cache_dir, data.cache_limit) if data.cache_dir else None

    def content(self, index: int) -> bytes:
        """The image file's bytes."""
        raise NotImplementedError

    def path(self, index: int) -> str:
        """Where a person finds the image."""
        return self.name(index)

    def set_targets(self, values: np.ndarray, codes: np.ndarray) -> None:
        self.target_rows = TargetRows.of(values, codes)
        self.codes = codes
        self.classes = self.target_rows.strata()[codes]

    def class_of(self, index: int) -> int:
        numbers = self.classes if self.codes is None else self.codes
        return -1 if numbers is None else int(numbers[index])

    def open(self, index: int) -> Image.Image:
        return self.decoder.open(self.content(index), partial(self.path, index))

    def load(self, index: int, augment: bool) -> tuple[Pixels, int] | None:
        own = self.transforms[augment]
        if own and not augment:
            reseed("dataset", index)  # If it is random, each score still repeats.
        try:
            with self.open(index) as opened:
                image = self.decoder.scaled(opened, partial(self.path, index))  # A subclass may open its own.
                if own:
                    pixels = own(image)
                elif augment:
                    pixels = prepare(image, self.preprocessing, *self.augmentation)
                else:
                    pixels = prepare(image, self.preprocessing, "none")
                return pixels, self.class_of(index)
        except MemoryError as error:  # Never skipped: which images are would depend on the machine.
            raise UserError(
                f"no memory is left to decode {self.path(index)}. Scale it down, or lower data.num_workers."
            ) from error
        except (*UNREADABLE, filesystem.Unreadable) as error:
            reason = str(error).rstrip(".")
            if isinstance(error, UnidentifiedImageError):
                reason = "it is empty, or no image"
            problem = f"cannot read the image {self.path(index)}: {reason}."
            if not self.skip:
                raise filesystem.Unreadable(f"{problem} Replace it, or set data.skip_bad_images=true.") from error
            log.warning(f"warning: {problem} It is skipped.")
            return None

    def preview(self, index: int) -> dict[str, str]:
        with self.open(index) as image:
            pixels = prepare(image, self.preprocessing._replace(size=PREVIEW_SIZE), "none")
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=85)
        return {"jpeg": base64.b64encode(file.getvalue()).decode()}

    def stand_in(self) -> tuple[Pixels, int]:
        own = self.transforms[False]
        if own:
            return own(Image.new("RGB", (self.preprocessing.size,) * 2)), 0
        return np.zeros((self.preprocessing.size, self.preprocessing.size, 3), np.uint8), 0

    def collate(self, samples: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        pixels, classes = zip(*samples, strict=True)
        targets = torch.tensor(classes)
        if self.target_rows:
            targets = self.target_rows.batch(targets)
        return stack(list(pixels)), targets


class ImageFiles(Images):
    """`Samples` that load images from files, or from the bytes in a table. A sample is (pixels, class).

    Args:
        files: The `Listing` that `find_images` returned.
        classes: What the task's `named_classes` returns for the listing's labels, or None for unlabelled images.
        preprocessing: The task's `preprocessing`.
        data: The task's `data_settings`.
        by_row: Whether a sample's `id` in predictions is its row number, instead of its file name.
    """

    def __init__(
        self,
        files: Listing,
        classes: np.ndarray | None,
        preprocessing: Preprocessing,
        data: ImageSettings,
        by_row: bool = False,
    ) -> None:
        super().__init__(preprocessing, data)
        self.files = files
        self.data = data
        self.by_row = by_row
        if not importlib.util.find_spec("pillow_heif") and _has_heic(files):
            read_heic()  # It names the extra now, and not when an epoch gets to the file.
        if classes is not None and classes.ndim > 1:
            self.set_targets(classes, files.codes)
        elif classes is not None:
            self.classes = classes[files.codes]

    def __len__(self) -> int:
        return len(self.files.names)

    def name(self, index: int) -> str:
        return str(index) if self.by_row else self.files.name(index)

    def path(self, index: int) -> str:
        return self.files.path(index)

    def content(self, index: int) -> bytes:
        if self.cache and self.files.sizes[index] and not self.files.is_copied(index):
            return self.cache.file(*self._version(index))
        return self._from_source(index)

    def _from_source(self, index: int) -> bytes:
        if not self.files.sizes[index] and not filesystem.is_url(self.path(index)) and Path(self.path(index)).exists():
            return b""  # It may be a pipe or a device, which would never end.
        return self.files.read(index)

    def lookahead(self, step_size: int) -> int:
        return 8 if self.cache and not self.files.copy else 0

    def prefetch(self, indices: np.ndarray) -> None:
        assert self.cache
        filled = indices[self.files.sizes[indices] > 0]  # An empty one may be a pipe.
        for version in map(self._version, filled.tolist()):
            if not self.cache.touch(self.cache.entry(*version)):
                in_background(partial(self.cache.file, *version))

    def _version(self, index: int) -> tuple[str, int, int]:
        return self.path(index), int(self.files.sizes[index]), int(self.files.stamps[index])

    def fingerprint(self) -> str:
        """Every name and class, and the bytes of 256 files."""
        answers: Any = self.classes
        if self.target_rows:
            answers = self.target_rows.digest(self.files.codes)
        return digest(self.files.lasting_names(), answers, *map(self.exact_hash, spread(len(self), 256).tolist()))

    def content_digest(self) -> str:
        """As earlier runs stored it. `sample_hashes` also sees a file that was replaced by one of its size."""
        return digest(self.files.sizes)[:12]

    def sample_hashes(self) -> np.ndarray:
        """Remote files pass through the cache, where the first epoch then finds them."""
        files = self.files
        read = self.content if filesystem.is_url(files.folder) else self._from_source
        listed = digest(files.folder, files.names, files.sizes, files.stamps)
        return compute_once(f"hash {listed}", lambda: {"hashes": _hashes(files, read, self.data.cache_dir)})["hashes"]

    def exact_hash(self, index: int) -> str:
        try:
            return digest(np.frombuffer(self.content(index), np.uint8))
        except filesystem.Unreadable:
            return self.path(index)

    def notes(self) -> list[str]:
        return self.files.notes.tolist()

    def account(self) -> Account:
        return self.files.account

    def first_rows(self) -> Iterator[bool] | None:
        part, account = self.files.part, self.files.account
        if not part or not (table := Table.of(account, self.data)):
            return None
        labelled = account.labelled_rows()  # of the part
        records = table.records(image_column_of(table, self.data.image_column))
        return (part.has(path) and next(labelled) for _, (path,) in records)


def _has_heic(files: Listing) -> bool:
    suffixes = tuple(suffix.encode() for suffix in HEIC)
    return any(name.lower().endswith(suffixes) for name in files.names.tolist())
