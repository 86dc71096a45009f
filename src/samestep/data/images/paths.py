"""From a path or an id in a table to the image file that it means."""

import contextlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

from samestep.data.images.folders import IMAGE_WORDS, is_wrapping, splits_named, words
from samestep.data.images.tables import below
from samestep.data.splits.file_names import is_image, parse
from samestep.data.storage import filesystem
from samestep.errors import UserError

DEPTH = 2  # as in train/train/ and images/train/


class Finder:
    """The first of a table's files to be found settles the folder in which all its paths start.

    Numbered parts, such as images_part_1 and images_part_2, count as one folder.
    Every folder and name here is relative to `top`, which holds the table at some depth.
    """

    def __init__(self, top: str, table: str, split: str | None) -> None:
        self.top = top
        self.table = table
        self.home, name = posixpath.split(table.removeprefix(top).lstrip("/"))
        self.usual = [self.home, *(posixpath.join(self.home, part) for part in (posixpath.splitext(name)[0], "images"))]
        # The table's name counts before its use, as with data.val_files=test.csv.
        self.splits = [each for each in (parse(name).split or parse(self.home).split, split) if each]
        self.start: str | None = None
        self._way: Callable[[str], filesystem.File | None] | None = None  # if no start has the files
        self._has_missed = False
        self._by_stem: dict[str, dict[str, list[str]]] = {}

    def find(self, listed: str) -> filesystem.File | None:
        if self._way:
            return self._way(listed)
        found = self._find(listed)
        if self.start is not None:
            return found
        for way in (self._through_top, self._in_a_subfolder):
            if found := way(listed):
                self.start = ""
                self._way = way
                break
        return found

    def _through_top(self, listed: str) -> filesystem.File | None:
        """The paths lead through `top` itself, from a folder above it or on another machine."""
        return self._file("", below(self.top, listed) or listed)

    def _in_a_subfolder(self, listed: str) -> filesystem.File | None:
        """The table has only the names of images that lie in a folder for each class or patient."""
        if "/" in listed:
            return None
        found = self._settle(self._subfolders.get(_image_stem(listed), []), listed)
        if found:
            self.start = ""
        return found

    @cached_property
    def _subfolders(self) -> dict[str, list[str]]:
        """Those of every start, by the stems of their files."""
        found = defaultdict(list)
        for start in dict.fromkeys([*self.usual, *self._other_starts]):
            with contextlib.suppress(filesystem.Unreadable):
                for name in filesystem.subfolders(filesystem.join(self.top, start)):
                    folder = posixpath.join(start, name)
                    if not splits_named(name):
                        for stem in _files_by_stem(filesystem.join(self.top, folder)):
                            found[stem].append(folder)
        return found

    def _find(self, listed: str) -> filesystem.File | None:
        if self.start is not None:
            return self._settle(self._parts, listed)
        for start in self.usual:
            found = self._file(start, listed)
            if found:
                self.start = start
                return self._own_instead(found, listed) or found
        found = self._settle(self._other_starts, listed)
        self._has_missed |= not found
        return found

    def _settle(self, starts: list[str], listed: str) -> filesystem.File | None:
        """The file from the one start that has it, which becomes the table's start."""
        hits: dict[str, filesystem.File] = {}
        for start in starts:
            hit = self._file(start, listed)
            if hit and not any(_is_same_but_for_case(hit, other) for other in hits.values()):
                hits[start] = hit
        if len(hits) > 1:
            first, second, *_ = hits
            raise UserError(
                f"{self.table} lists {listed}, which both {first}/ and {second}/ in {self.top} hold. "
                "Move one of the folders away, or put the folder into the table's paths."
            )
        self.start = next(iter(hits), self.start)
        return next(iter(hits.values()), None)

    def _own_instead(self, found: filesystem.File, listed: str) -> filesystem.File | None:
        """test_images/1.jpg comes before images/1.jpg, unless it is a copy. test_masks/1.jpg does not."""
        if not self.splits or self.splits[0] in splits_named(posixpath.dirname(found.name)):
            return None
        starts = []
        for start in self._other_starts:
            if self.splits[0] in splits_named(start) and all(map(is_wrapping, start.split("/"))):
                own = self._file(start, listed)
                if own and self._content(own) != self._content(found):
                    starts.append(start)
        return self._settle(starts, listed)

    def file(self, listed: str, skip_bad: bool) -> filesystem.File:
        """With `skip_bad`, one that is not there is listed all the same, and is skipped and counted when it is read."""
        if found := self.find(listed):
            return found
        if self._way:
            name = below(self.top, listed) or listed
        else:
            name = filesystem.join(self.home if self.start is None else self.start, listed)
        if skip_bad:
            return filesystem.File(name, 0, "")
        if self.start is None:
            raise UserError(
                f"{self.table} lists {listed}, but no such image is in {self._searched()}. "
                "Check data.image_column. If its paths begin with the data set's own folder, data.root must have that "
                "name. Or else fix or remove the row, or set data.skip_bad_images=true."
            )
        raise UserError(
            f"{self.table} lists {listed}, but there is no {filesystem.join(self.top, name)}. "
            "Fix or remove the row, or set data.skip_bad_images=true."
        )

    def check_any_found(self) -> None:
        if self._has_missed and self.start is None:
            raise UserError(f"none of the files that {self.table} lists is in {self._searched()}.")

    def _searched(self) -> str:
        starts = dict.fromkeys([*self.usual, *self._other_starts])
        return ", ".join(f"{start}/" if start else self.top for start in starts)

    @cached_property
    def _other_starts(self) -> list[str]:
        starts = [""]
        splits: list[str | None] = [*self.splits]
        if "val" in splits:
            splits.append("train")  # People divide train.csv in two, and leave the images alone.
        for split in splits or [None]:
            starts += [*self._folders_of(split, self.home), *self._folders_of(split, "")]
            if any(split in splits_named(start) for start in starts):
                break
        return [start for start in dict.fromkeys(starts) if start not in self.usual]

    @cached_property
    def _parts(self) -> list[str]:
        """The start, once it is settled, and those whose names differ from it only in their numbers."""
        starts = [str(self.start)] if self.start in self.usual else self._other_starts
        return [start for start in starts if _unnumbered(start) == _unnumbered(str(self.start))]

    def _folders_of(self, split: str | None, parent: str, depth: int = DEPTH) -> list[str]:
        """Never another split's folder, because the same ids often stand for other images there."""
        if not depth:
            return []
        found = []
        with contextlib.suppress(filesystem.Unreadable):
            for name in filesystem.subfolders(filesystem.join(self.top, parent)):
                named = splits_named(name)
                if named == {split} or (not named and words(name) & IMAGE_WORDS):
                    folder = posixpath.join(parent, name)
                    found += [folder, *self._folders_of(split, folder, depth - 1)]
        return found

    def _file(self, start: str, listed: str) -> filesystem.File | None:
        name = filesystem.join(start, listed)
        has_query = filesystem.is_url(name) and "?" in name  # A signature opens one file, and not its folder.
        if not is_image(name) and not has_query:
            name = self._with_extension(name)
        try:
            return filesystem.stat(filesystem.join(self.top, name))._replace(name=name)
        except filesystem.Unreadable:
            return None

    def _content(self, file: filesystem.File) -> bytes:
        """A file of no size is not opened, because it may be a pipe that never ends."""
        with contextlib.suppress(filesystem.Unreadable):
            if file.size:
                return filesystem.read(filesystem.join(self.top, file.name))
        return b""

    def _with_extension(self, name: str) -> str:
        folder, stem = posixpath.split(name)
        if folder not in self._by_stem:
            self._by_stem[folder] = _files_by_stem(filesystem.join(self.top, folder))
        files = self._by_stem[folder].get(stem, [stem])
        if stem in files:
            return name
        if len(files) > 1:
            raise UserError(
                f"{self.table} lists {stem}, which could be {' or '.join(files)} in "
                f"{filesystem.join(self.top, folder)}. Remove all but one, or write the extensions into the table."
            )
        return posixpath.join(folder, files[0])


def _is_same_but_for_case(file: filesystem.File, other: filesystem.File) -> bool:
    """Kaggle's HAM10000 has each of its folders twice, once in lower case."""
    return file.name.lower() == other.name.lower() and file.size == other.size


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "0", name.lower())


def _image_stem(name: str) -> str:
    """An image's name without the extension, and any other file's whole name."""
    return posixpath.splitext(name)[0] if is_image(name) else name


def _files_by_stem(folder: str) -> dict[str, list[str]]:
    found = defaultdict(list)
    with contextlib.suppress(filesystem.Unreadable):
        for name in filesystem.file_names(folder):
            found[_image_stem(name)].append(name)
    return found
