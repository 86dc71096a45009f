"""The digest of a task's weights and buffers. Two runs are the same run if it is equal."""

import hashlib
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from samestep.collectives import rank
from samestep.parallel.fsdp import is_sharded, local

LENGTH = 16  # hexadecimal digits
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


def tensor_digest(tensor: torch.Tensor) -> str:
    """Of its type, shape and values. For a sharded one, on every rank at once."""
    whole = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]
    hasher = hashlib.sha256(f"{whole.dtype} {list(whole.shape)}".encode())
    values = whole.to_dense().cpu().clone(memory_format=torch.contiguous_format)
    hasher.update(values.view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def tensor_digests(module: nn.Module, device: torch.device) -> Iterator[tuple[str, str]]:
    """By name. All ranks must go through it, and rank 0 gets them."""
    for name, tensor in module.state_dict().items():
        if is_sharded(tensor):
            tensor = tensor.to(device).full_tensor()
        if torch.is_tensor(tensor) and rank() == 0:
            yield name, tensor_digest(tensor)


def checksums(tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Of this rank's part of each, and far quicker than a digest: the sum of the bit patterns, in any order."""
    sums = []
    for tensor in tensors.values():
        integer = INTEGERS[tensor.element_size()]
        sums.append(local(tensor).detach().view(integer).sum(dtype=integer).long())
    return dict(zip(tensors, torch.stack(sums).tolist() if sums else [], strict=True))


def weights_digest(module: nn.Module, device: torch.device) -> str:
    """On every rank at once. Only rank 0's result counts."""
    lines = sorted(f"{name} {digest}\n" for name, digest in tensor_digests(module, device))
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:LENGTH]
