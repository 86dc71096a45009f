"""The `configs` in the README.md of a data set from the Hugging Face hub, which say what files make each split."""

import contextlib
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pydantic
import yaml
from fsspec.utils import glob_translate

from samestep.data.file_names import (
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
from samestep.errors import UserError

README = "README.md"
FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)(\n---|\Z)", re.DOTALL)
NO_DATA = re.compile(rf"{BOOKKEEPING.pattern}|config\.json", re.IGNORECASE)
ARCHIVES = (".tar", ".tgz", ".7z", ".rar", *COMPRESSED)  # They are read once they are unpacked or indexed.
WILDCARD = re.compile(r"[*?\[]")
# The options of `datasets` that a Table takes, and those that change nothing here.
OPTIONS = {"sep": "separator", "delimiter": "separator", "encoding": "encoding", "sheet_name": "sheet"}
KNOWN = (*OPTIONS, "quoting", "header", "names", "column_names", "description", "version", "features", "drop_labels")


class SplitFiles(pydantic.BaseModel):
    split: str
    path: str | list[str]


class HubConfig(pydantic.BaseModel, extra="allow", coerce_numbers_to_str=True):
    config_name: str = "default"
    default: bool = False
    data_dir: str | None = None
    data_files: str | list[str] | list[SplitFiles] | None = None

    def splits(self) -> dict[str, list[str]]:
        """The patterns within the root, under the README's own names for the splits."""
        found: dict[str, list[str]] = {}
        for entry in _as_list(self.data_files or []):
            split, paths = ("train", entry) if isinstance(entry, str) else (entry.split, entry.path)
            found.setdefault(split, []).extend(posixpath.join(self.data_dir or "", path) for path in _as_list(paths))
        return found

    def names(self, split: str) -> list[str]:
        """As with files, test_sft counts only beside train_sft. A lone split that has another name is trained on."""
        names = [*self.splits()]
        if split == "train" and len(names) == 1 and not parse(names[0]).split:
            return names
        named = [name for name in names if parse(name).split == split]
        if split != "train":
            allowed = [(), *(parse(name).other_words for name in self.names("train"))]
            named = [name for name in named if parse(name).other_words in allowed]
        return [name for name in named if name.lower() in SPLIT_OF] or named

    def patterns(self, split: str) -> list[str]:
        return [pattern for name in self.names(split) for pattern in self.splits()[name]]

    def lists(self, root: str, path: str) -> bool:
        return any(_regex(pattern).match(path.removeprefix(filesystem.join(root, ""))) for pattern in self._all())

    def is_present(self, root: str) -> bool:
        """People often fetch one config of many, or keep the README of files that they have converted."""
        if not self.data_files and not self.data_dir:
            return True
        return any(_leaves(pattern) or matches(root, pattern) for pattern in self._all())

    def _all(self) -> list[str]:
        return [pattern for each in self.splits().values() for pattern in each] or [f"{self.data_dir or '.'}/**"]


class _Card(pydantic.BaseModel):
    configs: list[HubConfig] | list[str] | None = None  # Older cards have only names.


def find_config(root: str, name: object, train_files: Sequence[str] | None) -> HubConfig | None:
    """The one of that name, or else the one with the user's training files, the default, or the only one."""
    try:
        configs = _configs(root)
    except UserError as error:
        if train_files is None or name is not None or filesystem.is_fault(error):
            raise
        return None
    if name is not None:
        named = [config for config in configs if config.config_name == str(name)]
        if not named:
            raise UserError(f"data.config_name={name} is no config of {root}. Its {README} has: {_shown(configs)}.")
        return named[0]
    candidates = [config for config in configs if train_files and config.lists(root, train_files[0])] or configs
    defaults = [config for config in candidates if config.default or config.config_name == "default"]
    present = [config for config in defaults if config.is_present(root)]
    present = present or [config for config in candidates if config.is_present(root)]
    if len(present) > 1 and train_files is None:
        raise UserError(
            f"{filesystem.join(root, README)} has several configs, and no single default: {_shown(present)}. "
            f"Choose one, as in data.config_name={present[0].config_name}"
        )
    return present[0] if len(present) == 1 else None


def split_files(root: str, config: HubConfig, split: str) -> list[str]:
    names, readme, fix = config.names(split), filesystem.join(root, README), f"data.{split}_files"
    if len(names) > 1 or (split == "train" and not names):
        shown = ", ".join(f"{name} ({', '.join(paths[:3])})" for name, paths in config.splits().items())
        raise UserError(f"{readme} has no single {split} split. It has: {shown}. Choose the files with {fix}.")
    files = []
    for pattern in config.patterns(split):
        found = matches(root, pattern)
        if not found:
            cause = "must lie within data.root" if _leaves(pattern) else "is not there, or is an archive"
            none = "" if split == "train" else f", or set '{fix}=[]'"
            raise UserError(f"{readme} lists {pattern} for {split}, which {cause}. Name the files with {fix}{none}.")
        files += found
    return files


def config_folder(root: str, config: HubConfig | None) -> str:
    """Where the splits are found by their names, if the config has no data_files."""
    folder = posixpath.normpath(config.data_dir or ".") if config and config.data_files is None else "."
    if _leaves(folder):
        raise UserError(f"{filesystem.join(root, README)} has data_dir: {folder}, which must lie within data.root.")
    return root if folder == "." else filesystem.join(root, folder)


def matches(root: str, pattern: str) -> list[str]:
    """In the order of `datasets`. Of files of several kinds, tables and images come before plain text and the rest."""
    if _leaves(pattern):
        return []
    pattern = posixpath.normpath(pattern)
    start = posixpath.dirname(WILDCARD.split(pattern)[0])
    folder, rest, regex = filesystem.join(root, start), pattern.removeprefix(f"{start}/"), _regex(pattern)

    def find() -> list[str]:
        names = []
        with contextlib.suppress(filesystem.Unreadable):
            inside = filesystem.children(folder) or {}
            names = [name for name in inside if not inside[name]]
            if inside and ("/" in rest or "**" in rest):
                names = [file.name for file in filesystem.walk(folder, loops=[])]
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
    root, configs = str(data.get("root")), []
    if path.startswith(filesystem.join(root, "")):
        with filesystem.unless_unfit():
            configs = [config for config in _configs(root) if config.lists(root, path)]
    configs.sort(key=lambda config: config.config_name != str(data.get("config_name")))
    given = (configs[0].model_extra or {}) if configs else {}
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
        yield f"note     data.config_name is {config.config_name}. {README} has: {_shown(_configs(root))}"
    ours = {name: split for split in NAMES for name in config.names(split)}
    for name, patterns in config.splits().items():
        if name not in ours:
            yield f"note     the split {name} in {README} is not used, unless a key such as data.val_files names it"
        elif ours[name] in free and not any(matches(root, pattern) for pattern in patterns):
            yield f"warning: {README} lists {', '.join(patterns)} for {name}, which is not there."
    unknown = [name for name in config.model_extra or {} if name not in KNOWN]
    if unknown:
        yield f"warning: these options in {README} are not applied: {', '.join(unknown)}"


def _configs(root: str) -> list[HubConfig]:
    path = filesystem.join(root, README)

    def read() -> list[HubConfig]:
        front = FRONT_MATTER.match(filesystem.read(path).decode("utf-8-sig", errors="replace"))
        if not front or not re.search(r"^[\"']?configs\b", front[1], re.MULTILINE):
            return []
        try:
            card = _Card.model_validate(yaml.safe_load(f"\n{front[1]}"))  # Its errors then have the README's lines.
        except (yaml.YAMLError, ValueError) as error:
            cause = " ".join(str(error).partition("[type=")[0].split())
            raise UserError(f"cannot read the configs in {path}: {cause} Mend them, or set data.train_files.") from None
        return [config for config in card.configs or [] if isinstance(config, HubConfig)]

    return filesystem.remembered(path, "configs", read) if README in (filesystem.children(root) or {}) else []


def _regex(pattern: str) -> re.Pattern[str]:
    """fsspec takes ** only as a whole part of a path, and older cards have data/**.csv or data/train-**."""
    pattern = re.sub(r"(^|/)\*\*(?=[^/])", r"\1**/*", posixpath.normpath(pattern))
    return re.compile(glob_translate(re.sub(r"(?<=[^/])\*\*+", "*", pattern)))


def _leaves(pattern: str) -> bool:
    return filesystem.is_url(pattern) or "::" in pattern or posixpath.normpath(pattern).split("/")[0] in ("", "..")


def _shown(configs: Sequence[HubConfig]) -> str:
    return ", ".join(config.config_name for config in configs[:30]) + (", ..." if configs[30:] else "") or "none"


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
