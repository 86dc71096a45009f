"""The `configs` in the README.md of a data set from the Hugging Face hub, which say what files make each split."""

import contextlib
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pydantic
import yaml
from fsspec.utils import glob_translate

from samestep.data.splits.file_names import (
    ALSO,
    BOOKKEEPING,
    COMPRESSED,
    CONLL,
    EXPORTS,
    NAMES,
    SPLIT_OF,
    is_image,
    parse,
    table_suffix,
)
from samestep.data.storage import filesystem
from samestep.errors import UserError, first_few

README = "README.md"
FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)(\n---|\Z)", re.DOTALL)
NO_DATA = re.compile(rf"{BOOKKEEPING.pattern}|config\.json", re.IGNORECASE)
ARCHIVES = (".tar", ".tgz", ".7z", ".rar", *COMPRESSED)  # They are read once they are unpacked or indexed.
WILDCARD = re.compile(r"[*?\[]")
# The options of `datasets` that a Table takes, and those that change nothing here.
OPTIONS = {"sep": "separator", "delimiter": "separator", "encoding": "encoding", "sheet_name": "sheet"}
KNOWN = (*OPTIONS, "quoting", "header", "names", "column_names", "description", "version", "features", "drop_labels")


class _SplitFiles(pydantic.BaseModel):
    split: str
    path: str | list[str]


class _Entry(pydantic.BaseModel, extra="allow", coerce_numbers_to_str=True):
    config_name: str = "default"
    default: bool = False
    data_dir: str | None = None
    data_files: str | list[str] | list[_SplitFiles] | None = None


class _Card(pydantic.BaseModel):
    configs: list[_Entry] | list[str] | None = None  # Older cards have only names.


class HubConfig:
    """One of the configs in the README of `root`."""

    def __init__(self, root: str, entry: _Entry) -> None:
        self.root = root
        self.readme = filesystem.join(root, README)
        self.name = entry.config_name
        self.is_default = entry.default or self.name == "default"
        self.options = entry.model_extra or {}
        self.has_files = entry.data_files is not None
        self.data_dir = entry.data_dir or ""
        self.splits: dict[str, list[str]] = {}  # the patterns within the root, under the README's names for the splits
        for item in _as_list(entry.data_files or []):
            listed = _SplitFiles(split="train", path=item) if isinstance(item, str) else item
            patterns = [posixpath.join(self.data_dir, path) for path in _as_list(listed.path)]
            self.splits.setdefault(listed.split, []).extend(patterns)

    def names(self, split: str) -> list[str]:
        """As with files, test_sft counts only beside train_sft. A lone split that has another name is trained on."""
        names = list(self.splits)
        if split == "train" and len(names) == 1 and not parse(names[0]).split:
            return names
        named = [name for name in names if parse(name).split == split]
        if split != "train":
            allowed = [(), *(parse(name).other_words for name in self.names("train"))]
            named = [name for name in named if parse(name).other_words in allowed]
        return [name for name in named if name.lower() in SPLIT_OF] or named

    def patterns(self, split: str) -> list[str]:
        return [pattern for name in self.names(split) for pattern in self.splits[name]]

    def found(self, split: str) -> list[str]:
        """Those of the split's files that are there."""
        return [path for pattern in self.patterns(split) for path in _listed_by(self.root, pattern)]

    def files(self, split: str) -> list[str]:
        """Refuses a split that is ambiguous or incomplete."""
        names = self.names(split)
        key = f"data.{split}_files"
        if len(names) > 1 or (split == "train" and not names):
            shown = ", ".join(f"{name} ({', '.join(paths[:3])})" for name, paths in self.splits.items())
            raise UserError(f"{self.readme} has no single {split} split. It has: {shown}. Choose the files with {key}.")
        for pattern in self.patterns(split):
            if not _listed_by(self.root, pattern):
                cause = "must lie within data.root" if _leaves(pattern) else "is not there, or is an archive"
                fix = key if split == "train" else f"{key}, or set '{key}=[]'"
                raise UserError(f"{self.readme} lists {pattern} for {split}, which {cause}. Name the files with {fix}.")
        return self.found(split)

    def folder(self) -> str:
        """Where the splits are found by their names, if the config has no data_files."""
        folder = posixpath.normpath(self.data_dir)
        if self.has_files or folder == ".":
            return self.root
        if _leaves(folder):
            raise UserError(f"{self.readme} has data_dir: {folder}, which must lie within data.root.")
        return filesystem.join(self.root, folder)

    def lists(self, path: str) -> bool:
        name = path.removeprefix(filesystem.join(self.root, ""))
        return any(_regex(pattern).match(name) for pattern in self._all_patterns())

    def is_present(self) -> bool:
        """People often fetch one config of many, or keep the README of files that they have converted."""
        if not self.splits and not self.data_dir:
            return True
        return any(_leaves(pattern) or _listed_by(self.root, pattern) for pattern in self._all_patterns())

    def _all_patterns(self) -> list[str]:
        return [pattern for each in self.splits.values() for pattern in each] or [f"{self.data_dir or '.'}/**"]


def find_config(root: str, name: object, train_files: Sequence[str] | None) -> HubConfig | None:
    """The one of that name, or else the one with the user's training files, the default, or the only one."""
    try:
        configs = _configs(root)
    except UserError as error:
        if train_files is None or name is not None or filesystem.is_fault(error):
            raise
        return None
    if name is not None:
        named = [config for config in configs if config.name == str(name)]
        if not named:
            raise UserError(f"data.config_name={name} is no config of {root}. Its {README} has: {_shown(configs)}.")
        return named[0]
    candidates = [config for config in configs if train_files and config.lists(train_files[0])] or configs
    present = [config for config in candidates if config.is_default and config.is_present()]
    present = present or [config for config in candidates if config.is_present()]
    if len(present) > 1 and train_files is None:
        raise UserError(
            f"{present[0].readme} has several configs, and no single default: {_shown(present)}. "
            f"Choose one, as in data.config_name={present[0].name}"
        )
    return present[0] if len(present) == 1 else None


def _listed_by(root: str, pattern: str) -> list[str]:
    """In the order of `datasets`. Of files of several kinds, tables and images come before plain text and the rest."""
    if _leaves(pattern):
        return []
    pattern = posixpath.normpath(pattern)
    start = posixpath.dirname(WILDCARD.split(pattern)[0])
    folder = filesystem.join(root, start)
    rest = pattern.removeprefix(f"{start}/")

    def find() -> list[str]:
        names = []
        with contextlib.suppress(filesystem.Unreadable):
            names = filesystem.file_names(folder)
            if ("/" in rest or "**" in rest) and filesystem.children(folder):
                names = [file.name for file in filesystem.walk(folder, loops=[])]
        regex = _regex(pattern)
        names = sorted(name for name in names if regex.match(posixpath.join(start, name)))
        if WILDCARD.search(rest):
            names = [name for name in names if not NO_DATA.fullmatch(posixpath.basename(name))]
        names = [name for name in names if is_image(name) or table_suffix(name) not in ARCHIVES]
        data = [name for name in names if is_image(name) or table_suffix(name) in EXPORTS]
        data = data or [name for name in names if table_suffix(name) in ALSO + CONLL] or names
        return [filesystem.join(folder, name) for name in data]

    return filesystem.remembered(root, f"matches {pattern}", find)


def with_options(path: str, data: Mapping[str, Any]) -> Mapping[str, Any]:
    """`data`, with what the README says of how this table is written. A key that the user gave comes first."""
    root = str(data.get("root"))
    configs = []
    if path.startswith(filesystem.join(root, "")):
        with filesystem.unless_unfit():
            configs = [config for config in _configs(root) if config.lists(path)]
    if not configs:
        return data
    given = min(configs, key=lambda config: config.name != str(data.get("config_name"))).options
    options = {OPTIONS[name]: given[name] for name in given if name in OPTIONS and isinstance(given[name], str)}
    if len(options.get("separator", "")) > 1 and options["separator"] != "\\t":
        del options["separator"]  # pandas takes it for a regular expression.
    if given.get("quoting") == 3:  # csv.QUOTE_NONE
        options["quoted"] = False
    options = {key: value for key, value in options.items() if data.get(key) is None}
    names = given.get("names") or given.get("column_names")
    if isinstance(names, list) and data.get("header") is not False:
        options |= {"names": [*map(str, names)], "header": given.get("header") == 0}
    elif given.get("header", 0) is None:
        options["header"] = False
    return {**data, **options} if options else data


def describe_config(root: str, config: HubConfig | None, free: Sequence[str]) -> Iterator[str]:
    """`free` are the splits for which the user has named no files."""
    if "train" in free and not config and _configs(root):
        yield f"warning: {README} lists only archives or missing files, so the splits are found by their names."
    if not config or not free:
        return
    if _configs(root)[1:]:
        yield f"note     data.config_name is {config.name}. {README} has: {_shown(_configs(root))}"
    ours = {name: split for split in NAMES for name in config.names(split)}
    for name, patterns in config.splits.items():
        if name not in ours:
            yield f"note     the split {name} in {README} is not used, unless a key such as data.val_files names it"
        elif ours[name] in free and not any(_listed_by(root, pattern) for pattern in patterns):
            yield f"warning: {README} lists {', '.join(patterns)} for {name}, which is not there."
    unknown = [name for name in config.options if name not in KNOWN]
    if unknown:
        yield f"warning: these options in {README} are not applied: {', '.join(unknown)}"


def _configs(root: str) -> list[HubConfig]:
    if README not in (filesystem.children(root) or {}):
        return []
    path = filesystem.join(root, README)

    def read() -> list[_Entry]:
        front = FRONT_MATTER.match(filesystem.read(path).decode("utf-8-sig", errors="replace"))
        if not front or not re.search(r"^[\"']?configs\b", front[1], re.MULTILINE):
            return []
        try:
            card = _Card.model_validate(yaml.safe_load(f"\n{front[1]}"))  # Its errors then have the README's lines.
        except (yaml.YAMLError, ValueError) as error:
            cause = " ".join(str(error).partition("[type=")[0].split())
            raise UserError(f"cannot read the configs in {path}: {cause} Fix them, or set data.train_files.") from None
        return [entry for entry in card.configs or [] if isinstance(entry, _Entry)]

    return [HubConfig(root, entry) for entry in filesystem.remembered(path, "configs", read)]


def _regex(pattern: str) -> re.Pattern[str]:
    """fsspec takes ** only as a whole part of a path, and older cards have data/**.csv or data/train-**."""
    pattern = re.sub(r"(^|/)\*\*(?=[^/])", r"\1**/*", posixpath.normpath(pattern))
    return re.compile(glob_translate(re.sub(r"(?<=[^/])\*\*+", "*", pattern)))


def _leaves(pattern: str) -> bool:
    return filesystem.is_url(pattern) or "::" in pattern or posixpath.normpath(pattern).split("/")[0] in ("", "..")


def _shown(configs: Sequence[HubConfig]) -> str:
    return first_few([config.name for config in configs], 30) or "none"


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
