"""Image data sets, and reading them from folders."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from samestep.data.samples import Samples, digest, spread
from samestep.data.splits import visible
from samestep.data.transforms import Preprocessing, prepare
from samestep.errors import UserError

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".avif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)


class Images(Samples):
    """Batches are uint8, a quarter of the bytes of floats on the way to the device."""

    def __init__(self, classes: np.ndarray | None, preprocessing: Preprocessing, augment: str) -> None:
        self.classes, self.preprocessing, self.augment = classes, preprocessing, augment

    def open(self, index: int) -> Image.Image:
        raise NotImplementedError

    def load(self, index: int, augment: bool) -> tuple[np.ndarray, int]:
        with self.open(index) as image:
            pixels = prepare(image, self.preprocessing, self.augment if augment else "none")
        return pixels, -1 if self.classes is None else int(self.classes[index])

    def collate(self, samples: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        pixels, classes = zip(*samples, strict=True)
        return torch.from_numpy(np.stack(pixels)), torch.tensor(classes)


class ImageFiles(Images):
    def __init__(
        self,
        folder: Path,
        names: list[str],
        classes: np.ndarray | None,
        preprocessing: Preprocessing,
        augment: str,
    ) -> None:
        super().__init__(classes, preprocessing, augment)
        self.folder = folder
        self.names = np.array([os.fsencode(name) for name in names])  # a list would be copied by each worker

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return os.fsdecode(self.names[index])

    def open(self, index: int) -> Image.Image:
        return Image.open(self.folder / self.name(index))

    def load(self, index: int, augment: bool) -> tuple[np.ndarray, int]:
        try:
            return super().load(index, augment)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            path = self.folder / self.name(index)
            raise UserError(f"cannot read the image {path}: {error}. Replace or remove it.") from error

    def fingerprint(self) -> str:
        """Every name and class, and the bytes of 256 files."""
        contents = (np.fromfile(self.folder / self.name(index), np.uint8) for index in spread(len(self), 256))
        return digest(self.names, self.classes, *map(digest, contents))


def list_images(folder: Path) -> list[str]:
    """Paths of the images at any depth, relative to `folder`, in an order that every machine agrees on."""

    def refuse(error: OSError) -> None:
        raise UserError(f"cannot list {error.filename}: {error.strerror}.") from error

    names = []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = filter(visible, folders)
        inside = Path(parent).relative_to(folder)
        names += [str(inside / file) for file in files if visible(file) and file.lower().endswith(SUFFIXES)]
    if not names:
        raise UserError(f"{folder} holds no images. These are read: {', '.join(SUFFIXES)}.")
    return sorted(names)


def folder_labels(folder: Path, names: list[str]) -> list[str]:
    """Each image's label: the first folder on its path."""
    if loose := [name for name in names if "/" not in name]:
        raise UserError(f"{folder / loose[0]} is in no class folder. Images belong in {folder}/<class>/.")
    return [name.partition("/")[0] for name in names]
