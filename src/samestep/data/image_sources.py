"""Which of its forms a split of images has: shards, class folders, or a table of paths."""

from typing import Any, NamedTuple

from samestep.data import storage
from samestep.data.listing import Listing, list_file, list_folder, list_table
from samestep.data.shard_index import read_index
from samestep.data.splits import SPLIT_OF, find_folder, find_table
from samestep.data.tables import ALSO, FORMATS, Table
from samestep.settings import Settings


class Sharded(NamedTuple):
    folder: str
    contents: dict[str, Any]  # of index.json


def find_images(root: str, split: str, data: Settings) -> Listing | Sharded | None:
    """Class folders come before a table that lies beside them."""
    folder = find_folder(root, split)
    if folder and (index := read_index(folder)):
        return Sharded(folder, index)
    inside = storage.children(root)
    has_tables = inside is None or any(name.lower().endswith(FORMATS) for name in inside)
    if has_tables and not _has_class_folders(root) and (table := find_table(root, split)):
        return list_table(Table(table, data), data.image_column, data.label_column, data.skip_bad_images)
    if not folder or (has_tables and split == "test" and not any((storage.children(folder) or {}).values())):
        return None  # A competition's test images come without labels.
    return list_folder(folder, data.skip_bad_images)


def is_table(place: str) -> bool:
    return place.lower().endswith(FORMATS + ALSO) and storage.children(place) is None


def list_inputs(place: str, data: Settings) -> Listing:
    if is_table(place):
        return list_table(Table(place, data), data.image_column, None, data.skip_bad_images)
    return list_file(place) if storage.children(place) is None else list_folder(place, data.skip_bad_images)


def _has_class_folders(root: str) -> bool:
    folder = find_folder(root, "train")
    inside = (folder and storage.children(folder)) or {}
    split_tables = folder == root and any(name.lower().partition(".")[0] in SPLIT_OF for name in inside)
    return sum(inside.values()) > 1 and not split_tables
