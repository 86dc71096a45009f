"""Writing a file so that a kill leaves the old one or the new one, never a part."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from samestep.errors import UserError

# Our own names. The second forms are those of checkpoints, and of what older saves left.
STAGED = re.compile(r"\..+\.[0-9a-f]{12}\.partial|\.(newest|.+\.(ckpt|json|jsonl|yaml|html|tar|npz)\.\d+)\.partial")
ASIDE = re.compile(r"\.(.+)\.samestep-old|\.(.+\.ckpt)\.old")


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def replace(source: Path, target: Path) -> None:
    """A folder cannot be renamed over another, so the old one steps aside first. `tidy` mends a kill in between."""
    aside = target.with_name(f".{target.name}.samestep-old")
    if target.exists() and (source.is_dir() or target.is_dir()):
        remove(aside)
        target.replace(aside)
    source.replace(target)
    remove(aside)


def is_leftover(path: Path) -> bool:
    """Whether the name is one that only a write of ours leaves behind."""
    return bool(STAGED.fullmatch(path.name) or ASIDE.fullmatch(path.name))


def tidy(folder: Path) -> None:
    """Clear away what a kill left. No other process may be writing there."""
    for path in filter(is_leftover, sorted(folder.glob(".*"))):
        aside = ASIDE.fullmatch(path.name)
        if aside and not (folder / (aside[1] or aside[2])).exists():
            path.replace(folder / (aside[1] or aside[2]))
        else:
            remove(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or a folder, which then takes the place of `path`.

    It lies beside the target, because a rename is atomic only within one file system.
    """
    staged = path.with_name(f".{path.name}.{os.urandom(6).hex()}.partial")  # Process ids repeat between nodes.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield staged
        for part in (*staged.glob("*"), staged):
            sync(part)
        replace(staged, path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            remove(staged)


def link(source: Path, target: Path) -> None:
    """Give a file, or each file of a folder, a second name. Where the file system has no hard links, it is copied."""

    def link_or_copy(old: str | Path, new: str | Path) -> None:
        try:
            os.link(old, new)
        except OSError:
            shutil.copyfile(old, new)

    with replacing(target) as staged:
        if source.is_dir():
            shutil.copytree(source, staged, copy_function=link_or_copy)
        else:
            link_or_copy(source, staged)


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    """Name the path and the cause of a failed write, also where a library has wrapped it in an error of its own."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError):
            cause = cause.__cause__
        if not isinstance(cause, OSError) or isinstance(error, UserError):
            raise
        raise UserError(f"cannot write {path}: {cause.strerror or cause}.") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as staged:
        staged.write_text(text, encoding="utf-8")
