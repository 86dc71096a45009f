"""Images of more than 8 bits: the one range that stands for black to white in a data set, and scaling by it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

CHUNK = 2**20  # values that are scaled at once
HOT_PIXELS = 1e-5  # the share of an image, beside a few pixels, that may be faults of the sensor
NO_DATA = 1e38  # Maps mark what is missing with the largest float32.


class Deep(NamedTuple):
    """An image with the values that its file holds."""

    values: np.ndarray  # height x width x 1 or 3
    alpha: np.ndarray | None = None  # bytes
    orientation: int = 1
    is_negative: bool = False  # The lowest value is white.

    @staticmethod
    def of(image: Image.Image) -> "Deep | None":
        if not image.mode.startswith(("I", "F")):
            return None
        values = np.asarray(image)[..., None]  # first, because loading turns a TIFF upright
        return Deep(values, orientation=image.getexif().get(ExifTags.Base.Orientation, 1))

    def ends(self, pixel_range: Sequence[float] | None) -> Sequence[float]:
        """A model without a range takes a viewer's."""
        if pixel_range:
            return pixel_range
        if self.values.dtype.kind != "f":
            return [0, 65535]
        return [0, 255] if (self.values > 1).any() else [0, 1]

    def fills(self, ends: Sequence[float]) -> bool:
        """Whether these can only be its ends. An image in their lowest quarter may be dark, or have fewer bits."""
        _, low, high, _ = self.extremes() or [0, 0, 0, 0]
        return low == high == 0 or (ends[0] <= low and ends[1] / 4 < high <= ends[1])

    def scaled(self, pixel_range: Sequence[float] | None) -> Image.Image:
        pixels = self.values
        if pixels.dtype != np.uint8:
            ends = self.ends(pixel_range)
            parts = np.array_split(pixels, pixels.size // CHUNK + 1)
            if pixel_range or pixels.dtype.kind == "f":
                pixels = np.concatenate([to_bytes(part, ends) for part in parts])
            else:
                pixels = np.concatenate(
                    [(part.clip(0, 65535).astype(np.uint16) >> 8).astype(np.uint8) for part in parts]
                )
        if self.is_negative:
            pixels = 255 - pixels
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if self.alpha is not None:
            image.putalpha(Image.fromarray(self.alpha))
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        return image

    def some_values(self) -> np.ndarray:
        """About a thousand, from all over the image."""
        return self.values.flat[np.random.default_rng(0).integers(self.values.size, size=1024)]

    def extremes(self) -> list[float] | None:
        """The lowest and the highest value, and between them the same without hot and dead pixels."""
        values = self.values.ravel()
        if values.dtype.kind == "f":
            values = values[np.isfinite(values) & (np.abs(values) < np.float32(NO_DATA))]
        if not values.size:
            return None
        hot = min(4 * self.values.shape[2] + int(values.size * HOT_PIXELS), values.size // 50)
        places = [0, hot, values.size - 1 - hot, values.size - 1]
        return np.partition(values, places)[places].tolist()


def to_bytes(values: np.ndarray, ends: Sequence[float]) -> np.ndarray:
    low, high = ends
    kind = np.promote_types(values.dtype, np.float32)
    inside = np.nan_to_num(values.astype(kind), nan=low).clip(low, high)
    return ((inside - low) * (255 / (high - low))).round().astype(np.uint8)


def is_outside(values: np.ndarray, ends: Sequence[float]) -> np.ndarray:
    """NaN is too."""
    return ~((values >= ends[0]) & (values <= ends[1]))


def is_flattened(values: np.ndarray, ends: Sequence[float], shades: int, of: int) -> bool:
    """Whether more than `of` different values all end within so many `shades` of each other."""
    return np.ptp(to_bytes(values, ends)) <= shades and len(np.unique(values)) > of


def fitting_range(extremes: np.ndarray, are_whole: bool) -> list[float]:
    """From a row of `Deep.extremes` for each image. The ends are round, so that other such images give the same.

    The darkest and the brightest 1% of the images count only as far as they lie within the others' span of them.
    """
    odd = 1 + len(extremes) // 100 if len(extremes) > 3 else 0
    low, high = np.sort(extremes[:, 1])[odd], np.sort(extremes[:, 2])[-1 - odd]
    span = max(high, 0) - min(low, 0) if high > low else np.inf
    near = extremes[(extremes >= low - span) & (extremes <= high + span)]
    low, high = float(near.min()), float(near.max())
    if low < high and not 0 <= low < 0.8 * high:  # They are signed, or all far from 0, as temperatures in kelvin are.
        step = 2.0 ** math.ceil(math.log2((high - low) / 8))
        return [math.floor(low / step) * step, math.ceil(high / step) * step]
    if are_whole or high > 128:
        return [min(low, 0.0), 2.0 ** max(math.ceil(high).bit_length(), 8) - 1]
    if high <= 0 or 0.25 < high <= 1:
        return [min(low, 0.0), 1.0]
    return [0.0, 2.0 ** math.ceil(math.log2(high))]


def as_key(ends: Sequence[float]) -> str:
    return f"data.pixel_range=[{ends[0]:.10g},{ends[1]:.10g}]"
