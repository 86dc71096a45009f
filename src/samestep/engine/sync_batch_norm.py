"""`trainer.sync_batchnorm`: BatchNorm whose statistics span the micro-batches that the ranks run at one time."""

import contextlib
import sys
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from samestep.engine.collectives import Sum
from samestep.errors import UserError


def synchronise(model: nn.Module) -> nn.Module:
    """torch's converter drops whatever a subclass adds. timm's layers hold their activation, and timm converts them."""
    timm = sys.modules.get("timm.layers")
    known: list[type[nn.Module]] = [_BatchNorm, nn.SyncBatchNorm]
    if timm:
        known += [timm.BatchNormAct2d, timm.SyncBatchNormAct]
    for name, layer in model.named_modules():
        if isinstance(layer, _BatchNorm) and all(type(layer).forward is not kind.forward for kind in known):
            raise UserError(
                f"trainer.sync_batchnorm would drop the forward method of {name}, a {type(layer).__name__}. "
                "Make it a plain BatchNorm layer followed by the rest, or leave the key false."
            )
    converted: dict[nn.Module, nn.Module] = {}  # A layer can stand in several places.
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if isinstance(layer, _BatchNorm) and not isinstance(layer, nn.SyncBatchNorm):
            convert = timm if timm and isinstance(layer, timm.BatchNormAct2d) else nn.SyncBatchNorm
            model.set_submodule(name, converted.setdefault(layer, convert.convert_sync_batchnorm(layer)))
    return model


def samples_on_all_ranks(own: int, device: torch.device) -> int:
    """The ranks must agree on whether a layer takes statistics, because only then does it join its collective."""
    return int(Sum(torch.full((1,), own, device=device)).numbers()[0])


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
