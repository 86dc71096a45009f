"""Finding the tables of a split by the names of files and folders."""

import posixpath
from collections import defaultdict
from collections.abc import Collection

from samestep.data.splits.file_names import (
    ALSO,
    BOOKKEEPING,
    COMPRESSED,
    EXPORTS,
    FORMATS,
    NAMES,
    SPLIT_OF,
    UNREAD,
    WORKBOOKS,
    FileName,
    in_order,
    parse,
    starts_with_split,
    table_suffix,
)
from samestep.data.storage import filesystem
from samestep.errors import UserError, first_few

LAST = WORKBOOKS + UNREAD
MOST_FOLDERS = 8  # that are searched for a data set. More than these are classes, or subsets to choose from.

Family = list[FileName]  # a file, or the numbered parts of one


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.entries = filesystem.children(path) or {}
        self.subfolders = [name for name, is_folder in self.entries.items() if is_folder]

    def __truediv__(self, name: str) -> "Folder":
        return Folder(filesystem.join(self.path, name))

    def files(self, suffixes: tuple[str, ...]) -> list[str]:
        names = (name for name, is_folder in self.entries.items() if not is_folder and name.lower().endswith(suffixes))
        return [name for name in names if not BOOKKEEPING.fullmatch(name)]

    def tables(self) -> list[str]:
        """The parts of the one table that it holds."""
        names = [name for name in self.files(EXPORTS + COMPRESSED) if table_suffix(name) in EXPORTS]
        if not names and not self.subfolders and not self.files((".txt",)):
            names = self.files(WORKBOOKS)
        return [filesystem.join(self.path, name) for name in in_order(names)]


def tables_by_name(root: str, split: str, taken: Collection[str] = ()) -> list[str]:
    """A lone table, or a root that is one, is the training split. Files that are `taken` are in other splits."""
    if filesystem.children(root) is None:
        return [root] if split == "train" else []
    home = _home(Folder(root), taken)
    candidates = _candidates(home, is_root=home.path == root).get(split, [])
    found = [left for paths in candidates if (left := [path for path in paths if path not in taken])]
    if len(found) > 1:
        shown = " and ".join(posixpath.relpath(paths[0], home.path) for paths in found[:5])
        raise UserError(f"in {home.path}, {shown} could each be the {split} split. Choose with data.{split}_files.")
    return found[0] if found else []


def _home(root: Folder, taken: Collection[str]) -> Folder:
    """The root, or else its one folder that holds a data set, as the hub's `data` and `plain_text` do."""
    names = root.subfolders
    if any(name.lower() in SPLIT_OF for name in names):
        return root
    here = [paths[0] for found in _candidates(root, is_root=True).values() for paths in found]
    if any(parse(path).split for path in here):
        return root
    searched = ["data"] if "data" in names else names[:MOST_FOLDERS]
    folders = [root / name for name in searched]
    has_table = any(table_suffix(path) not in WORKBOOKS for path in here)
    if has_table:  # Beside the hub's shards, it is a sample or a list of labels.
        homes = [folder for folder in folders if _has_training_shards(folder)]
    else:
        likely = [folder for folder in folders if len(folders) == 1 or _names_a_split(folder)]
        homes = [folder for folder in likely if _candidates(folder, is_root=False)]
    if len(homes) > 1 and taken:
        homes = [home for home in homes if any(path.startswith(f"{home.path}/") for path in taken)][:1]
    if len(homes) > 1 and not has_table:
        shown = first_few(names, MOST_FOLDERS)
        raise UserError(f"{root.path} holds several data sets: {shown}. Choose one, as in data.root={homes[0].path}")
    return homes[0] if len(homes) == 1 else root


def _has_training_shards(folder: Folder) -> bool:
    return any(file.split == "train" and file.total for file in map(parse, folder.files(EXPORTS)))


def _names_a_split(folder: Folder) -> bool:
    return any(parse(name).split for name in folder.entries)


def _candidates(folder: Folder, is_root: bool) -> dict[str, list[list[str]]]:
    """For each split that a folder has, the paths of each table that could be it."""
    families = _families([parse(name) for name in folder.files(FORMATS + ALSO + UNREAD)])
    split_folders = [name for name in folder.subfolders if starts_with_split(name)]
    chosen = _by_name(families)
    if "train" not in chosen or not _is_surely_data(chosen["train"][0][0]):
        lone = _lone(families, is_root and not any(parse(name).split == "train" for name in split_folders))
        if not lone and "train" not in chosen and not split_folders and len(folder.subfolders) < 2:
            lone = [family for family in families if family[0].suffix in WORKBOOKS and not family[0].split]
        if lone:
            chosen = _by_name([family for family in families if family not in lone]) | {"train": lone}
    found = {
        split: [[filesystem.join(folder.path, file.name) for file in family] for family in candidates]
        for split, candidates in chosen.items()
    }
    for split in NAMES:
        suffix = chosen[split][0][0].suffix if split in chosen else None
        if suffix is None or suffix in LAST:
            tables = [(folder / name).tables() for name in split_folders if parse(name).split == split]
            if any(tables):
                found[split] = [each for each in tables if each]
            elif tables and suffix in UNREAD:
                del found[split]  # train.zip has been unpacked into train/.
    return found


def _families(files: list[FileName]) -> list[Family]:
    groups = defaultdict(list)
    for file in sorted(files, key=lambda file: (file.number is not None, file.number, file.name)):
        groups[file.family, file.suffix, file.compression, file.total].append(file)
    families = []
    for group in groups.values():
        if _are_parts(group):
            families.append(group)
        else:
            unnumbered = [file for file in group if file.number is None]
            families += [[file] for file in unnumbered or group]
    return families


def _are_parts(files: list[FileName]) -> bool:
    """train_2.csv continues train.csv. But train_1000.csv is a sample of it, and `train 2.csv` is macOS's copy."""
    numbers = [file.number for file in files if file.number is not None]
    if not numbers or len(set(numbers)) < len(numbers) or files[0].family.endswith("fold"):
        return False
    if files[0].total:  # One may be missing, which the console says.
        return True
    if len(files) > len(numbers) and (len(files) > len(numbers) + 1 or numbers[0] > 2 or " " in files[1].name):
        return False
    return numbers[-1] - numbers[0] == len(numbers) - 1


def _lone(families: list[Family], by_any_name: bool) -> list[Family]:
    """Tables that do not name their splits. One is the training split, and of several the user must choose."""
    files = [family[0] for family in families if family[0].number is None and not family[0].compression]
    if any(file.family in SPLIT_OF and file.suffix not in (*LAST, ".arrow") for file in files):
        return []
    tables = [family for family in families if family[0].suffix in EXPORTS]
    plain = [family for family in tables if family[0].suffix in FORMATS and not family[0].compression]
    if len(plain) == 1 and (by_any_name or not plain[0][0].split):
        return plain
    unnamed = [family for family in plain or tables if "submission" not in family[0].family]
    return [] if any(family[0].split for family in unnamed) else unnamed


def _is_surely_data(file: FileName) -> bool:
    """Beside reviews.csv, train_notes.json and train_data.txt may be anything."""
    if starts_with_split(file.name):
        return file.suffix not in LAST
    return file.suffix in FORMATS or (file.suffix in EXPORTS and not file.other_words)


def _by_name(families: list[Family]) -> dict[str, list[Family]]:
    """For each split, the likeliest of the families that have its name."""
    found: dict[str, list[Family]] = {}
    for split in NAMES:
        trains = [family[0] for family in found.get("train", ())]
        candidates = [family for family in families if _is_named_for(split, family[0], trains)]
        if candidates:
            best = min(map(_rank, candidates))
            found[split] = [family for family in candidates if _rank(family) == best]
    return found


def _is_named_for(split: str, file: FileName, trains: list[FileName]) -> bool:
    """A name with further words counts if the training split's has the same, as with train_sft and test_sft."""
    if starts_with_split(file.name):
        return SPLIT_OF[file.name.lower().partition(".")[0]] == split
    if file.split != split:
        return False
    has_like_words = file.other_words in [(), *(train.other_words for train in trains)]
    has_like_format = file.suffix not in LAST or file.suffix in [train.suffix for train in trains]
    return split == "train" or (has_like_words and has_like_format)


def _rank(family: Family) -> tuple[bool, ...]:
    """The lowest is the likeliest to be meant."""
    file = family[0]
    is_plain = starts_with_split(file.name)
    return file.suffix in LAST, not is_plain, bool(file.compression), file.suffix in ALSO, bool(file.other_words)
