"""From a file's bytes to an image of 8 bits, with a word about whatever that loses."""

import io
import logging
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from samestep.data.images.depth import Deep, as_key, is_flattened, is_outside
from samestep.errors import UserError, require

log = logging.getLogger(__name__)

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # It would remark on an odd tag each time a file is read.
PIXEL_LIMIT = 500_000_000  # Pillow's own limit refuses a 200-megapixel phone photo.
Image.MAX_IMAGE_PIXELS = PIXEL_LIMIT // 2  # It refuses at twice this, from the file's header.
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
DEEP_COLOUR_PNG = (b"\x10\x02", b"\x10\x04", b"\x10\x06")  # its header's depth and colour type
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = range(3)  # of a TIFF's photometric tag
ALPHA = ((1,), (2,))  # of its extra samples
NOT_ALPHA = "bands (the last is marked as alpha, but does not look like transparency)"
UNREADABLE = (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError)
MAY_BE_DEEP = ("PNG", "TIFF", "PPM")


class ManyBands(ValueError):
    def __init__(self, found: str) -> None:
        super().__init__(f"it has {found}. Choose one or three, as in 'data.bands=[0]' or 'data.bands=[0,1,2]'")


def decode(content: bytes, bands: Sequence[int] | None = None) -> Image.Image | Deep:
    """Raises one of UNREADABLE for a bad file."""
    try:
        if content.startswith(TIFF_STARTS):
            return _tiff(content, bands)
        return _other(content, bands)
    except (RuntimeError, LookupError, TypeError, ArithmeticError, struct.error) as error:  # the codecs' own
        raise ValueError(f"it is damaged, or of a kind that cannot be decoded ({error})") from error


def is_heif(content: bytes) -> bool:
    """HEIC or AVIF. They state their depth, and are decoded to 8 bits by it."""
    return content[4:8] == b"ftyp"


def read_heic() -> None:
    require("pillow_heif", "heic").register_heif_opener()


def _other(content: bytes, bands: Sequence[int] | None) -> Image.Image | Deep:
    if is_heif(content) and content[8:12] in HEIF_BRANDS and b"avif" not in content[12:32]:
        read_heic()
    image = Image.open(io.BytesIO(content))
    if is_heif(content):
        image.load()  # here, where its codec's errors are known for what they are
    if image.format == "PNG" and content[24:26] in DEEP_COLOUR_PNG:
        import imagecodecs

        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        values = imagecodecs.png_decode(content)
        if bands or values.shape[2] == 3 or not 0 < values[..., -1].max() < 2**13:
            return _channels(values, bands)._replace(orientation=orientation)
        raise ManyBands(f"{values.shape[2]} {NOT_ALPHA}")
    if content.startswith(b"P6") and content[: image.tile[0].offset].split()[-1] == b"65535":
        values = np.frombuffer(content, ">u2", 3 * image.width * image.height, image.tile[0].offset)
        return Deep(values.reshape(image.height, image.width, 3))
    return Deep.of(image) or image


def _tiff(content: bytes, bands: Sequence[int] | None) -> Image.Image | Deep:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        first, *others = (page.aspage() for page in file.pages)
        if first.imagewidth * first.imagelength * first.imagedepth > PIXEL_LIMIT:
            raise ValueError(f"it exceeds the limit of {PIXEL_LIMIT} pixels")
        if first.dtype is not None and first.dtype.kind == "c":
            raise ValueError("its values are complex numbers")
        if others and file.is_shaped and _ends_in_bands(file.series[0]):
            count = file.series[0].shape[2]
            if not bands or max(bands) >= count:
                raise ManyBands(f"{count} bands")
            return Deep(file.asarray(maxworkers=1)[..., bands])
        pages = [first, *(page for page in others if not _is_preview(page, first))]
        planes = [(page, number) for page in pages for number in range(page.samplesperpixel * page.imagedepth)]
        if bands and len(planes) > 1 and [*bands] != [*range(first.samplesperpixel)]:
            return _as_tagged(_chosen(planes, bands), first)
        if not bands and len(pages) > 1:
            raise ManyBands(f"{len(pages)} pages with {len(planes)} bands in all")
        if first.imagedepth > 1 or (_has_extra_bands(first) and first.extrasamples not in ALPHA):
            raise ManyBands(f"{len(planes)} bands")
        if first.extrasamples in ALPHA:
            _check_alpha(_planes(first))
        if first.photometric > RGB or (first.dtype in (np.uint8, bool) and not _is_colour_in_grey(first)):
            return Image.open(io.BytesIO(content))
        return _as_tagged(_channels(_planes(first), None), first)


def _chosen(planes: list[tuple[Any, int]], bands: Sequence[int]) -> Deep:
    """`planes` has each band's page, and its place in that."""
    if max(bands) >= len(planes):
        raise ManyBands(f"only {len(planes)} bands, which data.bands counts from 0")
    decoded = cache(_planes)
    return Deep(np.stack([decoded(page)[..., number] for page, number in (planes[band] for band in bands)], 2))


def _as_tagged(image: Deep, page: Any) -> Deep:
    return image._replace(orientation=int(page.tags.valueof("Orientation", 1)), is_negative=_is_negative(page))


def _ends_in_bands(series: Any) -> bool:
    """tifffile writes an array of height x width x bands with a page for each row, and notes its shape."""
    return len(series.pages) > 1 and series.ndim == 3 and series.shape[2] < min(series.shape[:2])


def _is_preview(page: Any, first: Any) -> bool:
    is_small = 2 * page.imagewidth * page.imagelength < first.imagewidth * first.imagelength
    return page.is_reduced or page.is_mask or is_small


def _has_extra_bands(page: Any) -> bool:
    """CMYK is the one set of colours that is neither one nor three."""
    return page.samplesperpixel not in (1, 3) and (bool(page.extrasamples) or page.photometric <= RGB)


def _is_colour_in_grey(page: Any) -> bool:
    """GDAL writes three bands as grey with two extras, unless it is told that they are colours."""
    return page.photometric == BLACK_IS_ZERO and page.samplesperpixel > 2


def _is_negative(page: Any) -> bool:
    return page.photometric == WHITE_IS_ZERO and "PhotometricInterpretation" in page.tags


def _planes(page: Any) -> np.ndarray:
    """Height x width x bands."""
    values = np.moveaxis(page.asarray(squeeze=False, maxworkers=1), (2, 3), (0, 1))
    if values.dtype == bool:
        values = values * np.uint8(255)
    return values.reshape(page.imagelength, page.imagewidth, -1)


def _channels(values: np.ndarray, bands: Sequence[int] | None) -> Deep:
    count = values.shape[2]
    if bands:
        return Deep(values[..., bands])
    if count in (1, 3):
        return Deep(values)
    alpha = values[..., -1]
    return Deep(values[..., :-1], (alpha / _opaque(alpha) * 256).clip(0, 255).astype(np.uint8))


def _opaque(alpha: np.ndarray) -> int:
    return 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max


def _check_alpha(values: np.ndarray) -> None:
    """Writers of TIFFs call any fourth band alpha, be it infrared. Transparency is even, or is solid in parts."""
    alpha = values[..., -1]
    opaque, high = _opaque(alpha), alpha.max()
    is_even = alpha.min() == high and (high == 0 or opaque / 8 < high <= opaque)
    if not is_even and (high != opaque or np.mean((alpha == 0) | (alpha == opaque)) < 0.05):
        raise ManyBands(f"{values.shape[2]} {NOT_ALPHA}")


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
