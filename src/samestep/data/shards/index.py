"""Packing and indexing WebDataset tar shards.

A split's index.json lists its shards and labels. For each shard, an .npz file beside it has every image's offset,
size, checksum, label and name, so that no process needs more than those of the shards in use.
"""

import contextlib
import io
import json
import posixpath
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from samestep import atomic, redact
from samestep.data.images.listing import Listing
from samestep.data.splits.file_names import IMAGES, is_image
from samestep.data.storage import filesystem
from samestep.errors import UserError, check_format
from samestep.seeds import generator

FORMAT = 1
INDEX, UNFINISHED = "index.json", "unfinished.json"
DAMAGED_TABLE = (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error)
OVERHEAD = 3072  # bytes of headers, padding and labels for each image
SMALLEST, LARGEST, USUAL_COUNT = 2**18, 10**9, 256


def index_shard(path: str, target: Path, label_key: str) -> dict[str, Any]:
    """Write the shard's .npz unless it is up to date, and return the shard's entry for index.json."""
    about = filesystem.stat(path)
    version = f"{about.size} {about.stamp} {label_key}"
    if not target.exists() or str(_table_or_nothing(target).get("version")) != version:
        samples = filesystem.with_retries(path, lambda: _scan(path, label_key))
        if not samples:
            raise UserError(f"{path} holds no samples. Remove it.")
        offsets, sizes, checksums, labels, names = map(np.array, zip(*samples, strict=True))
        labels, codes = np.unique(labels, return_inverse=True)
        arrays: Any = {"offsets": offsets, "sizes": sizes, "checksums": checksums, "codes": codes, "labels": labels}
        with atomic.replacing(target) as staged, staged.open("wb") as file:
            np.savez_compressed(file, **arrays, names=names, version=np.array(version))
    content = target.read_bytes()
    table = read_table(content)
    counts = dict(zip(table["labels"].tolist(), np.bincount(table["codes"]).tolist(), strict=True))
    summed = zlib.crc32(b"".join(table[key].tobytes() for key in ("offsets", "checksums", "codes", "labels")))
    totals = {"bytes": about.size, "table_bytes": len(content), "samples": len(table["codes"])}
    return {"table": target.name, **totals, "digest": f"{summed:08x}", "counts": counts}


def read_table(content: bytes) -> dict[str, np.ndarray]:
    """Raises one of DAMAGED_TABLE."""
    return dict(np.load(io.BytesIO(content), allow_pickle=False))


def _table_or_nothing(path: Path) -> dict[str, np.ndarray]:
    try:
        return read_table(path.read_bytes())
    except DAMAGED_TABLE:
        return {}


def check_replaceable(folder: Path, tables: list[Path]) -> None:
    """Other tools write an index.json or .npz files beside shards too. Only our own are replaced."""
    listed: set[str] = set()
    foreign = []
    if (folder / INDEX).exists():
        try:
            index = json.loads((folder / INDEX).read_bytes())
            listed = {shard["table"] for shard in index["shards"] if "counts" in index}
        except (ValueError, KeyError, TypeError):
            pass
        if not listed:
            foreign.append(folder / INDEX)
    if (folder / UNFINISHED).exists() and (folder / UNFINISHED).read_bytes() != b"{}":
        foreign.append(folder / UNFINISHED)
    for table in tables:
        if table.name not in listed and table.exists() and not {"version", "checksums"} <= {*_table_or_nothing(table)}:
            foreign.append(table)
    if foreign:
        raise UserError(
            f"{foreign[0]} was not written by `samestep shard`, or is damaged, so it is not overwritten. "
            "Move it, or name another folder with output=."
        )


def _scan(path: str, label_key: str) -> list[tuple[int, int, int, str, str]]:
    samples = []
    with filesystem.open_file(path) as file:
        for key, members in groupby(_members(file, path), key=lambda member: member[0]):
            parts = {kind: (offset, content) for _, kind, offset, content in members}
            image = next((kind for kind in parts if f".{kind}".endswith(IMAGES)), None)
            try:
                about = dict(json.loads(parts["json"][1])) if "json" in parts else {}
                label = str(about[label_key]) if label_key in about else parts["cls"][1].decode().strip()
                offset, content = parts[image or "image"]
            except (KeyError, ValueError, TypeError):
                raise UserError(
                    f"{path}: the sample {key} has {', '.join(parts)}. It needs an image, and a label in .cls "
                    f"or under {label_key!r} (data.label_column) in .json."
                ) from None
            samples.append((offset, len(content), zlib.crc32(content), label, str(about.get("path", f"{key}.{image}"))))
    return samples


def _members(file: IO[bytes], path: str) -> Iterator[tuple[str, str, int, bytes]]:
    """Each file's sample key, kind, offset and content. WebDataset cuts a name at its first dot."""
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                folder, slash, name = member.name.rpartition("/")
                if member.isfile() and "." in name and filesystem.visible(name) and not name.startswith("__"):
                    stem, _, kind = name.partition(".")
                    content = archive.extractfile(member).read()  # type: ignore[union-attr]
                    yield folder + slash + stem, kind.lower(), member.offset_data, content
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes damage here for the end.
                raise tarfile.ReadError("no end mark")
    except tarfile.TarError as error:
        raise UserError(f"{path} is damaged, or is no uncompressed tar file ({error}).") from error


def write_index(
    folder: Path, shards: list[dict[str, Any]], source: str | None, label_names: list[str] | None = None
) -> None:
    """A shard's `path` starts at `source`, or else at the parent of `folder`. `label_names` fix the classes' order."""
    counts: Counter[str] = Counter()
    pairs = alike = 0
    for shard in shards:
        own = shard.pop("counts")
        counts.update(own)
        pairs += shard["samples"] * (shard["samples"] - 1)
        alike += sum(count * (count - 1) for count in own.values())
    # The classes are mixed if two samples of one shard share their class little more often than any two do.
    by_chance = sum((count / counts.total()) ** 2 for count in counts.values())
    mixed = alike <= pairs * (by_chance + min(by_chance, 1 - by_chance) / 2 + 0.01)
    index: dict[str, Any] = {
        "format": FORMAT,
        "source": source,
        "mixed": mixed,
        "counts": dict(sorted(counts.items())),
        "shards": shards,
    }
    if label_names:
        index["label_names"] = label_names
    atomic.write_text(folder / INDEX, json.dumps(index, indent=1) + "\n")
    (folder / UNFINISHED).unlink(missing_ok=True)


def read_index(folder: str) -> dict[str, Any] | None:
    """None if `folder` is no folder of shards."""
    inside = filesystem.children(folder) or {}
    if UNFINISHED in inside:
        raise UserError(f"{folder} is only partly sharded. Run the same `samestep shard` command again.")
    if INDEX not in inside or not any(name.endswith(".npz") for name in inside):
        return None
    try:
        index = json.loads(filesystem.read(filesystem.join(folder, INDEX)))
    except ValueError as error:
        raise UserError(f"{folder}/{INDEX} is damaged. Delete it, and run `samestep shard` again.") from error
    check_format(folder, index["format"], FORMAT)
    return index


def assign(files: Listing, size: int | None) -> list[np.ndarray]:
    """Each shard's files, in a shuffled order so that classes are mixed. Shards are about equally large."""
    order = generator("packing").permutation(len(files.names))
    ends = np.cumsum(files.sizes[order] + OVERHEAD)
    count = int(np.ceil(ends[-1] / (size or min(max(ends[-1] / USUAL_COUNT, SMALLEST), LARGEST))))
    return np.split(order, np.flatnonzero(np.diff(((ends - 1) / ends[-1] * count).astype(np.int64))) + 1)


def pack(files: Listing, indices: np.ndarray, classes: list[int], target: Path) -> None:
    """A sample is its image's own bytes, its class in .cls, and its label and former path in .json."""
    with atomic.replacing(target) as staged, tarfile.open(staged, "w", format=tarfile.GNU_FORMAT) as archive:
        for index in indices.tolist():
            name, code, image = files.name(index), files.codes[index], files.read(index)
            parts = {
                _suffix(name, image): image,
                ".cls": b"%d" % classes[code],
                ".json": json.dumps({"label": str(files.labels[code]), "path": redact.urls(name)}).encode(),
            }
            for suffix, content in parts.items():
                member = tarfile.TarInfo(f"{index:09}{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def _suffix(name: str, image: bytes) -> str:
    """WebDataset knows an image by its suffix, and one from a table may have come without a name."""
    if is_image(name):
        return posixpath.splitext(name)[1].lower()
    with contextlib.suppress(OSError, Image.DecompressionBombError), Image.open(io.BytesIO(image)) as opened:
        suffix = f".{opened.format}".lower()
        if is_image(suffix):
            return suffix
    return ".jpg"  # We decode by content, and name a damaged image when it is read.
