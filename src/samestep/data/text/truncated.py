"""Telling which texts were truncated, for the predictions and the result."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from samestep.data.samples import Samples
from samestep.data.subsets import origin, positions
from samestep.data.text.samples import Texts

INPUT_TRUNCATED, ANSWER_TRUNCATED = "input_truncated", "answer_truncated"  # columns of the predictions


class TextBatch(NamedTuple):
    """What `batch_of` makes of texts that a Python program holds."""

    inputs: dict[str, torch.Tensor]
    truncated: list[bool]


def are_truncated(samples: Samples, indices: ArrayLike) -> np.ndarray:
    """A flag for each of the `indices`. `samples` are `Texts`, or a part of them."""
    whole = origin(samples)
    assert isinstance(whole, Texts)
    return whole.truncated[positions(samples, indices)]
