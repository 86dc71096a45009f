"""What the console says before a run's first step."""

import logging
import os
from collections.abc import Iterator

import torch

from samestep.batching.timeline import Timeline
from samestep.checkpoint.format import outdated_best
from samestep.config.schema import Config
from samestep.distributed import hardware, launchers
from samestep.engine.schedules import rate_factor
from samestep.engine.task import has_own_optimizer, has_plain_optimizer
from samestep.report.rounding import rounded
from samestep.run.data.splits import describe_root
from samestep.run.directory import Earlier
from samestep.run.job import Job, counted
from samestep.run.tasks import describe_model
from samestep.run.training.order import describe_order
from samestep.run.training.resolve import Run

log = logging.getLogger(__name__)


def introduce(run: Run) -> None:
    for line in _lines(run):
        log.info(line)


def _lines(run: Run) -> Iterator[str]:
    job, config, task, start = run.job, run.job.config, run.task, run.start
    yield describe_root(task, run.splits)
    yield from run.remarks

    parameters = sum(parameter.numel() for parameter in task.parameters())
    trained = sum(parameter.numel() for parameter in task.parameters() if parameter.requires_grad)
    model = f"model    {describe_model(task)}, {_short(parameters)} parameters"
    if trained < parameters:
        model += f", {_short(trained)} of them trained"
    yield model
    yield f"devices  {job.describe_ranks()}"
    if job.topology.rank == 0:  # These ask nvidia-smi and SLURM.
        yield from _on_the_device(job)
        if job.topology.launcher == "torchrun":
            yield from launchers.remarks(parameters)

    steps = f"steps    {run.data.total_steps:,} in all"
    if has_plain_optimizer(task):
        steps += f", with {config.optimizer.name} at a learning rate of {rounded(config.optimizer.lr)}"
    yield steps
    yield f"batch    a global batch of {job.describe_batch()}"
    yield from describe_order(run)

    if start.earlier:
        yield f"run      {config.run_dir}, resumed at step {start.step} from {start.path}"
        yield from _on_the_changes(run, start.earlier)
        yield from _on_the_schedule(run, start.earlier)
    else:
        yield f"run      {config.run_dir}"


def _short(count: int) -> str:
    return f"{count / 1e6:.1f}M" if count >= 1e6 else f"{count:,}"


def _on_the_device(job: Job) -> Iterator[str]:
    trainer, device = job.config.trainer, job.device
    if device.type == "cpu":
        if trainer.tf32:
            yield "warning: trainer.tf32 has no effect on a CPU."
        if trainer.accelerator == "auto" and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            card = hardware.first_unusable(hardware.cards())
            if card:
                yield f"warning: this run is on the CPU, as {hardware.mismatch(card)}. {hardware.remedy(card)}."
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


def _on_the_changes(run: Run, earlier: Earlier) -> Iterator[str]:
    start = run.start
    for change in run.changes:
        yield f"changed  after step {start.step}: {change}"
    if any(change.key in ("optimizer.name", "optimizer._target_") for change in run.changes):
        yield "note     the new optimizer starts without the state of the old one"
    if start.state.best is not None and run.state.best is None:
        if start.has_best:
            kept = outdated_best(start.state.best_step or "<N>")
            why = f"its score cannot be compared with those to come. It is kept as {kept}"
        else:
            why = "the run directory holds none"
        yield f"note     best.ckpt is judged anew, by {run.job.config.checkpoint.monitor} from here on, because {why}"
    elif "val" not in earlier.inputs:
        yield "note     this checkpoint has no fingerprint of its validation data, which is taken to be the same"


def _on_the_schedule(run: Run, earlier: Earlier) -> Iterator[str]:
    config, step = run.job.config, run.start.step
    before = Timeline.of(earlier.config.trainer, len(run.data.plan))
    after = Timeline.of(config.trainer, len(run.data.plan))
    if after.total < step:
        yield f"note     the run is already past its new length of {after.total:,} steps, and ends here"
    if after.total <= step or config.scheduler._target_:
        return
    rate = _rate(config, after, step)
    if rate == _rate(earlier.config, before, step):
        return
    if has_own_optimizer(run.task):
        jump = "changes, unless a scheduler of your own sets it"
    else:
        jump = f"jumps from {_rate(earlier.config, before, step - 1):.3g} to {rate:.3g}"
    if after.total == before.total:
        why = "its settings changed"
    else:
        why = f"the schedule now spans {after.total:,} steps instead of {before.total:,}"
    yield f"note     the learning rate {jump}, because {why}"


def _rate(config: Config, timeline: Timeline, done: int) -> float:
    done = min(max(done, 0), timeline.total - 1)
    return config.optimizer.lr * rate_factor(config.scheduler, done, timeline.total, timeline.steps_per_epoch)
