"""Which image files a split has: from class folders, or from a table of paths. Lists are held in arrays."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from samestep.data.storage import filesystem
from samestep.data.storage.shared import Arrays, compute_once
from samestep.data.tables import Table
from samestep.errors import UserError
from samestep.seeds import derive

SUFFIXES = tuple(f".{kind}" for kind in "jpg jpeg jpe jfif png bmp gif webp avif tif tiff ppm pgm".split())  # noqa: SIM905
UNREAD = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".psd", ".svg", ".dcm")
PATH_COLUMNS = ("image", "path", "file", "filename", "file_name", "filepath", "file_path", "image_path")
CHUNK = 100_000


class Listing(NamedTuple):
    folder: str
    names: np.ndarray  # bytes, relative to `folder`
    sizes: np.ndarray
    stamps: np.ndarray
    codes: np.ndarray  # each file's place in `labels`
    labels: np.ndarray  # "" stands for a file in no class folder
    notes: np.ndarray

    def name(self, index: int) -> str:
        return os.fsdecode(self.names[index])

    def path(self, index: int) -> str:
        return filesystem.join(self.folder, self.name(index))

    def class_names(self) -> list[str]:
        labels = self.labels.tolist()
        if "" in labels:
            loose = self.path(int(np.argmax(self.codes == labels.index(""))))
            raise UserError(f"{loose} is in no class folder. Images belong in {self.folder}/<class>/.")
        return labels


def list_folder(folder: str, skip_bad: bool = False) -> Listing:
    """The images at any depth, in an order that every machine agrees on. A label is the first folder on the path."""

    def compute() -> Arrays:
        others: Counter[str] = Counter()
        loops: list[str] = []

        def images() -> Iterator[tuple[filesystem.File, str]]:
            for file in filesystem.walk(folder, loops if skip_bad else None):
                if file.name.lower().endswith(SUFFIXES):
                    yield file, file.name.partition("/")[0] if "/" in file.name else ""
                else:
                    others[posixpath.splitext(file.name.lower())[1]] += 1

        arrays = _arrays(images())
        if not arrays:
            fix = f"Index its shards with: samestep shard input={folder}" if others[".tar"] else ""
            raise UserError(f"{folder} holds no images. {fix or 'These are read: ' + ', '.join(SUFFIXES) + '.'}")
        order = np.argsort(arrays["names"])
        notes = [
            f"{others[kind]:,} {kind} files in {folder} are left out. Convert them to JPEG."
            for kind in UNREAD
            if others[kind]
        ]
        notes += [f"{loop} links back to a folder that holds it, and is skipped." for loop in sorted(loops)]
        ordered = {key: array if key == "labels" else array[order] for key, array in arrays.items()}
        return ordered | {"notes": np.array(notes, str)}

    return Listing(folder, **compute_once(f"list {folder}", compute))


def list_file(path: str) -> Listing:
    folder, name = posixpath.split(path)
    return Listing(folder, **_arrays([(filesystem.stat(path)._replace(name=name), "")]), notes=np.array([], str))


def list_table(table: Table, image_column: str | None, label_column: str | None, skip_bad: bool = False) -> Listing:
    """Paths start at the table's folder, or at the folder beside it that is named like it or `images`.

    With `skip_bad`, a file that is not there is listed all the same, and is skipped and counted when it is read.
    """
    folder, stem = posixpath.split(posixpath.splitext(table.path)[0])
    columns = [image_column or PATH_COLUMNS, *filter(None, [label_column])]

    def images() -> Iterator[tuple[filesystem.File, str]]:
        starts = ["", stem, "images"]
        for listed, *label in table.rows(*columns):
            listed = listed.strip().replace("\\", "/")
            for start in starts:
                name = filesystem.join(start, listed)
                try:
                    found = filesystem.stat(filesystem.join(folder, name))
                except filesystem.Unreadable:
                    continue
                starts = [start]
                yield found._replace(name=name), "".join(label).strip()
                break
            else:
                name = filesystem.join(starts[0], listed)
                if not skip_bad:
                    raise UserError(
                        f"{table.path} lists {listed}, but there is no {filesystem.join(folder, name)}. "
                        "Mend or remove the row, or set data.skip_bad_images=true."
                    )
                yield filesystem.File(name, 0, ""), "".join(label).strip()
        if len(starts) > 1:  # Each file that is found leaves one.
            raise UserError(f"none of the files that {table.path} lists is in {folder}, {stem}/ or images/.")

    return Listing(
        folder,
        **compute_once(f"list {table.path}", lambda: _arrays(images()) | {"notes": np.array(table.notes(), str)}),
    )


def _arrays(images: Iterable[tuple[filesystem.File, str]]) -> Arrays:
    labels: dict[str, int] = {}
    chunks, images = [], iter(images)
    for chunk in iter(lambda: list(islice(images, CHUNK)), []):
        chunks.append(
            {
                "names": np.array([os.fsencode(file.name) for file, _ in chunk]),
                "sizes": np.array([file.size for file, _ in chunk]),
                "stamps": np.array([derive(file.stamp) for file, _ in chunk]),
                "codes": np.array([labels.setdefault(label, len(labels)) for _, label in chunk], np.int32),
            }
        )
    if not chunks:
        return {}
    return {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]} | {
        "labels": np.array([*labels])
    }
