"""BatchNorm's running statistics, kept independent of which rank ran which micro-batch."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from samestep.batching.loader import MicroBatch
from samestep.engine.sync_batch_norm import abstaining, samples_on_all_ranks


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, _BatchNorm) for module in model.modules())


class RunningStatistics:
    """All of a model's running means, variances and counters, read and written as one float64 vector."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        layers = [module for module in model.modules() if isinstance(module, _NormBase)]
        batch_norms = [layer for layer in layers if isinstance(layer, _BatchNorm)]
        self.synchronised: list[nn.Module] = [layer for layer in batch_norms if isinstance(layer, nn.SyncBatchNorm)]
        self.alone: list[nn.Module] = [layer for layer in batch_norms if not isinstance(layer, nn.SyncBatchNorm)]
        self.nothing = torch.zeros(0, dtype=torch.float64, device=device)
        by_type: dict[torch.dtype, list[torch.Tensor]] = {}
        for layer in layers:
            for buffer in layer.buffers(recurse=False):
                by_type.setdefault(buffer.dtype, []).append(buffer.view(-1))
        self.groups = [(buffers, [len(buffer) for buffer in buffers]) for buffers in by_type.values()]

    def begin(self) -> None:
        """Before a step."""
        self.before = self._read()

    def change(self) -> torch.Tensor | None:
        """What a micro-batch has done to them. None if the model has no statistics."""
        if not self.groups:
            return None
        return self._read() - self.before

    def put_back(self) -> None:
        self._write(self.before)

    def move(self, changes: torch.Tensor, micro_batches: int) -> None:
        """After a step, by its micro-batches' mean change. `changes` is their sum over all ranks."""
        if self.groups:
            self._write(self.before + changes / max(micro_batches, 1))

    def _read(self) -> torch.Tensor:
        return torch.cat([self.nothing, *(torch.cat(buffers).double() for buffers, _ in self.groups)])

    def _write(self, vector: torch.Tensor) -> None:
        if not self.groups:
            return
        parts = vector.split([sum(sizes) for _, sizes in self.groups])
        for (buffers, sizes), part in zip(self.groups, parts, strict=True):
            torch._foreach_copy_(buffers, part.to(buffers[0].dtype).split(sizes))

    @contextlib.contextmanager
    def taken_for(self, micro: MicroBatch) -> Iterator[None]:
        """A lone sample has no statistics of its own, and is normalised with the running ones."""
        samples = len(micro.samples)
        lone = []
        if samples == 1:
            lone += self.alone
        if self.synchronised and samples_on_all_ranks(samples if micro.real else 0, self.nothing.device) < 2:
            lone += self.synchronised
        frozen = [layer for layer in lone if layer.training]
        for layer in frozen:
            layer.eval()
        with abstaining([] if micro.real else self.synchronised):
            yield
        for layer in frozen:
            layer.train()
