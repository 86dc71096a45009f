"""Convolutions on very small maps, as one matrix product.

Small images end in maps of a few pixels, where the weights are far larger than the activations. PyTorch's CPU kernel
then spends much of the backward pass copying the weights' gradient between layouts.
"""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

SMALL_MAP = 16  # pixels


class Convolution(nn.Conv2d):
    padding: Any

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        if not (self.training and maps.is_cpu and maps.shape[2] * maps.shape[3] <= SMALL_MAP):
            return super().forward(maps)
        (tall, wide), (down, across), (top, left) = self.kernel_size, self.stride, self.padding
        pixels = F.pad(maps.permute(0, 2, 3, 1), (0, 0, left, left, top, top))
        rows, columns = pixels.shape[1] - tall + 1, pixels.shape[2] - wide + 1
        taps = [pixels[:, y : y + rows : down, x : x + columns : across] for y, x in product(range(tall), range(wide))]
        return F.linear(torch.cat(taps, 3), self.weight.permute(0, 2, 3, 1).flatten(1), self.bias).permute(0, 3, 1, 2)


def multiply_small_maps(model: nn.Module) -> None:
    """In place, so that the weights keep their names."""
    for layer in model.modules():
        plain = type(layer) is nn.Conv2d and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        if plain and not isinstance(layer.padding, str):
            layer.__class__ = Convolution
