"""Work that only one of a job's ranks should do, such as listing a folder."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from samestep import atomic
from samestep.seeds import derive

Arrays = dict[str, np.ndarray]
_folder: Path | None = None


def share_in(folder: Path) -> None:
    """The runner names a folder that all ranks see, and that is empty when a job starts.

    The arrays lie in a private part of it, because a table may name its images by signed URLs.
    """
    global _folder
    _folder = folder / "arrays"
    _folder.mkdir(mode=0o700, exist_ok=True)


def stop_sharing(folder: Path) -> None:
    """Remove the arrays, once the job has ended."""
    global _folder
    _folder = None
    shutil.rmtree(folder / "arrays", ignore_errors=True)


def compute_once(name: str, compute: Callable[[], Arrays]) -> Arrays:
    """The first rank to ask for `name` computes it, and all map its result."""
    if _folder is None:
        return compute()
    path = _folder / f"{derive(ascii(name)):x}"
    with locked(path.with_suffix(".lock"), if_possible=True):
        if not path.exists():
            arrays = compute()
            with atomic.replacing(path) as staged:
                staged.mkdir()
                for key, array in arrays.items():
                    np.save(staged / key, array, allow_pickle=False)
    return {file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in path.iterdir()}


@contextlib.contextmanager
def locked(path: Path, mode: str = "ab+", how: int = fcntl.LOCK_EX, if_possible: bool = False) -> Iterator[IO[bytes]]:
    """A private file, open and locked. Some file systems have no locks: `if_possible` is for work that may repeat."""
    with open(path, mode, buffering=0, opener=partial(os.open, mode=0o600)) as file:
        try:
            fcntl.flock(file, how)
        except OSError as error:
            if isinstance(error, BlockingIOError) or not if_possible:
                raise
        try:
            yield file
        finally:
            with contextlib.suppress(OSError):  # Closing is not enough: a worker forked meanwhile holds the file too.
                fcntl.flock(file, fcntl.LOCK_UN)
