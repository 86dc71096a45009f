"""The data that is used when `data.root` is unset. Both sets come from what is already installed."""

import ast
import sysconfig
from pathlib import Path

import numpy as np
from PIL import Image

from samestep.data.digests import digest
from samestep.data.images import Images
from samestep.data.transforms import Preprocessing
from samestep.settings import Settings

DIGITS = [str(digit) for digit in range(10)]
PACKAGES = ("asyncio", "email", "logging", "unittest")


class Digits(Images):
    """scikit-learn's 1,797 handwritten digits of 8 x 8 pixels (E. Alpaydin and C. Kaynak, CC BY 4.0)."""

    def __init__(self, preprocessing: Preprocessing, data: Settings) -> None:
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


def docstrings() -> list[list[str]]:
    """Docstrings of four packages of Python's standard library, each labelled with its package."""
    found = {}
    for package in PACKAGES:
        for path in sorted((Path(sysconfig.get_path("stdlib")) / package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    found[" ".join((ast.get_docstring(node) or "").split())] = package
    del found[""]
    return [[text, package] for text, package in found.items()]
