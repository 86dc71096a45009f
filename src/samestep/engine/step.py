"""One optimizer step: the gradient of the global batch's summed loss, divided by its whole weight.

A mean over each micro-batch would weigh a sample by the size of the micro-batch that it fell into, and so by the
layout. Sums do not. The whole weight is known only once every rank has measured its last micro-batch, so each loss is
first divided by the step's `divisor`, which keeps it in range for float16, and the gradient is corrected afterwards.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from torch import nn

from samestep.batching.loader import MicroBatch, Step
from samestep.engine.batch_norm import RunningStatistics
from samestep.engine.clock import Clock
from samestep.engine.ema import EMA
from samestep.engine.fsdp import local, total_norm
from samestep.engine.logs import Logs
from samestep.engine.out_of_memory import working_on
from samestep.engine.schedules import Schedule
from samestep.engine.settings import StepSettings, TaskConfig, has_fixed_order
from samestep.engine.step_sums import RankSums, TreeSums
from samestep.errors import UserError
from samestep.seeds import reseed


class Outcome(NamedTuple):
    """What a task makes of one micro-batch."""

    loss: torch.Tensor  # summed, never averaged
    weight: float | torch.Tensor  # what it was summed over: samples, or target tokens
    predictions: Any = None  # with `targets`, the arguments of each metric's `update`
    targets: Any = None


def at_least_float32(logits: torch.Tensor) -> torch.Tensor:
    """For a loss. CUDA's autocast leaves the log-softmax inside `cross_entropy` in half precision."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class WeightedStep(LightningModule):
    """The part of `Task` that trains."""

    config: TaskConfig
    model: nn.Module
    average: EMA | None
    clock: Clock
    logged_values: Logs
    rate_schedule: Schedule

    def measure(self, batch: Any) -> Outcome:
        """Run the model on one micro-batch, in training and in evaluation alike, and return its summed loss.

        `batch` is what the data set's `collate` made, already on the device. `self.training` tells the two apart.
        Draw any random numbers from the global generators, which are seeded for this micro-batch.
        """
        raise UserError(f"{type(self).__name__} defines no measure(batch), which returns an Outcome.")

    def checked_measure(self, batch: Any) -> Outcome:
        """`measure`, with a slip in what it returns put into words."""
        outcome = self.measure(batch)
        loss, weight = getattr(outcome, "loss", None), getattr(outcome, "weight", None)
        if loss is None or weight is None:
            found = f"a {type(outcome).__name__} in place of an Outcome"
        elif self.training and not torch.is_tensor(loss):
            found = f"a {type(loss).__name__} as the loss"
        elif torch.is_tensor(loss) and loss.numel() != 1:
            found = f"a loss of shape {list(loss.shape)}"
        else:
            return outcome
        raise UserError(
            f"{type(self).__name__}.measure returned {found}. Return Outcome(loss, weight), "
            "with the loss summed into a tensor of one value, and the count that it was summed over."
        )

    def measure_micro_batch(self, micro: MicroBatch, step_size: int | None) -> Outcome:
        """With what `self.log` is given meanwhile weighed like the loss. `step_size` is None outside training."""
        share = step_size and len(micro.samples) / step_size
        with self.logged_values.micro_batch(micro.real, share, self.position_of(micro, step_size)):
            outcome = self.checked_measure(micro.batch)
            if micro.real:
                self.logged_values.weigh(outcome.weight)
        return outcome

    def position_of(self, micro: MicroBatch, step_size: int | None) -> tuple[int, int, int]:
        """It sorts the run's micro-batches as one rank would meet them."""
        return self.global_step, int(bool(step_size)), micro.number

    def is_logged(self, step: int) -> bool:
        return step % self.config.trainer.log_every_n_steps == 0 or step == self.rate_schedule.total

    def wants_logs(self, step: int) -> bool:
        """Whether anything reads what `step` logs, for which the ranks must meet."""
        timeline = self.trainer.datamodule.timeline  # type: ignore[attr-defined]
        watched = any(each.reduce_on_plateau and each.interval == "step" for each in self.rate_schedule.schedulers)
        read = self.logged_values.every_step or watched or timeline.validates_after(step) or timeline.ends_epoch(step)
        return read or self.is_logged(step)

    def finish_gradient(self, factor: float, measure: bool) -> torch.Tensor | None:
        return scale_and_clip(self, factor, self.config.trainer, measure)

    def apply_optimizer(self, optimizer: Any) -> None:
        optimizer.step()
        optimizer.zero_grad()

    @cached_property
    def _running_statistics(self) -> RunningStatistics:
        return RunningStatistics(self, self.device)

    @cached_property
    def _step_sums(self) -> RankSums:
        return TreeSums(self) if has_fixed_order(self.config) else RankSums(self)

    def training_step(self, step: Step) -> dict[str, Any] | None:
        """`step` is this rank's share of one global batch."""
        if not step.micro_batches:
            return None
        trainer: Any = self.trainer
        config, clock, statistics, ranks = self.config, self.clock, self._running_statistics, trainer.world_size
        done, sums = trainer.global_step, self._step_sums

        # One vector carries all that the ranks add up beside the gradient:
        # [weight, real micro-batches, skipped samples, ranks that have logged,
        #  each rank's loss, or in the fixed order each micro-batch's..., the change in BatchNorm's statistics...]
        before, places = statistics.read(), sums.begin(step)
        tally = before.new_zeros(4 + places + len(before))
        weight, real, skipped, logging, losses, moved = tally.split([1, 1, 1, 1, places, len(before)])
        skipped += step.skipped

        # 1. Accumulate. Each micro-batch starts from the same statistics, and is seeded by its number in the cut, so
        # it computes the same on any rank. A filler only keeps this rank's collectives in step with the others'.
        for position, micro in enumerate(step.micro_batches):
            if position:
                statistics.write(before)
            reseed(config.seed, "model", done, micro.number, cuda=self.device.type != "cpu")
            with sums.micro_batch(position), statistics.taken_for(micro), working_on(micro, config, training=True):
                with clock.labelled("forward"):
                    outcome = self.measure_micro_batch(micro, step.size)
                if micro.real:
                    weight += outcome.weight
                    real += 1
                    losses[sums.place_of(micro)] += outcome.loss.detach()
                    if len(before):
                        moved += statistics.read() - before
                if position == len(step.micro_batches) - 1:
                    logging += self.logged_values.used
                sums.add(position, tally, outcome.loss)
        del outcome  # The predictions and the graph would otherwise hold their memory through the update.
        (whole_weight, micro_batches, all_skipped, all_logging, *all_losses), all_moved = sums.finish(4 + places)
        empty = not whole_weight  # as when data.max_length has cut the answer off every row
        whole_weight = whole_weight or 1.0
        self.logged_values.shared |= bool(all_logging)
        clock.mark("waiting" if ranks > 1 else "compute")

        # 2. Move BatchNorm's statistics by the micro-batches' mean change, unless a loss was non-finite.
        broken = [place for place, loss in enumerate(all_losses) if not math.isfinite(loss)]
        if len(before):
            statistics.write(before if broken else before + all_moved / max(micro_batches, 1))
        if broken and config.trainer.precision != "16-mixed":
            raise UserError(
                f"the loss of step {done + 1} is non-finite ({all_losses[broken[0]]} on rank "
                f"{sums.rank_at(broken[0])}). Lower optimizer.lr and add 'resume.allow=[optimizer.lr]', "
                "set trainer.gradient_clip_val, or find the cause with debug=anomaly."
            )
        if broken:  # The loss scaler skips a step by its gradient, which can be finite where the loss is not.
            next(weight.grad for weight in self.parameters() if weight.grad is not None).mul_(math.nan)

        # 3. Divide the gradient by the whole weight instead of the divisor, and clip it.
        logged = self.is_logged(done + 1)
        norm = self.finish_gradient(step.divisor / whole_weight, logged)

        # 4. Update the weights, their moving average and the learning rates.
        self.rate_schedule.set_rates(done, config.optimizer.lr)
        with clock.labelled("optimizer"), torch.autocast(self.device.type, enabled=False):
            self.apply_optimizer(self.optimizers())
        rates = self.rate_schedule.rates()
        self.rate_schedule.advance(self, done + 1)
        if self.average:
            self.average.update(self.model, done + 1)
        clock.mark("optimizer")

        mean_loss = math.nan if empty else sum(all_losses) / whole_weight
        line = {"train/loss": mean_loss, **rates, "skipped": int(all_skipped), "empty": empty and not broken}
        line["excess"] = whole_weight / step.divisor  # how much larger the backward pass was than that of a mean
        return line | {"train/grad_norm": float(norm)} if logged and norm is not None else line


def scale_and_clip(task: WeightedStep, factor: float, settings: StepSettings, measure: bool) -> torch.Tensor | None:
    """Multiply the gradients by `factor` and clip them. Returns their norm before clipping, if it was taken.

    Under 16-mixed they stay multiplied by the loss scale, which Lightning's optimizer step removes.
    """
    limit, by_norm = settings.gradient_clip_val, settings.gradient_clip_algorithm == "norm"
    if not (measure or limit or factor != 1):
        return None
    gradients = trained_gradients(task)
    scale: Any = loss_scale(task)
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


def trained_gradients(task: WeightedStep) -> list[torch.Tensor]:
    """Those of the optimizer's parameters. Nothing clears the gradient of one that it lacks."""
    trained = {id(weight) for group in task.rate_schedule.optimizer.param_groups for weight in group["params"]}
    return [weight.grad for weight in task.parameters() if weight.grad is not None and id(weight) in trained]


def loss_scale(task: LightningModule) -> torch.Tensor | float:
    scaler = getattr(task.trainer.precision_plugin, "scaler", None)
    return scaler.scale(torch.ones((), device=task.device)) if scaler else 1.0
