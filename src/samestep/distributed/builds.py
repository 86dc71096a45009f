"""Whether the installed build of torch suits this machine's NVIDIA driver and GPUs, and which build would."""

import os
import re
import subprocess
from typing import NamedTuple

import torch

ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
LEAST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version
BUILDS = {"cu130": (13, range(75, 130)), "cu126": (12, range(50, 100))}  # their CUDA, and their compute capabilities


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
    listed = torch.cuda.get_arch_list() or torch._C._cuda_getArchFlags()  # The first is empty while no GPU is usable.
    found = [(kind, int(built)) for kind, built in re.findall(r"(sm|compute)_(\d+)", str(listed))]
    fitting = [built <= capability and (kind == "compute" or built // 10 == capability // 10) for kind, built in found]
    return any(fitting) or not found


def remedy(card: Card | None) -> str:
    if card is None:
        return "Check that nvidia-smi works, and that its driver suits the build (docs/gpus.md)"
    fitting = {build: LEAST_DRIVER[cuda] for build, (cuda, known) in BUILDS.items() if card.capability in known}
    for build, least in fitting.items():
        if least <= _major(card.driver):
            return f"Install the build that suits it: make setup TORCH={build}"
    if fitting:
        return f"Update the driver to {min(fitting.values())} or newer"
    return "No published build of this torch supports that GPU"


def _major(driver: str) -> int:
    return int(driver.partition(".")[0])
