"""Ways round the kernels that `trainer.deterministic` refuses on a GPU, or makes too costly."""

import math
import sys
from functools import partial

import torch
from torch import nn

POOLS: dict[type, tuple[int, bool]] = {  # the dimensions that each pools, and whether it takes the maximum
    nn.AdaptiveAvgPool1d: (1, False),
    nn.AdaptiveAvgPool2d: (2, False),
    nn.AdaptiveAvgPool3d: (3, False),
    nn.AdaptiveMaxPool1d: (1, True),
    nn.AdaptiveMaxPool2d: (2, True),
    nn.AdaptiveMaxPool3d: (3, True),
}


def pool_by_slices(model: nn.Module) -> None:
    """CUDA's adaptive pooling, which VGG and AlexNet end in, has no deterministic backward pass. Slices have one."""
    for layer in model.modules():
        if type(layer) in POOLS and not getattr(layer, "return_indices", False):
            layer.forward = partial(_pool, layer.output_size, *POOLS[type(layer)])  # type: ignore[arg-type]


def _pool(
    output_size: int | tuple[int | None, ...], dimensions: int, maximum: bool, maps: torch.Tensor
) -> torch.Tensor:
    sizes = [output_size] * dimensions if isinstance(output_size, int) else list(output_size)
    if not maximum and all(size == 1 for size in sizes):
        return maps.mean(tuple(range(-dimensions, 0)), keepdim=True)
    for axis, size in zip(range(-1, -dimensions - 1, -1), reversed(sizes), strict=True):
        length = maps.shape[axis]
        if size is None or size == length:
            continue
        bounds = [(n * length // size, math.ceil((n + 1) * length / size)) for n in range(size)]
        windows = [maps.narrow(axis, start, end - start) for start, end in bounds]
        maps = torch.stack([window.max(axis).values if maximum else window.mean(axis) for window in windows], axis)
    return maps


def count_with_bincount() -> None:
    """With deterministic kernels, torchmetrics compares every value with every bin.

    For a confusion matrix of 1,000 classes that takes a gigabyte a batch. torch's own `bincount` is deterministic
    as long as it has no weights. Each of torchmetrics' modules holds the function under its own name.
    """
    for name, module in list(sys.modules.items()):
        if name.startswith("torchmetrics.") and "_bincount" in vars(module):
            module._bincount = _bincount  # type: ignore[attr-defined]


def _bincount(x: torch.Tensor, minlength: int | None = None) -> torch.Tensor:
    return torch.bincount(x, minlength=len(x.unique()) if minlength is None else minlength)
