"""The summed cross-entropy of a language model's head, with the logits of only one chunk of tokens at a time.

torch's `linear_cross_entropy` works in the same way. But it cannot cap logits, and is missing from the older versions
of torch that samestep supports.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samestep.engine.step import at_least_float32

CPU_CHUNK, GPU_CHUNK = 256, 1024  # tokens: enough for a matrix product to run at full speed


class Scaling(NamedTuple):
    """What a model does to its head's output: it multiplies by `factor`, and may then bend it to stay within `cap`."""

    factor: float = 1.0
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        if self.cap:
            return torch.tanh(logits * (self.factor / self.cap)) * self.cap
        return logits if self.factor == 1 else logits * self.factor


def chunked_cross_entropy(
    hidden: Tensor, targets: Tensor, head: nn.Module, scaling: Scaling, alias: Tensor | None = None
) -> Tensor:
    """`hidden` is [tokens, width], and `targets` is [tokens]. An `alias` of the head's weight takes its gradient."""
    kind = hidden.device.type
    narrowed = torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64
    dtype = torch.get_autocast_dtype(kind) if narrowed else hidden.dtype
    # A gradient in float16 needs the loss scale, which is known only in the backward pass.
    if type(head) is nn.Linear and "forward" not in vars(head) and dtype != torch.float16:
        weight = head.weight if alias is None else alias
        return _LinearLoss.apply(hidden, weight, head.bias, targets, scaling, dtype, torch.is_grad_enabled())
    # Any other head, such as one with adapters, runs again in the backward pass.
    loss_of = partial(checkpoint, _loss_of_chunk, head, scaling, use_reentrant=False)
    return torch.stack([loss_of(hidden[rows], targets[rows]) for rows in _chunks(hidden)]).sum()


def _loss_of_chunk(head: nn.Module, scaling: Scaling, hidden: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(scaling.apply(at_least_float32(head(hidden))), targets, reduction="sum")


def _chunks(hidden: Tensor) -> list[slice]:
    """Of nearly one size. There is always one, so that a batch without a target gives gradients of zero."""
    tokens = len(hidden)
    count = max(1, math.ceil(tokens / (CPU_CHUNK if hidden.is_cpu else GPU_CHUNK)))
    return [slice(number * tokens // count, (number + 1) * tokens // count) for number in range(count)]


class _LinearLoss(torch.autograd.Function):
    """It takes the gradients while it has each chunk's logits, so that none are computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *options: Any) -> Any:
        ctx.scaling, ctx.dtype, with_gradients = options
        ctx.save_for_backward(hidden, weight, bias, targets)
        wanted = [needed and with_gradients for needed in ctx.needs_input_grad[:3]]
        loss, ctx.gradients = _loss_and_gradients(hidden, weight, bias, targets, ctx.scaling, ctx.dtype, wanted)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> Any:
        gradients, ctx.gradients = ctx.gradients, None  # They are as large as the head, and so are not copied.
        if gradients is None:  # The graph was retained for a second pass.
            hidden, weight, bias, targets = ctx.saved_tensors
            wanted = ctx.needs_input_grad[:3]
            _, gradients = _loss_and_gradients(hidden, weight, bias, targets, ctx.scaling, ctx.dtype, wanted)
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), None, None, None, None


def _loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scaling: Scaling,
    dtype: torch.dtype,
    wanted: list[bool],
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradients are those of `hidden`, `weight` and `bias`, where `wanted`. Matrices are multiplied in `dtype`."""
    wide = torch.promote_types(dtype, torch.float32)
    loss = hidden.new_zeros((), dtype=wide)
    of_hidden = torch.empty_like(hidden, dtype=wide) if wanted[0] else None
    of_bias = weight.new_zeros(len(weight), dtype=wide) if wanted[2] else None
    of_weight = None
    hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    with torch.autocast(hidden.device.type, enabled=False):
        for rows in _chunks(hidden):
            right = targets[rows, None]
            logits = scaling.apply(F.linear(hidden[rows], weight, bias).to(wide))  # [chunk, vocabulary]
            slope = (logits / scaling.cap).square_().neg_().add_(1) if scaling.cap and any(wanted) else None
            # One buffer becomes, in turn, the logits less their largest, the softmax, and the loss's gradient.
            right_logits = logits.sub_(logits.amax(1, keepdim=True)).gather(1, right)
            sums = logits.exp_().sum(1, keepdim=True)
            loss += (sums.log() - right_logits).sum()
            if any(wanted):
                logits.div_(sums).scatter_(1, right, right_logits.exp() / sums - 1)
                if slope is not None:
                    logits.mul_(slope)
                if scaling.factor != 1:
                    logits.mul_(scaling.factor)
                if of_bias is not None:
                    of_bias += logits.sum(0)
                logits = logits.to(dtype)
                if of_hidden is not None:
                    of_hidden[rows] = logits @ weight
                if wanted[1]:
                    of_weight = _add_product(of_weight, logits.T, hidden[rows], wide)
            del logits, slope  # before the next chunk's are made
    return loss, [of_hidden, of_weight, of_bias]


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return (left @ right).to(dtype)
    return total.addmm_(left, right) if left.dtype == dtype else total.add_(left @ right)
