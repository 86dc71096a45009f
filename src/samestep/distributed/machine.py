"""What `samestep doctor` learns by looking at one machine."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from samestep.distributed import builds
from samestep.distributed.hardware import device_name

GIB = 2**30


class Finding(NamedTuple):
    status: str  # ok, absent, warning or FAILED
    topic: str
    text: str
    fix: str = ""


def judged(topic: str, text: str, *, is_fine: bool, fix: str, otherwise: str = "warning") -> Finding:
    if is_fine:
        return Finding("ok", topic, text)
    return Finding(otherwise, topic, text, fix)


def inspect_machine(device: torch.device, nodes: int, wants_gpus: bool) -> Iterator[Finding]:
    memory = psutil.virtual_memory()
    yield Finding("ok", "host", f"{psutil.cpu_count()} cores, {memory.total / GIB:.0f} GiB of memory")
    yield from _build(device, wants_gpus)
    yield from _gpus(device)
    yield from _infiniband(device.type != "cpu" and nodes > 1)
    free = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else None
    if free is None:
        yield Finding("absent", "shared memory", "no /dev/shm")
    elif free < GIB:
        fix = "Loader workers and NCCL need it. In Docker, pass --shm-size=8g; or set data.num_workers=0."
        yield Finding("warning", "shared memory", f"only {free / 2**20:.0f} MiB free in /dev/shm", fix)
    else:
        yield Finding("ok", "shared memory", f"{free / GIB:.0f} GiB free in /dev/shm")


def _build(device: torch.device, wants_gpus: bool) -> Iterator[Finding]:
    cards = builds.cards()
    card = builds.first_unusable(cards)
    if card:  # A job that has its GPU all the same does not use that one.
        status = "FAILED" if wants_gpus and device.type == "cpu" else "warning"
        yield Finding(status, "torch build", str(builds.mismatch(card)), f"{builds.remedy(card)}.")
    elif cards:
        yield Finding("ok", "torch build", f"{builds.installed()}, suits driver {cards[0].driver}")


def _gpus(device: torch.device) -> Iterator[Finding]:
    topology = builds.nvidia_smi("topo", "-m")
    if device.type != "cpu":
        free, total = torch.get_device_module(device).mem_get_info(device)
        text = f"{device_name(device)}, {free / GIB:.0f} of {total / GIB:.0f} GiB free"
        yield judged(
            "GPU", text, is_fine=free >= 0.8 * total, fix="Another process holds memory on it: see nvidia-smi."
        )
    elif topology:
        fix = (
            "Leave trainer.accelerator at auto, and check CUDA_VISIBLE_DEVICES and that torch is built for this driver."
        )
        yield Finding("warning", "GPU", "nvidia-smi shows GPUs, but this job runs on the CPU", fix)
    else:
        yield Finding("absent", "GPU", "none found; ranks run on the CPU")
    if topology:
        yield Finding("ok", "GPU topology", "\n" + topology.partition("Legend")[0].rstrip())
    else:
        yield Finding("absent", "GPU topology", "no working nvidia-smi")


def _infiniband(needed: bool, root: Path = Path("/sys/class/infiniband")) -> Iterator[Finding]:
    """The kernel's own files, which is what ibstat prints."""
    ports = sorted(root.glob("*/ports/*"))
    if not ports:
        fix = "NCCL will use TCP between nodes: choose the fastest interface with NCCL_SOCKET_IFNAME." if needed else ""
        yield Finding("absent", "InfiniBand", "no adapter", fix)
    for port in ports:
        state, rate = (_read_port(port / name) for name in ("state", "rate"))
        fix = "Check its cable and the subnet manager, or leave it out with NCCL_IB_HCA."
        text = f"{port.parents[1].name}/{port.name} {state}, {rate}"
        yield judged("InfiniBand", text, is_fine=state == "ACTIVE", fix=fix)


def _read_port(file: Path) -> str:
    try:
        return file.read_text().split(":")[-1].strip()
    except OSError:  # A port without a cable has no rate, and the kernel answers EINVAL.
        return f"no {file.name}"
