"""Which of its forms a split of images has: shards, class folders, or a table."""

import posixpath
from typing import Any, NamedTuple

import numpy as np

from samestep.data.account import NoLabels
from samestep.data.images.folders import has_class_folders, holds_images, images_at, split_folder
from samestep.data.images.label_tables import SharedTable, has_own_table, label_tables
from samestep.data.images.listing import Listing, list_file, list_folder, list_table
from samestep.data.images.tables import Part
from samestep.data.settings import ImageSettings
from samestep.data.shards.index import read_index
from samestep.data.splits import DataRoot, find_folder, input_tables
from samestep.data.splits.file_names import ALSO, FORMATS, NAMES, is_plain, parse, table_suffix
from samestep.data.storage import filesystem
from samestep.data.tables import Table
from samestep.data.tables.answers import Answers, LabelSets
from samestep.data.tables.columns import MissingColumn, matching
from samestep.data.tables.spellings import normal_label
from samestep.errors import UserError

PLACEHOLDERS = (["0"], ["-1"])  # the labels of a test table that is only there to be filled in


class Sharded(NamedTuple):
    """A split that `samestep shard` has packed, as `find_images` returns it. Load it with `ImageShards`.

    Attributes:
        folder: The folder that holds the shards.
        contents: The content of its index.json.
    """

    folder: str
    contents: dict[str, Any]  # of index.json

    @property
    def source(self) -> str:
        """The folder, for messages."""
        return self.folder

    @property
    def label_names(self) -> list[str] | None:
        """The names of the classes if the labels are numbers that stand for them, and otherwise None."""
        return self.contents.get("label_names")

    def class_names(self) -> list[str]:
        """Return the distinct labels. If there are `label_names`, the labels are positions in that list."""
        names = self.label_names
        return [str(names.index(label)) if names else label for label in self.contents["counts"]]


@filesystem.remembering()
def find_images(root: str, split: str, data: ImageSettings) -> Listing | Sharded | None:
    """Find the images of `split` under `root`, which is a path or a URL. `data` is the task's `data_settings`.

    Returns a `Listing` for class folders or a table, `Sharded` for shards, or None if there is no such split. Raises
    `NoLabels`, a `UserError`, if the split has images but no labels.
    """
    return _ImageRoot(root.rstrip("/") or root, data).find(split)


class _ImageRoot(DataRoot):
    data: ImageSettings

    def find(self, split: str) -> Listing | Sharded | None:
        chosen = self.chosen(split)
        if chosen is None and self.folder != self.path:
            keys = {f"{each}_files": self.chosen(each) for each in NAMES if self.is_given(each)}
            return find_images(self.folder, split, self.data.replace(keys | {"config_name": None}))
        if chosen and len(chosen) == 1 and posixpath.basename(chosen[0]) == "index.json":  # a folder's only table
            folder = posixpath.dirname(chosen[0])
            if index := read_index(folder):
                return Sharded(folder, index)
        images = {path: images_at(path) for path in chosen or ()}
        found: Listing | Sharded | None
        if any(images.values()):
            tables = [path for path in images if not images[path]]
            found = self._from_images(split, set().union(*images.values()), tables)
        else:
            found = self._by_layout(split, chosen)
        if not isinstance(found, Listing):
            return found
        if taken := {image for path in self.taken(split) for image in images_at(path)}:
            found = found.only(lambda path: path not in taken)
        return found if len(found.names) else None

    def _from_images(self, split: str, images: set[str], tables: list[str]) -> Listing:
        """A key or the hub's README lists the images themselves. Its tables label them, or else their folders."""
        common = posixpath.dirname(posixpath.commonprefix(list(images)))
        folder = split_folder(self.path, split)
        is_usual = folder and f"{common}/".startswith(f"{filesystem.normal(folder)}/")
        if folder == self.path:  # Its classes lie directly in it.
            depth = filesystem.normal(self.path).count("/") + 2
            is_usual = is_usual and all(path.count("/") <= depth for path in images)
        found = self._by_layout(split, None) if is_usual and not self.is_given(split) else None
        if isinstance(found, Listing):
            files = found.only(images.__contains__)
        elif tables and self._has_labels(tables):
            files = self._list_table(tables, split).only(images.__contains__)
        elif is_usual:
            files = self._list_classes(str(folder)).only(images.__contains__)
        else:
            files = self._list_classes(common).only(images.__contains__)
            files = files.labelled(np.array([files.path(index).split("/")[-2] for index in range(len(files.names))]))
            if split != "train" and len(files.labels) == 1 and self._has_no_class(files):
                raise NoLabels(common)
        if not len(files.names):
            raise UserError(f"{files.source} labels none of the images of the {split} split. Check data.{split}_files.")
        return files

    def _by_layout(self, split: str, chosen: list[str] | None) -> Listing | Sharded | None:
        """Shards come first, then a table, then class folders. A split whose files are `chosen` has no folder."""
        plain_folder = folder = None
        if chosen is None:
            plain_folder = find_folder(self.path, split)
            if plain_folder and (index := read_index(plain_folder)):
                return Sharded(plain_folder, index)
            folder = split_folder(self.path, split)
        shared = SharedTable(self)
        if split in shared.apart and not chosen and not self.is_given(split):
            try:
                return self._list_table(shared.paths, split, shared.part(split))
            except NoLabels:
                raise NoLabels(shared.folders[split]) from None
        taken = self.taken(split)
        try:
            tables = [path for path in label_tables(self, split) if path not in taken]
        except UserError as error:
            if split == "train":
                self._offer_class_folders(str(error))
            raise
        if tables and split == "train":
            return self._training_table(tables, shared)
        if tables:
            return self._scored_table(split, tables)
        if not folder:
            return None
        if split == "val" and not plain_folder and has_own_table(self.path, "train"):
            return None  # A folder such as images/val is only where some of the training table's files may lie.
        if split == "test" and has_own_table(self.path, "train") and not holds_images(folder):
            return None
        is_in_another_split = split in shared.folders or any(parse(path).split == split for path in taken)
        if is_in_another_split and not (plain_folder and has_class_folders(folder, 1)):
            return None
        return self._from_folder(split, folder)

    def _training_table(self, tables: list[str], shared: SharedTable) -> Listing:
        try:
            files = self._list_table(tables, "train", shared.part("train"))
        except MissingColumn as error:
            self._offer_class_folders(str(error))
            raise
        for split, folder in shared.folders.items():
            key = f"data.{split}_files"
            if split not in shared.apart:
                note = (
                    f"{tables[0]} lists images in {folder}, which are trained on. "
                    f"To hold them out, move their rows to {split}.csv."
                )
                files = files._replace(notes=np.append(files.notes, note))
            elif self.is_given(split):
                cause = f"which {key} replaces" if self.data[f"{split}_files"] else f"and {key}=[]"
                files = files.leaving_out(f"in {posixpath.basename(folder)}/, {cause}", shared.counts[split])
        return files

    def _scored_table(self, split: str, tables: list[str]) -> Listing:
        """Unless it is the training table's twin or a key names it, a test table may have one made-up label for all."""
        files = self._list_table(tables, split)
        if split == "test" and not self.is_given(split) and files.labels.tolist() in PLACEHOLDERS:
            train = label_tables(self, "train")
            is_twin = train and (is_plain(tables[0], self.path) or not is_plain(train[0], self.path))
            if not is_twin and not files.label_names:
                raise NoLabels(Table(tables).input)
        return files

    def _from_folder(self, split: str, folder: str) -> Listing:
        beside_table = split == "test" and bool(label_tables(self, "train"))
        if beside_table and isinstance(self.data["label_column"], Answers):
            raise NoLabels(folder)
        files = self._list_classes(folder)
        if files.labels.tolist() == [""]:
            problem = (
                f"{folder} has no class folders, and no table labels its images. Move them into {folder}/<class>/, "
                f"or list them in {self.path}/{split}.csv under the columns image and label."
            )
            if split == "val":
                problem += " Or hold out some training images with data.val_files=[]"
            raise NoLabels(folder, problem)
        if split == "train" and len(files.labels) == 1:
            self._offer_class_folders(f"all the images in {self.path} are in one folder.")
        if beside_table and self._has_no_class(files):
            raise NoLabels(folder)  # Its folders are batches or the like.
        return files

    def _list_table(self, tables: list[str], split: str, part: Part | None = None) -> Listing:
        return list_table(tables, self.data, self.path, split, labelled=True, part=part)

    def _list_classes(self, folder: str) -> Listing:
        if isinstance(self.data["label_column"], LabelSets):
            raise UserError(
                f"no table labels the images in {folder}, and task.problem=multilabel cannot take labels from folders. "
                "Name the table in data.train_files, data.val_files or data.test_files."
            )
        return list_folder(folder, self.data.skip_bad_images)

    def _offer_class_folders(self, problem: str) -> None:
        """Refuses with a way out if there are class folders further down, as Food-101 has in images/ beside meta/."""
        if self.is_given("train") or find_folder(self.path, "train") != self.path:
            return
        for name in filesystem.subfolders(self.path):
            folder = filesystem.join(self.path, name)
            if has_class_folders(folder):
                raise UserError(f"{problem} To train on the class folders in {name}/, set data.root={folder}") from None

    def _has_labels(self, tables: list[str]) -> bool:
        if self.data["label_column"] != "label":
            return True
        return bool(matching("label", Table(tables, self.data).headings("label")))

    def _has_no_class(self, files: Listing) -> bool:
        """Whether none of their labels is one of the training split, or the name of one."""
        train = self.find("train")
        classes = [*train.class_names(), *(train.label_names or ())] if train else []
        return set(map(normal_label, files.labels.tolist())).isdisjoint(map(normal_label, classes))


def is_table(path: str) -> bool:
    """Whether `path` stands for one table or several, and not for images."""
    return bool(_input_tables(path))


@filesystem.remembering()
def list_inputs(path: str, data: ImageSettings) -> Listing:
    if tables := _input_tables(path):
        split = parse(tables[0]).split or parse(posixpath.dirname(tables[0])).split
        return list_table(tables, data, data.root, split, labelled=False)
    if filesystem.children(path) is None:
        return list_file(path)
    return list_folder(path, data.skip_bad_images)


def _input_tables(path: str) -> list[str]:
    """A folder that holds both stands for its images."""
    tables = [table for table in input_tables(path) if table_suffix(table) in FORMATS + ALSO]
    if tables and tables != [path] and holds_images(path):
        return []
    return tables
