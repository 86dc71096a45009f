"""A sheet of images with captions, as a PNG file."""

import io
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont

COLUMNS = 8
SMALLEST, LARGEST = 128, 256  # pixels of an image's longer side
GAP, LINE = 8, 17  # pixels between images, and for a line of a caption


def as_bytes(images: list[torch.Tensor]) -> tuple[list[torch.Tensor], str | None]:
    """Each as bytes of height x width x 3, and how that was done if it was not plain.

    A transform's floats have their channels first, and may have been normalised in any way. Stretching each channel
    from its least to its greatest value over all the images undoes that, provided some pixel is black and some white.
    """
    if not images[0].is_floating_point() or images[0].shape[2] == 3:  # Mixup leaves our bytes as floats.
        return [image.float().round().clamp(0, 255).byte() for image in images], None
    channels = len(images[0])
    shown = [(image[:3] if channels >= 3 else image[:1]).float().permute(1, 2, 0) for image in images]
    values = torch.cat([image.flatten(0, 1) for image in shown])
    how = f"the transform gives floats from {values.min():.3g} to {values.max():.3g}"
    low, high = values.nan_to_num(0, 0, 0).aminmax(dim=0)
    if low.min() >= 0 and high.max() <= 1:
        low, high = torch.zeros(1), torch.ones(1)
        how += ", and the sheet shows 0 as black and 1 as white"
    else:
        how += ", and the sheet stretches each channel from black to white"
    if channels not in (1, 3):
        how += f". It shows the first {shown[0].shape[2]} of {channels} channels"
    scaled = [((image - low) / (high - low).clamp(min=1e-12)).nan_to_num().clamp(0, 1) for image in shown]
    return [(255 * image).round().byte().expand(-1, -1, 3) for image in scaled], how


def draw_sheet(images: Sequence[torch.Tensor], captions: Sequence[Sequence[str]]) -> bytes:
    """`images` are bytes of height x width x 3. Each has the lines of its caption below it."""
    tiles = [_tile(image) for image in images]
    width, height = max(SMALLEST, *(tile.width for tile in tiles)), max(tile.height for tile in tiles)
    across, down = width + GAP, height + LINE * max(map(len, captions)) + GAP
    columns = min(len(tiles), max(COLUMNS, math.isqrt(len(tiles))))
    sheet = Image.new("RGB", (GAP + columns * across, GAP + math.ceil(len(tiles) / columns) * down), "white")
    pen = ImageDraw.Draw(sheet)
    for number, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        left, top = GAP + number % columns * across, GAP + number // columns * down
        sheet.paste(tile, (left, top))
        for line, text in enumerate(caption):
            pen.text((left, top + height + 2 + line * LINE), _shortened(text, width), "black", _font())
    file = io.BytesIO()
    sheet.save(file, "PNG")
    return file.getvalue()


def can_draw(text: str) -> bool:
    """Whether the font has every character. For one that it lacks, it draws the same box as for U+FFFF."""
    return all(_glyph(character) != _glyph("\uffff") for character in text if character != " ")


@cache
def _glyph(character: str) -> bytes:
    return bytes(_font().getmask(character))


@cache
def _font() -> Any:
    """Most Linux systems have DejaVu, which covers many alphabets. Pillow's own font has little more than ASCII."""
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 13)
    except OSError:
        return ImageFont.load_default(13)


def _tile(pixels: torch.Tensor) -> Image.Image:
    """A small image is enlarged by a whole factor, so that its pixels stay as they are."""
    image = Image.fromarray(pixels.contiguous().numpy())
    factor = math.ceil(SMALLEST / max(image.size))
    image = image.resize((factor * image.width, factor * image.height), Image.Resampling.NEAREST)
    image.thumbnail((LARGEST, LARGEST))
    return image


def _shortened(text: str, width: int) -> str:
    if _font().getlength(text) <= width:
        return text
    text = text[:width]
    while _font().getlength(f"{text}...") > width:
        text = text[:-1]
    return f"{text}..."
