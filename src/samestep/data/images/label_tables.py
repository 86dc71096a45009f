"""Whether a split of images is labelled by its folders or by a table, and by which rows of which table."""

import posixpath
from collections import Counter

import numpy as np

from samestep.data.images.folders import (
    has_class_folders,
    holds_images,
    images_at,
    is_part,
    is_wrapping,
    split_folder,
    splits_named,
    words,
)
from samestep.data.images.tables import Part, holds_bytes, image_column_of, is_annotations, plain_path
from samestep.data.splits import DataRoot, find_folder, turned_off
from samestep.data.splits.file_names import (
    ALSO,
    FORMATS,
    NAMES,
    UNREAD,
    WORKBOOKS,
    is_image,
    parse,
    starts_with_split,
    table_suffix,
)
from samestep.data.splits.named_tables import tables_by_name
from samestep.data.storage import filesystem
from samestep.data.storage.filesystem import subfolders
from samestep.data.storage.shared import Arrays, compute_once
from samestep.data.tables import Table
from samestep.data.tables.answers import Answers
from samestep.data.tables.columns import matching
from samestep.errors import UserError

LABEL_WORDS = {"label", "labels", "annotation", "annotations", "metadata", "solution"}


def label_tables(root: DataRoot, split: str) -> list[str]:
    """The files of the table that labels a split. Empty if its folders do."""
    chosen = root.chosen(split)
    folder = split_folder(root.path, split)
    if chosen is not None and not any(map(images_at, chosen)):
        return chosen
    if root.is_given(split):
        return []
    if split == "train":
        if folder and _may_hold_classes(root.path, folder):
            return _before_folders(root, split, folder, is_asked=_names_a_column(root))
        return _tables(root, split, folder)
    by_class = not label_tables(root, "train")
    has_own = has_own_table(root.path, split)
    if folder and (by_class or not has_own):
        shared = set(subfolders(folder)) & set(subfolders(split_folder(root.path, "train") or folder))
        if has_class_folders(folder, 1) or (by_class and shared):
            return _before_folders(root, split, folder, is_asked=not by_class)
    tables = _tables(root, split, folder, by_class)
    if split == "val" and (folder or has_own):
        return tables
    is_sure = has_own and not by_class  # Beside class folders, test.csv may hold anything.
    return tables if tables and (is_sure or _lists_images(root, tables)) else []


def _may_hold_classes(root: str, folder: str) -> bool:
    """Of the training folder. A root with a table such as train.csv holds none, nor does a wrapping beside a table."""
    is_plain = folder == find_folder(root, "train")
    if folder == root and (any(map(starts_with_split, filesystem.children(root) or {})) or _is_from_the_hub(root)):
        is_plain = False
    if has_class_folders(folder):
        return is_plain or not has_own_table(root, "train")
    names = [name for name in subfolders(folder) if is_plain and holds_images(filesystem.join(folder, name))]
    return len(names) > 1 and not any(splits_named(name) or is_part(name) for name in names)


def _names_a_column(root: DataRoot) -> bool:
    return root.data["label_column"] != "label" or root.data["image_column"] not in (None, "")


def _before_folders(root: DataRoot, split: str, folder: str, is_asked: bool) -> list[str]:
    """The table beside folders that may be classes, if it `is_asked` for or shows that they are none."""
    try:
        tables = _tables(root, split, folder)
    except UserError as error:
        if filesystem.is_fault(error) or (is_asked and _names_a_column(root)):
            raise
        return []
    if not tables or not _lists_images(root, tables, or_labels=True):
        return []
    question = repr((tables, is_asked, root.data["label_column"]))
    wins = filesystem.remembered(folder, question, lambda: _wins(root, split, folder, tables, is_asked))
    return tables if wins else []


def _wins(root: DataRoot, split: str, folder: str, tables: list[str], is_asked: bool) -> bool:
    if is_asked and isinstance(root.data["label_column"], Answers):
        return True
    names = set(subfolders(folder))
    rows = _readable_rows(root, tables)
    if not rows:  # Its reader will say what is wrong.
        return (is_asked and _names_a_column(root)) or (split == "train" and _are_no_classes(root, names))
    pairs = {(next((part for part in path.split("/")[:-1] if part in names), ""), label) for path, label in rows}
    placed = {(name, label) for name, label in pairs if name}
    agrees = all(label == name if name else label in names for name, label in pairs)
    if is_asked:  # If both say the same, it is the folders that are read.
        files = filesystem.walk(folder, loops=[])
        return not agrees or (bool(placed) and len(rows) < sum(is_image(file.name) for file in files))
    if all(map(is_wrapping, names)) and pairs != placed and not agrees:
        return True
    if len(dict(rows)) < len(rows):  # It has a row for each box, or the like.
        return False
    if len(dict(placed)) < len(placed):  # One folder has several labels.
        return True
    if split != "train" or len({label for _, label in placed}) == len(placed):
        return False
    if _are_no_classes(root, names):
        return True
    images, name = (posixpath.relpath(path, root.path) for path in (f"{folder}/*/*", tables[0]))
    raise UserError(
        f"{tables[0]} gives several folders in {folder} the same label, so the classes could be its labels or the "
        f"folders. Choose with data.train_files={name} or 'data.train_files={images}'"
    )


def _readable_rows(root: DataRoot, tables: list[str]) -> list[tuple[str, str]]:
    """Each row's path and label, up to the first fault."""
    table = Table(tables, root.data)
    if table.suffix in WORKBOOKS:
        table.headings(image_column_of(table, root.data["image_column"]))  # The user may have to choose a sheet.
    rows = []
    with filesystem.unless_unfit():
        for path, label in table.rows(image_column_of(table, root.data["image_column"]), root.data["label_column"]):
            rows.append((plain_path(path), label))
    return rows


def _are_no_classes(root: DataRoot, names: set[str]) -> bool:
    """Whether another split has only other folders than the training split's, as it has of patients."""
    others = (split_folder(root.path, other) for other in ("val", "test") if other not in turned_off(root.data))
    return any(other and has_class_folders(other) and names.isdisjoint(subfolders(other)) for other in others)


def has_own_table(root: str, split: str) -> bool:
    """Whether the root itself has a table under the split's name, or for the training split any table."""
    names = filesystem.file_names(root)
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


def _tables(root: DataRoot, split: str, folder: str | None, by_class: bool = False) -> list[str]:
    """The table that is named for the split or for labels. `by_class`: the training split has class folders."""
    named = _named_for_labels(root.path, split, folder, by_class)
    try:
        found = tables_by_name(root.path, split, root.taken(split))
    except UserError:
        if len(named) != 1:
            raise
        found = []
    found = [path for path in found if "submission" not in words(posixpath.basename(path))]
    if found and table_suffix(found[0]) in UNREAD and (folder or named):
        found = []  # an archive that has been unpacked
    is_settled = found and (parse(found[0]).split == split or (len(found) == 1 and _lists_images(root, found)))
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
        for name in filesystem.file_names(folder):
            if name.lower().endswith(FORMATS + ALSO) and words(name) & LABEL_WORDS:
                named = splits_named(name)
                if named == {split} or (is_ours and not named and table_suffix(name) in FORMATS + WORKBOOKS):
                    found.append(((table_suffix(name) in WORKBOOKS, not named), filesystem.join(folder, name)))
        if found:
            return [path for rank, path in found if rank == min(found)[0]]
        folder = posixpath.dirname(folder) if folder != root else None
    return []


def _lists_images(root: DataRoot, tables: list[str], or_labels: bool = False) -> bool:
    label_column = root.data["label_column"]
    try:
        table = Table(tables, root.data)
        column = image_column_of(table, root.data["image_column"])
        headings = table.headings(column)
        if is_annotations(table.path) or matching(column, headings):
            return True
        return or_labels and bool(matching(getattr(label_column, "columns", label_column), headings))
    except UserError:  # Its reader will say what is wrong with it.
        return table_suffix(tables[0]) in (".parquet", ".arrow", *WORKBOOKS)


class SharedTable:
    """The rows of a split that is turned off, as by data.test_files=[], are left out."""

    def __init__(self, root: DataRoot) -> None:
        self.root = root
        off = turned_off(root.data)
        wanted = [split for split in ("val", "test") if split in off or root.data.get(f"{split}_files") != []]
        folders = {split: folder for split in wanted if (folder := split_folder(root.path, split))}
        self.paths = label_tables(root, "train") if folders else []
        self.counts = self._count_rows(folders) if self.paths else {}  # by split
        self.folders = {split: folder for split, folder in folders.items() if self.counts.get(split)}
        self.apart: list[str] = []  # the splits whose rows are not trained on
        if self.counts.get("train"):
            name = parse(self.paths[0])
            # A table such as labels.csv is divided only beside plain val/ or test/ folders. Where they lie deeper, as
            # in images/val/, nothing shows that they are splits.
            is_for_all = name.family == "metadata" or (
                not name.split and all(find_folder(root.path, split) for split in self.folders)
            )
            self.apart = [split for split in self.folders if is_for_all or (split in off and not name.split)]

    def part(self, split: str) -> Part | None:
        """The rows of train, or of a split that is `apart`. None: all."""
        if not self.apart:
            return None
        if split == "train":
            return self._part([self.folders[other] for other in self.apart], is_within=False)
        return self._part([self.folders[split]], is_within=True)

    def _part(self, folders: list[str], is_within: bool) -> Part:
        starts: list[str] = []  # the ways in which the table may write the folders
        for folder in folders:
            relative = folder.removeprefix(f"{posixpath.dirname(self.paths[0])}/")
            starts += [f"{folder}/", f"{relative}/", f"{relative.removeprefix('images/')}/"]
        return Part(starts=tuple(starts), is_within=is_within, root=self.root.path)

    def _count_rows(self, folders: dict[str, str]) -> dict[str, int]:
        def compute() -> Arrays:
            parts = {split: self._part([folder], is_within=True) for split, folder in folders.items()}
            counts: Counter[str] = Counter()
            with filesystem.unless_unfit():  # The training split's reader will say what is wrong.
                table = Table(self.paths, self.root.data)
                column = image_column_of(table, self.root.data["image_column"])
                if not holds_bytes(table, column):
                    for _, (path,) in table.records(column):
                        counts[next((split for split, part in parts.items() if part.has(path)), "train")] += 1
            return {"counts": np.array([counts[split] for split in NAMES])}

        found = compute_once(f"splits in {self.paths} {folders}", compute)["counts"]
        return dict(zip(NAMES, found.tolist(), strict=True))
