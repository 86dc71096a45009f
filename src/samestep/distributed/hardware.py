"""Which device each rank takes. All but CUDA's own checks go through `torch.accelerator`."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from samestep.distributed import builds
from samestep.distributed.settings import DeviceSettings
from samestep.distributed.topology import Topology
from samestep.errors import UserError
from samestep.processes import in_child

UNUSED = ("mps", "xpu", "mtia")  # The step needs float64 and collectives, which these lack or may lack.
ON_THE_CPU = "To train on the CPU, set trainer.accelerator=cpu."


def gpus(trainer: DeviceSettings) -> int:
    """How many GPUs this process may use."""
    kind = torch.accelerator.current_accelerator()
    wanted = trainer.accelerator != "cpu" and kind is not None and kind.type not in UNUSED
    count = torch.accelerator.device_count() if wanted else 0
    if count and not builds.driver_works():  # The driver counts them even if it is too old for torch.
        raise _refusal(f"{builds.installed()}, counts {count} GPUs and can use none")
    if not count and (trainer.accelerator in ("gpu", "cuda") or isinstance(trainer.devices, list)):
        raise UserError(
            f"trainer.accelerator={trainer.accelerator} trainer.devices={trainer.devices} asks for GPUs, "
            "but this machine shows 0. Check nvidia-smi, or use CPU ranks: trainer.accelerator=cpu and a count."
        )
    return count


@cache
def sees_gpus() -> bool:
    """Like `count_gpus`, this does not start CUDA in a process that may yet fork ranks."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") != "" and in_child(torch.accelerator.device_count) > 0


def count_gpus(trainer: DeviceSettings) -> int:
    if sees_gpus() and not _has_started_cuda():
        return in_child(lambda: gpus(trainer))
    return gpus(trainer)


def _has_started_cuda() -> bool:
    return in_child(torch.cuda._is_in_bad_fork)


def check_forks_can_use_gpus(trainer: DeviceSettings) -> None:
    if trainer.accelerator != "cpu" and sees_gpus() and _has_started_cuda():
        raise UserError(
            "this process has started CUDA before samestep.main(), so the ranks that it forks cannot use a GPU. "
            "Move calls such as torch.cuda.is_available() into your task's module, or start the ranks with torchrun."
        )


def pick_device(
    trainer: DeviceSettings, topology: Topology, exchange: Callable[[Any], list[Any]] | None = None
) -> torch.device:
    """`exchange` gives every rank's value. Without it, all ranks of a node are taken to see the same GPUs."""
    count, kind = gpus(trainer), torch.accelerator.current_accelerator()
    indices, place = list(range(count)), topology.local_rank
    if isinstance(trainer.devices, list):
        if max(trainer.devices) >= count:
            raise _too_few(trainer, topology, max(trainer.devices) + 1, count)
        indices = [trainer.devices[place]]
    names = [str(index) for index in indices]
    if exchange and topology.size > 1:
        names = [str(torch.get_device_module(kind).get_device_properties(index).uuid) for index in indices]
        everyone = exchange(names)
        if any(everyone) and not all(everyone):
            raise UserError(f"rank {everyone.index([])} sees no GPU, and other ranks do. Give each task one.")
        first = topology.rank - place
        on_this_node = everyone[first : first + topology.local_size]
    elif isinstance(trainer.devices, list):
        on_this_node, place = [names], 0
    else:
        on_this_node = [names] * topology.local_size
    if not count or kind is None:
        return torch.device("cpu")
    taken = _share_out(on_this_node)
    if len(taken) < len(on_this_node):
        raise _too_few(trainer, topology, len(on_this_node), len(taken))
    return torch.device(kind.type, indices[names.index(taken[place])])


def use_device(device: torch.device) -> None:
    """Make it this process's own, before any tensor or collective needs one."""
    if device.type == "cpu":
        return
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if not builds.has_kernels(10 * major + minor):
            raise _refusal(f"{builds.installed()}, has no kernels for compute capability {major}.{minor}")
    torch.accelerator.set_device_index(device.index)


def device_name(device: torch.device) -> str:
    return torch.get_device_module(device).get_device_properties(device).name


def _share_out(seen: list[list[str]]) -> dict[int, str]:
    """A GPU for as many ranks as there are any, given those that each sees.

    SLURM's binding shows a rank one GPU or a few, and numbers them from 0 in each, so they are told apart by UUID.
    """
    taken: dict[int, str] = {}
    for rank in sorted(range(len(seen)), key=lambda rank: len(seen[rank])):
        free = [name for name in seen[rank] if name not in taken.values()]
        if free:
            taken[rank] = free[0]
    return taken


def _too_few(trainer: DeviceSettings, topology: Topology, needed: int, found: int) -> UserError:
    if isinstance(trainer.devices, list):
        fix = "Name each GPU once, counting from 0 among those that a rank sees"
    elif topology.launcher == "slurm":
        fix = f"Add --gpus-per-task=1, or start --ntasks-per-node={found}"
    elif topology.launcher == "torchrun":
        fix = f"Start --nproc-per-node={found}"
    else:
        fix = f"Use trainer.devices={found}"
    return UserError(
        f"trainer.devices={trainer.devices} needs {needed} GPUs, but this machine shows {found}. {fix}. {ON_THE_CPU}"
    )


def _refusal(symptom: str) -> UserError:
    card = builds.first_unusable(builds.cards())
    return UserError(f"{builds.mismatch(card) if card else symptom}. {builds.remedy(card)}. {ON_THE_CPU}")
