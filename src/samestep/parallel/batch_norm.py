"""BatchNorm: running statistics that do not depend on the layout, and `trainer.sync_batchnorm`."""

import contextlib
import sys
from collections.abc import Iterator

import torch
from torch import nn

from samestep.batching.loader import MicroBatch
from samestep.collectives import Sum
from samestep.errors import UserError
from samestep.torch_private import BatchNorm, NormWithStatistics, foreach_copy_


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, BatchNorm) for module in model.modules())


class RunningStatistics:
    """All of a model's running means, variances and counters, read and written as one float64 vector."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        layers = [module for module in model.modules() if isinstance(module, NormWithStatistics)]
        batch_norms = [layer for layer in layers if isinstance(layer, BatchNorm)]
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

    def put_back_if(self, skip: bool | torch.Tensor) -> None:
        if torch.is_tensor(skip) and self.groups:
            self._write(self.before.where(skip, self._read()))
        elif skip is True:
            self.put_back()

    def move(self, changes: torch.Tensor, micro_batches: int) -> None:
        """After a step, by its micro-batches' mean change. `changes` is their sum over all ranks."""
        if self.groups:
            self._write(self.before + changes / max(micro_batches, 1))

    def _read(self) -> torch.Tensor:
        if not self.groups:
            return self.nothing
        return torch.cat([self.nothing, *(torch.cat(buffers).double() for buffers, _ in self.groups)])

    def _write(self, vector: torch.Tensor) -> None:
        if not self.groups:
            return
        parts = vector.split([sum(sizes) for _, sizes in self.groups])
        for (buffers, sizes), part in zip(self.groups, parts, strict=True):
            foreach_copy_(buffers, part.to(buffers[0].dtype).split(sizes))

    @contextlib.contextmanager
    def taken_for(self, micro: MicroBatch) -> Iterator[None]:
        """A lone sample has no statistics of its own, and is normalised with the running ones."""
        if not (self.alone or self.synchronised):
            yield
            return
        samples = len(micro.samples)
        lone = []
        if samples == 1:
            lone += self.alone
        if self.synchronised:  # The ranks must agree, because a layer joins its collective only if it takes statistics.
            own = torch.full((1,), samples if micro.real else 0, device=self.nothing.device)
            if Sum(own).numbers()[0] < 2:
                lone += self.synchronised
        frozen = [layer for layer in lone if layer.training]
        for layer in frozen:
            layer.eval()
        try:
            with abstaining([] if micro.real else self.synchronised):
                yield
        finally:
            for layer in frozen:
                layer.train()


def synchronise(model: nn.Module) -> nn.Module:
    """torch's converter drops whatever a subclass adds. timm's layers hold their activation, and timm converts them."""
    timm = sys.modules.get("timm.layers")
    known: list[type[nn.Module]] = [BatchNorm, nn.SyncBatchNorm]
    if timm:
        known += [timm.BatchNormAct2d, timm.SyncBatchNormAct]
    for name, layer in model.named_modules():
        if isinstance(layer, BatchNorm) and all(type(layer).forward is not kind.forward for kind in known):
            raise UserError(
                f"trainer.sync_batchnorm would drop the forward method of {name}, a {type(layer).__name__}. "
                "Make it a plain BatchNorm layer followed by the rest, or leave the key false."
            )
    converted: dict[nn.Module, nn.Module] = {}  # A layer can stand in several places.
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if isinstance(layer, BatchNorm) and not isinstance(layer, nn.SyncBatchNorm):
            convert = timm if timm and isinstance(layer, timm.BatchNormAct2d) else nn.SyncBatchNorm
            model.set_submodule(name, converted.setdefault(layer, convert.convert_sync_batchnorm(layer)))
    return model


@contextlib.contextmanager
def abstaining(layers: list[nn.Module]) -> Iterator[None]:
    """For a filler. Each layer joins its collectives with no sample, and gives zeros."""
    inputs = []

    def take_none(layer: nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        inputs.append(arguments[0])
        return arguments[0][:0].to(torch.promote_types(arguments[0].dtype, torch.float32))  # as the others' statistics

    def give_zeros(layer: nn.Module, _: object, nothing: torch.Tensor) -> torch.Tensor:
        maps = inputs.pop()
        # The backward pass must reach the layer and those before it. FSDP needs the same gradients on every rank.
        reached = nothing.sum() + sum(weight.sum() for weight in layer.parameters(recurse=False))
        return (maps + reached.to(maps.dtype)) * 0

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            if isinstance(layer, nn.SyncBatchNorm) and layer.training:
                hooks.enter_context(layer.register_forward_pre_hook(take_none))
                hooks.enter_context(layer.register_forward_hook(give_zeros))
        yield
