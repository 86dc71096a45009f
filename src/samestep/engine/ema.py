"""An exponential moving average of the weights, which evaluation and export use in their place."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from samestep import torch_private
from samestep.engine.guard import Skip
from samestep.parallel.fsdp import local


def average_name(name: str) -> str:
    """A buffer's name may hold no dot."""
    return name.replace(".", "/")


class EMA(nn.Module):
    """The averages are buffers, so checkpoints and the replica check cover them, and FSDP's stay sliced."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.names: list[str] = []
        frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
        buffers = dict(model.named_buffers())
        distinct = dict(model.named_parameters()) | buffers
        for name, tensor in model.state_dict().items():
            if name in distinct and name not in frozen and tensor.is_floating_point():
                self.register_buffer(average_name(name), tensor.clone())
                self.names.append(name)
        # Between two infinities, as in a mask, lerp gives NaN.
        self.masks = [name for name in self.names if name in buffers and distinct[name].isinf().any()]

    @torch.no_grad()
    def update(self, model: nn.Module, done: int, skip: Skip = False) -> None:
        """The decay starts low, so that the first weights are soon forgotten."""
        if skip is True:
            return
        averages, weights = self._pairs(model)
        share = 1 - min(self.decay, done / (done + 9))
        if torch.is_tensor(skip):  # The kernel for a whole list takes no share that lies on the device.
            kinds = {average.dtype for average in averages}
            shares = {kind: torch.full_like(skip, share, dtype=kind).masked_fill(skip, 0) for kind in kinds}
            for average, weight in zip(averages, weights, strict=True):
                average.lerp_(weight, shares[average.dtype])
        else:
            torch_private.foreach_lerp_(averages, weights, share)
        for name in self.masks:
            self.get_buffer(average_name(name)).copy_(model.get_buffer(name))

    @torch.no_grad()
    def swap(self, model: nn.Module) -> None:
        averages, weights = self._pairs(model)
        spare = [weight.clone() for weight in weights]
        torch_private.foreach_copy_(weights, averages)
        torch_private.foreach_copy_(averages, spare)

    @contextlib.contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """For one batch at a time, because a signal can bring a save between any two."""
        self.swap(model)
        yield
        self.swap(model)

    def _pairs(self, model: nn.Module) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        own = dict(model.named_parameters()) | dict(model.named_buffers())
        return [local(average) for average in self.buffers()], [local(own[name]) for name in self.names]
