"""The files that lie in a folder of images and are not read."""

import contextlib
import heapq
import posixpath
from collections.abc import Collection, Iterator, Sequence

from samestep.data.file_names import BOOKKEEPING, is_image
from samestep.data.storage import filesystem
from samestep.errors import first_few

EXAMPLES = 3


def is_clutter(path: str) -> bool:
    name = posixpath.basename(path).lower()
    return name in ("thumbs.db", "desktop.ini") or bool(BOOKKEEPING.fullmatch(name))


def some_files(names: Collection[str], folder: str) -> str:
    """The start of a sentence, such as "2 files in train (a.txt, b.txt) are"."""
    shown = first_few(heapq.nsmallest(EXAMPLES + 1, names), EXAMPLES)
    if len(names) == 1:
        return f"1 file in {folder} ({shown}) is"
    return f"{len(names):,} files in {folder} ({shown}) are"


class Usage:
    """The files that a table names, and the folders that they are in. Names are relative to `top`."""

    def __init__(self, top: str, is_root: bool) -> None:
        """Unless `top` is the data's root, anything may lie there, and only its own images are looked at."""
        self.top = top
        self.is_root = is_root
        self._names: set[str] = set()
        self._folders: set[str] = set()

    def add(self, name: str, start: str | None) -> None:
        """`start` is the folder at which the table's paths start."""
        name = name.removeprefix(filesystem.join(self.top, ""))
        if start is None or filesystem.is_url(name):
            return
        name = posixpath.normpath(name)
        if not name.startswith(("/", "../")):
            self._names.add(name)
            if start and name.startswith(f"{start}/"):
                self._folders.add(start)
            else:
                self._folders.add(name.partition("/")[0] if "/" in name else "")

    def folders(self) -> list[str]:
        return [filesystem.join(self.top, folder) if folder else self.top for folder in sorted(self._folders)]

    def unused(self, tables: Sequence[str]) -> list[str]:
        read = {path.removeprefix(filesystem.join(self.top, "")) for path in tables}
        found = (name for folder in self._folders for name in self._files(folder))
        return sorted({name for name in found if name not in self._names and name not in read and not is_clutter(name)})

    def _files(self, folder: str) -> Iterator[str]:
        with contextlib.suppress(filesystem.Unreadable):
            if folder or self.is_root:
                files = filesystem.walk(filesystem.join(self.top, folder), loops=[])
                yield from (posixpath.join(folder, file.name) for file in files)
            else:
                yield from filter(is_image, filesystem.children(self.top) or {})
