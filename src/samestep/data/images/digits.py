"""The images that are used when `data.root` is unset. They come with scikit-learn."""

import numpy as np
from PIL import Image

from samestep.data.digests import digest
from samestep.data.images.samples import Images
from samestep.data.images.transforms import Preprocessing
from samestep.data.settings import ImageSettings

DIGITS = [str(digit) for digit in range(10)]


class Digits(Images):
    """scikit-learn's 1,797 handwritten digits of 8 x 8 pixels (E. Alpaydin and C. Kaynak, CC BY 4.0)."""

    def __init__(self, preprocessing: Preprocessing, data: ImageSettings) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        super().__init__(preprocessing, data)
        self.classes = digits.target
        self.pixels = (digits.images * 255 / 16).astype(np.uint8)

    def __len__(self) -> int:
        return len(self.pixels)

    def open(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index])

    def fingerprint(self) -> str:
        return digest(self.pixels, self.classes)
