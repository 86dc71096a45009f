"""A transform that the config names, in place of our crop and augmentation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from samestep import targets
from samestep.data.generators import OwnGenerators
from samestep.data.images.transforms import upright
from samestep.data.settings import ImageSettings
from samestep.errors import UserError

Pixels = np.ndarray | torch.Tensor  # bytes of height x width x 3, or floats of channels x height x width


class OwnTransform:
    def __init__(self, key: str, section: Mapping[str, Any]) -> None:
        self.key = key
        self.transform = targets.build(key, section)
        if not callable(self.transform):
            raise UserError(f"{key} gave a {type(self.transform).__name__}. It must give a callable on a PIL image.")
        self.takes_arrays = any(kind.__module__.startswith("albumentations.") for kind in type(self.transform).__mro__)
        self.generators = OwnGenerators(self.transform)

    def __call__(self, image: Image.Image) -> Pixels:
        image = upright(image)
        self.generators.reseed()
        try:
            result = self.transform(image=np.array(image)) if self.takes_arrays else self.transform(image)
        except (OSError, TypeError, ValueError) as error:  # It must not pass for an unreadable image, and be skipped.
            raise UserError(f"{self.key} fails on a PIL image: {type(error).__name__}: {error}") from error
        if isinstance(result, Mapping) and "image" in result:
            result = result["image"]
        return self._pixels(result)

    def _pixels(self, result: Any) -> Pixels:
        """Arrays have their channels last, and tensors first."""
        if isinstance(result, Image.Image):
            return np.asarray(result.convert("RGB"))
        if isinstance(result, np.ndarray) and result.ndim == 3:
            result = torch.from_numpy(result.copy()).permute(2, 0, 1)
        if torch.is_tensor(result) and result.ndim == 3:
            if result.is_floating_point() and result.shape[2] != 3:
                return result.as_subclass(torch.Tensor)
            if result.dtype == torch.uint8 and len(result) == 3:
                return result.permute(1, 2, 0).numpy()
        found = f"{result.dtype} of shape {list(result.shape)}" if hasattr(result, "shape") else type(result).__name__
        raise UserError(
            f"{self.key} returned {found}. Return a PIL image, an array of height x width x 3, "
            "or a tensor of channels x height x width."
        )


def own_transform(data: ImageSettings, name: str) -> OwnTransform | None:
    """`name` is train_transform or eval_transform."""
    section = data.get(name)
    if not section:
        return None
    if not section.get("_target_"):
        raise UserError(f"data.{name} names no transform. Set data.{name}._target_ to its import path.")
    return OwnTransform(f"data.{name}", section)


def stack(images: list[Any]) -> torch.Tensor:
    shapes = {tuple(image.shape) for image in images}
    if len(shapes) > 1:
        raise UserError(
            f"the images of a batch have the shapes {' and '.join(str(list(shape)) for shape in sorted(shapes)[:2])}. "
            "Have data.train_transform and data.eval_transform resize or crop to one size."
        )
    if torch.is_tensor(images[0]):
        return torch.stack(images)
    return torch.from_numpy(np.stack(images))
