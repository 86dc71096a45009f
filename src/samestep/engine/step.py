"""One optimizer step: the gradient of the global batch's summed loss, divided by its whole weight."""

import contextlib
import math
from typing import TYPE_CHECKING, NamedTuple

import torch

from samestep.data.module import Step
from samestep.data.seeds import reseed
from samestep.engine.collectives import Sum
from samestep.engine.sharding import local, total_norm
from samestep.errors import UserError

if TYPE_CHECKING:
    from samestep.engine.task import Task


class Totals(NamedTuple):
    loss: float
    weight: float
    skipped: int


def accumulate(task: "Task", step: Step) -> Totals:
    """Run this rank's micro-batches. Every rank then holds the summed gradient divided by `step.size`."""
    trainer, statistics, clock = task.trainer, task.statistics, task.clock
    start = statistics.read()
    # One vector carries all that the ranks must add up beside the gradient.
    counts = 3 + trainer.world_size
    tally = start.new_zeros(counts + len(start))
    weight, real, skipped, losses, moved = tally.split([1, 1, 1, trainer.world_size, len(start)])
    skipped += step.skipped

    for position, micro in enumerate(step.micro_batches):
        last = position == len(step.micro_batches) - 1
        if position:
            statistics.write(start)
        reseed(task.config.seed, "model", trainer.global_step, micro.number, cuda=task.device.type == "cuda")
        with _synchronised(task, last), statistics.frozen(len(micro.samples) == 1):
            with clock.labelled("forward"):
                outcome = task.measure(micro.batch)
            if micro.real:
                weight += outcome.weight
                real += 1
                losses[trainer.global_rank] += outcome.loss.detach()
                moved += statistics.read() - start
            loss = outcome.loss * (trainer.world_size / step.size if micro.real else 0.0)
            if last:
                sums = Sum(tally)  # travels during the last backward pass
                clock.mark_backward(loss, "compute")
            with clock.labelled("backward"), torch.autocast(task.device.type, enabled=False):
                task.manual_backward(loss)

    whole_weight, micro_batches, all_skipped, *rank_losses = sums.numbers(counts)
    clock.mark("waiting" if trainer.world_size > 1 else "compute")
    broken = [rank for rank, loss in enumerate(rank_losses) if not math.isfinite(loss)]
    statistics.write(start if broken else start + sums.tensor()[counts:] / max(micro_batches, 1))
    if broken and task.config.trainer.precision != "16-mixed":
        raise UserError(
            f"the loss of step {trainer.global_step + 1} is non-finite ({rank_losses[broken[0]]} on rank {broken[0]}). "
            "Lower optimizer.lr and add 'resume.allow=[optimizer.lr]', set trainer.gradient_clip_val, or find the "
            "cause with debug=anomaly."
        )
    if broken:  # The loss scaler skips a step by its gradient, which can be finite where the loss is not.
        next(weight.grad for weight in task.parameters() if weight.grad is not None).mul_(math.nan)
    return Totals(sum(rank_losses), whole_weight, int(all_skipped))


def finish_gradients(task: "Task", factor: float, measure: bool) -> torch.Tensor | None:
    """Multiply the gradients by `factor` and clip them. Returns their norm before clipping, if it was taken.

    Under 16-mixed they stay multiplied by the loss scale, which Lightning's optimizer step removes.
    """
    limit, by_norm = task.config.trainer.gradient_clip_val, task.config.trainer.gradient_clip_algorithm == "norm"
    if not (measure or limit or factor != 1):
        return None
    gradients = [parameter.grad for parameter in task.parameters() if parameter.grad is not None]
    scale = loss_scale(task)
    norm = total_norm(gradients) * factor / scale if measure or (limit and by_norm) else None
    gradients = [local(gradient) for gradient in gradients]
    if norm is not None and limit and by_norm:
        torch._foreach_mul_(gradients, factor * (limit / (norm + 1e-6)).clamp(max=1))
    elif factor != 1:
        torch._foreach_mul_(gradients, factor)
    if limit and not by_norm:
        for gradient in gradients:  # An overflow must stay visible to the loss scaler.
            gradient.copy_(gradient.clamp(-limit * scale, limit * scale).where(gradient.isfinite(), gradient))
    return norm


def loss_scale(task: "Task") -> torch.Tensor | float:
    scaler = getattr(task.trainer.precision_plugin, "scaler", None)
    return scaler.scale(torch.ones((), device=task.device)) if scaler else 1.0


def _synchronised(task: "Task", last: bool) -> contextlib.AbstractContextManager:
    """Under DDP, only a step's last backward pass all-reduces. FSDP reduces each, to keep gradients sliced."""
    block = getattr(task.trainer.strategy, "block_backward_sync", None)
    return block() if block and not last else contextlib.nullcontext()
