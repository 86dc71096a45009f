"""The checkpoint format: Lightning's, plus a `samestep` entry that makes it self-contained.

Under FSDP a checkpoint is a folder. torch.distributed.checkpoint holds the weights and the optimizer's state,
and meta.pt holds the same dict as a file would, with those tensors reduced to their shapes.

A checkpoint is data: nothing here builds an object that a file names, unless `trust` is set.
"""

import contextlib
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins import CheckpointIO
from lightning_utilities import apply_to_collection

from samestep import migrations
from samestep.atomic import replacing
from samestep.data.digests import digest
from samestep.engine import checkpoint_folders
from samestep.engine.background import Write, host_copy
from samestep.engine.base_model import left_out, unpack_card
from samestep.engine.collectives import gather
from samestep.engine.fsdp import copy_into
from samestep.engine.plain_values import without_numpy_scalars
from samestep.errors import Untrusted, UserError

LAST, PREVIOUS, BEST = "last.ckpt", "previous.ckpt", "best.ckpt"
META = "meta.pt"
SLOWEST_WRITE = timedelta(hours=6)  # The watchdog ends a job whose write is stuck.
LARGE = ("state_dict", "optimizer_states")


class Damaged(UserError):
    def __init__(self, path: Path, more: str = "") -> None:
        super().__init__(f"{path} is damaged, or is no checkpoint. {more}Copy it again, or name another of the run's.")


class Foreign(UserError):
    """A file that torch can read, and that another program wrote."""


def outdated_best(step: object) -> str:
    """The name under which a best.ckpt is kept once scores are judged in another way."""
    return f"earlier-best-step{step}.ckpt"


def locate(path: Path, prefer: str) -> Path:
    """`path` itself, or the `prefer`red checkpoint of a run directory."""
    if _archive(path).is_file():
        return path
    for folder in (path / "checkpoints", path):
        for name in (prefer, LAST, PREVIOUS):
            if (folder / name).exists():  # A damaged one must be named, not passed over.
                return folder / name
    if any(path.glob("*.distcp")):
        raise Damaged(path)
    raise UserError(f"{path} is no checkpoint, and no run directory that holds one.")


def load_verified(path: Path, trust: bool = False) -> dict[str, Any]:
    """As `load`, after checking every byte against its checksum, which `torch.load` does not. Commands start here."""
    with _reading(path), zipfile.ZipFile(_archive(path)) as archive:
        if archive.testzip():
            raise Damaged(path)
    saved = load(path, trust)
    with _reading(path):
        if path.is_dir() and not checkpoint_folders.is_whole(path, saved, trust):
            try:
                checkpoint_folders.Reader(path, trust=False)
            except Untrusted as error:
                raise Damaged(
                    path, f"Its index names {error.name}, which trust_checkpoint would not excuse. "
                ) from error
            raise Damaged(path)
    return saved


def load_verified_once(path: Path, verified: dict[Path, dict[str, Any]], trust: bool) -> dict[str, Any]:
    """As `load_verified`, without reading again what is among `verified` under another name."""
    twin = next((other for other in verified if is_same(path, other)), None)
    return verified[twin] if twin else load_verified(path, trust)


def load(path: Path, trust: bool = False, lazily: bool = True) -> dict[str, Any]:
    """In today's format, and on the CPU. Lazily, only shapes are read: `read_into` fetches the values."""
    with _reading(path):
        try:
            saved = torch.load(_archive(path), "cpu", weights_only=not trust, mmap=lazily)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            if named:
                raise Untrusted(path, named[1], "which is no tensor and no plain value") from error
            raise
    if not isinstance(saved, dict) or not migrations.find_entry(saved):
        raise Foreign(f"{path} was not written by samestep. To start from a state dict, set model.weights.")
    with _reading(path):
        migrations.upgrade_checkpoint(saved, path)
        if left_out(saved):
            unpack_card(saved)
    if path.is_dir() and not lazily:
        saved |= _blank(saved, "cpu")
        read_into(path, saved, trust)
    return saved


def read_into(path: Path, wanted: dict[str, Any], trust: bool = False) -> None:
    """Fill the tensors of `wanted`, a part of a checkpoint's dict. Whole or sharded, either may be either."""
    if path.is_dir():
        try:
            dcp.load(_tensors(wanted), storage_reader=checkpoint_folders.Reader(path, trust), no_dist=True)
        except dcp.CheckpointException as error:
            raise Damaged(path) from error
        return
    saved = _tensors(load(path, trust))
    for group, tensors in _tensors(wanted).items():
        for name, tensor in tensors.items():
            copy_into(tensor, saved[group][name])


def read_weights(path: Path, module: torch.nn.Module, trust: bool = False) -> None:
    """Those that the checkpoint leaves to its base model stay as they are."""
    saved = load(path, trust)
    check_fit(path, saved, module)
    wanted = {name: tensor for name, tensor in module.state_dict().items() if name in saved["state_dict"]}
    read_into(path, {"state_dict": wanted}, trust)


def check_fit(path: Path, saved: dict[str, Any], module: torch.nn.Module) -> None:
    own = {name: tensor for name, tensor in module.state_dict().items() if name not in left_out(saved)}
    theirs = saved["state_dict"]
    for name in own | theirs:
        if name not in own or name not in theirs or _shape(own[name]) != _shape(theirs[name]):
            raise UserError(f"{path} does not fit the model at {name}. The task's code or settings have changed since.")


def fingerprint(path: Path) -> str:
    """Tells one checkpoint from another, from the checksums that it lists."""
    with _reading(path), zipfile.ZipFile(_archive(path)) as archive:
        return digest([entry.CRC for entry in archive.infolist()])[:12]


def is_same(first: Path, second: Path) -> bool:
    """Whether two names stand for one file, as best.ckpt and last.ckpt do after a step that was the best."""
    if first.is_dir() and second.is_dir():
        names = {file.name for folder in (first, second) for file in folder.iterdir()}
        return all(is_same(first / name, second / name) for name in names)
    return first.exists() and second.exists() and first.samefile(second)


def save_sharded(checkpoint: dict[str, Any], path: Path, rank: int, write: Write | None = None) -> None:
    """On every rank at once. Each writes its own slices."""
    meta, group = checkpoint | _blank(checkpoint, "meta"), None
    slices: Callable[[], object] = partial(dcp.save, _tensors(checkpoint), checkpoint_id=path)
    if write and write.in_background:
        meta, group = host_copy(meta), _writers_group()
        upload: Any = dcp.async_save(_tensors(checkpoint), checkpoint_id=path, process_group=group)
        slices = upload.result

    def finish() -> None:
        try:
            slices()
        except (dcp.CheckpointException, OSError) as error:
            raise UserError(f"cannot write {path}: {str(error).strip().splitlines()[-1]}.") from error
        everyone = gather(checkpoint_folders.own_checksums(path, rank), group)
        if rank == 0:
            files = {
                "shard_sizes": {file.name: file.stat().st_size for file in path.iterdir()},
                "shard_checksums": {name: crc for checksums in everyone for name, crc in checksums.items()},
            }
            AtomicIO().save_checkpoint(meta | files, path / META)

    if write:
        write.start(finish)
    else:
        finish()


@cache
def _writers_group() -> Any:
    """In the job's own group, the collectives of the threads that write would get between those of training."""
    try:
        return dist.new_group(backend="gloo", timeout=SLOWEST_WRITE)
    except RuntimeError as error:
        raise UserError(
            f"FSDP's saves in the background need gloo, which cannot connect the ranks ({error}). "
            "Name the network interface in GLOO_SOCKET_IFNAME, or set checkpoint.background=false."
        ) from error


def _archive(path: Path) -> Path:
    return path / META if path.is_dir() else path


def _shape(value: Any) -> Any:
    """A module's extra state need not be a tensor."""
    return getattr(value, "shape", None)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Damage shows as an error of almost any type, depending on the bytes that it hit."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except PermissionError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    except Exception as error:
        raise Damaged(path) from error


def _tensors(checkpoint: dict[str, Any]) -> dict[str, dict[str, torch.Tensor]]:
    states = [optimizer["state"] for optimizer in checkpoint.get("optimizer_states", [])]
    return {"state_dict": checkpoint.get("state_dict", {})} | {
        f"optimizer_{number}": {
            f"{index}.{k}": v for index in state for k, v in state[index].items() if torch.is_tensor(v)
        }
        for number, state in enumerate(states)
    }


def _blank(checkpoint: dict[str, Any], device: str) -> dict[str, Any]:
    large = {key: checkpoint[key] for key in LARGE}
    return apply_to_collection(large, torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device=device))


class AtomicIO(CheckpointIO):
    """Lightning's own stages a save in the temp folder, and says nothing when the target is unwritable."""

    def __init__(self, trust: bool = False) -> None:
        self.trust = trust

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if isinstance(storage_options, Write):
            state = host_copy(checkpoint) if storage_options.in_background else checkpoint
            storage_options.start(partial(self.save_checkpoint, state, path))
            return
        small = {key: value for key, value in checkpoint.items() if key not in (*LARGE, "samestep")}
        optimizers = [
            each | {"param_groups": without_numpy_scalars(each["param_groups"])}
            for each in checkpoint.get("optimizer_states", [])
        ]
        checkpoint = (
            checkpoint | without_numpy_scalars(small) | ({"optimizer_states": optimizers} if optimizers else {})
        )
        with replacing(Path(path)) as staged, staged.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch's clean-up hides the OSError of a full disk.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        # Not lazily: the optimizer would keep pages of a file that later saves delete.
        return load(Path(path), self.trust, lazily=False)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
