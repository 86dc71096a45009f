"""Which files make a split: those that a key names, or the hub's README, or else those that have its name."""

import fnmatch
import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from samestep.data.settings import named_sets
from samestep.data.splits.file_names import (
    ALSO,
    EXPORTS,
    FORMATS,
    NAMES,
    SPLIT_OF,
    WORKBOOKS,
    in_order,
    is_image,
    table_suffix,
)
from samestep.data.splits.hub_configs import WILDCARD, HubConfig, find_config
from samestep.data.splits.named_tables import Folder, tables_by_name
from samestep.data.storage import filesystem
from samestep.errors import UserError

TABLES = EXPORTS + WORKBOOKS  # A .txt file is taken for a table only if it has a split's name.
WHOLE_FOLDER = re.compile(r"([^*?\[]*/)?(\*\*?/)*\*\*?(\.txt)?")  # as in train/*/*.txt


class DataRoot:
    """A data set's folder or file, with the keys of `data` that say which of its files make each split."""

    def __init__(self, path: str, data: Mapping[str, Any]) -> None:
        self.path = path
        self.data = data

    @cached_property
    def config(self) -> HubConfig | None:
        return find_config(self.path, self.data.get("config_name"), self.given("train"))

    @property
    def folder(self) -> str:
        """Where splits are found by their names: the root, or the data_dir that the hub's README gives."""
        return self.config.folder() if self.config else self.path

    def is_given(self, split: str) -> bool:
        return self.data.get(f"{split}_files") is not None

    def given(self, split: str) -> list[str] | None:
        """The files that a key such as data.val_files names."""
        key = f"{split}_files"
        patterns = self.data.get(key)
        if patterns is None:
            return None
        return self._matched(patterns, f"data.{key}")

    def files_of_set(self, name: str) -> list[str]:
        """Those of one of data.val_sets."""
        return self._matched(named_sets(self.data)[name], f"data.val_sets.{name}")

    def _matched(self, given: str | list[str], key: str) -> list[str]:
        patterns = [given] if isinstance(given, str) else given
        folder = posixpath.dirname(self.path) if _is_file(self.path) else self.path
        return filesystem.remembered(self.path, repr(patterns), lambda: _expanded(folder, patterns, key))

    def taken(self, split: str) -> list[str]:
        """The files that keys give to the other splits, or to further validation sets."""
        own = self.given(split) or ()
        return self._of_other_splits(split) + [path for path in self._of_sets() if path not in own]

    def _of_other_splits(self, split: str) -> list[str]:
        return [path for other in NAMES if other != split for path in self.given(other) or ()]

    def _of_sets(self) -> list[str]:
        """One that is plainly a split, such as test.csv, stays that too. A missing one is reported when it is read."""
        files = []
        for name in named_sets(self.data):
            with filesystem.unless_unfit():
                files += self.files_of_set(name)
        return [path for path in files if posixpath.basename(path).partition(".")[0].lower() not in SPLIT_OF]

    def chosen(self, split: str) -> list[str] | None:
        """The files that a key names, or else the hub's README. None if neither has a say."""
        files = self.given(split)
        taken = self.taken(split)
        if files is not None:
            named = [*files, *self._of_other_splits(split)]
            _check_once(named, "data.train_files, data.val_files and data.test_files name")
            if not self.is_given("train") and _is_file(self.path):
                _check_once([*files, self.path], f"data.root and data.{split}_files name")
            return files
        if not self.config or not self.config.has_files:
            return None
        return [path for path in self._chosen_by(self.config, split) if path not in taken]

    def tables(self, split: str) -> list[str]:
        """The files of the split's table, in order: those that are chosen, or else those that have its name."""
        chosen = self.chosen(split)
        if chosen is None:
            return tables_by_name(self.folder, split, self.taken(split))
        if self.listed_texts(split):
            return []
        return chosen

    def listed_texts(self, split: str) -> str | None:
        """The folder, if a key names one without a table, or the hub's README lists one with a text in each file."""
        given = self.given(split)
        if given and len(given) == 1 and not _is_file(given[0]):
            return given[0]
        if self.is_given(split) or not self.config:
            return None
        patterns = self.config.patterns(split)
        if len(patterns) != 1 or not (whole := WHOLE_FOLDER.fullmatch(patterns[0])):
            return None
        files = self.config.found(split)
        if not files or any(table_suffix(path) not in (".txt", "") for path in files) or self._as_named(split, files):
            return None
        return filesystem.join(self.path, whole[1] or "").rstrip("/")

    def _chosen_by(self, config: HubConfig, split: str) -> list[str]:
        if split != "train" and not config.found(split) and self._as_named("train", config.found("train")):
            return []  # Only the training split was fetched.
        files = config.files(split)
        free = [other for other in NAMES if other != split and not self.is_given(other)]
        others = {path for other in free if len(config.names(other)) == 1 for path in config.found(other)}
        if any(map(is_image, files)):  # One metadata.csv may label every split.
            others = set(filter(is_image, others))
        _check_once([*files, *others.intersection(files)], f"the configs in {config.readme} name")
        return self._as_named(split, files) or files

    def _as_named(self, split: str, files: list[str]) -> list[str]:
        """The files in the order of their numbers, if their names alone make them the split."""
        with filesystem.unless_unfit():
            named = tables_by_name(self.path, split)
            if set(named) == set(files):
                return named
        return []


@filesystem.remembering()
def find_tables(root: str, split: str, data: Mapping[str, Any] | None = None) -> list[str]:
    return DataRoot(root, data or {}).tables(split)


def find_table(root: str, split: str) -> str | None:
    """The split's table, if it is one file. `Table.find` also reads a split of several."""
    found = find_tables(root, split)
    if len(found) > 1:
        raise UserError(f"the {split} split in {root} is {len(found)} files. Read it with Table.find(data, split).")
    return found[0] if found else None


def find_folder(root: str, split: str) -> str | None:
    """The split's folder. A root with no split folders is the training split itself."""
    inside = filesystem.children(root)
    if inside is None:
        return None
    names = [name for name in inside if inside[name] and name.lower() in SPLIT_OF]
    if not names and split == "train":
        return root
    found = [name for name in names if SPLIT_OF[name.lower()] == split]
    if len(found) > 1:
        raise UserError(f"in {root}, {' and '.join(found)} could each be the {split} split. Keep one.")
    return filesystem.join(root, found[0]) if found else None


def turned_off(data: Mapping[str, Any]) -> list[str]:
    """The splits whose rows one table for all splits must not give to training, as after data.test_files=[]."""
    if data.get("train_on_all_rows"):
        return []
    return [split for split in ("val", "test") if data.get(f"{split}_files") in ([], ())]


@filesystem.remembering()
def input_tables(path: str) -> list[str]:
    """The tables that `path` stands for: itself, those that it matches as a pattern, or those in it."""
    try:
        is_file = _is_file(path)
    except filesystem.Unreadable:
        folder, pattern = posixpath.split(path)
        if not WILDCARD.search(pattern):
            raise
        return _expanded(folder, [pattern], "input")
    if not is_file:
        return Folder(path).tables()
    return [path] if table_suffix(path) in FORMATS + ALSO else []


def _is_file(path: str) -> bool:
    return filesystem.children(path) is None


def _check_once(paths: list[str], who: str) -> None:
    for path, count in Counter(paths).most_common(1):
        if count > 1:
            raise UserError(f"{who} {path} twice. Give each file to one split, once, with keys such as data.val_files.")


def _expanded(root: str, patterns: list[str], key: str) -> list[str]:
    """What the patterns of a key match. A folder of tables stands for those."""
    paths = []
    for pattern in patterns:
        if filesystem.is_url(pattern) or pattern.startswith("/"):
            found = _matches(*posixpath.split(filesystem.normal(pattern)))
        else:
            found = [root]
            for part in pattern.rstrip("/").split("/"):
                found = [path for folder in found for path in _matches(folder, part)]
        if not found:
            raise UserError(f"{key}={pattern} matches nothing in {root}. Check the name.")
        for path in found:
            tables = [] if is_image(path) else input_tables(path)
            paths += tables or [path]
    return paths


def _matches(folder: str, pattern: str) -> list[str]:
    if pattern == ".":
        return [folder]
    if pattern == "..":
        return [posixpath.dirname(folder.rstrip("/"))]
    names = filesystem.children(folder) or {}
    if pattern in names:
        return [filesystem.join(folder, pattern)]
    found = [name for name in names if fnmatch.fnmatchcase(name, pattern)]
    return [filesystem.join(folder, name) for name in in_order(found)]
