"""A folder with one text in each .txt file, as IMDB's reviews are published. Its folders are the classes."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from samestep.data.account import Account, NoLabels
from samestep.data.digests import digest
from samestep.data.splits import DataRoot, find_folder
from samestep.data.splits.file_names import BOOKKEEPING, SPLIT_OF, table_suffix
from samestep.data.storage import filesystem
from samestep.data.tables.text_file import TextFile
from samestep.data.text.tokens import Source
from samestep.errors import UserError

SPLIT_WORD = re.compile("|".join(sorted(SPLIT_OF, key=len, reverse=True)))
UNLABELLED = ("unsup", "unsupervised", "unlabeled", "unlabelled")  # folders that lie beside the classes, and are none


def text_folder(root: str, split: str, data: Mapping[str, Any]) -> str | None:
    """The split's folder, if it holds texts. Beside a training table, a folder such as dev/ is no split."""
    data_root = DataRoot(root, data)
    if data_root.chosen(split) is not None:
        return data_root.listed_texts(split)
    if split != "train" and data_root.tables("train"):
        return None
    root = _unwrapped(data_root.folder)
    folder = find_folder(root, split)
    if find_folder(root, "train") == root:
        pairs = _pairs(root)
        if pairs:
            folder = pairs.get(split)
    if not (folder and any(_is_text(file.name) for file in filesystem.walk(folder))):
        return None
    return root if folder == root else _unwrapped(folder)


def _unwrapped(folder: str) -> str:
    """An archive often unpacks into one folder, as aclImdb/ or train/train/. One that has no folders is a class."""
    inside = filesystem.children(folder) or {}
    folders = [name for name in inside if inside[name]]
    if len(folders) == 1 and folders[0].lower() not in SPLIT_OF.keys() - {posixpath.basename(folder).lower()}:
        inner = filesystem.join(folder, folders[0])
        if sum((filesystem.children(inner) or {}).values()) > 1:
            return _unwrapped(inner)
    return folder


def _pairs(root: str) -> dict[str, str]:
    """Folders such as C50train and C50test are splits if they differ only in that word, and hold folders."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for name, is_folder in (filesystem.children(root) or {}).items():
        word = SPLIT_WORD.search(name.lower())
        if is_folder and word and any((filesystem.children(filesystem.join(root, name)) or {}).values()):
            found[SPLIT_WORD.sub("", name.lower(), 1)][SPLIT_OF[word[0]]] = filesystem.join(root, name)
    return next((splits for splits in found.values() if "train" in splits and len(splits) > 1), {})


def folder_source(folder: str, labelled: bool = False, encoding: str | None = None) -> Source:
    """Each row is a file's text and, if it is `labelled`, the first folder on its path.

    Where there are folders, the files that lie beside them are lists and notes, and are left out.
    """
    everything = sorted(filesystem.walk(folder))
    texts = [file for file in everything if _is_text(file.name)]
    nested = [file for file in texts if "/" in file.name]
    if not texts:
        raise UserError(f"{folder} holds no table and no .txt file.")
    if labelled and not nested:
        raise NoLabels(folder, f"{folder} has no labels. Put each text in {folder}/<class>/, or in a table.")
    candidates = nested or texts
    left_out = Counter[str]()
    names = []
    for file in candidates:
        label = file.name.partition("/")[0]
        if labelled and label.lower() in UNLABELLED:
            left_out[f"unlabelled (in {label}/)"] += 1
        else:
            names.append(file.name)
    if not names:
        raise NoLabels(folder)
    others = sorted(file.name for file in set(everything) - set(candidates))
    guesses: dict[str, list[str]] = defaultdict(list)  # a line for each file that is not UTF-8, by its encoding

    def rows() -> Iterator[list[str]]:
        guesses.clear()
        for name in names:
            file = TextFile(filesystem.join(folder, name), encoding)
            text = "".join(file.lines()).rstrip("\n")
            if not text.strip():
                raise UserError(f"{file.path} is empty. Fill or remove it.")
            if guess := file.guess():
                guesses[file.encoding].append(f"{name} is read as {guess}")
            yield [text, name.partition("/")[0]] if labelled else [text]

    def notes() -> Iterator[str]:
        for first, *more in guesses.values():
            if more:
                first += f", and so are {len(more):,} more files"
            yield f"{first}. If that is wrong, set data.encoding."
        if labelled and all(name.count("/") > 1 for name in names):
            yield (
                f"the labels are the folders directly in {folder}, and not those within them, such as "
                f"{posixpath.dirname(names[0])}. If that is wrong, point data.root further down."
            )
        if others:
            shown = ", ".join(others[:5]) + (", ..." if others[5:] else "")
            yield f"{len(others):,} other files in {posixpath.basename(folder)}/ are not used: {shown}"

    return Source(
        name=folder,
        key=digest(folder, everything, labelled, encoding),  # Sizes and times stand for the content of so many files.
        rows=rows,
        notes=lambda: list(notes()),
        account=lambda: Account([folder], left_out=dict(left_out)),
        names=None if labelled else names,
    )


def _is_text(name: str) -> bool:
    """The files of 20 Newsgroups are numbers without a suffix."""
    return (table_suffix(name) == ".txt" and not BOOKKEEPING.fullmatch(name)) or posixpath.basename(name).isdigit()
