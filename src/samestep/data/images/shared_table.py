"""A training table whose rows also name images in the other splits' folders, as the hub's metadata.csv may."""

import posixpath
from collections import Counter
from typing import NamedTuple

import numpy as np

from samestep.data.file_names import NAMES, parse
from samestep.data.images.folders import split_folder
from samestep.data.images.label_tables import label_tables
from samestep.data.images.table_rows import Part, holds_bytes, image_column_of
from samestep.data.settings import ImageSettings
from samestep.data.splits import find_folder, turned_off
from samestep.data.storage.filesystem import unless_unfit
from samestep.data.storage.shared import Arrays, compute_once
from samestep.data.tables import Table


class SharedTable(NamedTuple):
    root: str
    paths: list[str]
    folders: dict[str, str]  # of the other splits, if its rows name images there
    apart: list[str]  # the splits whose rows are not trained on
    counts: dict[str, int]  # of rows, by split

    def part(self, split: str) -> Part | None:
        if not self.apart or split not in ("train", *self.apart):
            return None
        folders = [self.folders[other] for other in self.apart if split in ("train", other)]
        return Part(
            tuple(start for folder in folders for start in _starts(folder, self.paths[0])), split != "train", self.root
        )


def shared_table(root: str, data: ImageSettings) -> SharedTable:
    """The rows of a split that is turned off, as by data.test_files=[], are left out."""
    wanted = [split for split in ("val", "test") if split in turned_off(data) or data.get(f"{split}_files") != []]
    others = {split: split_folder(root, split) for split in wanted}
    folders = {split: folder for split, folder in others.items() if folder}
    paths = label_tables(root, "train", data) if folders else []
    if not paths:
        return SharedTable(root, [], {}, [], {})

    def compute() -> Arrays:
        parts = {split: Part(_starts(folder, paths[0]), True, root) for split, folder in folders.items()}
        seen: Counter[str] = Counter()
        with unless_unfit():  # The training split's reader will say what is wrong.
            table = Table(paths, data)
            column = image_column_of(table, data.image_column)
            if not holds_bytes(table, column):
                for _, (path,) in table.records(column):
                    seen[next((split for split, part in parts.items() if part.has(path)), "train")] += 1
        return {"counts": np.array([seen[split] for split in NAMES])}

    found = compute_once(f"splits in {paths} {folders}", compute)["counts"].tolist()
    counts = dict(zip(NAMES, found, strict=True))
    folders = {split: folder for split, folder in folders.items() if counts[split]}
    name = parse(paths[0])
    # A table such as labels.csv is divided only beside plain val/ or test/ folders. Where they lie deeper, as in
    # images/val/, nothing shows that they are splits.
    is_for_all = name.family == "metadata" or (not name.split and all(find_folder(root, split) for split in folders))
    apart = [split for split in folders if is_for_all or (split in turned_off(data) and not name.split)]
    return SharedTable(root, paths, folders, apart if counts["train"] else [], counts)


def _starts(folder: str, table: str) -> tuple[str, ...]:
    """The ways in which the table may write the folder."""
    relative = folder.removeprefix(f"{posixpath.dirname(table)}/")
    return f"{folder}/", f"{relative}/", f"{relative.removeprefix('images/')}/"
