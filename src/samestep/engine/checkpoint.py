"""The checkpoint format: Lightning's, plus a `samestep` entry that makes it self-contained."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import CheckpointIO

from samestep.atomic import replacing
from samestep.errors import UserError

FORMAT = 1
LAST, PREVIOUS, BEST = "last.ckpt", "previous.ckpt", "best.ckpt"


class Damaged(UserError):
    """The file is not a whole checkpoint."""


def locate(path: Path, prefer: str) -> Path:
    """`path` itself, or the `prefer`red checkpoint of a run directory."""
    candidates = [folder / name for folder in (path / "checkpoints", path) for name in (prefer, LAST, PREVIOUS)]
    for candidate in (path, *candidates):
        if candidate.is_file():
            return candidate
    raise UserError(f"{path} is no checkpoint, and no run directory that holds one.")


def load(path: Path, lazily: bool = True) -> dict[str, Any]:
    """Onto the CPU, wherever it was saved. Lazily, a tensor is read only when it is used."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
    except PermissionError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    except Exception as error:
        raise Damaged(f"{path} is damaged, or is no checkpoint.") from error
    if not isinstance(checkpoint, dict) or "samestep" not in checkpoint:
        raise UserError(f"{path} was not written by samestep.")
    if (found := checkpoint["samestep"]["format"]) > FORMAT:
        raise UserError(f"{path} has format {found}, and this samestep reads up to {FORMAT}. Upgrade it.")
    return checkpoint


def verify(path: Path) -> None:
    """Check every byte against the archive's checksums, which `torch.load` does not."""
    try:
        with zipfile.ZipFile(path) as archive:
            whole = archive.testzip() is None
    except zipfile.BadZipFile:
        whole = False
    if not whole:
        raise Damaged(f"{path} is damaged, or is no checkpoint.")


class AtomicIO(CheckpointIO):
    """Lightning's own stages a save in the temp folder, and says nothing when the target is unwritable."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as staged, staged.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch's clean-up hides the OSError of a full disk.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        # Not lazily: the optimizer would keep pages of a file that later saves delete.
        checkpoint = load(Path(path), lazily=False)
        checkpoint.pop("loops", None)  # The runner places the loop from the step count.
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
