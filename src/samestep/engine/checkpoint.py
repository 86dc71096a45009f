"""The checkpoint format: Lightning's, plus a `samestep` entry that makes it self-contained.

Under FSDP a checkpoint is a folder. torch.distributed.checkpoint holds the weights and the optimizer's state,
and meta.pt holds the same dict as a file would, with those tensors reduced to their shapes.
"""

import zipfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins import CheckpointIO
from lightning_utilities import apply_to_collection

from samestep.atomic import replacing
from samestep.engine.sharding import copy_into
from samestep.errors import UserError, check_format

FORMAT = 1
LAST, PREVIOUS, BEST = "last.ckpt", "previous.ckpt", "best.ckpt"
META = "meta.pt"
LARGE = ("state_dict", "optimizer_states")


class Damaged(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged, or is no checkpoint.")


def locate(path: Path, prefer: str) -> Path:
    """`path` itself, or the `prefer`red checkpoint of a run directory."""
    candidates = [folder / name for folder in (path / "checkpoints", path) for name in (prefer, LAST, PREVIOUS)]
    for candidate in (path, *candidates):
        if candidate.is_file() or (candidate / META).is_file():
            return candidate
    raise UserError(f"{path} is no checkpoint, and no run directory that holds one.")


def load(path: Path, lazily: bool = True) -> dict[str, Any]:
    """Onto the CPU, wherever it was saved. Lazily, only shapes are read: `read_into` fetches the values."""
    try:
        saved = torch.load(path / META if path.is_dir() else path, "cpu", weights_only=True, mmap=lazily)
    except PermissionError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    except Exception as error:
        raise Damaged(path) from error
    if not isinstance(saved, dict) or "samestep" not in saved:
        raise UserError(f"{path} was not written by samestep.")
    check_format(path, saved["samestep"]["format"], FORMAT)
    if path.is_dir() and not lazily:
        saved |= _blank(saved, "cpu")
        read_into(path, saved)
    return saved


def read_into(path: Path, wanted: dict[str, Any]) -> None:
    """Fill the tensors of `wanted`, a part of a checkpoint's dict. Whole or sharded, either may be either."""
    if path.is_dir():
        try:
            dcp.load(_tensors(wanted), checkpoint_id=path, no_dist=True)
        except dcp.CheckpointException as error:
            raise Damaged(path) from error
        return
    saved = _tensors(load(path))
    for group, tensors in _tensors(wanted).items():
        for name, tensor in tensors.items():
            copy_into(tensor, saved[group][name])


def read_weights(path: Path, module: torch.nn.Module) -> None:
    own, saved = module.state_dict(), load(path)["state_dict"]
    for name in own | saved:
        if name not in own or name not in saved or own[name].shape != saved[name].shape:
            raise UserError(f"{path} does not fit the model at {name}. The task's code has changed since.")
    read_into(path, {"state_dict": own})


def save_sharded(checkpoint: dict[str, Any], path: Path, rank: int) -> None:
    """On every rank at once. Each writes its own slices."""
    try:
        dcp.save(_tensors(checkpoint), checkpoint_id=path)
    except (dcp.CheckpointException, OSError) as error:
        raise UserError(f"cannot write {path}: {str(error).strip().splitlines()[-1]}.") from error
    if rank == 0:
        sizes = {file.name: file.stat().st_size for file in path.iterdir()}
        AtomicIO().save_checkpoint(checkpoint | _blank(checkpoint, "meta") | {"shard_sizes": sizes}, path / META)


def verify(path: Path) -> None:
    """Check a file against its checksums, which `torch.load` does not. Shards have none, so check their sizes."""
    try:
        with zipfile.ZipFile(path / META if path.is_dir() else path) as archive:
            whole = archive.testzip() is None
        if whole and path.is_dir():
            whole = all((path / name).stat().st_size == size for name, size in load(path)["shard_sizes"].items())
    except (zipfile.BadZipFile, FileNotFoundError):
        whole = False
    if not whole:
        raise Damaged(path)


def _tensors(checkpoint: dict[str, Any]) -> dict[str, dict[str, torch.Tensor]]:
    states = [optimizer["state"] for optimizer in checkpoint.get("optimizer_states", [])]
    return {"state_dict": checkpoint.get("state_dict", {})} | {
        f"optimizer_{number}": {f"{index}.{k}": v for index in state for k, v in state[index].items()}
        for number, state in enumerate(states)
    }


def _blank(checkpoint: dict[str, Any], device: str) -> dict[str, Any]:
    large = {key: checkpoint[key] for key in LARGE}
    return apply_to_collection(large, torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device=device))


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
        return load(Path(path), lazily=False)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
