"""Which of its forms a split of images has: shards, class folders, or a table."""

import posixpath
from typing import Any, NamedTuple

from samestep.data.account import NoLabels
from samestep.data.file_names import ALSO, FORMATS, NAMES, is_plain, parse, table_suffix
from samestep.data.images.folders import has_class_folders, holds_images, images_at, split_folder, subfolders
from samestep.data.images.label_tables import has_own_table, label_tables
from samestep.data.images.listing import Listing, list_file, list_folder, list_table
from samestep.data.images.shared_table import SharedTable, shared_table
from samestep.data.images.table_rows import Part, is_annotations
from samestep.data.labels import normal_label
from samestep.data.settings import ImageSettings
from samestep.data.shards.index import read_index
from samestep.data.splits import (
    chosen_files,
    chosen_for_others,
    data_folder,
    find_folder,
    input_tables,
)
from samestep.data.storage import filesystem
from samestep.data.tables import Table
from samestep.data.tables.answers import Answers, LabelSets
from samestep.data.tables.columns import Column, MissingColumn, matching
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


@filesystem.remembering()
def find_images(root: str, split: str, data: ImageSettings) -> Listing | Sharded | None:
    """Raises NoLabels for a split that has images and no labels."""
    root = root.rstrip("/") or root
    chosen = chosen_files(root, split, data)
    if chosen is None and data_folder(root, data) != root:
        given = [each for each in NAMES if data.get(f"{each}_files") is not None]
        keys = {f"{each}_files": chosen_files(root, each, data) for each in given}
        return find_images(data_folder(root, data), split, data.replace(keys | {"config_name": None}))
    images = {image for path in chosen or () for image in images_at(path)}
    found: Listing | Sharded | None
    if images:
        found = _from_images(root, split, images, [path for path in chosen or () if not images_at(path)], data)
    else:
        found = _find(root, split, chosen is not None, data)
    taken = {image for path in chosen_for_others(root, split, data) for image in images_at(path)}
    if taken and isinstance(found, Listing):
        found = found.only(lambda path: path not in taken)
    return None if isinstance(found, Listing) and not len(found.names) else found


def _from_images(root: str, split: str, images: set[str], tables: list[str], data: ImageSettings) -> Listing:
    """A key or the hub's README lists the images themselves. Its tables label them, or else their folders."""
    common, folder = posixpath.dirname(posixpath.commonprefix([*images])), split_folder(root, split)
    is_given = data.get(f"{split}_files") is not None
    is_usual = folder and f"{common}/".startswith(f"{filesystem.normal(folder)}/")
    if folder == root:  # Its classes lie directly in it.
        is_usual = is_usual and all(path.count("/") <= filesystem.normal(root).count("/") + 2 for path in images)
    found = _find(root, split, False, data) if is_usual and not is_given else None
    if isinstance(found, Listing):
        files = found.only(images.__contains__)
    elif tables and (data["label_column"] != "label" or matching("label", Table(tables, data).headings("label"))):
        files = _list_tables(tables, data, root, split, labelled=True).only(images.__contains__)
    elif is_usual:
        files = _folder_labels(str(folder), data).only(images.__contains__)
    else:
        files = _folder_labels(common, data).only(images.__contains__, by_parent=True)
        if split != "train" and len(files.labels) == 1 and _has_no_class(files.labels.tolist(), root, data):
            raise NoLabels(common)
    if not len(files.names):
        raise UserError(f"{files.source} labels none of the images of the {split} split. Check data.{split}_files.")
    return files


def _find(root: str, split: str, is_chosen: bool, data: ImageSettings) -> Listing | Sharded | None:
    plain_folder = None if is_chosen else find_folder(root, split)
    index = read_index(plain_folder) if plain_folder else None
    if plain_folder and index:
        return Sharded(plain_folder, index)
    folder = None if is_chosen else split_folder(root, split)
    shared = shared_table(root, data)
    has_own = data.get(f"{split}_files") is not None or (is_chosen and chosen_files(root, split, data))
    if split in shared.apart and not has_own:
        return _rows_in_folder(root, split, shared, data)
    taken = chosen_for_others(root, split, data)
    try:
        tables = [path for path in label_tables(root, split, data) if path not in taken]
    except UserError as error:
        if split == "train":
            _offer_class_folders(root, str(error), data)
        raise
    if tables and split == "train":
        return _training_table(root, tables, shared, data)
    if tables:
        return _scored_table(root, split, tables, data)
    if split == "val" and not plain_folder and has_own_table(root, "train"):
        return None  # A folder such as images/val is only where some of the training table's files may lie.
    if not folder or (split == "test" and has_own_table(root, "train") and not holds_images(folder)):
        return None
    is_in_another_split = split in shared.folders or any(parse(path).split == split for path in taken)
    if is_in_another_split and not (plain_folder and has_class_folders(folder, 1)):
        return None
    return _from_folder(root, split, folder, data)


def _offer_class_folders(root: str, problem: str, data: ImageSettings) -> None:
    """Refuses with a way out if the root has class folders further down, as Food-101 has in images/ beside meta/."""
    if data.get("train_files") is not None or find_folder(root, "train") != root:
        return
    for name in subfolders(root):
        folder = filesystem.join(root, name)
        if has_class_folders(folder):
            raise UserError(f"{problem} To train on the class folders in {name}/, set data.root={folder}") from None


def _from_folder(root: str, split: str, folder: str, data: ImageSettings) -> Listing | None:
    beside_table = split == "test" and bool(label_tables(root, "train", data))
    if beside_table and isinstance(data["label_column"], Answers):
        raise NoLabels(folder)
    files = _folder_labels(folder, data)
    labels = files.labels.tolist()
    if labels == [""]:
        raise NoLabels(
            folder,
            f"{folder} has no class folders, and no table labels its images. Move them into {folder}/<class>/, "
            f"or list them in {root}/{split}.csv under the columns image and label."
            + (" Or hold out some training images with data.val_files=[]" if split == "val" else ""),
        )
    if split == "train" and len(labels) == 1:
        _offer_class_folders(root, f"all the images in {root} are in one folder.", data)
    if beside_table and _has_no_class(labels, root, data):
        raise NoLabels(folder)  # Its folders are batches or the like.
    return files


def _folder_labels(folder: str, data: ImageSettings) -> Listing:
    if isinstance(data["label_column"], LabelSets):
        raise UserError(
            f"no table labels the images in {folder}, and task.problem=multilabel cannot take labels from folders. "
            "Name the table in data.train_files, data.val_files or data.test_files."
        )
    return list_folder(folder, data.skip_bad_images)


def _training_table(root: str, tables: list[str], shared: SharedTable, data: ImageSettings) -> Listing:
    try:
        files = _list_tables(tables, data, root, "train", labelled=True, part=shared.part("train"))
    except MissingColumn as error:
        _offer_class_folders(root, str(error), data)
        raise
    for split, folder in shared.folders.items():
        key = f"data.{split}_files"
        if split not in shared.apart:
            fix = f"To hold them out, move their rows to {split}.csv."
            files = files.noted(f"{tables[0]} lists images in {folder}, which are trained on. {fix}")
        elif data.get(f"{split}_files"):
            files = files.leaving_out(f"in {posixpath.basename(folder)}/, which {key} replaces", shared.counts[split])
        elif data.get(f"{split}_files") is not None:
            files = files.leaving_out(f"in {posixpath.basename(folder)}/, and {key}=[]", shared.counts[split])
    return files


def _rows_in_folder(root: str, split: str, shared: SharedTable, data: ImageSettings) -> Listing:
    try:
        return _list_tables(shared.paths, data, root, split, labelled=True, part=shared.part(split))
    except NoLabels:
        raise NoLabels(shared.folders[split]) from None


def _scored_table(root: str, split: str, tables: list[str], data: ImageSettings) -> Listing:
    """Unless it is the training table's twin or a key names it, a test table may have one made-up label for all."""
    files = _list_tables(tables, data, root, split, labelled=True)
    if split == "test" and data.get("test_files") is None and files.labels.tolist() in PLACEHOLDERS:
        train = label_tables(root, "train", data)
        is_twin = train and (is_plain(tables[0], root) or not is_plain(train[0], root))
        if not is_twin and not files.label_names:
            raise NoLabels(Table(tables).input)
    return files


def _has_no_class(labels: list[str], root: str, data: ImageSettings) -> bool:
    """Whether none of them is a label of the training split, or the name of one."""
    train = find_images(root, "train", data)
    classes = [*train.class_names(), *(train.label_names or ())] if train else []
    return {*map(normal_label, labels)}.isdisjoint(map(normal_label, classes))


def is_table(path: str) -> bool:
    """Whether `path` stands for one table or several, and not for images."""
    return bool(_input_tables(path))


@filesystem.remembering()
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
    if labelled and split == "train":
        table = table.for_training(data)
    image_column: Column | None = data.image_column
    label_column: Column = data.label_column
    if table.header and is_annotations(table.path):
        table, image_column, label_column = Table(paths, {"header": False, "separator": "tab"}), 0, 1
    labels = label_column if labelled else None
    return list_table(table, image_column, labels, data.skip_bad_images, root, split, data.cache_dir, part)
