"""From an opened image to pixels: our crop and augmentation, or a transform that the config names."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from samestep import targets
from samestep.data.generators import OwnGenerators
from samestep.data.images.depth import Deep
from samestep.data.settings import ImageSettings
from samestep.errors import UserError

Box = tuple[float, float, float, float]
STRIP = 2**23  # pixels
LONGEST_SIDE = 1_000_000  # pixels, as in libpng. Pillow keeps tables for every row and column.
SMALL = 128  # pixels; below this, images are framed tightly and ImageNet's crops would cut too much
Pixels = np.ndarray | torch.Tensor  # bytes of height x width x 3, or floats of channels x height x width


class Preprocessing(NamedTuple):
    """How images are prepared for a model. An image task has one as `self.preprocessing`.

    Attributes:
        size: The side of the model's input in pixels.
        crop: The share of an image's shorter side that the centre crop keeps in evaluation.
        interpolation: The name of the Pillow filter that resizes images, such as "bilinear".
        mean: The mean that is subtracted from red, green and blue, on a scale from 0 to 1.
        std: The standard deviation that they are then divided by.
        pixel_range: The values of black and white in images of more than 8 bits.
    """

    size: int
    crop: float  # the share of the shorter side that evaluation keeps
    interpolation: str
    mean: list[float]
    std: list[float]
    pixel_range: list[float] | None = None  # black and white, in images of more than 8 bits


def prepare(
    image: Image.Image, how: Preprocessing, augment: str, erasing: float = 0.0, mirror: bool = True
) -> np.ndarray:
    """Height x width x 3 bytes. The crop is chosen first, so that a JPEG is decoded no larger than needed."""
    if max(image.size) > LONGEST_SIDE:
        raise ValueError(f"its {image.width:,} x {image.height:,} pixels exceed the limit of {LONGEST_SIDE:,} a side")
    if image.format == "TIFF":
        image.load()  # Pillow gives its upright size at once, and keeps its orientation until it turns the pixels here.
    if deep := Deep.of(image):
        image = deep.scaled(how.pixel_range)
    turn = image.getexif().get(ExifTags.Base.Orientation, 1)
    width, height = image.size[::-1] if turn in (5, 6, 7, 8) else image.size
    if augment == "none":
        side = min(width, height) * how.crop
        box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    else:
        box = _random_box(width, height, least_area=0.7 if how.size < SMALL else 0.08)
    # Evaluation keeps twice the pixels it needs, and so stays close to a full decode.
    shrink = min(box[2] - box[0], box[3] - box[1]) / (how.size * (2 if augment == "none" else 1))
    if shrink >= 2:
        image.draft(None, (math.ceil(image.width / shrink), math.ceil(image.height / shrink)))
    if turn != 1:
        image = ImageOps.exif_transpose(image)
    x, y = image.width / width, image.height / height
    box = (box[0] * x, box[1] * y, min(box[2] * x, image.width), min(box[3] * y, image.height))
    image = _resized(image, how.size, Image.Resampling[how.interpolation.upper()], box)
    if augment != "none" and torch.rand(()) < 0.5 and mirror:
        image = ImageOps.mirror(image)
    if augment == "strong":
        from torchvision.transforms import InterpolationMode, TrivialAugmentWide

        image = TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR)(image)
    if erasing:
        from torchvision.transforms import RandomErasing

        eraser = RandomErasing(erasing, value=[round(255 * mean) for mean in how.mean])  # 0 once normalised
        return eraser(torch.from_numpy(np.array(image)).permute(2, 0, 1)).permute(1, 2, 0).numpy()
    return np.asarray(image)


def upright(image: Image.Image) -> Image.Image:
    """The whole of an 8-bit image in RGB, as a viewer shows it."""
    return _as_shown(ImageOps.exif_transpose(image))


def _random_box(width: int, height: int, least_area: float) -> Box:
    """A box of random area and of an aspect between 3:4 and 4:3, as in ImageNet training."""
    for area, aspect, left, top in torch.rand(10, 4, dtype=torch.float64).tolist():
        area = (least_area + area * (1 - least_area)) * width * height
        aspect = (4 / 3) ** (2 * aspect - 1)
        across, down = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if across <= width and down <= height:
            left, top = left * (width - across), top * (height - down)
            return left, top, left + across, top + down
    side = min(width, height)
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


def _resized(image: Image.Image, size: int, method: Image.Resampling, box: Box) -> Image.Image:
    """The box as a square in RGB. A large image is converted a strip at a time, as RGB can take many times its bytes.

    Pillow resizes the rows first and then the columns, so doing the two apart gives the same pixels.
    """
    rows = max(STRIP // image.width, 1)
    strips = [(0, top, image.width, min(top + rows, image.height)) for top in range(0, image.height, rows)]
    if len(strips) == 1:
        return _as_shown(image).resize((size, size), method, box)
    narrow = Image.new("RGB", (size, image.height))
    for strip in strips:
        part = _as_shown(image.crop(strip))
        narrow.paste(part.resize((size, part.height), method, (box[0], 0, box[2], part.height)), strip[:2])
    return narrow.resize((size, size), method, (0, box[1], size, box[3]))


def _as_shown(image: Image.Image) -> Image.Image:
    """RGB as a viewer shows it: transparency lies over white."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


class OwnTransform:
    def __init__(self, key: str, section: Mapping[str, Any]) -> None:
        self.key = key
        self.transform = targets.build(key, section)
        if not callable(self.transform):
            raise UserError(f"{key} gave a {type(self.transform).__name__}. It must give a callable on a PIL image.")
        self.takes_arrays = any(kind.__module__.startswith("albumentations.") for kind in type(self.transform).__mro__)
        self.generators = OwnGenerators(self.transform)

    def __call__(self, image: Image.Image) -> Pixels:
        image = upright(image)
        self.generators.reseed()
        try:
            result = self.transform(image=np.array(image)) if self.takes_arrays else self.transform(image)
        except (OSError, TypeError, ValueError) as error:  # It must not pass for an unreadable image, and be skipped.
            raise UserError(f"{self.key} fails on a PIL image: {type(error).__name__}: {error}") from error
        if isinstance(result, Mapping) and "image" in result:
            result = result["image"]
        return self._pixels(result)

    def _pixels(self, result: Any) -> Pixels:
        """Arrays have their channels last, and tensors first."""
        if isinstance(result, Image.Image):
            return np.asarray(result.convert("RGB"))
        if isinstance(result, np.ndarray) and result.ndim == 3:
            result = torch.from_numpy(result.copy()).permute(2, 0, 1)
        if torch.is_tensor(result) and result.ndim == 3:
            if result.is_floating_point() and result.shape[2] != 3:
                return result.as_subclass(torch.Tensor)
            if result.dtype == torch.uint8 and len(result) == 3:
                return result.permute(1, 2, 0).numpy()
        found = f"{result.dtype} of shape {list(result.shape)}" if hasattr(result, "shape") else type(result).__name__
        raise UserError(
            f"{self.key} returned {found}. Return a PIL image, an array of height x width x 3, "
            "or a tensor of channels x height x width."
        )


def own_transform(data: ImageSettings, name: str) -> OwnTransform | None:
    """`name` is train_transform or eval_transform."""
    section = data.get(name)
    if not section:
        return None
    if not section.get("_target_"):
        raise UserError(f"data.{name} names no transform. Set data.{name}._target_ to its import path.")
    return OwnTransform(f"data.{name}", section)


def stack(images: list[Any]) -> torch.Tensor:
    shapes = {tuple(image.shape) for image in images}
    if len(shapes) > 1:
        raise UserError(
            f"the images of a batch have the shapes {' and '.join(str(list(shape)) for shape in sorted(shapes)[:2])}. "
            "Have data.train_transform and data.eval_transform resize or crop to one size."
        )
    if torch.is_tensor(images[0]):
        return torch.stack(images)
    return torch.from_numpy(np.stack(images))
