"""Which of its forms a split of images has: shards, class folders, or a table."""

import posixpath
from typing import Any, NamedTuple

from samestep.data.account import NoLabels
from samestep.data.file_names import ALSO, FORMATS, parse, starts_with_split, table_suffix
from samestep.data.images.folders import holds_images, split_folder, subfolders
from samestep.data.images.label_tables import has_own_table, label_tables, trains_on_class_folders
from samestep.data.images.listing import Listing, list_file, list_folder, list_table
from samestep.data.images.table_rows import is_annotations
from samestep.data.settings import ImageSettings
from samestep.data.shards.index import read_index
from samestep.data.splits import find_folder, input_tables
from samestep.data.storage import filesystem
from samestep.data.tables import Table
from samestep.data.tables.columns import Column
from samestep.errors import UserError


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
    tables = label_tables(root, split, folder, data)
    if tables:
        files = _list_tables(tables, data, root, split, labelled=True)
        overlooked = not is_chosen and _was_passed_over(root, split, tables[0])
        if len(tables) > 1 or overlooked:
            return files.corrected(f"the {split} split is now read from {Table(tables).name}", overlooked)
        return files
    if split == "val" and not plain_folder and has_own_table(root, "train"):
        return None  # A folder such as images/val is only where some of the training table's files may lie.
    if not folder or (split == "test" and _is_empty_beside_tables(root, folder)):
        return None
    files = list_folder(folder, data.skip_bad_images)
    if files.labels.tolist() == [""]:
        raise NoLabels(
            folder,
            f"{folder} has no class folders, and no table labels its images. Move them into {folder}/<class>/, "
            f"or list them in {root}/{split}.csv under the columns image and label."
            + (" Or hold out some training images with data.val_files=[]" if split == "val" else ""),
        )
    if folder == plain_folder:
        return files
    return files.corrected(f"the {split} split is now the folders in {folder}", overlooked=not plain_folder)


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


def _list_tables(paths: list[str], data: ImageSettings, root: str | None, split: str | None, labelled: bool) -> Listing:
    if table_suffix(paths[0]) == ".zip":
        raise UserError(f"{paths[0]} is an archive. Unpack it.")
    table = Table(paths, data)
    image_column: Column | None = data.image_column
    label_column: Column = data.label_column
    if table.header and is_annotations(table.path):
        table, image_column, label_column = Table(paths, {"header": False, "separator": "tab"}), 0, 1
    labels = label_column if labelled else None
    return list_table(table, image_column, labels, data.skip_bad_images, root, split, data.cache_dir)


def _was_passed_over(root: str, split: str, table: str) -> bool:
    """Whether the first release could train on this root without reading the table."""
    if split == "train":
        folder = find_folder(root, "train")
        return bool(folder) and len(subfolders(str(folder))) > 1 and not starts_with_split(posixpath.basename(table))
    is_plain = posixpath.dirname(table) == root and starts_with_split(posixpath.basename(table))
    return not is_plain or trains_on_class_folders(root)


def _is_empty_beside_tables(root: str, folder: str) -> bool:
    has_tables = any(name.lower().endswith(FORMATS) for name in filesystem.children(root) or {})
    return has_tables and not subfolders(folder) and not holds_images(folder)
