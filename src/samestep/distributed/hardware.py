"""Which device each rank takes, and whether the installed build of torch suits this machine's GPUs."""

import os
import platform
import re
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from samestep import torch_private
from samestep.distributed.settings import DeviceSettings
from samestep.distributed.topology import Topology
from samestep.errors import UserError
from samestep.processes import in_child

ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
LEAST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
BUILDS = {"cu130": (13, range(75, 130)), "cu126": (12, range(50, 100))}  # their CUDA, and their compute capabilities
UNUSED = ("mps", "xpu", "mtia")  # The step needs float64 and collectives, which these lack or may lack.
ON_THE_CPU = "To train on the CPU, set trainer.accelerator=cpu."


class Card(NamedTuple):
    name: str
    driver: str
    capability: int  # 70 for 7.0


def nvidia_smi(*arguments: str) -> str:
    """Its output, or nothing if it is absent or fails."""
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def cards() -> list[Card]:
    """The GPUs as the driver lists them, whatever torch can use."""
    listing = nvidia_smi("--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader")
    rows = re.findall(r"(?m)^(.+), (\d+[\d.]*), (\d+)\.(\d)$", listing)
    return [Card(name, driver, int(major + minor)) for name, driver, major, minor in rows]


def driver_works() -> bool:
    """Importing Lightning has torch ask NVML whether CUDA is available, and NVML says yes on any driver."""
    before, os.environ[ASK_NVML] = os.environ.get(ASK_NVML, "0"), "0"
    try:
        return torch.accelerator.is_available()
    finally:
        os.environ[ASK_NVML] = before


def installed() -> str:
    return f"torch {torch.__version__}, built for {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'no CUDA'}"


def mismatch(card: Card) -> str | None:
    """Why torch cannot use `card`, as far as the versions tell."""
    if not torch.version.cuda:
        return f"{installed()}, cannot use the {card.name}"
    least = LEAST_DRIVER.get(int(torch.version.cuda.partition(".")[0]), 0)
    if _major(card.driver) < least and not driver_works():  # NVIDIA's compatibility package lifts the limit.
        return f"{installed()}, needs driver {least} or newer, and this machine has {card.driver}"
    if not has_kernels(card.capability):
        return f"{installed()}, has no kernels for the {card.name} (compute capability {card.capability / 10})"
    return None


def first_unusable(found: list[Card]) -> Card | None:
    return next(filter(mismatch, found), None)


def has_kernels(capability: int) -> bool:
    """Machine code runs on later GPUs of the same generation, and PTX on all later ones. ROCm's list has neither."""
    listed = torch.cuda.get_arch_list() or torch_private.cuda_architectures()
    found = [(kind, int(built)) for kind, built in re.findall(r"(sm|compute)_(\d+)", str(listed))]
    fitting = [built <= capability and (kind == "compute" or built // 10 == capability // 10) for kind, built in found]
    return any(fitting) or not found


def remedy(card: Card | None) -> str:
    if card is None:
        return "Check that nvidia-smi works, and that its driver suits the build (docs/start/installation.md)"
    fitting = {build: LEAST_DRIVER[cuda] for build, (cuda, known) in BUILDS.items() if card.capability in known}
    for build, least in fitting.items():
        if least <= _major(card.driver):
            return f"Install the build that suits it: make setup TORCH={build}"
    if fitting:
        return f"Update the driver to {min(fitting.values())} or newer"
    return "No published build of this torch supports that GPU"


def _major(driver: str) -> int:
    return int(driver.partition(".")[0])


def gpus(trainer: DeviceSettings) -> int:
    """How many GPUs this process may use."""
    kind = torch.accelerator.current_accelerator()
    wanted = trainer.accelerator != "cpu" and kind is not None and kind.type not in UNUSED
    count = torch.accelerator.device_count() if wanted else 0
    if count and not driver_works():  # The driver counts them even if it is too old for torch.
        raise _refusal(f"{installed()}, counts {count} GPUs and can use none")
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
    return in_child(torch_private.is_fork_of_started_cuda)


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
        if not has_kernels(10 * major + minor):
            raise _refusal(f"{installed()}, has no kernels for compute capability {major}.{minor}")
    torch.accelerator.set_device_index(device.index)


def device_name(device: torch.device) -> str:
    return torch.get_device_module(device).get_device_properties(device).name


def platform_of(device: torch.device) -> str:
    """What torch chooses its kernels by."""
    if device.type != "cpu":
        return f"{device_name(device)} with torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", info.read_text() if info.exists() else "", re.MULTILINE)
    name = model[1] if model else platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}) with torch {torch.__version__}"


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
    card = first_unusable(cards())
    return UserError(f"{mismatch(card) if card else symptom}. {remedy(card)}. {ON_THE_CPU}")
