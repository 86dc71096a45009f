"""Every use of torch's private parts, each with what the public interface lacks.

They are why pyproject.toml has an upper bound for torch. tests/test_private_parts.py tries each of them.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.distributed.utils import _sync_module_states
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.utils import _python_dispatch

# The public classes share no other base, and other libraries' layers derive from these two.
BatchNorm = _BatchNorm
NormWithStatistics = _NormBase  # InstanceNorm too

# torch's manual on extending it describes this class, and it has no public name.
TorchDispatchMode = _python_dispatch.TorchDispatchMode

COMPILED_CALL = "compile_wrapper"  # the name of the function that `torch.compile` returns

SYNC_BATCH_NORM = "torch.nn.modules._functions"  # the module in which that layer calls its collectives

# One kernel for a whole list of tensors, as in torch's own optimizers.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_neg_ = torch._foreach_neg_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_


def sparse_entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its indices and values. The public calls first want it coalesced, which adds repeated ones in its own order."""
    return tensor._indices(), tensor._values()


def version(tensor: torch.Tensor) -> int:
    """It grows with each change in place, which comparing values would show only by making the host wait."""
    try:
        return tensor._version
    except RuntimeError:  # One from inference mode keeps none.
        return 0


def is_saved(module: nn.Module, buffer: str) -> bool:
    """Whether the state dict has this buffer of the module's own. To make the state dict would run its hooks."""
    return buffer not in module._non_persistent_buffers_set


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts of its own parameters and buffers. Assigning a buffer in the public way would run hooks."""
    return module._parameters, module._buffers


def parameters_of(model: nn.Module) -> list[nn.Parameter]:
    """As `parameters` lists them, which takes four times as long because it makes up their names."""
    modules, found, waiting = set(), {}, [model]
    while waiting:
        module = waiting.pop()
        if id(module) not in modules:
            modules.add(id(module))
            found.update({id(each): each for each in module._parameters.values() if each is not None})
            waiting += [child for child in reversed(module._modules.values()) if child is not None]
    return list(found.values())


def is_view(tensor: torch.Tensor) -> bool:
    """A slice of the whole differs from its base in nothing that is public."""
    return tensor._is_view()


def is_compiled_call(frame: FrameType) -> bool:
    """Whether it is that of what `torch.compile` returns. Nothing public tells that some code was compiled."""
    return frame.f_code.co_name == COMPILED_CALL and frame.f_globals["__name__"] == "torch._dynamo.eval_frame"


def forward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """By their handles' ids. A hook can be added and removed, but not listed."""
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    return module._forward_pre_hooks


def after_this_backward_pass(callback: Callable[[], None]) -> None:
    """For a hook to call. No public hook runs at the end of the pass, and yet before DDP's wait for its all-reduce."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def is_profiling() -> bool:
    """Only whoever has started a profiler can ask it."""
    return torch.autograd._profiler_enabled()


def copy_first_rank(module: nn.Module, except_for: list[str], buffers: bool) -> None:
    """Give every rank the parameters of rank 0, and with `buffers` those too. Only making a DDP wrapper does so."""
    ignored = {*except_for, *getattr(module, "_ddp_params_and_buffers_to_ignore", ())}
    world: Any = torch.distributed.group.WORLD
    _sync_module_states(module, world, 250 * 2**20, 0, ignored, buffers)


def remove_hooks_of(ddp: nn.parallel.DistributedDataParallel) -> None:
    """They would go on reducing gradients until the wrapper is collected."""
    ddp._remove_autograd_hooks()


def collectives_entered(group: Any) -> int:
    """By this rank. No public call counts them."""
    return group._get_sequence_number_for_group()


def nccl_flight_record() -> bytes:
    """torch itself writes it only when its own watchdog ends the job."""
    return torch._C._distributed_c10d._dump_nccl_trace()  # type: ignore[attr-defined]


def cuda_architectures() -> str | None:
    """Those that this build has kernels for. `torch.cuda.get_arch_list` is empty while no GPU is usable."""
    return torch._C._cuda_getArchFlags()


def is_fork_of_started_cuda() -> bool:
    """`torch.cuda.is_initialized` misses a parent that has only counted the devices, which spoils a fork too."""
    return torch.cuda._is_in_bad_fork()
