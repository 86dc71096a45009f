"""Which images a split has: from class folders, or from a table. Lists are held in arrays."""

import json
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from samestep import redact
from samestep.data.account import Account
from samestep.data.file_names import FORMATS, IMAGES, is_image, table_suffix
from samestep.data.images.paths import Finder
from samestep.data.images.stored import copy_of, read_copy
from samestep.data.images.table_rows import PATH_COLUMNS as PATH_COLUMNS
from samestep.data.images.table_rows import ImageTable, Part, Row, holds_bytes, image_column_of, plain_path
from samestep.data.images.unused import Usage, is_clutter, some_files
from samestep.data.storage import filesystem
from samestep.data.storage.shared import Arrays, compute_once
from samestep.data.tables import Table
from samestep.data.tables.columns import Column
from samestep.errors import UserError
from samestep.seeds import derive

UNREAD = (".jxl", ".dng", ".cr2", ".nef", ".psd", ".svg", ".dcm")
CHUNK = 20_000


class Listing(NamedTuple):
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
    # Images that a table holds as bytes are read from a copy, which stored.py makes.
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
        labels = self.labels.tolist()
        if "" in labels:
            loose = self.path(int(np.argmax(self.codes == labels.index(""))))
            raise UserError(
                f"{loose} is in no class folder. Images belong in {self.folder}/<class>/. "
                "To label them by a table, name it in data.train_files, data.val_files or data.test_files."
            )
        return labels

    def only(self, is_kept: Callable[[str], bool], by_parent: bool = False) -> "Listing":
        """Some images, by their paths. With `by_parent`, the label of each is the folder that it lies directly in."""
        kept = [index for index in range(len(self.names)) if is_kept(filesystem.normal(self.path(index)))]
        labels, count = self.labels[self.codes[kept]], len(self.names) - len(kept)
        if by_parent:
            labels = np.array([self.path(index).split("/")[-2] for index in kept])
        elif not count:
            return self
        labels, codes = np.unique(labels, return_inverse=True)
        arrays: Any = {field: getattr(self, field)[kept] for field in ("names", "sizes", "stamps")}
        files = self._replace(**arrays, codes=codes.astype(np.int32), labels=labels)
        return files.leaving_out("not listed for it", count) if count else files

    def noted(self, sentence: str) -> "Listing":
        return self._replace(notes=np.array([*self.notes, sentence]))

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
        if not arrays:
            has_shards = any(name.lower().endswith(".tar") for name in others)
            fix = f"Index its shards with: samestep shard input={folder}" if has_shards else ""
            raise UserError(f"{folder} holds no images. {fix or 'These are read: ' + ', '.join(IMAGES) + '.'}")
        order = np.argsort(arrays["names"])
        notes = [*_about_others(folder, others)]
        notes += [f"{loop} links back to a folder that holds it, and is skipped." for loop in sorted(loops)]
        ordered = {key: array if key == "labels" else array[order] for key, array in arrays.items()}
        return ordered | {"notes": np.array([*map(redact.urls, notes)], str)}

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
    arrays: Any = _arrays([_fields(filesystem.stat(path)._replace(name=name), "")])
    return Listing(folder, **arrays, notes=np.array([], str), account=Account([path]))


def list_table(
    table: Table,
    image_column: Column | None,
    label_column: Column | None,
    skip_bad: bool = False,
    root: str | None = None,
    split: str | None = None,
    cache_dir: str | None = None,
    part: Part | None = None,
) -> Listing:
    """The images that a table holds or names. paths.py says where within `root` those of a `split` are looked for.

    With `skip_bad`, a file that is not there is listed all the same, and is skipped and counted when it is read.
    """
    if image_column in (None, "") and _has_paths_beside_bytes(table):
        image_column = PATH_COLUMNS
    table = ImageTable(table, image_column, label_column, part)
    names = None if label_column is None else table.label_names(label_column)
    top = _top(table, root)
    copy = copy_of(table, cache_dir) if holds_bytes(table, table.image_column) else None

    def compute() -> Arrays:
        finders = {path: Finder(top, path, split) for path in table.paths}
        usage = Usage(top, is_root=top == root)

        def images() -> Iterator[dict[str, Any]]:
            for number, row in enumerate(copy.rows() if copy else table.path_rows()):
                if row.offset < 0:
                    file = _named_file(row, finders[row.table], skip_bad)
                    usage.add(file.name, finders[row.table].start)
                elif row.size or skip_bad:
                    file = filesystem.File(row.path or str(number), row.size, str(row.checksum))
                else:
                    raise UserError(f"{row.where} has no image. Remove the row, or set data.skip_bad_images=true.")
                where = os.fsencode(row.where.removeprefix(top).lstrip("/"))
                copied = {"offsets": row.offset, "rows": where, "checksums": row.checksum} if copy else {}
                yield _fields(file, row.label) | copied

        arrays = _arrays(images())
        for finder in finders.values():
            if finder.misses and finder.start is None:
                raise UserError(f"none of the files that {finder.table} lists is in {finder.searched()}.")
        account = copy.account if copy else table.account()
        # These arrays are stored in the run directory, and `top` may be a URL with a password.
        files = [path.removeprefix(top) for path in (*table.account().files, *usage.folders())]
        unused = [] if label_column is None else usage.unused(table.paths)
        return arrays | {
            "notes": np.array(table.notes(), str),
            "unused": np.array([os.fsencode(name) for name in unused], bytes),
            "account": np.array([json.dumps(account._replace(files=files))]),
        }

    arrays: Any = compute_once(f"list {table.paths} {image_column} {label_column} {split} {part}", compute)
    account = Account(*json.loads(arrays.pop("account")[0]))
    account = account._replace(files=[top + path for path in account.files])
    return Listing(top, **arrays, account=account, label_names=names, copy=copy.images if copy else None)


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


def _named_file(row: Row, finder: Finder, skip_bad: bool) -> filesystem.File:
    listed = plain_path(row.path)
    found = finder.find(listed)
    if found:
        return found
    name = finder.expected(listed)
    if skip_bad:
        return filesystem.File(name, 0, "")
    if finder.start is None:
        raise UserError(
            f"{row.table} lists {listed}, but no such image is in {finder.searched()}. "
            "Check data.image_column. If its paths begin with the data set's own folder, data.root must have that "
            "name. Or else mend or remove the row, or set data.skip_bad_images=true."
        )
    raise UserError(
        f"{row.table} lists {listed}, but there is no {filesystem.join(finder.top, name)}. "
        "Mend or remove the row, or set data.skip_bad_images=true."
    )


def _fields(file: filesystem.File, label: str) -> dict[str, Any]:
    return {"names": os.fsencode(file.name), "sizes": file.size, "stamps": derive(file.stamp), "codes": label}


def _arrays(images: Iterable[dict[str, Any]]) -> Arrays:
    """An array for each field. The labels in `codes` are replaced by their numbers."""
    labels: dict[str, int] = {}
    chunks, images = [], iter(images)
    for chunk in iter(lambda: list(islice(images, CHUNK)), []):
        codes = np.array([labels.setdefault(image.pop("codes"), len(labels)) for image in chunk], np.int32)
        chunks.append({key: np.array([image[key] for image in chunk]) for key in chunk[0]} | {"codes": codes})
    if not chunks:
        return {}
    joined = {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}
    return joined | {"labels": np.array([*labels])}
