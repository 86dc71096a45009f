"""What a folder of images is: a split, a class, or a wrapping such as `images/` or the second of `train/train/`."""

import contextlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection

from samestep.data.splits import find_folder
from samestep.data.splits.file_names import FORMATS, SPLIT_OF, is_image, table_suffix
from samestep.data.storage import filesystem
from samestep.data.storage.filesystem import subfolders

IMAGE_WORDS = {"image", "images", "img", "imgs", "photos", "pictures", "jpg", "jpeg", "png", "data"}
FILLER_WORDS = {"set", "dataset", "files", "unknown", "unlabeled", "unlabelled"}


def words(name: str) -> set[str]:
    """Of train_labels, train-labels2 and trainLabels alike."""
    return {word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


def splits_named(name: str) -> set[str]:
    return {SPLIT_OF[word] for word in words(name) if word in SPLIT_OF}


def is_part(name: str) -> bool:
    """Whether the folder is one of several that the images are spread over, such as HAM10000_images_part_1."""
    return bool(words(name) & IMAGE_WORDS and re.search(r"(?<![a-z])(part|batch|chunk)[-_ ]?\d+$", name.lower()))


def is_wrapping(name: str) -> bool:
    """Whether the name says only that there are images inside, or which split they are."""
    is_plain = name.isascii() and bool(words(name)) and words(name) <= {*IMAGE_WORDS, *FILLER_WORDS, *SPLIT_OF}
    return is_plain or is_part(name)


def holds_images(folder: str) -> bool:
    with contextlib.suppress(filesystem.Unreadable):
        return any(is_image(file.name) for file in filesystem.walk(folder, loops=[]))
    return False


def images_at(path: str) -> list[str]:
    """The image itself, or those in the folder."""
    if is_image(path):
        return [filesystem.normal(path)]
    if filesystem.children(path) is None:
        return []
    names = (file.name for file in filesystem.walk(path) if is_image(file.name))
    return [filesystem.normal(filesystem.join(path, name)) for name in names]


def has_class_folders(folder: str, least: int = 2) -> bool:
    """Whether at least so many of its folders hold images, and not all of those are named like wrappings."""
    names = subfolders(folder)
    if all(map(is_wrapping, names)):
        return False
    filled = []
    for name in names:
        if holds_images(filesystem.join(folder, name)):
            filled.append(name)
            if len(filled) >= least and not all(map(is_wrapping, filled)):
                return True
    return False


def split_folder(root: str, split: str) -> str | None:
    """The folder in which a split's images, or their class folders, begin."""
    home = _home(root)
    train = _named(home, "train")
    if train:
        train = _unwrapped(train, classes=[])
    if split == "train":
        return train
    folder = _named(home, split)
    if not folder:
        return None
    if train:
        classes = subfolders(train)
        if has_class_folders(train):
            return _unwrapped(folder, classes)
        if len(classes) > 1 and set(subfolders(folder)) & set(classes):
            return folder  # Beside train/img001 and train/img002, val/img002 is a class.
    return _unwrapped(folder, classes=None)


def _home(root: str) -> str:
    """The root, or else the folder in it that has the splits' folders, as the hub's `data` has."""
    names = subfolders(root)
    if _named(root, "train") == root and (len(names) == 1 or ("data" in names and not has_class_folders(root))):
        inner = filesystem.join(root, names[0] if len(names) == 1 else "data")
        if _named(inner, "train") != inner and not any(map(is_image, filesystem.children(root) or {})):
            return inner
    return root


def _named(root: str, split: str) -> str | None:
    """Folders such as seg_train and seg_test are splits if they come as a pair. Alone, each could be a class."""
    if find_folder(root, "train") == root:
        names = subfolders(root)
        alike = defaultdict(list)
        for name in filter(splits_named, names):
            alike[frozenset(words(name) - {*SPLIT_OF})].append(name)
        for group in alike.values():
            found = {named: name for name in group for named in splits_named(name)}
            if len(found) == len(group) > 1 and "train" in found and _could_be_a_split(root, found["train"], names):
                return filesystem.join(root, found[split]) if split in found else None
    return find_folder(root, split)


def _could_be_a_split(root: str, train: str, names: list[str]) -> bool:
    """It needs class folders or a table. With bus_tickets beside it, train_tickets needs a table of its own."""
    inside = filesystem.children(filesystem.join(root, train)) or {}
    if is_wrapping(train) or any(is_folder or table_suffix(name) in FORMATS for name, is_folder in inside.items()):
        return True
    tables = [name for name in filesystem.children(root) or {} if table_suffix(name) in FORMATS]
    if any("train" in splits_named(name) for name in tables):
        return True
    return bool(tables) and not any(
        words(train) - {*SPLIT_OF} < words(name) for name in names if not splits_named(name)
    )


def _unwrapped(folder: str, classes: Collection[str] | None) -> str:
    """None of `classes` is a wrapping. If they are not known, only a folder's name can show that it is one."""
    inside = filesystem.children(folder) or {}
    names = [name for name in inside if inside[name]]
    if len(names) != 1 or names[0] in (classes or ()) or any(map(is_image, inside)):
        return folder
    inner = filesystem.join(folder, names[0])
    if is_wrapping(names[0]) or names[0] == posixpath.basename(folder.rstrip("/")):
        if holds_images(inner):
            return _unwrapped(inner, classes)
    elif classes is not None and has_class_folders(inner):
        return inner
    return folder
