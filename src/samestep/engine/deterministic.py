"""Choosing deterministic kernels, and ways round those that a GPU lacks or that are too costly."""

import math
import os
from functools import cache, partial
from typing import Any, Literal

import torch
from lightning import Callback, LightningModule, Trainer
from torch import nn

from samestep.torchmetrics_private import replace_bincount

POOLS: dict[type, tuple[int, bool]] = {  # the dimensions that each pools, and whether it takes the maximum
    nn.AdaptiveAvgPool1d: (1, False),
    nn.AdaptiveAvgPool2d: (2, False),
    nn.AdaptiveAvgPool3d: (3, False),
    nn.AdaptiveMaxPool1d: (1, True),
    nn.AdaptiveMaxPool2d: (2, True),
    nn.AdaptiveMaxPool3d: (3, True),
}
ATTENTION_BACKWARDS = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
)


def choose_kernels(deterministic: bool | Literal["warn"] | None, device: torch.device) -> None:
    """For this process, before the device has computed anything: cuBLAS reads the size of its workspace only once."""
    # With deterministic kernels, torch would first fill each new tensor with NaN, which only a faulty program reads.
    torch.utils.deterministic.fill_uninitialized_memory = not deterministic  # type: ignore[attr-defined]
    if not deterministic:
        return
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True, warn_only=deterministic == "warn")
    _count_with_bincount()
    if deterministic == "warn" and device.type != "cpu":
        _make_attention_deterministic()


class PoolingBySlices(Callback):
    """CUDA's adaptive pooling, which VGG and AlexNet end in, has no deterministic backward pass. Slices have one.

    They stand in during a batch only, so that whoever pickles, scripts or exports the model finds torch's own layers.
    """

    def __init__(self) -> None:
        self.forwards: dict[nn.Module, Any] = {}

    def find_layers(self, model: nn.Module) -> None:
        self.forwards = {}
        for layer in model.modules():
            if type(layer) not in POOLS or getattr(layer, "return_indices", False):
                continue
            dimensions, maximum = POOLS[type(layer)]
            size: Any = layer.output_size
            sizes = [size] * dimensions if isinstance(size, int) else list(size)
            if maximum or set(sizes) != {1}:  # Otherwise torch takes a plain mean.
                self.forwards[layer] = partial(_pool, sizes, maximum)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.find_layers(pl_module)

    def put_in(self, *_: Any, **__: Any) -> None:
        for layer, forward in self.forwards.items():
            layer.forward = forward

    def take_out(self, *_: Any, **__: Any) -> None:
        for layer in self.forwards:
            del layer.forward

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = put_in
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = take_out


def _pool(sizes: list[int | None], maximum: bool, maps: torch.Tensor) -> torch.Tensor:
    for axis, size in zip(range(-1, -len(sizes) - 1, -1), reversed(sizes), strict=True):
        length = maps.shape[axis]
        if size is None or size == length:
            continue
        bounds = [(n * length // size, math.ceil((n + 1) * length / size)) for n in range(size)]
        windows = [maps.narrow(axis, start, end - start) for start, end in bounds]
        maps = torch.stack([window.max(axis).values if maximum else window.mean(axis) for window in windows], axis)
    return maps


def _make_attention_deterministic() -> None:
    """Where torch only warns, it keeps attention's quicker backward passes, and allows cuDNN's, which has no other."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    _strict_attention_backwards()


@cache
def _strict_attention_backwards() -> torch.library.Library:
    """Every call passes BackendSelect on its way to the device's kernel. The cache keeps the library alive."""
    library = torch.library.Library("aten", "IMPL")
    for name in ATTENTION_BACKWARDS:
        strictly = partial(_call_strictly, getattr(torch.ops.aten, name).default)
        library.impl(name, strictly, "BackendSelect", with_keyset=True)
    return library


def _call_strictly(operation: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
    mode = torch.get_deterministic_debug_mode()
    if mode:
        torch.set_deterministic_debug_mode("error")
    try:
        return operation.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *arguments, **options)
    finally:
        torch.set_deterministic_debug_mode(mode)


def _count_with_bincount() -> None:
    """With deterministic kernels, torchmetrics compares every value with every bin.

    For a confusion matrix of 1,000 classes that takes a gigabyte a batch. torch's own `bincount` is deterministic
    as long as it has no weights.
    """
    replace_bincount(_bincount)


def _bincount(x: torch.Tensor, minlength: int | None = None) -> torch.Tensor:
    return torch.bincount(x, minlength=len(x.unique()) if minlength is None else minlength)
