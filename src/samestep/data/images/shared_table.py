"""A training table whose rows also name images in the other splits' folders, as the hub's metadata.csv may."""

import posixpath
from collections import Counter

import numpy as np

from samestep.data.file_names import NAMES, parse
from samestep.data.images.folders import split_folder
from samestep.data.images.label_tables import label_tables
from samestep.data.images.table_rows import Part, holds_bytes, image_column_of
from samestep.data.splits import DataRoot, find_folder, turned_off
from samestep.data.storage import filesystem
from samestep.data.storage.shared import Arrays, compute_once
from samestep.data.tables import Table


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
