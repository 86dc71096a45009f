"""Packing listed images into WebDataset shards."""

import contextlib
import io
import json
import posixpath
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from samestep import atomic, redact
from samestep.data.file_names import is_image
from samestep.data.images.listing import Listing
from samestep.seeds import generator

OVERHEAD = 3072  # bytes of headers, padding and labels for each image
SMALLEST, LARGEST, USUAL_COUNT = 2**18, 10**9, 256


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
