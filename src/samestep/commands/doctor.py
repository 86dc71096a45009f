"""`samestep doctor`: the machines, the network, the data and the run directory, before a long job."""

import logging
import os
import shutil
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

from samestep import atomic
from samestep.adapter.manual import ManualStepper
from samestep.batching.loader import Steps, plan_for
from samestep.collectives import gather
from samestep.config.compose import checked, one_job
from samestep.distributed import group, hardware
from samestep.distributed.hardware import device_name
from samestep.distributed.topology import find_topology
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.processes import StopRequest, in_child
from samestep.report.rounding import rounded
from samestep.run.assembling import assemble_new
from samestep.run.data.splits import describe_splits, read_splits
from samestep.run.directory import versions
from samestep.run.job import Job
from samestep.run.launch.start import start
from samestep.run.tasks import build_task
from samestep.run.trainer import loading_of, trainer_options
from samestep.run.training.largest_batch import with_micro_batch_size
from samestep.run.training.resolve import fit_token_budget

log = logging.getLogger(__name__)

GIB = 2**30
LARGEST_PROBE = 2**28  # bytes; an all-reduce's bandwidth is flat beyond this
AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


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
    cards = hardware.cards()
    card = hardware.first_unusable(cards)
    if card:  # A job that has its GPU all the same does not use that one.
        status = "FAILED" if wants_gpus and device.type == "cpu" else "warning"
        yield Finding(status, "torch build", str(hardware.mismatch(card)), f"{hardware.remedy(card)}.")
    elif cards:
        yield Finding("ok", "torch build", f"{hardware.installed()}, suits driver {cards[0].driver}")


def _gpus(device: torch.device) -> Iterator[Finding]:
    topology = hardware.nvidia_smi("topo", "-m")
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


def main(arguments: list[str], stop: StopRequest) -> int:
    config = checked("doctor", one_job(arguments)).config  # Missing data is a finding, rank by rank.
    if config.run_dir:  # The job that it is meant for may be running there.
        config = config.replace({"run_dir": str(Path(config.run_dir, "doctor"))})
    if not find_topology().launcher and config.trainer.accelerator != "cpu" and in_child(_no_gpu_fits):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The mismatch is then one finding, and the rest is checked on the CPU.
    return start(__name__, config, stop)


def _no_gpu_fits() -> bool:
    cards = hardware.cards()
    return bool(cards) and all(map(hardware.mismatch, cards))


def run(job: Job) -> None:
    """Every rank makes the same collectives whatever it finds, so that one bad rank cannot hang the rest."""
    job = with_micro_batch_size(job).with_arithmetic().with_eval_batch_size()
    trainer_options(job.config.trainer)
    installed = Finding("ok", "versions", ", ".join(f"{name} {version}" for name, version in versions().items()))
    machine = inspect_machine(job.device, job.topology.nodes, job.config.trainer.accelerator != "cpu")
    findings = [installed, *machine, _writable(job)]
    if len(set(gather(findings[0].text))) > 1:
        findings[0] = findings[0]._replace(status="FAILED", fix="Ranks differ. Install the same versions on all.")
    task = build_task(job.config, None, job.topology)
    try:
        with group.in_turn(job.topology, despite=UserError):
            splits, fingerprint = read_splits(task)
        next(iter(splits.values())).load(0, augment=False)
        data = Finding("ok", "data", f"{fingerprint}, split into {describe_splits(splits)}")
    except UserError as error:
        data = Finding("FAILED", "data", *str(error).partition(". ")[::2])
    everyone = gather(data)
    if all(other.status == "ok" for other in everyone) and len(set(everyone)) > 1:
        data = data._replace(status="FAILED", fix="Ranks read different data. Copy it again, or share one folder.")
    findings.append(data)
    if all(other.status == "ok" for other in everyone):
        assemble_new(task, job.device)
        findings += _step(job, task, splits)
    _show(job, gather((socket.gethostname(), findings)))


def _writable(job: Job) -> Finding:
    """That every rank sees the directory was checked when the job started."""
    folder = job.directory.heartbeats.folder
    try:
        atomic.write_text(folder / f"probe{job.topology.rank}", "")
    except UserError as error:
        return Finding("FAILED", "run directory", str(error), "Mount it read-write on every node.")
    return Finding("ok", "run directory", f"{job.directory.path.parent} is writable and shared")


def _step(job: Job, task: Task, splits: dict) -> Iterator[Finding]:
    train = splits["train"]
    job = fit_token_budget(job, train).with_arithmetic()
    config, ranks, device = job.config, job.topology.size, job.device
    batch = next(plan_for(train, config.data, config.sampler, config.seed).batches(0))
    share = loading_of(job, task).layout.share(batch, train.lengths)[job.topology.rank]
    steps = Steps(train, config.seed)
    micro_batches = task.transfer_batch_to_device([steps.micro_batch(part, epoch=0) for part in share], device, 0)
    task.to(device)

    def compute() -> None:
        for micro in micro_batches:
            with torch.autocast(
                device.type, AUTOCAST.get(config.trainer.precision), config.trainer.precision in AUTOCAST
            ):
                loss = task.stepper.measure(micro, len(batch)).loss
            loss.backward()

    weights = sum(weight.numel() * weight.element_size() for weight in task.parameters())
    gradients = sum(weight.numel() * weight.element_size() for weight in task.parameters() if weight.requires_grad)
    needed = 5 * (weights + gradients * (2 if "Adam" in config.optimizer.name else 1))
    free = shutil.disk_usage(job.directory.path).free
    text = f"{free / GIB:.0f} GiB free; checkpoints take up to {needed / GIB:.1f} GiB"
    yield judged("disk", text, is_fine=free > needed, fix="Choose another run_dir.", otherwise="FAILED")

    if isinstance(task.stepper, ManualStepper):  # Its step would train.
        return
    seconds = _seconds(compute, device)
    yield Finding(
        "ok", "compute", f"forward and backward passes take {rounded(seconds * 1000)} ms a step on the slowest rank"
    )
    if ranks == 1:
        yield Finding("absent", "network", "one rank, so nothing to reach")
        return
    probe = torch.zeros(min(gradients, LARGEST_PROBE) // 4, device=device)
    rate = probe.nbytes / _seconds(lambda: dist.all_reduce(probe), device)
    moves = f"an all-reduce moves {rounded(rate / 1e9)} GB/s"
    yield Finding("ok", "network", f"all {ranks} ranks reach each other; {moves}")
    if config.strategy.name != "fsdp":  # FSDP's traffic is in the passes timed above.
        cost = gradients / rate
        text = (
            f"averaging {gradients / 1e6:.0f} MB of gradients takes {rounded(cost * 1000)} ms, so scaling efficiency "
            f"is {seconds / (seconds + cost):.0%} or better, as part of it overlaps with the backward pass"
        )
        fix = "Raise data.global_batch_size, use fewer nodes, or give up equal bits for strategy.compression=bf16."
        yield judged("scaling", text, is_fine=cost <= seconds / 4, fix=fix)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The slowest rank's best of three, the first being a warm-up as a rule."""
    times = []
    for _ in range(3):
        gather(None)
        began = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - began)
    return max(gather(min(times)))


def _show(job: Job, everyone: list[tuple[str, list[Finding]]]) -> None:
    """A finding that all ranks share is shown once."""
    ranks: dict[Finding, list[str]] = defaultdict(list)
    for rank, (host, findings) in enumerate(everyone):
        for finding in findings:
            ranks[finding].append(f"rank {rank} on {host}")
    topics = list(dict.fromkeys(finding.topic for finding in ranks))
    log.info(job.describe_ranks())
    for finding in sorted(ranks, key=lambda finding: topics.index(finding.topic)):
        line = f"{finding.status:<8}{finding.topic:<15}{finding.text}"
        if len(ranks[finding]) < len(everyone):
            line += f" ({', '.join(ranks[finding])})"
        if finding.fix:
            line += f"\n{'':<23}fix: {finding.fix}"
        log.info(line)
    gather(None)
    failed = {finding.topic for finding in ranks if finding.status == "FAILED"}
    if failed:
        raise UserError(f"a job would fail on: {', '.join(sorted(failed))}. The fixes are above.")
