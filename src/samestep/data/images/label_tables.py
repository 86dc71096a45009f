"""Whether a split of images is labelled by its folders or by a table, and by which."""

import posixpath
from collections.abc import Iterator

from samestep.data.file_names import ALSO, FORMATS, UNREAD, WORKBOOKS, parse, starts_with_split, table_suffix
from samestep.data.images.folders import (
    has_class_folders,
    holds_images,
    is_part,
    split_folder,
    splits_named,
    subfolders,
    words,
)
from samestep.data.images.table_rows import image_column_of, is_annotations, plain_path, unless_unfit
from samestep.data.settings import ImageSettings
from samestep.data.splits import find_folder, find_tables
from samestep.data.storage import filesystem
from samestep.data.tables import Table
from samestep.data.tables.answers import Answers
from samestep.data.tables.columns import matching
from samestep.errors import UserError

LABEL_WORDS = {"label", "labels", "annotation", "annotations", "metadata", "solution"}


def label_tables(root: str, split: str, folder: str | None, data: ImageSettings) -> list[str]:
    """The files of the table that labels a split, whose images begin in `folder`. Empty if its folders do."""
    if data.get(f"{split}_files") is not None:
        return find_tables(root, split, data)
    by_class = trains_on_class_folders(root, data)
    if folder and (
        has_class_folders(folder, 2 if split == "train" else 1) or (by_class and _has_classes(folder, root))
    ):
        if by_class or not has_own_table(root, split):
            return _contradicting_metadata(folder, data)
    elif by_class and split == "train":
        return []
    # Without a table such a split is absent or unlabelled, so a file that only has the name of one is no obstacle.
    optional = split == "test" or (split == "val" and not folder)
    try:
        tables = _tables(root, split, folder, by_class, data)
    except UserError:
        if optional and by_class:
            return []
        raise
    if tables and optional and (by_class or not has_own_table(root, split)):
        return tables if _lists_images(tables, data) else []
    return tables


def trains_on_class_folders(root: str, data: ImageSettings) -> bool:
    """A root with no split folders holds the classes itself, unless it has a table such as train.csv."""
    folder = find_folder(root, "train")
    if not folder:
        return False
    if folder == root and (any(map(starts_with_split, filesystem.children(root) or {})) or _is_from_the_hub(root)):
        return False
    if split_folder(root, "train") != folder:
        return False
    return has_class_folders(folder) or _are_classes_after_all(root, folder, data)


def _has_classes(folder: str, root: str) -> bool:
    """Whether it has folders that the training split has too."""
    return bool({*subfolders(folder)} & {*subfolders(str(find_folder(root, "train")))})


def _are_classes_after_all(root: str, folder: str, data: ImageSettings) -> bool:
    """Folders such as img001 or photos may only wrap images, but it takes a table with other labels to show that."""
    names = {name for name in subfolders(folder) if holds_images(filesystem.join(folder, name))}
    if len(names) < 2 or any(splits_named(name) or is_part(name) for name in names):
        return False
    seen: dict[str, str] = {}
    with unless_unfit():
        tables = _tables(root, "train", folder, False, data)
        if not tables:
            return True
        table = Table(tables, data)
        for path, label in _paths_and_labels(table, data):
            name = next((part for part in [*plain_path(path).split("/"), label] if part in names), None)
            if name is None or seen.setdefault(name, label) != label:
                return False
    return True


def has_own_table(root: str, split: str) -> bool:
    """Whether the root itself has a table under the split's name, or for the training split any table."""
    names = [name for name, is_folder in (filesystem.children(root) or {}).items() if not is_folder]
    if not any(table_suffix(name) in FORMATS for name in names):
        return split == "train" and _is_from_the_hub(root)
    tables = [name for name in names if table_suffix(name) in FORMATS + ALSO]
    return split == "train" or any(starts_with_split(name) and parse(name).split == split for name in tables)


def _is_from_the_hub(root: str) -> bool:
    """Its other folders hold the pictures of its README, or the files that its rows name."""
    names = [*(filesystem.children(root) or {})]
    if "data" in subfolders(root):
        names += filesystem.children(filesystem.join(root, "data")) or {}
    return any(name.endswith(".parquet") and parse(name).split == "train" for name in names)


def _tables(root: str, split: str, folder: str | None, by_class: bool, data: ImageSettings) -> list[str]:
    named = _named_for_labels(root, split, folder, by_class)
    try:
        found = find_tables(root, split, data)
    except UserError:
        if len(named) != 1:
            raise
        found = []
    found = [path for path in found if "submission" not in words(posixpath.basename(path))]
    if found and table_suffix(found[0]) in UNREAD and (folder or named):
        found = []  # an archive that has been unpacked
    is_settled = found and (parse(found[0]).split == split or (len(found) == 1 and _lists_images(found, data)))
    if named and not is_settled:
        if len(named) > 1:
            raise UserError(f"{' and '.join(named[:5])} could each label {split}. Choose with data.{split}_files.")
        return named
    return found


def _named_for_labels(root: str, split: str, folder: str | None, by_class: bool) -> list[str]:
    """Tables such as val_labels.csv or val/labels.csv, in the split's folder or in any above it within the root."""
    while folder and folder.startswith(root):
        # In the root, plain labels.csv is for training, unless that has class folders.
        is_ours = folder != root or split == "train" or (by_class and split == "val")
        found = []
        for name, is_folder in (filesystem.children(folder) or {}).items():
            if not is_folder and name.lower().endswith(FORMATS + ALSO) and words(name) & LABEL_WORDS:
                named = splits_named(name)
                if named == {split} or (is_ours and not named and table_suffix(name) in FORMATS + WORKBOOKS):
                    found.append(((table_suffix(name) in WORKBOOKS, not named), filesystem.join(folder, name)))
        if found:
            return [path for rank, path in found if rank == min(found)[0]]
        folder = posixpath.dirname(folder) if folder != root else None
    return []


def _lists_images(tables: list[str], data: ImageSettings) -> bool:
    try:
        table = Table(tables, data)
        column = image_column_of(table, data.image_column)
        return is_annotations(table.path) or bool(matching(column, table.headings(column)))
    except UserError:
        return table_suffix(tables[0]) in (".parquet", ".arrow")  # Its reader will say what is wrong with it.


def _contradicting_metadata(folder: str, data: ImageSettings) -> list[str]:
    """The hub's metadata.csv gives the labels if it has several for one folder, which is then no class."""
    inside = filesystem.children(folder) or {}
    paths = [filesystem.join(folder, name) for name in inside if name in [f"metadata{kind}" for kind in FORMATS]]
    if not paths:
        return []
    classes, seen = set(subfolders(folder)), dict[str, str]()
    try:
        table = Table(paths[0], data)
        for path, label in _paths_and_labels(table, data):
            first = path.partition("/")[0]
            if first in classes and seen.setdefault(first, label) != label:
                return paths[:1]
    except UserError:  # It holds captions or the like.
        pass
    return []


def _paths_and_labels(table: Table, data: ImageSettings) -> Iterator[list[str]]:
    read = table.labelled if isinstance(data["label_column"], Answers) else table.rows
    return read(image_column_of(table, data.image_column), data.label_column)
