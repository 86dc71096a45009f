"""A model's repeated blocks, and FSDP2, in which each rank keeps a slice of every parameter."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint

from samestep import torch_private
from samestep.collectives import Sum

STACKS = (nn.Sequential, nn.ModuleList)


def blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost composite members of any stack, such as a ResNet's bottlenecks or a transformer's layers."""
    found = []
    for child in module.children():
        inner = blocks(child)
        composite = any(list(part.parameters()) for part in child.children())
        a_stack_itself = isinstance(child, nn.ModuleList) or (isinstance(child, nn.Sequential) and inner)
        if isinstance(module, STACKS) and composite and not a_stack_itself:
            found.append(child)
        else:
            found += inner
    return list(dict.fromkeys(found))


def recompute_activations(model: nn.Module) -> int:
    """Returns the number of blocks. Their second pass moves BatchNorm's statistics, which the step then overwrites."""
    found = blocks(model)
    for block in found:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return len(found)


@contextlib.contextmanager
def without_weights(but_of_width: int | None = None) -> Iterator[None]:
    """Parameters made meanwhile take no memory. Buffers stay real, as many constructors compute with them."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        if weight.is_meta or but_of_width in weight.shape:
            return weight
        return nn.Parameter(weight.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def apply_fsdp(model: nn.Module, device: torch.device, bfloat16: bool = False) -> None:
    """Hand out rank 0's weights a block at a time, so that no other rank ever holds them all.

    With `bfloat16`, blocks are gathered in that type. Autocast would otherwise make a copy of each gathered weight,
    which FSDP knows nothing of and autograd keeps, until every rank holds the whole model.
    """
    halved = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
    for unit in (*blocks(model), model):
        for weight in unit.parameters():
            if isinstance(weight, DTensor):
                continue
            if weight.is_meta:
                empty = torch.empty(weight.shape, dtype=weight.dtype, device=device)
                torch.utils.swap_tensors(weight, nn.Parameter(empty, weight.requires_grad))
            weight.data = weight.data.to(device).contiguous()  # FSDP takes no channels-last weights.
            dist.broadcast(weight.data, 0)
        policy = MixedPrecisionPolicy()
        if bfloat16 and unit is not model and all(weight.dtype == torch.float32 for weight in unit.parameters()):
            policy = halved
            for layer in unit.modules():
                if list(layer.parameters(recurse=False)) and not isinstance(layer, Widening):
                    kind: type = type(layer)
                    layer.__class__ = _widening(kind)
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device).contiguous()
        dist.broadcast(buffer, 0)


class Widening(nn.Module):
    """Mixed into the layers of a block that is gathered in bfloat16, whose code was written for float32 weights.

    Where autocast would not have narrowed a weight, in a norm layer or while it is off, the code gets a float32 copy.
    """

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if not isinstance(value, nn.Parameter) or value.dtype != torch.bfloat16:
            return value
        in_a_norm = isinstance(self, nn.LayerNorm) or (value.ndim < 2 and not isinstance(self, nn.Linear))
        return value.float() if in_a_norm or not torch.is_autocast_enabled(value.device.type) else value


@cache
def _widening(kind: type) -> type:
    return Widening if kind is nn.Module else type(kind.__name__, (kind, Widening), {})


def is_sharded(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part that this rank holds, sharing its memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def copy_into(target: torch.Tensor, whole: torch.Tensor) -> None:
    target.copy_(_sliced_like(target, whole) if isinstance(target, DTensor) else whole)


def total_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Over all ranks' slices, if the tensors are sharded."""
    if len({(type(tensor), tensor.dtype, tensor.device, tensor.layout) for tensor in tensors}) == 1:
        first = tensors[0]
        if type(first) is torch.Tensor and first.layout == torch.strided:  # The same, without sorting them by kind.
            return torch.linalg.vector_norm(torch.stack(torch_private.foreach_norm(tensors)))
    norm = torch.nn.utils.get_total_norm([local(tensor) for tensor in tensors])
    return Sum(norm.square()).tensor().sqrt() if any(map(is_sharded, tensors)) else norm


def on_whole_tensors(kind: Any) -> Any:
    """The optimizer class `kind`, taking its step on one gathered parameter at a time. Its state stays sliced."""

    def whole(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def step(self: torch.optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        trained = [(group, weight) for group in self.param_groups for weight in group["params"]]
        for group, weight in trained:
            if weight.grad is None:
                continue
            gathered = whole(weight.detach())
            gathered.grad = whole(weight.grad)
            single = kind([group | {"params": [gathered]}])
            single.state[gathered] = {key: whole(value) for key, value in self.state[weight].items()}
            single.step()
            copy_into(weight.detach(), gathered)
            for key, value in single.state[gathered].items():
                self.state[weight][key] = _sliced_like(weight, value) if value.shape == weight.shape else value
        return loss

    return type(kind.__name__, (kind,), {"step": step})


def _sliced_like(target: DTensor, whole: torch.Tensor) -> torch.Tensor:
    return distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
