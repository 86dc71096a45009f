"""What the console says at the start about a job's devices and its launcher."""

import os
from collections.abc import Iterator

import torch

from samestep.distributed import builds, hardware, torchrun
from samestep.run.job import Job, counted


def machine_remarks(job: Job, parameters: int) -> Iterator[str]:
    if job.topology.rank == 0:  # These ask nvidia-smi and SLURM.
        yield from _on_the_device(job)
        if job.topology.launcher == "torchrun":
            yield from torchrun.remarks(parameters)


def _on_the_device(job: Job) -> Iterator[str]:
    trainer, device = job.config.trainer, job.device
    if device.type == "cpu":
        if trainer.tf32:
            yield "warning: trainer.tf32 has no effect on a CPU."
        if trainer.accelerator == "auto" and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            card = builds.first_unusable(builds.cards())
            if card:
                yield f"warning: this run is on the CPU, as {builds.mismatch(card)}. {builds.remedy(card)}."
        return
    seen, ranks = hardware.gpus(trainer), job.topology.local_size
    if job.topology.launcher in ("slurm", "torchrun") and trainer.devices == "auto" and seen > ranks:
        yield f"note     rank 0 sees {seen} GPUs, and its node has {counted(ranks, 'rank')}. Start one for each GPU"
    modern = torch.get_device_module(device).is_bf16_supported(including_emulation=False)  # TF32 came with bf16.
    name = hardware.device_name(device)
    if trainer.tf32 and not modern:
        yield f"warning: trainer.tf32 has no effect on a {name}."
    if trainer.precision == "bf16-mixed" and not modern:
        yield f"warning: a {name} only emulates bfloat16, which is slow. Set trainer.precision=16-mixed."
    if trainer.precision == "32-true" and trainer.tf32 is None and modern:
        yield f"note     trainer.precision=bf16-mixed is much faster on a {name}. trainer.tf32=true gains part of that"
