"""A folder with one text in each .txt file, as IMDB's reviews are published. Its folders are the classes."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from samestep.data.account import Account, NoLabels
from samestep.data.digests import digest
from samestep.data.file_names import BOOKKEEPING, SPLIT_OF, table_suffix
from samestep.data.splits import DataRoot, find_folder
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
        folder = pairs.get(split) if pairs else folder
    if folder and any(_is_text(file.name) for file in filesystem.walk(folder)):
        return _unwrapped(folder) if folder != root else folder
    return None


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
    files = nested or texts
    unlabelled = [file for file in files if labelled and file.name.partition("/")[0].lower() in UNLABELLED]
    used = set(files) - set(unlabelled)
    files = [file for file in files if file in used]
    if not files:
        raise NoLabels(folder)
    others = sorted(set(everything) - used - set(unlabelled))
    left_out: Counter[str] = Counter()
    guesses: dict[str, list[str]] = defaultdict(list)

    def rows() -> Iterator[list[str]]:
        left_out.clear()
        guesses.clear()
        for file in unlabelled:
            left_out[f"unlabelled (in {file.name.partition('/')[0]}/)"] += 1
        for file in files:
            source = TextFile(filesystem.join(folder, file.name), encoding)
            text, guess = "".join(source.lines()).rstrip("\n"), source.guess()
            if not text.strip():
                raise UserError(f"{source.path} is empty. Fill or remove it.")
            if guess:
                guesses[source.encoding].append(f"{file.name} is read as {guess}")
            yield [text, file.name.partition("/")[0]] if labelled else [text]

    def notes() -> list[str]:
        found = [
            f"{first}{f', and so are {len(more):,} more files' if more else ''}. If that is wrong, set data.encoding."
            for first, *more in guesses.values()
        ]
        if labelled and all(file.name.count("/") > 1 for file in files):
            found.append(
                f"the labels are the folders directly in {folder}, and not those within them, such as "
                f"{posixpath.dirname(files[0].name)}. If that is wrong, point data.root further down."
            )
        if others:
            shown = ", ".join(file.name for file in others[:5]) + (", ..." if others[5:] else "")
            found.append(f"{len(others):,} other files in {posixpath.basename(folder)}/ are not used: {shown}")
        return found

    key = digest(folder, everything, labelled, encoding)  # Sizes and times stand for the content of so many files.
    account = lambda: Account([folder], left_out=dict(left_out))  # noqa: E731
    return Source(folder, key, rows, notes, account, names=None if labelled else [file.name for file in files])


def _is_text(name: str) -> bool:
    """The files of 20 Newsgroups are numbers without a suffix."""
    return (table_suffix(name) == ".txt" and not BOOKKEEPING.fullmatch(name)) or posixpath.basename(name).isdigit()
