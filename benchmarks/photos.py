"""JPEG files of ImageNet's usual size, cut from scikit-learn's two sample photos."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images


def write_photos(folder: Path, count: int, size: tuple[int, int] = (500, 375)) -> Path:
    rng, photos = np.random.default_rng(count), [Image.fromarray(pixels) for pixels in load_sample_images().images]
    for index in range(count):
        left, top = rng.uniform(0, 140), rng.uniform(0, 52)
        path = folder / f"class{index % 2}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        photos[index % 2].resize(size, box=(left, top, left + 500, top + 375)).save(path, quality=92)
    return folder
