"""BatchNorm's running statistics, kept independent of which rank ran which micro-batch."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, _BatchNorm) for module in model.modules())


class RunningStatistics:
    """All of a model's running means, variances and counters, read and written as one float64 vector."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.layers = [module for module in model.modules() if isinstance(module, _NormBase)]
        self.nothing = torch.zeros(0, dtype=torch.float64, device=device)
        by_type: dict[torch.dtype, list[torch.Tensor]] = {}
        for layer in self.layers:
            for buffer in layer.buffers(recurse=False):
                by_type.setdefault(buffer.dtype, []).append(buffer.view(-1))
        self.groups = [(buffers, [len(buffer) for buffer in buffers]) for buffers in by_type.values()]

    def read(self) -> torch.Tensor:
        return torch.cat([self.nothing, *(torch.cat(buffers).double() for buffers, _ in self.groups)])

    def write(self, vector: torch.Tensor) -> None:
        parts = vector.split([sum(sizes) for _, sizes in self.groups]) if self.groups else ()
        for (buffers, sizes), part in zip(self.groups, parts, strict=True):
            torch._foreach_copy_(buffers, part.to(buffers[0].dtype).split(sizes))

    @contextlib.contextmanager
    def frozen(self, freeze: bool) -> Iterator[None]:
        """Normalise with the running statistics: a lone sample has none of its own."""
        layers = [layer for layer in self.layers if layer.training and isinstance(layer, _BatchNorm)] if freeze else []
        for layer in layers:
            layer.eval()
        yield
        for layer in layers:
            layer.train()
