"""One optimizer step: the gradient of the global batch's summed loss, divided by its whole weight.

A mean over each micro-batch would weigh a sample by the size of the micro-batch that it fell into, and so by the
layout. Sums do not. The whole weight is known only once every rank has measured its last micro-batch, so each loss is
first divided by the step's `divisor`, which keeps it in range for float16, and the gradient is corrected afterwards.
"""

import contextlib
import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning import LightningModule

from samestep.batching.cut import FILLER
from samestep.batching.loader import MicroBatch, Step
from samestep.collectives import ranks
from samestep.engine.out_of_memory import working_on
from samestep.engine.schedules import Schedule
from samestep.errors import UserError
from samestep.parallel.batch_norm import RunningStatistics
from samestep.parallel.clock import Clock
from samestep.parallel.fsdp import local, total_norm
from samestep.parallel.gradients import Gradients
from samestep.parallel.tally import Tally, Totals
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


class Observer:
    """What is entered around the parts of a step in which the user's code runs. This one looks at nothing."""

    def gradient(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def forward_pass(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def backward_pass(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class Stepper:
    """Takes a task's optimizer steps. A subclass may replace `measure`, `finish_gradient` and `apply_optimizer`."""

    schedule: Schedule  # from `plan_rates`
    statistics: RunningStatistics  # This and the next two are made in the first step.
    gradients: Gradients
    tally: Tally

    def __init__(self, task: Any, device: torch.device) -> None:
        self.task = task
        self.clock = Clock(device)
        self.has_begun = False
        self.observer = Observer()
        self.keeps_pace = False  # Whether a rank with fewer leaves runs as many passes, for the user's collectives.

    def plan_rates(self, configure_optimizers: Callable[[], Any]) -> Any:
        """Stands in for the task's hook. Under manual optimization, Lightning would drop what a scheduler monitors."""
        configured = configure_optimizers()
        task, config = self.task, self.task.config
        self.schedule = Schedule(
            configured, config.scheduler, task.total_steps, task.steps_per_epoch, config.optimizer.lr
        )
        # Lightning saves and restores the schedulers, and steps none.
        schedulers = [{"scheduler": each.scheduler, "name": each.name} for each in self.schedule.schedulers]
        return [self.schedule.optimizer], schedulers

    def take(self, step: Step) -> dict[str, Any] | None:
        """`step` is this rank's share of one global batch. Returns what the callbacks are told of it."""
        if not step.micro_batches:
            return None
        if not self.has_begun:
            self._begin_training()
        number = self.task.global_step + 1

        with self.observer.gradient():
            totals = self._compute_gradient(step)
        is_finite = all(math.isfinite(loss) for loss in totals.losses)
        if is_finite:
            self.statistics.move(totals.moved, totals.micro_batches)
        else:
            self.statistics.put_back()
            self._skip_or_end(totals, number)

        weight = totals.weight or 1.0  # There is none if data.max_length has cut the answer off every row.
        is_logged = self.is_logged(number)
        norm = self.finish_gradient(step.divisor / weight, wants_norm=is_logged)
        rates = self._update(number)

        line = {
            "train/loss": sum(totals.losses) / weight if totals.weight else math.nan,
            **rates,
            "skipped": totals.skipped,
            "empty": is_finite and not totals.weight,
            "excess": weight / step.divisor,  # how much larger the backward pass was than that of a mean
        }
        if is_logged and norm is not None:
            line["train/grad_norm"] = float(norm)
        return line

    def _begin_training(self) -> None:
        """By now the model is on its device, and the hooks of the run's start have done with it what they will."""
        self.statistics = RunningStatistics(self.task, self.task.device)
        self.gradients, self.tally = self.task.trainer.strategy.exchange(self.task)
        self.has_begun = True

    # 1. The loss and its gradient

    def _compute_gradient(self, step: Step) -> Totals:
        self.statistics.begin()
        self.gradients.begin(step)
        self.tally.begin(step, self.statistics.before)
        if self.keeps_pace:
            for _ in range(math.ceil(step.leaves / ranks()) - len(step.micro_batches)):
                self._run_spare_pass(step)
        for position in range(len(step.micro_batches)):
            self._run_micro_batch(step, position)
        self.gradients.finish()
        totals = self.tally.finish()
        self.task.logged_values.shared |= totals.logged
        self.clock.mark("waiting" if self.task.trainer.world_size > 1 else "compute")
        return totals

    def _run_micro_batch(self, step: Step, position: int) -> None:
        """It starts from the step's statistics and is seeded by its number in the cut, so any rank computes the same.

        A filler only keeps this rank's collectives in step with the others'.
        """
        task, micro = self.task, step.micro_batches[position]
        if position > 0:
            self.statistics.put_back()
        reseed(task.config.seed, "model", task.global_step, micro.number, cuda=task.device.type != "cpu")
        with self.statistics.taken_for(micro), working_on(micro, task.config, training=True):
            with self.clock.labelled("forward"), self.observer.forward_pass():
                outcome = self.measure(micro, step.size)
            if micro.real:
                self.tally.add(micro, outcome.loss, outcome.weight, self.statistics.change())
            if position == step.last_position:
                self.after_forward_passes()
            self.tally.close_micro_batch(position, logged=task.logged_values.used)
            with self.gradients.backward_pass(step, position, outcome.loss) as loss:
                if loss is not None:
                    self._backward(loss)
                elif self.keeps_pace:
                    self._backward_for_nothing(outcome.loss)

    def _run_spare_pass(self, step: Step) -> None:
        """A filler. It comes first, so that every rank sends its gradient during the same pass."""
        task, first = self.task, step.micro_batches[0]
        micro = first._replace(number=FILLER, batch=copy.deepcopy(first.batch))
        reseed(task.config.seed, "model", task.global_step, micro.number, cuda=task.device.type != "cpu")
        with self.statistics.taken_for(micro), working_on(micro, task.config, training=True):
            with self.observer.forward_pass():
                outcome = self.measure(micro, step.size)
            self._backward_for_nothing(outcome.loss)
        self.statistics.put_back()

    def _backward(self, loss: torch.Tensor) -> None:
        without_autocast = torch.autocast(self.task.device.type, enabled=False)
        with self.clock.labelled("backward"), without_autocast, self.observer.backward_pass():
            self.task.manual_backward(loss)

    def _backward_for_nothing(self, loss: torch.Tensor) -> None:
        self._backward(loss * 0.0)
        self.task.zero_grad()
        torch.clear_autocast_cache()

    def measure(self, micro: MicroBatch, step_size: int | None) -> Outcome:
        """The task's `measure`, with what it logs weighed like the loss. `step_size` is None outside training."""
        task, logs = self.task, self.task.logged_values
        share = step_size and len(micro.samples) / step_size
        with logs.micro_batch(micro.real, share, self.position_of(micro, step_size)):
            outcome = task.measure(micro.batch)
            _check_outcome(task, outcome)
            if micro.real:
                logs.weigh(outcome.weight)
        return outcome

    def after_forward_passes(self) -> None:
        """Once in a step, on every rank. A `Sum` that is started here has arrived when the tally is read."""

    def position_of(self, micro: MicroBatch, step_size: int | None) -> tuple[int, int, int]:
        """It sorts the run's micro-batches as one rank would meet them."""
        return self.task.global_step, int(bool(step_size)), micro.number

    def _skip_or_end(self, totals: Totals, number: int) -> None:
        """After a non-finite loss. The loss scaler is made to skip the step, and without one the run ends."""
        if self.task.config.trainer.precision != "16-mixed":
            place = next(place for place, loss in enumerate(totals.losses) if not math.isfinite(loss))
            raise UserError(
                f"the loss of step {number} is non-finite ({totals.losses[place]} on rank {totals.holders[place]}). "
                "Lower optimizer.lr and add 'resume.allow=[optimizer.lr]', "
                "set trainer.gradient_clip_val, or find the cause with debug=anomaly."
            )
        # The scaler goes by the gradient, which can be finite where the loss is not.
        next(weight.grad for weight in self.task.parameters() if weight.grad is not None).mul_(math.nan)

    # 2. The gradient's scale

    def finish_gradient(self, factor: float, wants_norm: bool) -> torch.Tensor | None:
        """`factor` replaces the divisor with the whole weight. Returns the norm before clipping, if it was taken."""
        return self.scale_and_clip(factor, self.task.config.trainer.gradient_clip_val, wants_norm)

    def scale_and_clip(self, factor: float, limit: float | None, wants_norm: bool) -> torch.Tensor | None:
        """Under 16-mixed the gradients stay multiplied by the loss scale, which Lightning's optimizer step removes."""
        if not (wants_norm or limit or factor != 1):
            return None
        by_norm = self.task.config.trainer.gradient_clip_algorithm == "norm"
        gradients = self.trained_gradients()
        scale: Any = loss_scale(self.task)
        norm = None
        if wants_norm or (limit and by_norm):
            norm = total_norm(gradients) * factor / scale
        gradients = [local(gradient) for gradient in gradients]
        if norm is not None and limit and by_norm:
            torch._foreach_mul_(gradients, factor * (limit / (norm + 1e-6)).clamp(max=1))
        elif factor != 1:
            torch._foreach_mul_(gradients, factor)
        if limit and not by_norm:
            for gradient in gradients:  # An overflow must stay visible to the loss scaler.
                gradient.copy_(gradient.clamp(-limit * scale, limit * scale).where(gradient.isfinite(), gradient))
        return norm

    def trained_gradients(self) -> list[torch.Tensor]:
        """Those of the optimizer's parameters. Nothing clears the gradient of one that it lacks."""
        trained = {id(weight) for group in self.schedule.optimizer.param_groups for weight in group["params"]}
        return [weight.grad for weight in self.task.parameters() if weight.grad is not None and id(weight) in trained]

    # 3. The update

    def _update(self, number: int) -> dict[str, float]:
        """Of the weights, the learning rates and the moving average. Returns the rates that it was made with."""
        task = self.task
        self.schedule.set_rates(number - 1, task.config.optimizer.lr)
        with self.clock.labelled("optimizer"), torch.autocast(task.device.type, enabled=False):
            self.apply_optimizer(task.optimizers())
        rates = self.schedule.rates()
        self.schedule.advance(task, number)
        if task.average:
            task.average.update(task.model, number)
        self.clock.mark("optimizer")
        return rates

    def apply_optimizer(self, optimizer: Any) -> None:
        optimizer.step()
        optimizer.zero_grad()

    # Which steps are read

    def is_logged(self, number: int) -> bool:
        return number % self.task.config.trainer.log_every_n_steps == 0 or number == self.schedule.total

    def wants_logs(self, number: int) -> bool:
        """Whether anything reads what this step logs, for which the ranks must meet."""
        timeline = self.task.trainer.datamodule.timeline
        return (
            self.task.logged_values.every_step
            or any(each.reduce_on_plateau and each.interval == "step" for each in self.schedule.schedulers)
            or timeline.validates_after(number)
            or timeline.ends_epoch(number)
            or self.is_logged(number)
        )


def loss_scale(task: LightningModule) -> torch.Tensor | float:
    scaler = getattr(task.trainer.precision_plugin, "scaler", None)
    if scaler is None:
        return 1.0
    return scaler.scale(torch.ones((), device=task.device))


def _check_outcome(task: LightningModule, outcome: Any) -> None:
    """Puts a slip in what `measure` returned into words."""
    loss = getattr(outcome, "loss", None)
    if loss is None or getattr(outcome, "weight", None) is None:
        found = f"a {type(outcome).__name__} in place of an Outcome"
    elif task.training and not torch.is_tensor(loss):
        found = f"a {type(loss).__name__} as the loss"
    elif torch.is_tensor(loss) and loss.numel() != 1:
        found = f"a loss of shape {list(loss.shape)}"
    else:
        return
    raise UserError(
        f"{type(task).__name__}.measure returned {found}. Return Outcome(loss, weight), "
        "with the loss summed into a tensor of one value, and the count that it was summed over."
    )
