"""The files that torch.distributed.checkpoint writes into an FSDP checkpoint: their checksums, and their index."""

import io
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, Metadata

from samestep.errors import Untrusted

INDEX = ".metadata"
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


def own_checksums(folder: Path, rank: int) -> dict[str, int]:
    """Of the files that this rank has written."""
    paths = [*folder.glob(f"__{rank}_*")]
    if rank == 0:
        paths.append(folder / INDEX)
    return {path.name: checksum(path) for path in paths}


def is_whole(folder: Path, saved: dict[str, Any], trust: bool) -> bool:
    """`saved` is what the folder's meta.pt holds."""
    if any((folder / name).stat().st_size != size for name, size in saved["shard_sizes"].items()):
        return False
    if saved["shard_checksums"] is not None:
        if any(checksum(folder / name) != crc for name, crc in saved["shard_checksums"].items()):
            return False
        Reader(folder, trust)  # An index that names code is refused here, before any rank is started.
        return True
    # Each slice is a small zip archive, which has a checksum of its own.
    for part in Reader(folder, trust).index.storage_data.values():
        with (folder / part.relative_path).open("rb") as file:
            file.seek(part.offset)
            if zipfile.ZipFile(io.BytesIO(file.read(part.length))).testzip():
                return False
    return True
