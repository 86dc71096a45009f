"""Reading a checkpoint, from a file or from FSDP's folder. It is data, and runs no code unless trusted.

The format is Lightning's, plus a `samestep` entry that makes it self-contained.
Under FSDP a checkpoint is a folder. torch.distributed.checkpoint holds the weights and the optimizer's state,
and meta.pt holds the same dict as a file would, with those tensors reduced to their shapes.
"""

import contextlib
import io
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from lightning_utilities import apply_to_collection
from torch.distributed.checkpoint import FileSystemReader, Metadata

from samestep import migrations
from samestep.checkpoint.base_model import left_out, unpack_card
from samestep.data.digests import digest
from samestep.errors import Untrusted, UserError
from samestep.parallel.fsdp import copy_into

LAST, PREVIOUS, BEST = "last.ckpt", "previous.ckpt", "best.ckpt"
LARGE = ("state_dict", "optimizer_states")
META, INDEX = "meta.pt", ".metadata"
# All that an index of tensors is made of. BytesStorageMetadata is left out: torch unpickles what it points at.
INDEX_PARTS = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),  # where Python 3.13 keeps it
}


class IndexUnpickler(pickle.Unpickler):
    def __init__(self, folder: Path) -> None:
        super().__init__(io.BytesIO((folder / INDEX).read_bytes()))
        self.folder = folder

    def find_class(self, module: str, name: str) -> Any:
        if name not in INDEX_PARTS.get(module, ()):
            raise Untrusted(self.folder / INDEX, f"{module}.{name}", "which is no part of an index of tensors")
        return super().find_class(module.removesuffix("._local"), name)


class Reader(FileSystemReader):
    """torch's own reader unpickles the index, and so runs whatever that names."""

    def __init__(self, folder: Path, trust: bool) -> None:
        super().__init__(folder)
        self.index = super().read_metadata() if trust else IndexUnpickler(folder).load()

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self.index


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(2**22), b""):
            crc = zlib.crc32(block, crc)
    return crc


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
    if path.is_dir():
        with _reading(path):
            _verify_slices(path, saved["shard_checksums"], trust)
    return saved


def _verify_slices(folder: Path, checksums: dict[str, int] | None, trust: bool) -> None:
    if checksums and any(checksum(folder / name) != crc for name, crc in checksums.items()):
        try:
            Reader(folder, trust=False)
        except Untrusted as error:
            raise Damaged(folder, f"Its index names {error.name}, which trust_checkpoint would not excuse. ") from error
        raise Damaged(folder)
    index = Reader(folder, trust).index  # One that names code is refused here, before any rank is started.
    if checksums:
        return
    for part in index.storage_data.values():  # Each slice is a small zip archive, which has a checksum of its own.
        with (folder / part.relative_path).open("rb") as file:
            file.seek(part.offset)
            if zipfile.ZipFile(io.BytesIO(file.read(part.length))).testzip():
                raise Damaged(folder)


def load_verified_once(path: Path, verified: dict[Path, dict[str, Any]], trust: bool) -> dict[str, Any]:
    """As `load_verified`, without reading again what is among `verified` under another name."""
    for other, saved in verified.items():
        if is_same(path, other):
            return saved
    return load_verified(path, trust)


def load(path: Path, trust: bool = False, lazily: bool = True) -> dict[str, Any]:
    """In today's format, and on the CPU. Lazily, only shapes are read: `read_into` fetches the values."""
    with _reading(path):
        try:
            saved = torch.load(_archive(path), "cpu", weights_only=not trust, mmap=lazily)
        except pickle.UnpicklingError as error:
            if name := refused_object(error):
                raise Untrusted(path, name, "which is no tensor and no plain value") from error
            raise
    if not isinstance(saved, dict) or not migrations.find_entry(saved):
        raise Foreign(f"{path} was not written by samestep. To start from a state dict, set model.weights.")
    with _reading(path):
        migrations.upgrade_checkpoint(saved, path)
        if left_out(saved):
            unpack_card(saved)
    if path.is_dir() and not lazily:
        saved |= blank(saved, "cpu")
        read_into(path, saved, trust)
    return saved


def refused_object(error: Exception) -> str | None:
    """The class or function that `torch.load` would not unpickle, if that is the error."""
    named = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
    return named[1] if named else None


def read_into(path: Path, wanted: dict[str, Any], trust: bool = False) -> None:
    """Fill the tensors of `wanted`, a part of a checkpoint's dict. Whole or sharded, either may be either."""
    if path.is_dir():
        try:
            dcp.load(tensors_of(wanted), storage_reader=Reader(path, trust), no_dist=True)
        except dcp.CheckpointException as error:
            raise Damaged(path) from error
        return
    saved = tensors_of(load(path, trust))
    for group, tensors in tensors_of(wanted).items():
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


def scores_in(path: Path, trust: bool) -> tuple[int, dict[str, float]]:
    """The step and the scores of a checkpoint that was saved after a validation, as best.ckpt is."""
    saved = load(path, trust)
    return saved["global_step"], saved["callbacks"]["Checkpoints"]["scores"]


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


def tensors_of(checkpoint: dict[str, Any]) -> dict[str, dict[str, torch.Tensor]]:
    """Those of the weights and the optimizers, under the names that they have in a folder."""
    groups = {"state_dict": checkpoint.get("state_dict", {})}
    for number, optimizer in enumerate(checkpoint.get("optimizer_states", [])):
        groups[f"optimizer_{number}"] = {
            f"{index}.{name}": value
            for index, state in optimizer["state"].items()
            for name, value in state.items()
            if torch.is_tensor(value)
        }
    return groups


def blank(checkpoint: dict[str, Any], device: str) -> dict[str, Any]:
    """The weights and the optimizers' states, with empty tensors of the same shapes."""
    large = {key: checkpoint[key] for key in LARGE}
    return apply_to_collection(large, torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device=device))
