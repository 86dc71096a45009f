"""Which image files a split has: from class folders, or from a table of paths. Lists are held in arrays."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from samestep.data import storage
from samestep.data.once import Arrays, once
from samestep.data.seeds import derive
from samestep.data.tables import Table
from samestep.errors import UserError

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

    def place(self, index: int) -> str:
        return storage.join(self.folder, self.name(index))

    def class_names(self) -> list[str]:
        if "" in (labels := self.labels.tolist()):
            loose = self.place(int(np.argmax(self.codes == labels.index(""))))
            raise UserError(f"{loose} is in no class folder. Images belong in {self.folder}/<class>/.")
        return labels


def list_folder(folder: str, skip_bad: bool = False) -> Listing:
    """The images at any depth, in an order that every machine agrees on. A label is the first folder on the path."""

    def compute() -> Arrays:
        others: Counter[str] = Counter()
        loops: list[str] = []

        def images() -> Iterator[tuple[storage.File, str]]:
            for file in storage.walk(folder, loops if skip_bad else None):
                if file.name.lower().endswith(SUFFIXES):
                    yield file, file.name.partition("/")[0] if "/" in file.name else ""
                else:
                    others[posixpath.splitext(file.name.lower())[1]] += 1

        if not (arrays := _arrays(images())):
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

    return Listing(folder, **once(f"list {folder}", compute))


def list_file(place: str) -> Listing:
    folder, name = posixpath.split(place)
    return Listing(folder, **_arrays([(storage.stat(place)._replace(name=name), "")]), notes=np.array([], str))


def list_table(table: Table, image_column: str | None, label_column: str | None, skip_bad: bool = False) -> Listing:
    """Paths start at the table's folder, or at the folder beside it that is named like it or `images`.

    With `skip_bad`, a file that is not there is listed all the same, and is skipped and counted when it is read.
    """
    folder, stem = posixpath.split(posixpath.splitext(table.place)[0])
    columns = [image_column or PATH_COLUMNS, *filter(None, [label_column])]

    def images() -> Iterator[tuple[storage.File, str]]:
        starts = ["", stem, "images"]
        for path, *label in table.rows(*columns):
            path = path.strip().replace("\\", "/")
            for start in starts:
                try:
                    found = storage.stat(storage.join(folder, name := storage.join(start, path)))
                except storage.Unreadable:
                    continue
                starts = [start]
                yield found._replace(name=name), "".join(label).strip()
                break
            else:
                name = storage.join(starts[0], path)
                if not skip_bad:
                    raise UserError(
                        f"{table.place} lists {path}, but there is no {storage.join(folder, name)}. "
                        "Mend or remove the row, or set data.skip_bad_images=true."
                    )
                yield storage.File(name, 0, ""), "".join(label).strip()
        if len(starts) > 1:  # Each file that is found leaves one.
            raise UserError(f"none of the files that {table.place} lists is in {folder}, {stem}/ or images/.")

    return Listing(
        folder, **once(f"list {table.place}", lambda: _arrays(images()) | {"notes": np.array(table.notes(), str)})
    )


def _arrays(images: Iterable[tuple[storage.File, str]]) -> Arrays:
    labels: dict[str, int] = {}
    chunks, images = [], iter(images)
    while chunk := list(islice(images, CHUNK)):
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
