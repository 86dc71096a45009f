"""The one rule for a command's output: it replaces only an earlier output of its kind that nobody has changed.

Nothing in a CSV file tells predictions from labels. So an output gets a mark with a digest of its content: an extended
attribute, or a hidden file beside it where the file system has none.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from samestep import atomic
from samestep.errors import UserError

FORMAT = 1
ATTRIBUTE = "user.samestep.output"
PREDICTIONS, PREVIEW, COMPARISON, REPORT = "predictions file", "preview", "comparison", "report"


def check(path: Path, kind: str, overwrite: bool, is_ours: Callable[[Path], bool] | None = None) -> None:
    """Before the work starts. `is_ours` takes the place of the mark, for a kind that shows in its content."""
    with atomic.writing(path):
        if not path.exists():
            return
        if not path.is_file():
            raise UserError(f"{path} is a folder or a device. Name a file.")
        if overwrite or not path.stat().st_size:
            return
        if is_ours(path) if is_ours else _has_mark(path, kind):
            return
    raise UserError(
        f"{path} is no earlier {kind}, or has been changed or copied since, so it is not overwritten. "
        "Move it or name another output, or set overwrite=true to replace it."
    )


def split_overwrite(arguments: list[str]) -> tuple[bool, list[str]]:
    """For the commands that have no config: the value of `overwrite`, and the other arguments."""
    values = {"overwrite=true": True, "overwrite=false": False}
    given = [values[argument.lower()] for argument in arguments if argument.lower() in values]
    return any(given[-1:]), [argument for argument in arguments if argument.lower() not in values]


def check_folder(path: Path) -> None:
    """An output that is a folder replaces nothing, because anything may have been put into an earlier one."""
    if path.is_file() or (path.exists() and any(path.iterdir())) or path.resolve() == Path.cwd():
        raise UserError(f"output={path} is in use, and a folder is never overwritten. Name a new folder.")


def mark(path: Path, kind: str) -> None:
    """If no mark can be stored, the next command only asks for overwrite=true."""
    with contextlib.suppress(OSError, UserError):
        text = _mark_of(path, kind)
        try:
            os.setxattr(path, ATTRIBUTE, text.encode())
        except (OSError, AttributeError):  # Python has the function only on Linux.
            atomic.write_text(_beside(path), text)


def _has_mark(path: Path, kind: str) -> bool:
    stored = []
    with contextlib.suppress(OSError, AttributeError):
        stored.append(os.getxattr(path, ATTRIBUTE))
    with contextlib.suppress(OSError):
        stored.append(_beside(path).read_bytes())
    return bool(stored) and _mark_of(path, kind).encode() in stored


def _mark_of(path: Path, kind: str) -> str:
    with path.open("rb") as file:
        return f"{FORMAT} {kind} {hashlib.file_digest(file, 'sha256').hexdigest()}"


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.samestep-output")
