"""The digest of a task's weights and buffers. Two runs are the same run if it is equal."""

import hashlib
from collections.abc import Iterator

import torch
from torch import nn

from samestep.engine.collectives import rank
from samestep.engine.fsdp import is_sharded

LENGTH = 16  # hexadecimal digits


def tensor_digests(module: nn.Module, device: torch.device) -> Iterator[tuple[str, str]]:
    """By name, of each tensor's type, shape and values. All ranks must go through it, and rank 0 gets them."""
    for name, tensor in module.state_dict().items():
        if is_sharded(tensor):
            tensor = tensor.to(device).full_tensor()
        if torch.is_tensor(tensor) and rank() == 0:
            hasher = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
            values = tensor.to_dense().cpu().clone(memory_format=torch.contiguous_format)
            hasher.update(values.view(-1).view(torch.uint8).numpy().data)
            yield name, hasher.hexdigest()


def weights_digest(module: nn.Module, device: torch.device) -> str:
    """On every rank at once. Only rank 0's result counts."""
    lines = sorted(f"{name} {digest}\n" for name, digest in tensor_digests(module, device))
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:LENGTH]
