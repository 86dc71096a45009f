"""The images that are used when `data.root` is unset. They come with scikit-learn."""

import json

import numpy as np
from PIL import Image

from samestep.data.digests import digest
from samestep.data.images.samples import Images
from samestep.data.images.transforms import Preprocessing
from samestep.data.settings import ImageSettings
from samestep.data.tables.answers import LabelSets
from samestep.seeds import derive

DIGITS = [str(digit) for digit in range(10)]
TRAITS = {"even": "02468", "prime": "2357", "large": "56789"}


def digit_labels(data: ImageSettings) -> list[str]:
    """Return the labels of the ten built-in digits. `data` is the task's `data_settings`.

    A label is the digit itself. For multi-label, it is the list of the digit's traits, which is empty for 1.
    """
    if isinstance(data["label_column"], LabelSets):
        return [json.dumps([trait for trait in TRAITS if digit in TRAITS[trait]]) for digit in DIGITS]
    return DIGITS


class Digits(Images):
    """The built-in images: scikit-learn's handwritten digits of 8 x 8 pixels (E. Alpaydin and C. Kaynak, CC BY 4.0).

    Args:
        preprocessing: The task's `preprocessing`.
        data: The task's `data_settings`.
        targets: What the task's `named_classes` returns for `digit_labels`. Multi-label and regression need it.
    """

    def __init__(self, preprocessing: Preprocessing, data: ImageSettings, targets: np.ndarray | None = None) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        super().__init__(preprocessing, data)
        self.classes = digits.target
        if targets is not None and targets.ndim > 1:
            self.set_targets(targets, digits.target)
        self.pixels = (digits.images * 255 / 16).astype(np.uint8)

    def __len__(self) -> int:
        return len(self.pixels)

    def open(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index])

    def sample_hashes(self) -> np.ndarray:
        return np.array([derive(pixels.tobytes().hex()) for pixels in self.pixels], np.uint64)

    def fingerprint(self) -> str:
        return digest(self.pixels, self.classes if self.codes is None else self.codes)
