"""Images in indexed tar shards."""

import posixpath
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data.account import Account
from samestep.data.digests import digest
from samestep.data.images.listing import is_clutter, some_files
from samestep.data.images.samples import Images, content_hashes
from samestep.data.images.transforms import Preprocessing
from samestep.data.samples import ShardLayout
from samestep.data.settings import ImageSettings
from samestep.data.shards.index import DAMAGED_TABLE, INDEX, read_table
from samestep.data.storage import filesystem
from samestep.data.storage.cache import in_background
from samestep.data.storage.shared import compute_once
from samestep.data.targets import TargetRows, as_rows
from samestep.errors import UserError

OPEN_TABLES = 300


class ImageShards(Images):
    """`Samples` that load images from shards. A sample is (pixels, class).

    Args:
        folder: The `folder` of the `Sharded` that `find_images` returned.
        index: Its `contents`.
        classes: What the task's `named_classes` returns for its labels, as a list.
        preprocessing: The task's `preprocessing`.
        data: The task's `data_settings`.
    """

    def __init__(
        self,
        folder: str,
        index: dict[str, Any],
        classes: Sequence[Any],
        preprocessing: Preprocessing,
        data: ImageSettings,
    ) -> None:
        super().__init__(preprocessing, data)
        if np.ndim(classes) > 1:
            self.target_rows = TargetRows(as_rows(classes), np.array([*index["counts"].values()]))
            classes = range(len(classes))
        self.folder = folder
        self.index = index
        self.shards = index["shards"]
        self.source = index["source"] or posixpath.dirname(folder.rstrip("/"))
        self.class_by_label = dict(zip(index["counts"], classes, strict=True))
        counts = np.array([shard["samples"] for shard in self.shards])
        self.shard_layout = arrange(counts, index["mixed"], data.shard_streams, data.shard_window)
        self.edges = np.concatenate([[0], np.cumsum(counts)])
        self.tables: dict[int, np.ndarray] = {}
        self.steps_ahead = 0
        self.asked = 0  # calls of `prefetch`
        self.last_asked = np.full(len(counts), -(2**62))  # the last of them for each shard
        self.unused: list[str] = compute_once(f"check {folder}", self._check_files)["unused"].tolist()

    def __len__(self) -> int:
        return int(self.edges[-1])

    @cached_property
    def classes(self) -> np.ndarray:  # type: ignore[override]
        """Read only for a hold-out."""
        found = np.concatenate([self._table(number)[:, 3].astype(np.int32) for number in range(len(self.shards))])
        return self.target_rows.strata()[found] if self.target_rows else found

    def class_of(self, index: int) -> int:
        number, row = self._locate(index)
        return int(self._table(number)[row, 3])

    def class_counts(self, classes: int) -> np.ndarray:
        return np.bincount([*self.class_by_label.values()], [*self.index["counts"].values()], classes).astype(np.int64)

    def name(self, index: int) -> str:
        number, row = self._locate(index)
        return str(self._stored(number)["names"][row])

    def path(self, index: int) -> str:
        return f"{self.name(index)} in {self._tar(self._locate(index)[0])}"

    def content(self, index: int) -> bytes:
        number, row = self._locate(index)
        offset, size, checksum, _ = self._table(number)[row].tolist()
        kept = self.cache.read(self._entry(number), offset, size) if self.cache else None
        if self.cache and kept is not None:
            if zlib.crc32(kept) == checksum:
                return kept
            self.cache.drop(self._entry(number))
        content = filesystem.read(self._tar(number), offset, size)
        if zlib.crc32(content) != checksum:
            raise filesystem.Unreadable("the shard is damaged, or has changed since `samestep shard` indexed it")
        return content

    def lookahead(self, step_size: int) -> int:
        """Half the steps that a window lasts."""
        if self.cache:
            in_use = min(self.shard_layout.streams * self.shard_layout.window, len(self.shards))
            samples = in_use * len(self) / len(self.shards)
            self.steps_ahead = int(min(max(samples / step_size / 2, 1), 1000))
        return self.steps_ahead

    def prefetch(self, indices: np.ndarray) -> None:
        """A shard is fetched as it comes into use, and not again if it is evicted: a small cache must not thrash."""
        assert self.cache
        self.asked += 1
        for number in np.unique(np.searchsorted(self.edges, indices, "right") - 1).tolist():
            entry = self._entry(number)
            if not self.cache.touch(entry) and self.asked - self.last_asked[number] > self.steps_ahead + 1:
                in_background(partial(self.cache.fetch, entry, self._tar(number), self.shards[number]["bytes"]))
                in_background(partial(self._stored, number))
            self.last_asked[number] = self.asked

    def fingerprint(self) -> str:
        return digest([shard["digest"] for shard in self.shards], self.edges)

    def sample_hashes(self) -> np.ndarray:
        def of_shard(number: int) -> np.ndarray:
            stored = self._stored(number)
            return content_hashes(stored["sizes"], stored["checksums"])

        def compute() -> dict[str, np.ndarray]:
            with ThreadPoolExecutor(filesystem.THREADS) as pool:
                return {"hashes": np.concatenate(list(pool.map(of_shard, range(len(self.shards)))))}

        return compute_once(f"hash {self.folder} {self.fingerprint()}", compute)["hashes"]

    def notes(self) -> list[str]:
        notes = []
        if not self.index["mixed"]:
            notes.append(
                f"the shards of {self.folder} are sorted by class, so every node must read them all. Repack them mixed."
            )
        if self.unused:
            notes.append(f"{some_files(self.unused, self.folder)} not used, because {INDEX} lists no such shard.")
        return notes

    def account(self) -> Account:
        tars = map(self._tar, range(len(self.shards)))
        return Account([self.folder, *(tar for tar in tars if not tar.startswith(f"{self.folder}/"))])

    def _locate(self, index: int) -> tuple[int, int]:
        number = int(self.edges.searchsorted(index, "right")) - 1
        return number, index - int(self.edges[number])

    def _tar(self, number: int) -> str:
        return filesystem.join(self.source, self.shards[number]["path"])

    def _entry(self, number: int) -> Path:
        assert self.cache
        return self.cache.entry(self._tar(number), self.shards[number]["bytes"], self.shards[number]["digest"])

    def _stored(self, number: int) -> dict[str, np.ndarray]:
        shard = self.shards[number]
        path = filesystem.join(self.folder, shard["table"])
        try:
            if self.cache:
                return read_table(self.cache.file(path, shard["table_bytes"], shard["digest"]))
            return read_table(filesystem.read(path))
        except (*DAMAGED_TABLE, filesystem.Unreadable) as error:
            raise UserError(f"{path} is missing or damaged. Run `samestep shard` again.") from error

    def _table(self, number: int) -> np.ndarray:
        """A row of offset, size, checksum and class for each image."""
        if number not in self.tables:
            stored = self._stored(number)
            classes = np.array([self.class_by_label[label] for label in stored["labels"].tolist()])[stored["codes"]]
            if len(self.tables) >= max(OPEN_TABLES, 2 * self.shard_layout.streams * self.shard_layout.window):
                del self.tables[next(iter(self.tables))]
            self.tables[number] = np.stack([stored["offsets"], stored["sizes"], stored["checksums"], classes], 1)
        return self.tables[number]

    def _check_files(self) -> dict[str, np.ndarray]:
        """Every shard must have its size. Returns the other files in the split's folder."""
        tars = {self._tar(number) for number in range(len(self.shards))}
        folders = {self.folder, *map(posixpath.dirname, tars)}
        sizes = {
            filesystem.join(folder, file.name): file.size for folder in folders for file in filesystem.walk(folder)
        }
        for number, shard in enumerate(self.shards):
            if sizes.get(self._tar(number)) != shard["bytes"]:
                raise UserError(f"{self._tar(number)} is missing or has changed. Restore it, or run `samestep shard`.")
        inside = filesystem.join(self.folder, "")
        known = {INDEX, *(shard["table"] for shard in self.shards)}
        names = (path.removeprefix(inside) for path in sizes if path.startswith(inside) and path not in tars)
        return {"unused": np.array([name for name in names if name not in known and not is_clutter(name)], str)}


def arrange(counts: np.ndarray, mixed: bool, streams: int | str, window: int | str) -> ShardLayout:
    """By default about an eighth of the shards are in use at once, and at most 64."""
    in_use = max(len(counts) // 8, 2)
    if not isinstance(streams, int):
        streams = min(2 ** int(np.log2(in_use)), 16) if mixed else 1
    if not isinstance(window, int):  # Shards that are sorted by class must be shuffled together in large numbers.
        window = min(max(in_use // streams, 1), 4) if mixed else 256
    return ShardLayout(counts, streams, window)
