"""Finding a split under `data.root`."""

import posixpath

from samestep.data.storage import filesystem
from samestep.errors import UserError

FORMATS = (".csv", ".tsv", ".jsonl", ".parquet")
ALSO = (".txt", ".tab", ".json", ".ndjson")  # read when named, but never taken for a lone table
NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation", "dev"), "test": ("test", "testing")}
SPLIT_OF = {name: split for split, names in NAMES.items() for name in names}
UNREAD = (".xlsx", ".xls", ".ods", ".numbers", ".gz", ".zip")  # A split in one of these must not go unnoticed.


def _only(root: str, found: list[str], split: str) -> str | None:
    if len(found) > 1:
        raise UserError(f"in {root}, {' and '.join(found[:5])} could each be the {split} split. Keep or name one.")
    return filesystem.join(root, found[0]) if found else None


def find_folder(root: str, split: str) -> str | None:
    """The split's folder. A root with no split folders is the training split itself."""
    inside = filesystem.children(root)
    if inside is None:
        return None
    splits = {name: SPLIT_OF[name.lower()] for name in inside if inside[name] and name.lower() in SPLIT_OF}
    if not splits:
        return root if split == "train" else None
    return _only(root, [name for name in splits if splits[name] == split], split)


def find_table(root: str, split: str) -> str | None:
    """The split's table. A lone table, or a root that is one, is the training split."""
    inside = filesystem.children(root)
    if inside is None:
        return root if split == "train" else None
    files = {name: posixpath.splitext(name.lower()) for name in inside if not inside[name]}
    if not any(stem in SPLIT_OF and suffix in FORMATS + ALSO for stem, suffix in files.values()):
        lone = [name for name, (_, suffix) in files.items() if suffix in FORMATS]
        if lone:
            return _only(root, lone, split) if split == "train" else None
    for kinds in (FORMATS, ALSO, UNREAD):
        named = [name for name, (stem, suffix) in files.items() if suffix in kinds]
        found = [name for name in named if SPLIT_OF.get(name.lower().partition(".")[0]) == split]
        if found:
            return _only(root, found, split)
    return None
