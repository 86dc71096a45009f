"""Kernels that torch has for GPUs alone: SyncBatchNorm's five, and a GRU's cell."""

import torch

KERNELS = torch.library.Library("aten", "IMPL")


def _by_channel(maps):
    """Channels x values, in the type in which CUDA adds them up."""
    return maps.transpose(0, 1).flatten(1).to(torch.promote_types(maps.dtype, torch.float32))


def _shaped_like(maps, rows):
    return rows.view(maps.transpose(0, 1).shape).transpose(0, 1).to(maps.dtype).contiguous()


def batch_norm_stats(maps, eps):
    variance, mean = torch.var_mean(_by_channel(maps), 1, correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(maps, means, inverses, running_mean, running_variance, momentum, eps, counts):
    total, shares = counts.sum(), (counts / counts.sum())[:, None]
    mean = (means * shares).sum(0)
    variance = ((inverses**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.data.lerp_(mean, momentum)
        running_variance.data.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(maps, weight, bias, mean, inverse, eps):
    rows = (_by_channel(maps) - mean[:, None]) * inverse[:, None]
    return _shaped_like(maps, rows if weight is None else rows * weight[:, None] + bias[:, None])


def batch_norm_backward_reduce(gradient, maps, mean, inverse, *_):
    plain, centred = _by_channel(gradient).sum(1), (_by_channel(gradient) * (_by_channel(maps) - mean[:, None])).sum(1)
    return plain, centred, centred * inverse, plain.clone()


def batch_norm_backward_elemt(gradient, maps, mean, inverse, weight, plain, centred, counts):
    slope = centred * inverse**2 / counts.sum()
    rows = (
        _by_channel(gradient) - (plain / counts.sum())[:, None] - (_by_channel(maps) - mean[:, None]) * slope[:, None]
    )
    return _shaped_like(maps, rows * (inverse if weight is None else inverse * weight)[:, None])


def gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    if input_bias is not None:
        from_input, from_state = from_input + input_bias, from_state + state_bias
    reset, keep = (from_input + from_state).sigmoid().chunk(3, 1)[:2]
    new = (from_input.chunk(3, 1)[2] + reset * from_state.chunk(3, 1)[2]).tanh()
    return new + keep * (state - new), state.new_empty(0)


def register():
    KERNELS.impl("_thnn_fused_gru_cell", gru_cell, "AutogradPrivateUse1")  # Autograd then follows its parts.
    KERNELS.impl("_thnn_fused_gru_cell", gru_cell, "PrivateUse1")
    for name, kernel in globals().items():
        if name.startswith("batch_norm_"):
            KERNELS.impl(name, kernel, "PrivateUse1")
