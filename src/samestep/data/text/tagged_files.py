"""Finding the files of a split of tagged sentences. They are tables, or CoNLL files under the names that those have."""

import contextlib
import re

from samestep.data.file_names import BOOKKEEPING, CONLL, SPLIT_OF, in_order, parse
from samestep.data.named_tables import tables_by_name
from samestep.data.settings import TextSettings
from samestep.data.splits import DataRoot, find_folder
from samestep.data.storage import filesystem
from samestep.data.tables.table import NAMES_FILE
from samestep.data.text.conll import Conll
from samestep.errors import UserError

SPLITS = SPLIT_OF | {"devel": "val", "testa": "val", "testb": "test"}  # CoNLL-2003 has eng.testa and eng.testb.
MAYBE_CONLL = (".txt", ".tsv", ".annotated", ".dev", ".valid", ".test", "")


def find_tagged_files(data: TextSettings, split: str) -> list[str]:
    data_root = DataRoot(str(data.root), data)
    chosen = data_root.chosen(split)
    if chosen is not None:
        return chosen
    if filesystem.children(data_root.path) is None:
        return data_root.tables(split)
    taken = data_root.taken(split)
    root = data_root.folder
    suffixes = {parse(path).suffix for path in _named(files_in(root), "train")}
    files = [path for path in files_in(root) if path not in taken]
    sure, likely = ([path for path in files if parse(path).suffix in kinds] for kinds in (CONLL, MAYBE_CONLL))
    found = _named(sure, split)
    if not found and split == "train" and not _named(likely, split):
        found = [path for path in sure if not _split_of(path)]
    if not found:
        tables = tables_by_name(root, split, taken)
        folder = find_folder(root, split)
        if not tables and folder and folder != root:
            return files_in(folder, CONLL + MAYBE_CONLL)
        if tables:
            return tables
        alike = [path for path in _named(files, split) if parse(path).suffix in suffixes]
        found = _named(likely, split) or [path for path in alike if _is_conll(path, data)]
    if not found and split == "train":
        found = [path for path in likely if not _split_of(path) and parse(path).suffix]
    numbers = {parse(path).number for path in found} - {None}
    are_parts = len(numbers) == len(found) and len({parse(path).family for path in found}) == 1
    if found[1:] and not are_parts:
        shown = " and ".join(path.rpartition("/")[2] for path in found[:5])
        raise UserError(f"in {root}, {shown} could each be the {split} split. Choose with data.{split}_files.")
    return found


def files_in(folder: str, suffixes: tuple[str, ...] = ()) -> list[str]:
    inside = filesystem.children(folder) or {}
    names = [name for name in inside if not inside[name] and name != NAMES_FILE and not BOOKKEEPING.fullmatch(name)]
    return [filesystem.join(folder, name) for name in in_order(names) if not suffixes or parse(name).suffix in suffixes]


def _is_conll(path: str, data: TextSettings) -> bool:
    with contextlib.suppress(UserError):  # It is no text.
        return any(row[1:] and row[-1].startswith(("B-", "I-")) for row in Conll(path, data).opening)
    return False


def _named(paths: list[str], split: str) -> list[str]:
    return [path for path in paths if _split_of(path) == split]


def _split_of(path: str) -> str | None:
    """Of a name such as wnut17train.conll or emerging.dev.conll."""
    found = {SPLITS[word] for word in re.findall("[a-z]+", path.rpartition("/")[2].lower()) if word in SPLITS}
    return found.pop() if len(found) == 1 else None
