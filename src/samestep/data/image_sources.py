"""Which of its forms a split of images has: shards, class folders, or a table."""

import posixpath
from typing import Any, NamedTuple

import numpy as np

from samestep.data.account import NoLabels
from samestep.data.file_names import ALSO, FORMATS, NAMES, parse, starts_with_split, table_suffix
from samestep.data.images.folders import has_class_folders, holds_images, split_folder, subfolders
from samestep.data.images.label_tables import has_own_table, label_tables, trains_on_class_folders
from samestep.data.images.listing import Listing, list_file, list_folder, list_table
from samestep.data.images.shared_table import SharedTable, shared_table
from samestep.data.images.table_rows import Part, is_annotations, unless_unfit
from samestep.data.labels import label_indices, named_labels
from samestep.data.settings import ImageSettings
from samestep.data.shards.index import read_index
from samestep.data.splits import find_folder, find_tables, input_tables
from samestep.data.storage import filesystem
from samestep.data.tables import Table
from samestep.data.tables.columns import Column, MissingColumn
from samestep.errors import UserError

PLACEHOLDERS = (["0"], ["-1"])  # the labels of a test table that is only there to be filled in


class Sharded(NamedTuple):
    folder: str
    contents: dict[str, Any]  # of index.json

    @property
    def source(self) -> str:
        return self.folder

    @property
    def label_names(self) -> list[str] | None:
        return self.contents.get("label_names")

    def class_names(self) -> list[str]:
        """As in a table, they are positions in `label_names` if there are any."""
        names = self.label_names
        return [str(names.index(label)) if names else label for label in self.contents["counts"]]


def find_images(root: str, split: str, data: ImageSettings) -> Listing | Sharded | None:
    """Raises NoLabels for a split that has images and no labels."""
    root = root.rstrip("/") or root
    is_chosen = data.get(f"{split}_files") is not None
    plain_folder = None if is_chosen else find_folder(root, split)
    index = read_index(plain_folder) if plain_folder else None
    if plain_folder and index:
        return Sharded(plain_folder, index)
    folder = None if is_chosen else split_folder(root, split)
    shared = shared_table(root, data)
    if split in shared.folders and shared.is_divided:
        return _rows_in_folder(root, split, shared, data)
    taken = [
        path
        for other in NAMES
        if other != split and data.get(f"{other}_files")
        for path in find_tables(root, other, data)
    ]
    tables = [path for path in label_tables(root, split, folder, data) if is_chosen or path not in taken]
    if tables and split == "train":
        return _training_table(root, tables, shared, data)
    files = _from_tables(root, split, tables, data) if tables else None
    if files:
        return files
    if split == "val" and not plain_folder and has_own_table(root, "train"):
        return None  # A folder such as images/val is only where some of the training table's files may lie.
    if not folder or (split == "test" and _is_empty_beside_tables(root, folder)):
        return None
    if split in shared.folders or any(parse(path).split == split for path in taken):
        if not has_class_folders(folder, 1):
            return None  # Its images are in another split.
    return _from_folder(root, split, folder, data)


def _from_folder(root: str, split: str, folder: str, data: ImageSettings) -> Listing | None:
    plain_folder = find_folder(root, split)
    beside_table = split == "test" and has_own_table(root, "train") and not trains_on_class_folders(root, data)
    if beside_table and not plain_folder and not holds_images(folder):
        return None
    files = list_folder(folder, data.skip_bad_images)
    labels = files.labels.tolist()
    if labels == [""]:
        raise NoLabels(
            folder,
            f"{folder} has no class folders, and no table labels its images. Move them into {folder}/<class>/, "
            f"or list them in {root}/{split}.csv under the columns image and label."
            + (" Or hold out some training images with data.val_files=[]" if split == "val" else ""),
        )
    if beside_table:
        classes = _classes(root, data)
        if not any(_are_among([label], classes) for label in labels):
            raise NoLabels(folder)  # Its folders are batches or the like.
        if not plain_folder and not _are_among(labels, classes):
            return None
    if folder == plain_folder:
        return files
    return files.corrected(f"the {split} split is now the folders in {folder}", overlooked=not plain_folder)


def _training_table(root: str, tables: list[str], shared: SharedTable, data: ImageSettings) -> Listing:
    try:
        files = _list_split(root, "train", tables, data, shared.part("train"))
    except MissingColumn as error:
        folders = [filesystem.join(root, name) for name in subfolders(root)] if data.get("train_files") is None else []
        folder = next(filter(has_class_folders, folders), None)
        if not folder or find_folder(root, "train") != root:
            raise
        raise UserError(f"{error} Or train on the class folders in {folder}, with data.root={folder}") from None
    for split, folder in shared.folders.items():
        if shared.is_divided:
            sentence = f"the rows that name images in {folder} are now the {split} split, unless data.{split}_files=[]"
            files = files.corrected(sentence, files.account.overlooked)
        else:
            note = (
                f"{tables[0]} lists images in {folder}, which are trained on. To score them, list them in {split}.csv."
            )
            files = files._replace(notes=np.array([*files.notes, note]))
    return files


def _rows_in_folder(root: str, split: str, shared: SharedTable, data: ImageSettings) -> Listing:
    try:
        files = _list_tables(shared.paths, data, root, split, labelled=True, part=shared.part(split))
    except NoLabels:
        raise NoLabels(shared.folders[split]) from None
    return files.corrected(f"the {split} split is now read from {shared.paths[0]}", overlooked=True)


def _from_tables(root: str, split: str, tables: list[str], data: ImageSettings) -> Listing | None:
    """A table that the first release trained without is left unused if it does not fit."""
    if not _is_optional(root, split, tables[0], data):
        return _list_split(root, split, tables, data)
    unlabelled = False
    with unless_unfit():
        try:
            files = _list_split(root, split, tables, data)
        except NoLabels:
            unlabelled = True
        else:
            labels = files.labels.tolist()
            names = named_labels(labels, files.label_names, files.source) if files.label_names else labels
            classes = _classes(root, data)
            fits = _are_among(labels, classes) or _are_among(names, classes)
            unlabelled = split == "test" and (labels in PLACEHOLDERS or (len(labels) == 1 and not fits))
            if fits and not unlabelled:
                return files
    if unlabelled and split == "test":
        raise NoLabels(Table(tables).input)
    return None


def _is_optional(root: str, split: str, table: str, data: ImageSettings) -> bool:
    if data.get(f"{split}_files") is not None or (split == "val" and find_folder(root, split)):
        return False
    names = filesystem.children(root) or {}
    has_plain_table = any(
        name.lower().endswith(FORMATS) and name.lower().partition(".")[0] == "train" for name in names
    )
    return trains_on_class_folders(root, data) or (has_plain_table and _was_passed_over(root, split, table, data))


def _list_split(root: str, split: str, tables: list[str], data: ImageSettings, part: Part | None = None) -> Listing:
    files = _list_tables(tables, data, root, split, labelled=True, part=part)
    overlooked = data.get(f"{split}_files") is None and _was_passed_over(root, split, tables[0], data)
    if len(tables) > 1 or overlooked:
        return files.corrected(f"the {split} split is now read from {Table(tables).name}", overlooked)
    return files


def _classes(root: str, data: ImageSettings) -> list[str]:
    """The training split's labels, and their names if they have any."""
    train = find_images(root, "train", data)
    return [*train.class_names(), *(train.label_names or ())] if train else []


def _are_among(labels: list[str], classes: list[str]) -> bool:
    with unless_unfit():
        label_indices(labels, classes, "")
        return True
    return False


def is_table(path: str) -> bool:
    """Whether `path` stands for one table or several, and not for images."""
    return bool(_input_tables(path))


def list_inputs(path: str, data: ImageSettings) -> Listing:
    tables = _input_tables(path)
    if tables:
        split = parse(tables[0]).split or parse(posixpath.dirname(tables[0])).split
        return _list_tables(tables, data, data.root, split, labelled=False)
    return list_file(path) if filesystem.children(path) is None else list_folder(path, data.skip_bad_images)


def _input_tables(path: str) -> list[str]:
    """A folder that holds both stands for its images."""
    tables = [table for table in input_tables(path) if table_suffix(table) in FORMATS + ALSO]
    return [] if tables and tables != [path] and holds_images(path) else tables


def _list_tables(
    paths: list[str], data: ImageSettings, root: str | None, split: str | None, labelled: bool, part: Part | None = None
) -> Listing:
    if table_suffix(paths[0]) == ".zip":
        raise UserError(f"{paths[0]} is an archive. Unpack it.")
    table = Table(paths, data)
    image_column: Column | None = data.image_column
    label_column: Column = data.label_column
    if table.header and is_annotations(table.path):
        table, image_column, label_column = Table(paths, {"header": False, "separator": "tab"}), 0, 1
    labels = label_column if labelled else None
    return list_table(table, image_column, labels, data.skip_bad_images, root, split, data.cache_dir, part)


def _was_passed_over(root: str, split: str, table: str, data: ImageSettings) -> bool:
    """Whether the first release could train on this root without reading the table."""
    if split == "train":
        folder = find_folder(root, "train")
        return bool(folder) and len(subfolders(str(folder))) > 1 and not starts_with_split(posixpath.basename(table))
    is_plain = posixpath.dirname(table) == root and starts_with_split(posixpath.basename(table))
    return not is_plain or trains_on_class_folders(root, data)


def _is_empty_beside_tables(root: str, folder: str) -> bool:
    has_tables = any(name.lower().endswith(FORMATS) for name in filesystem.children(root) or {})
    return has_tables and not subfolders(folder) and not holds_images(folder)
