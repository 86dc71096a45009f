"""Which files make a split: those that a key names, or the hub's README, or else those that have its name."""

import fnmatch
import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from samestep.data import hub_configs
from samestep.data.file_names import (
    ALSO,
    EXPORTS,
    WORKBOOKS,
    in_order,
    is_image,
    table_suffix,
)
from samestep.data.file_names import FORMATS as FORMATS
from samestep.data.file_names import NAMES as NAMES
from samestep.data.file_names import SPLIT_OF as SPLIT_OF
from samestep.data.named_tables import tables_by_name as tables_by_name
from samestep.data.named_tables import tables_in
from samestep.data.storage import filesystem
from samestep.errors import UserError

TABLES = EXPORTS + WORKBOOKS  # A .txt file is taken for a table only if it has a split's name.
WHOLE_FOLDER = re.compile(r"([^*?\[]*/)?(\*\*?/)*\*\*?(\.txt)?")  # as in train/*/*.txt


def find_folder(root: str, split: str) -> str | None:
    """The split's folder. A root with no split folders is the training split itself."""
    inside = filesystem.children(root)
    if inside is None:
        return None
    splits = {name: SPLIT_OF[name.lower()] for name in inside if inside[name] and name.lower() in SPLIT_OF}
    if not splits:
        return root if split == "train" else None
    found = [name for name in splits if splits[name] == split]
    if len(found) > 1:
        raise UserError(f"in {root}, {' and '.join(found)} could each be the {split} split. Keep one.")
    return filesystem.join(root, found[0]) if found else None


@filesystem.remembering()
def find_tables(root: str, split: str, data: Mapping[str, Any] | None = None) -> list[str]:
    """The files of a split, in order: those that are chosen, or else those that have its name."""
    chosen = chosen_files(root, split, data or {})
    if chosen is None:
        return tables_by_name(data_folder(root, data or {}), split, chosen_for_others(root, split, data or {}))
    return [] if listed_texts(root, split, data or {}) else chosen


def chosen_files(root: str, split: str, data: Mapping[str, Any]) -> list[str] | None:
    """Those that a key such as data.val_files names, or else the hub's README. None if neither has a say."""
    files, taken = _given(root, split, data), chosen_for_others(root, split, data)
    if files is not None:
        _check_once([*files, *taken], "data.train_files, data.val_files and data.test_files name")
        if split != "train" and data.get("train_files") is None and filesystem.children(root) is None:
            _check_once([*files, root], f"data.root and data.{split}_files name")
        return files
    config = hub_config(root, data)
    if not config or config.data_files is None:
        return None
    free = [other for other in NAMES if data.get(f"{other}_files") is None and len(config.names(other)) == 1]
    listed = {other: _listed(root, config.patterns(other)) for other in dict.fromkeys([split, "train", *free])}
    if split != "train" and not listed[split] and _as_named(root, "train", listed["train"]):
        return []  # Only the training split was fetched.
    files = hub_configs.split_files(root, config, split)
    others = [path for other in free if other != split for path in listed[other]]
    if any(map(is_image, files)):  # One metadata.csv may label every split.
        others = [path for path in others if is_image(path)]
    _check_once([*files, *{*others} & {*files}], f"the configs in {filesystem.join(root, hub_configs.README)} name")
    return [path for path in _as_named(root, split, files) or files if path not in taken]


def chosen_for_others(root: str, split: str, data: Mapping[str, Any]) -> list[str]:
    """The files that keys such as data.val_files give to the other splits."""
    return [path for other in NAMES if other != split for path in _given(root, other, data) or ()]


def hub_config(root: str, data: Mapping[str, Any]) -> hub_configs.HubConfig | None:
    return hub_configs.find_config(root, data.get("config_name"), _given(root, "train", data))


def data_folder(root: str, data: Mapping[str, Any]) -> str:
    """The root, or the data_dir that the hub's README gives."""
    return hub_configs.config_folder(root, hub_config(root, data))


def listed_texts(root: str, split: str, data: Mapping[str, Any]) -> str | None:
    """The folder, if the hub's README lists a whole one with a text in each file."""
    config = hub_config(root, data) if data.get(f"{split}_files") is None else None
    patterns = config.patterns(split) if config else []
    whole = WHOLE_FOLDER.fullmatch(patterns[0]) if len(patterns) == 1 else None
    files = _listed(root, patterns) if whole else []
    if not whole or not files or any(table_suffix(path) not in (".txt", "") for path in files):
        return None
    return None if _as_named(root, split, files) else filesystem.join(root, whole[1] or "").rstrip("/")


def _listed(root: str, patterns: list[str]) -> list[str]:
    return [path for pattern in patterns for path in hub_configs.matches(root, pattern)]


def _as_named(root: str, split: str, files: list[str]) -> list[str]:
    """The files in the order of their numbers, if their names alone make them the split."""
    with filesystem.unless_unfit():
        named = tables_by_name(root, split)
        return named if {*named} == {*files} else []
    return []


def _given(root: str, split: str, data: Mapping[str, Any]) -> list[str] | None:
    patterns = data.get(f"{split}_files")
    if patterns is None:
        return None
    folder = posixpath.dirname(root) if filesystem.children(root) is None else root
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return filesystem.remembered(root, repr(patterns), lambda: _chosen(folder, patterns, f"data.{split}_files"))


def _check_once(paths: list[str], who: str) -> None:
    for path, count in Counter(paths).most_common(1):
        if count > 1:
            raise UserError(f"{who} {path} twice. Give each file to one split, once, with keys such as data.val_files.")


def turned_off(data: Mapping[str, Any]) -> list[str]:
    """The splits whose rows one table for all splits must not give to training, as after data.test_files=[]."""
    if data.get("train_on_all_rows"):
        return []
    return [split for split in ("val", "test") if data.get(f"{split}_files") in ([], ())]


def find_table(root: str, split: str) -> str | None:
    """The split's table, if it is one file. `Table.find` also reads a split of several."""
    found = find_tables(root, split)
    if len(found) > 1:
        raise UserError(f"the {split} split in {root} is {len(found)} files. Read it with Table.find(data, split).")
    return found[0] if found else None


def input_tables(path: str) -> list[str]:
    """The tables that `path` stands for: itself, those that it matches as a pattern, or those in it."""
    try:
        inside = filesystem.children(path)
    except filesystem.Unreadable:
        folder, pattern = posixpath.split(path)
        if not re.search(r"[*?\[]", pattern):
            raise
        return _chosen(folder, [pattern], "input")
    if inside is None:
        return [path] if table_suffix(path) in FORMATS + ALSO else []
    return tables_in(path, inside)


def _chosen(root: str, patterns: list[str], key: str) -> list[str]:
    paths = []
    for pattern in patterns:
        if filesystem.is_url(pattern) or pattern.startswith("/"):
            found = _matches(*posixpath.split(filesystem.normal(pattern)))
        else:
            found = [root]
            for part in pattern.rstrip("/").split("/"):
                found = [path for folder in found for path in _matches(folder, part)]
        files = []
        for path in found:
            files += [path] if is_image(path) else input_tables(path) or [path]
        if not files:
            raise UserError(f"{key}={pattern} matches nothing in {root}. Check the name.")
        paths += files
    return paths


def _matches(folder: str, pattern: str) -> list[str]:
    if pattern in (".", ".."):
        return [folder if pattern == "." else posixpath.dirname(folder.rstrip("/"))]
    names = filesystem.children(folder) or {}
    found = [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]
    return [filesystem.join(folder, name) for name in in_order(found)]
