"""Finding the tables of a split by the names of files and folders."""

import posixpath
from collections import defaultdict
from collections.abc import Collection

from samestep.data.file_names import (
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
from samestep.errors import UserError

LAST = WORKBOOKS + UNREAD
MOST_FOLDERS = 8  # that are searched for a data set. More than these are classes, or subsets to choose from.

Family = list[FileName]  # a file, or the numbered parts of one


def tables_by_name(root: str, split: str, taken: Collection[str] = ()) -> list[str]:
    """A lone table, or a root that is one, is the training split. Files that are `taken` are in other splits."""
    inside = filesystem.children(root)
    if inside is None:
        return [root] if split == "train" else []
    home = _home(root, inside, taken)
    candidates = _splits_in(home, filesystem.children(home) or {}, home == root).get(split, [])
    found = [left for paths in candidates if (left := [path for path in paths if path not in taken])]
    if len(found) > 1:
        shown = " and ".join(posixpath.relpath(paths[0], home) for paths in found[:5])
        raise UserError(f"in {home}, {shown} could each be the {split} split. Choose with data.{split}_files.")
    return found[0] if found else []


def _home(root: str, inside: dict[str, bool], taken: Collection[str]) -> str:
    """The root, or else its one folder that holds a data set, as the hub's `data` and `plain_text` do."""
    folders = [name for name in inside if inside[name]]
    if any(name.lower() in SPLIT_OF for name in folders):
        return root
    here = [paths[0] for found in _splits_in(root, inside).values() for paths in found]
    if any(parse(path).split for path in here):
        return root
    here = [path for path in here if table_suffix(path) not in WORKBOOKS]
    homes = []
    for name in ["data"] if "data" in folders else folders[:MOST_FOLDERS]:
        folder = filesystem.join(root, name)
        within = filesystem.children(folder) or {}
        if here:  # A table beside the hub's shards is a sample or a list of labels.
            is_home = any(file.split == "train" and file.total for file in map(parse, _files(within, EXPORTS)))
        else:
            named = any(parse(other).split for other in within) or len(folders) == 1 or name == "data"
            is_home = named and bool(_splits_in(folder, within, is_root=False))
        if is_home:
            homes.append(folder)
    if len(homes) > 1 and taken:
        homes = [home for home in homes if any(path.startswith(f"{home}/") for path in taken)][:1]
    if len(homes) > 1 and not here:
        shown = ", ".join(folders[:MOST_FOLDERS]) + (", ..." if len(folders) > MOST_FOLDERS else "")
        raise UserError(f"{root} holds several data sets: {shown}. Choose one, as in data.root={homes[0]}")
    return homes[0] if len(homes) == 1 else root


def _splits_in(folder: str, inside: dict[str, bool], is_root: bool = True) -> dict[str, list[list[str]]]:
    """For each split that a folder has, the paths of each candidate."""
    families = _families([parse(name) for name in _files(inside, FORMATS + ALSO + UNREAD)])
    split_folders = [name for name in inside if inside[name] and starts_with_split(name)]
    chosen = _by_name(families)
    if "train" not in chosen or not _is_surely_data(chosen["train"][0][0]):
        lone = _lone(families, is_root and not any(parse(name).split == "train" for name in split_folders))
        if not lone and not chosen.get("train") and not split_folders and sum(inside.values()) < 2:
            lone = [family for family in families if family[0].suffix in WORKBOOKS and not family[0].split]
        if lone:
            chosen = _by_name([family for family in families if family not in lone]) | {"train": lone}
    found = {
        split: [[filesystem.join(folder, file.name) for file in family] for family in candidates]
        for split, candidates in chosen.items()
    }
    for split in NAMES:
        if split not in chosen or chosen[split][0][0].suffix in LAST:
            paths = [filesystem.join(folder, name) for name in split_folders if parse(name).split == split]
            tables = [tables_in(path, filesystem.children(path) or {}) for path in paths]
            if any(tables):
                found[split] = [each for each in tables if each]
            elif paths and split in chosen and chosen[split][0][0].suffix in UNREAD:
                found.pop(split)  # train.zip has been unpacked into train/.
    return found


def tables_in(folder: str, inside: dict[str, bool]) -> list[str]:
    tables = [name for name in _files(inside, EXPORTS + COMPRESSED) if table_suffix(name) in EXPORTS]
    if not tables and not any(inside.values()) and not _files(inside, (".txt",)):
        tables = _files(inside, WORKBOOKS)
    return [filesystem.join(folder, name) for name in in_order(tables)]


def _files(inside: dict[str, bool], suffixes: tuple[str, ...]) -> list[str]:
    names = (name for name in inside if not inside[name] and name.lower().endswith(suffixes))
    return [name for name in names if not BOOKKEEPING.fullmatch(name)]


def _families(files: list[FileName]) -> list[Family]:
    groups = defaultdict(list)
    for file in sorted(files, key=lambda file: (file.number is not None, file.number, file.name)):
        groups[file.family, file.suffix, file.compression, file.total].append(file)
    families = []
    for group in groups.values():
        whole = [[file] for file in group if file.number is None]
        families += [group] if _are_parts(group) else whole or [[file] for file in group]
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
    """A name with further words counts if the training split's has the same, as with train_sft and test_sft."""
    found: dict[str, list[Family]] = {}
    for split in NAMES:
        candidates = []
        for family in families:
            file = family[0]
            if starts_with_split(file.name):
                fits = SPLIT_OF[file.name.lower().partition(".")[0]] == split
            else:
                trains = [other[0] for other in found.get("train", ())]
                is_alike = file.other_words in [(), *(train.other_words for train in trains)] and (
                    file.suffix not in LAST or file.suffix in [train.suffix for train in trains]
                )
                fits = file.split == split and (split == "train" or is_alike)
            if fits:
                candidates.append(family)
        if candidates:
            best = min(map(_rank, candidates))
            found[split] = [family for family in candidates if _rank(family) == best]
    return found


def _rank(family: Family) -> tuple[bool, ...]:
    """The lowest is the likeliest to be meant."""
    file = family[0]
    is_plain = starts_with_split(file.name)
    return file.suffix in LAST, not is_plain, bool(file.compression), file.suffix in ALSO, bool(file.other_words)
