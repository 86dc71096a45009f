"""From a file or a PIL image to 8 bits, with a word about whatever that loses."""

import io
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from samestep.data.images.decoding import TIFF_STARTS, ManyBands, decode
from samestep.data.images.depth import Deep, as_key, is_flattened, is_outside
from samestep.errors import UserError

log = logging.getLogger(__name__)
MAY_BE_DEEP = ("PNG", "TIFF", "PPM")


class Decoder:
    """Gives images of 8 bits, and says once of each kind of loss that it happens."""

    def __init__(
        self, pixel_range: Sequence[float] | None, bands: Sequence[int] | None, is_lossy: bool = False
    ) -> None:
        """If it `is_lossy`, an image that loses bands or depth gets a warning, and is not refused."""
        self.pixel_range, self.bands, self.is_lossy = pixel_range, bands, is_lossy
        self.said: set[str] = set()

    def open(self, content: bytes, name: Callable[[], str]) -> Image.Image:
        """`name` is asked only for a warning."""
        try:
            image = decode(content, self.bands)
        except ManyBands as error:
            if self.bands or not self.is_lossy:
                raise
            image = _as_pillow_reads(content, error)
            self._warn("dropped", name, f"is read as in the run, and loses bands: {error}")
        if self.bands and not content.startswith(TIFF_STARTS) and not isinstance(image, Deep):
            self._warn("bands", name, "is no TIFF, so data.bands does not apply to it")
        return self.scaled(image, name)

    def given(self, image: Any) -> Image.Image:
        """A path, a file or a PIL image from a program. One that is still as in its file is read from there."""
        name = partial(str, getattr(image, "filename", image) or "an image")
        if not isinstance(image, Image.Image):
            return self.open(image.read() if hasattr(image, "read") else Path(image).read_bytes(), name)
        content = _file_of(image)
        if content:
            return self.open(content, name)
        if self.pixel_range and image.mode in ("L", "RGB", "RGBA") and image.format in (None, *MAY_BE_DEEP):
            self._warn("cut", name, "may have been cut to 8 bits by Pillow. If its file has more, pass its path")
        return self.scaled(image, name)

    def scaled(self, image: Image.Image | Deep, name: Callable[[], str]) -> Image.Image:
        if isinstance(image, Image.Image):
            deep = Deep.of(image)
            return self.scaled(deep, name) if deep else image
        if image.values.dtype != np.uint8:
            ends, low, high = image.ends(self.pixel_range), image.values.min(), image.values.max()
            if not (self.pixel_range or self.is_lossy or image.fills(ends)):
                raise UserError(
                    f"{name()} has more than 8 bits, with values from {low:g} to {high:g}, but the training images "
                    "that were sampled to find a range had only 8. Say what is black and white, as in "
                    "'data.pixel_range=[0,4095]' for 12 bits, or convert it to 8 bits."
                )
            fix = "If that loses what matters, train with another range"
            if not ends[0] <= low <= high <= ends[1]:
                if "clipped" not in self.said:
                    count = f"{is_outside(image.values, ends).sum():,} of {image.values.size:,} values"
                    self._warn("clipped", name, f"has {count} outside {as_key(ends)}, which are clipped. {fix}")
            elif self._flattens(image, ends):
                self._warn("flat", name, f"({low:g} to {high:g}) is nearly constant under {as_key(ends)}. {fix}")
        return image.scaled(self.pixel_range)

    def _flattens(self, image: Deep, ends: Sequence[float]) -> bool:
        """Under the data's own range, a dark image is only dark."""
        if self.pixel_range:
            return is_flattened(image.some_values(), ends, shades=1, of=32)
        return is_flattened(image.some_values(), ends, shades=16, of=1)

    def _warn(self, kind: str, name: Callable[[], str], words: str) -> None:
        if kind not in self.said:
            self.said.add(kind)
            log.warning(f"warning: {name()} {words}. Further such images are not named.")


def _as_pillow_reads(content: bytes, refusal: ManyBands) -> Image.Image:
    try:
        return Image.open(io.BytesIO(content))
    except Image.UnidentifiedImageError:
        raise refusal from None


def _file_of(image: Image.Image) -> bytes | None:
    """Of the formats of which Pillow may lose something."""
    if not isinstance(image, ImageFile.ImageFile) or image.format not in MAY_BE_DEEP or image.tell():
        return None
    if image.tile and image.fp:  # It is not decoded yet, so nothing can have changed it.
        image.fp.seek(0)
        return image.fp.read()
    if image.filename and Path(str(image.filename)).is_file():
        with Image.open(image.filename) as stored:
            if stored.tobytes() == image.tobytes():
                return Path(str(image.filename)).read_bytes()
    return None
