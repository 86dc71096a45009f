"""What a few hundred of a split's images say of the depth of all."""

import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from samestep.data.images.decoding import UNREADABLE, ManyBands, decode, is_heif
from samestep.data.images.depth import Deep, as_key, fitting_range, is_flattened, is_outside
from samestep.data.images.samples import Images
from samestep.data.samples import spread
from samestep.data.storage import filesystem
from samestep.data.storage.shared import Arrays, compute_once
from samestep.errors import UserError

log = logging.getLogger(__name__)
IMAGES = 256  # those that the fingerprint reads too. Of 8 bits, only the header is decoded.
THREADS = 4
FEW = 3  # So few images may all be dark, or bright, by chance.
MARKERS = {-32768, -32767, -9999, -999, 32767, 65535}  # of what is missing, in maps and scans


class Finding(NamedTuple):
    extremes: list[float]
    values: np.ndarray
    is_whole: bool


def find_range(
    images: Images, name: str, given: list[float] | None, inherited: list[float] | None
) -> list[float] | None:
    """`given` is the user's, and `inherited` that of the first weights. None: there is no image of more than 8 bits."""
    found = compute_once(f"survey {name}", lambda: _survey(images))
    if given and not found:
        log.warning(f"warning: data.pixel_range is for images of more than 8 bits, and none was found in {name}.")
    if given or not found:
        return given or inherited
    extremes, values, whole = found["extremes"], found["values"], found["whole"]
    if whole.any() and not whole.all() and extremes[~whole].max() <= 1:
        raise UserError(
            f"{name} has images of whole numbers beside floats up to 1, and no one range shows both. "
            "Convert them to one kind, or set data.pixel_range."
        )
    own = fitting_range(extremes, bool(whole.all()))
    if inherited:
        _check_suits(inherited, found, name, "the first weights were")
    for marker in {values.min(), values.max()} & MARKERS:
        rest = values[values != marker]
        if not inherited and rest.size and is_flattened(rest, own, shades=8, of=64):
            raise UserError(
                f"the images in {name} hold the value {marker:g}, beside which all others are nearly alike. If it "
                f"marks what is missing, set '{as_key([rest.min(), rest.max()])}', and else '{as_key(own)}'."
            )
    return inherited or own


def check_range(images: Images, name: str, kept: list[float] | None) -> None:
    """Refuses, before they are used, further images that the range which a model has `kept` would not show."""
    found = compute_once(f"survey {name}", lambda: _survey(images))
    if found and not kept:
        images.open(int(found["indices"][found["extremes"][:, 2].argmin()]))  # Its decoder judges the darkest.
    elif kept and len(found.get("indices", ())) > FEW:
        _check_suits(kept, found, name, "the model was")


def _check_suits(ends: list[float], found: Arrays, name: str, whose: str) -> None:
    own, values = fitting_range(found["extremes"], bool(found["whole"].all())), found["values"]
    if own != ends and (is_outside(values, ends).mean() > 0.25 or is_flattened(values, ends, shades=16, of=1)):
        raise UserError(
            f"{whose} trained with {as_key(ends)}, under which much of the images in {name} is "
            f"lost. Set '{as_key(own)}', which fits them, or the former to keep it."
        )


def _survey(images: Images) -> Arrays:
    def look(index: int) -> Finding | ManyBands | None:
        with contextlib.suppress(*UNREADABLE, MemoryError, filesystem.Unreadable):  # It is named when loaded.
            try:
                content = images.content(index)
                image = None if is_heif(content) else decode(content, images.decoder.bands)
            except ManyBands as error:
                return error
            if isinstance(image, Deep) and image.values.dtype != np.uint8 and (extremes := image.extremes()):
                return Finding(extremes, image.some_values(), image.values.dtype.kind != "f")
        return None

    has_files = type(images).content is not Images.content
    indices = spread(len(images), IMAGES).tolist() if has_files else []
    with ThreadPoolExecutor(THREADS) as pool:
        results = dict(zip(indices, pool.map(look, indices), strict=True))
    refused = [index for index in indices if isinstance(results[index], ManyBands)]
    if refused and (not images.skip or 2 * len(refused) >= len(indices)):
        raise UserError(f"cannot use the image {images.path(refused[0])}: {results[refused[0]]}.")
    found = {index: result for index, result in results.items() if isinstance(result, Finding)}
    if not found:
        return {}
    extremes, values, whole = map(np.array, zip(*found.values(), strict=True))
    return {"indices": np.array([*found]), "extremes": extremes, "values": values, "whole": whole}
