"""Which images a split has, from class folders or from a table, and which files are left over."""

import contextlib
import heapq
import json
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from samestep import redact
from samestep.data.account import Account
from samestep.data.images.paths import Finder
from samestep.data.images.tables import (
    PATH_COLUMNS,
    ImageTable,
    Part,
    copy_of,
    holds_bytes,
    image_column_of,
    is_annotations,
    plain_path,
    read_copy,
)
from samestep.data.settings import ImageSettings
from samestep.data.splits.file_names import BOOKKEEPING, FORMATS, IMAGES, is_image, table_suffix
from samestep.data.storage import filesystem
from samestep.data.storage.shared import Arrays, compute_once
from samestep.data.tables import Table
from samestep.errors import UserError, first_few
from samestep.seeds import derive

EXAMPLES = 3
UNREAD = (".jxl", ".dng", ".cr2", ".nef", ".psd", ".svg", ".dcm")
CHUNK = 20_000


def is_clutter(path: str) -> bool:
    name = posixpath.basename(path).lower()
    return name in ("thumbs.db", "desktop.ini") or bool(BOOKKEEPING.fullmatch(name))


def some_files(names: Collection[str], folder: str) -> str:
    """The start of a sentence, such as "2 files in train (a.txt, b.txt) are"."""
    shown = first_few(heapq.nsmallest(EXAMPLES + 1, names), EXAMPLES)
    if len(names) == 1:
        return f"1 file in {folder} ({shown}) is"
    return f"{len(names):,} files in {folder} ({shown}) are"


class Usage:
    """The files that a table names, and the folders that they are in. Names are relative to `top`."""

    def __init__(self, top: str, is_root: bool) -> None:
        """Unless `top` is the data's root, anything may lie there, and only its own images are looked at."""
        self.top = top
        self.is_root = is_root
        self._names: set[str] = set()
        self._folders: set[str] = set()

    def add(self, name: str, start: str | None) -> None:
        """`start` is the folder at which the table's paths start."""
        name = name.removeprefix(filesystem.join(self.top, ""))
        if start is None or filesystem.is_url(name):
            return
        name = posixpath.normpath(name)
        if not name.startswith(("/", "../")):
            self._names.add(name)
            if start and name.startswith(f"{start}/"):
                self._folders.add(start)
            else:
                self._folders.add(name.partition("/")[0] if "/" in name else "")

    def folders(self) -> list[str]:
        return [filesystem.join(self.top, folder) if folder else self.top for folder in sorted(self._folders)]

    def unused(self, tables: Sequence[str]) -> list[str]:
        read = {path.removeprefix(filesystem.join(self.top, "")) for path in tables}
        found = (name for folder in self._folders for name in self._files(folder))
        return sorted({name for name in found if name not in self._names and name not in read and not is_clutter(name)})

    def _files(self, folder: str) -> Iterator[str]:
        with contextlib.suppress(filesystem.Unreadable):
            if folder or self.is_root:
                files = filesystem.walk(filesystem.join(self.top, folder), loops=[])
                yield from (posixpath.join(folder, file.name) for file in files)
            else:
                yield from filter(is_image, filesystem.children(self.top) or {})


class Listing(NamedTuple):
    """The image files of a split and their labels, as `find_images` returns them. Load them with `ImageFiles`.

    Attributes:
        label_names: The names of the classes if the labels are numbers that stand for them, and otherwise None.
    """

    folder: str
    names: np.ndarray  # bytes, relative to `folder`
    sizes: np.ndarray
    stamps: np.ndarray
    codes: np.ndarray  # each file's place in `labels`
    labels: np.ndarray  # "" stands for a file in no class folder
    notes: np.ndarray
    account: Account = Account([])
    label_names: list[str] | None = None  # what the labels stand for, if they are numbers and the metadata says
    unused: np.ndarray = np.array([], bytes)  # the files that lie among a table's images, and are in none of its rows
    part: Part | None = None  # the rows that were read, of one table for all splits
    # Images that a table holds as bytes are read from their copy.
    copy: str | None = None
    offsets: np.ndarray = np.array([], np.int64)  # within the copy, or -1 for a row that has only a path
    rows: np.ndarray = np.array([], bytes)  # the table and the row that each came from
    checksums: np.ndarray = np.array([], np.int64)  # CRC-32

    @property
    def source(self) -> str:
        """The folder, or the first file of the table, for messages."""
        return self.account.files[0] if self.account.files else self.folder

    def name(self, index: int) -> str:
        return os.fsdecode(self.names[index])

    def lasting_names(self) -> np.ndarray:
        """`names`, without the credentials of those that are URLs. A new signature makes no other image."""
        if not (np.char.find(self.names, b"://") >= 0).any():
            return self.names
        names = np.array([os.fsencode(redact.urls(os.fsdecode(name))) for name in self.names])
        return self.names if np.array_equal(names, self.names) else names

    def is_copied(self, index: int) -> bool:
        return self.copy is not None and self.offsets[index] >= 0

    def path(self, index: int) -> str:
        """Where a person finds the image."""
        name = os.fsdecode(self.rows[index]) if self.is_copied(index) else self.name(index)
        return filesystem.join(self.folder, name)

    def read(self, index: int) -> bytes:
        if self.is_copied(index):
            return read_copy(str(self.copy), int(self.offsets[index]), int(self.sizes[index]))
        return filesystem.read(self.path(index), listed=int(self.sizes[index]))

    def class_names(self) -> list[str]:
        """Return the distinct labels. Raises `UserError` if an image lies in no class folder."""
        labels = self.labels.tolist()
        if "" in labels:
            loose = self.path(int(np.argmax(self.codes == labels.index(""))))
            raise UserError(
                f"{loose} is in no class folder. Images belong in {self.folder}/<class>/. "
                "To label them by a table, name it in data.train_files, data.val_files or data.test_files."
            )
        return labels

    def only(self, is_kept: Callable[[str], bool]) -> "Listing":
        """Some images, by their paths."""
        kept = [index for index in range(len(self.names)) if is_kept(filesystem.normal(self.path(index)))]
        if len(kept) == len(self.names):
            return self
        fields = ["names", "sizes", "stamps"]
        if self.copy:
            fields += ["offsets", "rows", "checksums"]
        arrays: Any = {field: getattr(self, field)[kept] for field in fields}
        files = self._replace(**arrays).labelled(self.labels[self.codes[kept]])
        return files.leaving_out("not listed for it", len(self.names) - len(kept))

    def labelled(self, each: np.ndarray) -> "Listing":
        """With this label for each image."""
        labels, codes = np.unique(each, return_inverse=True)
        return self._replace(labels=labels, codes=codes.astype(np.int32))

    def leaving_out(self, reason: str, count: int) -> "Listing":
        return self._replace(account=self.account._replace(left_out={**self.account.left_out, reason: count}))


def list_folder(folder: str, skip_bad: bool = False) -> Listing:
    """The images at any depth, in an order that every machine agrees on. A label is the first folder on the path."""

    def compute() -> Arrays:
        others: list[str] = []
        loops: list[str] = []

        def images() -> Iterator[dict[str, Any]]:
            for file in filesystem.walk(folder, loops if skip_bad else None):
                if is_image(file.name):
                    yield _fields(file, file.name.partition("/")[0] if "/" in file.name else "")
                elif not is_clutter(file.name):
                    others.append(file.name)

        arrays = _arrays(images())
        if not arrays and any(name.lower().endswith(".tar") for name in others):
            raise UserError(f"{folder} holds no images. Index its shards with: samestep shard input={folder}")
        if not arrays:
            raise UserError(f"{folder} holds no images. These are read: {', '.join(IMAGES)}.")
        order = np.argsort(arrays["names"])
        notes = [*_about_others(folder, others)]
        notes += [f"{loop} links back to a folder that holds it, and is skipped." for loop in sorted(loops)]
        ordered = {key: arrays[key][order] for key in ("names", "sizes", "stamps", "codes")}
        return ordered | {"labels": arrays["labels"], "notes": np.array([*map(redact.urls, notes)], str)}

    arrays: Any = compute_once(f"list {folder}", compute)
    return Listing(folder, **arrays, account=Account([folder]))


def _about_others(folder: str, names: list[str]) -> Iterator[str]:
    kinds = Counter(posixpath.splitext(name.lower())[1] for name in names)
    for kind in UNREAD:
        if kinds[kind]:
            yield f"{kinds[kind]:,} {kind} files in {folder} are left out. Convert them to JPEG."
    tables = {name for name in names if "/" not in name and table_suffix(name) in FORMATS}
    if tables:
        yield (
            f"{some_files(tables, folder)} not used, because folders come before tables. "
            "To take labels from a table, name it in data.train_files, data.val_files or data.test_files."
        )
    rest = [name for name in names if name not in tables and not name.lower().endswith(UNREAD)]
    if rest:
        yield f"{some_files(rest, folder)} not used, because only images are read there."


def unused_notes(splits: Sequence[Listing]) -> Iterator[str]:
    """Splits may share a folder, so a file is unused only if every split that covers it says so."""
    unused = [{filesystem.join(files.folder, os.fsdecode(name)) for name in files.unused} for files in splits]
    left = set().union(*unused)
    for files, own in zip(splits, unused, strict=True):
        covered = tuple(filesystem.join(path, "") for path in files.account.files)
        left = {path for path in left if path in own or not f"{path}/".startswith(covered)}
    if left:
        folder = posixpath.dirname(posixpath.commonprefix([min(left), max(left)]))
        names = [path.removeprefix(filesystem.join(folder, "")) for path in left]
        yield f"{some_files(names, folder)} not used, because no labelled row of a table names them."


def list_file(path: str) -> Listing:
    folder, name = posixpath.split(path)
    arrays: Any = _arrays(iter([_fields(filesystem.stat(path)._replace(name=name), "")]))
    return Listing(folder, **arrays, notes=np.array([], str), account=Account([path]))


def list_table(
    paths: list[str], data: ImageSettings, root: str | None, split: str | None, labelled: bool, part: Part | None = None
) -> Listing:
    """The images that a table holds or names. `Finder` says where within `root` those of a `split` are looked for."""
    table = _image_table(paths, data, split, labelled, part)
    names = None if table.label_column is None else table.label_names(table.label_column)
    top = _top(table, root)
    copy = copy_of(table, data.cache_dir) if holds_bytes(table, table.image_column) else None

    def compute() -> Arrays:
        finders = {path: Finder(top, path, split) for path in table.paths}
        usage = Usage(top, is_root=top == root)

        def images() -> Iterator[dict[str, Any]]:
            for number, row in enumerate(copy.rows() if copy else table.path_rows()):
                if row.offset < 0:
                    file = finders[row.table].file(plain_path(row.path), data.skip_bad_images)
                    usage.add(file.name, finders[row.table].start)
                elif row.size or data.skip_bad_images:
                    file = filesystem.File(row.path or str(number), row.size, str(row.checksum))
                else:
                    raise UserError(f"{row.where} has no image. Remove the row, or set data.skip_bad_images=true.")
                fields = _fields(file, row.label)
                if copy:
                    where = os.fsencode(row.where.removeprefix(top).lstrip("/"))
                    fields |= {"offsets": row.offset, "rows": where, "checksums": row.checksum}
                yield fields

        arrays = _arrays(images())
        for finder in finders.values():
            finder.check_any_found()
        account = copy.account if copy else table.account()
        # These arrays are stored in the run directory, and `top` may be a URL with a password.
        files = [path.removeprefix(top) for path in (*table.account().files, *usage.folders())]
        unused = usage.unused(table.paths) if labelled else []
        return arrays | {
            "notes": np.array(table.notes(), str),
            "unused": np.array([os.fsencode(name) for name in unused], bytes),
            "account": np.array([json.dumps(account._replace(files=files))]),
        }

    arrays: Any = compute_once(f"list {table.paths} {table.image_column} {table.label_column} {split} {part}", compute)
    account = Account(*json.loads(arrays.pop("account")[0]))
    account = account._replace(files=[top + path for path in account.files])
    return Listing(top, **arrays, account=account, label_names=names, part=part, copy=copy.images if copy else None)


def _image_table(
    paths: list[str], data: ImageSettings, split: str | None, labelled: bool, part: Part | None
) -> ImageTable:
    if table_suffix(paths[0]) == ".zip":
        raise UserError(f"{paths[0]} is an archive. Unpack it.")
    table = Table(paths, data)
    if labelled and split == "train":
        table = table.for_training(data)
    if table.header and is_annotations(table.path):
        return ImageTable(Table(paths, {"header": False, "separator": "tab"}), 0, 1 if labelled else None, part)
    label_column = data.label_column if labelled else None
    if data.image_column in (None, "") and _has_paths_beside_bytes(table):
        return ImageTable(table, PATH_COLUMNS, label_column, part)
    return ImageTable(table, data.image_column, label_column, part)


def _has_paths_beside_bytes(table: Table) -> bool:
    """Whether all of its paths, as they are written, lead to files. Those are then read in place of the bytes."""
    if len(table.paths) > 1 or not holds_bytes(table, image_column_of(table, None)) or holds_bytes(table, PATH_COLUMNS):
        return False

    def compute() -> Arrays:
        with filesystem.unless_unfit():
            finder = Finder(posixpath.dirname(table.path), table.path, None)
            paths = (plain_path(path) for (path,) in table.rows(PATH_COLUMNS))
            found = all((file := finder.find(path)) and file.name.endswith(path) for path in paths)
            return {"found": np.array([found and finder.start in finder.usual])}
        return {"found": np.array([False])}

    return bool(compute_once(f"paths in {table.path}", compute)["found"][0])


def _top(table: Table, root: str | None) -> str:
    """The folder at which the listing's names start: the root, if all of the table lies within it."""
    if root and all(path.startswith(f"{root.rstrip('/')}/") for path in table.paths):
        return root
    return posixpath.dirname(posixpath.commonprefix(table.paths))


def _fields(file: filesystem.File, label: str) -> dict[str, Any]:
    return {"names": os.fsencode(file.name), "sizes": file.size, "stamps": derive(file.stamp), "codes": label}


def _arrays(images: Iterator[dict[str, Any]]) -> Arrays:
    """An array for each field. The labels in `codes` are replaced by their numbers."""
    labels: dict[str, int] = {}
    chunks = []
    while chunk := list(islice(images, CHUNK)):
        codes = np.array([labels.setdefault(image.pop("codes"), len(labels)) for image in chunk], np.int32)
        chunks.append({key: np.array([image[key] for image in chunk]) for key in chunk[0]} | {"codes": codes})
    if not chunks:
        return {}
    joined = {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}
    return joined | {"labels": np.array([*labels])}
