"""The only tables that the first release took for splits. Whatever it could train on must still train."""

import posixpath

from samestep.data.file_names import FORMATS, SPLIT_OF
from samestep.data.storage import filesystem

NAMED = (".txt", ".tab", ".json", ".ndjson")  # These counted only under a split's name.


def plain_table(root: str, split: str) -> str | None:
    """One uncompressed file in `root` that begins with the split's name, or else the only table there."""
    inside = filesystem.children(root)
    if inside is None:
        return root if split == "train" else None
    files = {name: posixpath.splitext(name.lower()) for name in inside if not inside[name]}
    tables = [name for name, (_, suffix) in files.items() if suffix in FORMATS]
    if tables and not any(stem in SPLIT_OF and suffix in FORMATS + NAMED for stem, suffix in files.values()):
        found = tables if split == "train" else []
    else:
        others = [name for name, (_, suffix) in files.items() if suffix in NAMED]
        found, rest = ([name for name in names if _split_of(name) == split] for names in (tables, others))
        found = found or rest
    return filesystem.join(root, found[0]) if len(found) == 1 else None


def _split_of(name: str) -> str | None:
    return SPLIT_OF.get(name.lower().partition(".")[0])
