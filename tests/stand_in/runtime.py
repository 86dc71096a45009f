"""`torch.standin`, which is to the stand-in what `torch.cuda` is to a GPU."""

import contextlib
import ctypes
import os
import sys
import warnings
from types import SimpleNamespace

import torch

from stand_in import NAME

Stream, Event = torch.Stream, torch.Event
device = torch.accelerator.device_index
current_device, set_device = torch.accelerator.current_device_index, torch.accelerator.set_device_index
current_stream, synchronize = torch.accelerator.current_stream, torch.accelerator.synchronize
_utils = SimpleNamespace(_get_device_index=lambda device, optional=False: torch.device(device).index or 0)


def register():
    torch.utils.rename_privateuse1_backend(NAME)
    torch.ops.load_library(os.environ["STAND_IN"])
    variable("count").value = device_count()
    variable("capacity").value = int(os.environ.get("STAND_IN_MEMORY", 2**34))
    variable("has_float64").value = int(os.environ.get("STAND_IN_FLOAT64", 1))
    torch._register_device_module(NAME, sys.modules[__name__])
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.get_device_module.cache_clear()


def variable(name):
    """One of device.cpp's."""
    return ctypes.c_int64.in_dll(ctypes.CDLL(os.environ["STAND_IN"]), f"stand_in_{name}")


def _visible():
    return [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.isdigit()]


def device_count():
    return len(_visible())


def is_available():
    """With a driver that is too old, CUDA counts its GPUs and cannot use them."""
    return bool(_visible()) and os.environ.get("STAND_IN_DRIVER") != "old"


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def get_device_properties(device):
    index = device if isinstance(device, int) else device.index
    uuid = f"{os.environ.get('SLURMD_NODENAME', 'here')}-{_visible()[index]}"
    return SimpleNamespace(name="stand-in GPU", uuid=uuid, total_memory=variable("capacity").value)


def mem_get_info(device):
    return torch.accelerator.get_memory_info(device)


def is_bf16_supported(including_emulation=True):
    return True


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def stream(chosen):
    return chosen or contextlib.nullcontext()


@ctypes.CFUNCTYPE(None, ctypes.c_bool)
def _warn_of_wait(drains):
    warnings.warn(f"called a synchronizing operation{', which drains the device' if drains else ''}", stacklevel=2)


def set_sync_debug_mode(mode):
    variable("on_wait").value = ctypes.cast(_warn_of_wait, ctypes.c_void_p).value if mode == "warn" else 0


def _generator():
    return torch._C._accelerator_getDefaultGenerator(0)


def manual_seed(seed):
    _generator().manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device=None):
    return _generator().get_state()


def set_rng_state(state, device=None):
    _generator().set_state(state)
