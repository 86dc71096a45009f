"""Where the images and their labels come from."""

from collections.abc import Callable

import numpy as np

from samestep import Samples
from samestep.data.image_sources import Sharded, find_images
from samestep.data.images.digits import Digits, digit_labels
from samestep.data.images.samples import ImageFiles
from samestep.data.images.transforms import Preprocessing
from samestep.data.settings import ImageSettings
from samestep.data.shards.samples import ImageShards

Numbering = Callable[..., np.ndarray]  # from labels, where they were found, and any names for them, to classes


def read_images(split: str, data: ImageSettings, how: Preprocessing, classes_of: Numbering) -> Samples | None:
    """Class folders, a table or shards under `data.root`. Without one, scikit-learn's digits.

    For another source, return a torch Dataset of (height x width x 3 bytes, class), and pass its labels to
    `classes_of`, which keeps their names for predictions.
    """
    if data.root is None:
        classes = classes_of(digit_labels(data), "the built-in data")
        return Digits(how, data, classes) if split == "train" else None
    found = find_images(data.root, split, data)
    if found is None:
        return None
    classes = classes_of(found.class_names(), found.source, found.label_names)
    if isinstance(found, Sharded):
        return ImageShards(found.folder, found.contents, classes.tolist(), how, data)
    return ImageFiles(found, classes, how, data)
