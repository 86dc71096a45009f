"""Which of its forms a split of images has: shards, class folders, or a table of paths."""

from typing import Any, NamedTuple

from samestep.data.images.listing import Listing, list_file, list_folder, list_table
from samestep.data.settings import ImageSettings
from samestep.data.shards.index import read_index
from samestep.data.splits import ALSO, FORMATS, SPLIT_OF, find_folder, find_table
from samestep.data.storage import filesystem
from samestep.data.tables import Table


class Sharded(NamedTuple):
    folder: str
    contents: dict[str, Any]  # of index.json


def find_images(root: str, split: str, data: ImageSettings) -> Listing | Sharded | None:
    """Class folders come before a table that lies beside them."""
    folder = find_folder(root, split)
    index = read_index(folder) if folder else None
    if folder and index:
        return Sharded(folder, index)
    inside = filesystem.children(root)
    has_tables = inside is None or any(name.lower().endswith(FORMATS) for name in inside)
    table = find_table(root, split) if has_tables and not _has_class_folders(root) else None
    if table:
        return list_table(Table(table, data), data.image_column, data.label_column, data.skip_bad_images)
    if not folder or (has_tables and split == "test" and not any((filesystem.children(folder) or {}).values())):
        return None  # A competition's test images come without labels.
    return list_folder(folder, data.skip_bad_images)


def is_table(path: str) -> bool:
    return path.lower().endswith(FORMATS + ALSO) and filesystem.children(path) is None


def list_inputs(path: str, data: ImageSettings) -> Listing:
    if is_table(path):
        return list_table(Table(path, data), data.image_column, None, data.skip_bad_images)
    return list_file(path) if filesystem.children(path) is None else list_folder(path, data.skip_bad_images)


def _has_class_folders(root: str) -> bool:
    folder = find_folder(root, "train")
    inside = (folder and filesystem.children(folder)) or {}
    split_tables = folder == root and any(name.lower().partition(".")[0] in SPLIT_OF for name in inside)
    return sum(inside.values()) > 1 and not split_tables
