"""One optimizer step: the gradient of the global batch's summed loss, divided by its whole weight.

A mean over each micro-batch would weigh a sample by the size of the micro-batch that it fell into, and so by the
layout. Sums do not. The whole weight is known only once every rank has measured its last micro-batch, so each loss is
first divided by the step's `divisor`, which keeps it in range for float16, and the gradient is corrected afterwards.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from lightning import LightningModule

from samestep import torch_private
from samestep.batching.cut import FILLER
from samestep.batching.loader import MicroBatch, Step
from samestep.collectives import ranks
from samestep.engine.guard import Cause, Guard, Measured, Skip, Verdict, held_back, skips_on_device
from samestep.engine.out_of_memory import working_on
from samestep.engine.schedules import Schedule
from samestep.engine.snapshots import MetricStates, SavedBuffers
from samestep.errors import UserError
from samestep.parallel.batch_norm import RunningStatistics
from samestep.parallel.clock import Clock
from samestep.parallel.fsdp import local, total_norm
from samestep.parallel.gradients import Gradients
from samestep.parallel.tally import Tally, Totals
from samestep.seeds import reseed


class Outcome(NamedTuple):
    """What `Task.measure` returns for one micro-batch.

    Attributes:
        loss: The sum of the losses, never their mean. samestep divides it by the weight of the whole global batch.
        weight: What the loss was summed over, such as the number of samples or of target tokens.
        predictions: The first argument of each metric's `update`.
        targets: The second argument of each metric's `update`.
    """

    loss: torch.Tensor  # summed, never averaged
    weight: float | torch.Tensor  # what it was summed over: samples, or target tokens
    predictions: Any = None  # with `targets`, the arguments of each metric's `update`
    targets: Any = None


def at_least_float32(logits: torch.Tensor) -> torch.Tensor:
    """Return `logits` as float32 if they are in half precision, and otherwise unchanged.

    Call it before you compute a loss. CUDA's autocast leaves the log-softmax inside `cross_entropy` in half precision.
    """
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class Observer:
    """What is entered around the parts of a step in which the user's code runs. This one looks at nothing."""

    def making_optimizer(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def gradient(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def forward_pass(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def backward_pass(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class Pass(NamedTuple):
    """A micro-batch's forward pass in training."""

    outcome: Outcome
    target: torch.Tensor  # Its gradient is the micro-batch's part of that of the step's summed loss.


class Objective(Protocol):
    """The losses of a step. Every rank calls `prepare`, and then `forward` for each of its micro-batches in turn."""

    def prepare(self, step: Step) -> None:
        """It may run the model, within `Stepper.rehearsal`."""

    def forward(self, step: Step, position: int) -> Pass: ...

    def measure(self, batch: Any) -> Outcome:
        """Of a micro-batch that stands alone, as in evaluation."""


class SumOverSamples:
    """No sample's loss depends on another micro-batch."""

    def __init__(self, stepper: "Stepper") -> None:
        self.stepper = stepper

    def prepare(self, step: Step) -> None:
        pass

    def forward(self, step: Step, position: int) -> Pass:
        outcome = self.stepper.measure(step.micro_batches[position], step.size)
        return Pass(outcome, outcome.loss)

    def measure(self, batch: Any) -> Outcome:
        task = self.stepper.task
        return checked_outcome(task.measure(batch), task, "measure")


class Stepper:
    """Takes a task's optimizer steps. A subclass may replace `measure`, `finish_gradient` and `apply_optimizer`."""

    schedule: Schedule  # from `plan_rates`
    statistics: RunningStatistics  # This and the next three are made in the first step.
    buffers: SavedBuffers
    gradients: Gradients
    tally: Tally
    skip: Skip  # This and the next are of the latest step.
    verdict: Verdict

    def __init__(self, task: Any, device: torch.device) -> None:
        self.task = task
        self.clock = Clock(device)
        self.guard = Guard(task.config.trainer.skip_spikes)
        self.metrics = MetricStates()
        self.has_begun = False
        self.objective: Objective = SumOverSamples(self)
        self.observer = Observer()
        self.keeps_pace = False  # Whether a rank with fewer leaves runs as many passes, for the user's collectives.

    def plan_rates(self, configure_optimizers: Callable[[], Any]) -> Any:
        """Stands in for the task's hook. Under manual optimization, Lightning would drop what a scheduler monitors."""
        with self.observer.making_optimizer():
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

        self.keep_state()
        with self.observer.gradient():
            totals = self._compute_gradient(step)
        self.statistics.move(totals.moved, totals.micro_batches)
        weight = totals.weight or 1.0  # There is none if data.max_length has cut the answer off every row.
        loss = sum(totals.losses) / weight if totals.weight else math.nan
        is_finite = all(map(math.isfinite, totals.losses))
        if not is_finite:  # The loss scale is not to blame, and the scaler must not lower it.
            self.task.zero_grad(set_to_none=False)

        norm = self.finish_gradient(step.divisor / weight)
        cause = self._judge(is_finite, totals.moved, norm)
        scale = loss_scale(self.task)
        rates = self._update(number)
        if torch.is_tensor(scale):
            overflowed = (loss_scale(self.task) < scale) & (cause == Cause.NONE)
            cause = cause.masked_fill(overflowed, Cause.OVERFLOW)
            self._settle_scale(number, overflowed, excess=weight / step.divisor)
        on_host = cause.to("cpu", non_blocking=True)
        self.verdict = Verdict(number=number, loss=loss, cause=cause, cause_on_host=on_host, measured=self.measured)

        line = {"train/loss": loss, **rates, "skipped": totals.skipped, "empty": is_finite and not totals.weight}
        if self.is_logged(number):
            line["train/grad_norm"] = float(norm) if is_finite else math.nan
        return line

    def _begin_training(self) -> None:
        """By now the model is on its device, and the hooks of the run's start have done with it what they will."""
        self.statistics = RunningStatistics(self.task, self.task.device)
        self.buffers = SavedBuffers(self.task)
        self.gradients, self.tally = self.task.trainer.strategy.exchange(self.task)
        self.has_begun = True

    # 1. The loss and its gradient

    def _compute_gradient(self, step: Step) -> Totals:
        self.measured: list[Measured] = []
        self.has_run = False
        self.objective.prepare(step)
        self.gradients.begin(step)
        self.tally.begin(step, self.statistics.before)
        if self.keeps_pace and isinstance(self.objective, SumOverSamples):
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
        """A filler only keeps this rank's collectives in step with the others'."""
        task, micro = self.task, step.micro_batches[position]
        with self._started_afresh(micro):
            with self.clock.labelled("forward"), self.observer.forward_pass():
                outcome, target = self.objective.forward(step, position)
            if micro.real:
                self._count(micro, outcome)
            if position == step.last_position:
                self.after_forward_passes()
            self.tally.close_micro_batch(position, logged=task.logged_values.used)
            with self.gradients.backward_pass(step, position, target) as loss:
                if loss is not None:
                    self._backward(loss)
                elif self.keeps_pace:
                    self._backward_for_nothing(target)

    @contextlib.contextmanager
    def _started_afresh(self, micro: MicroBatch) -> Iterator[None]:
        """From the step's statistics, and seeded by its number in the cut, so any rank computes the same each time."""
        task = self.task
        if self.has_run:
            self.statistics.put_back()
        self.has_run = True
        reseed(task.config.seed, "model", task.global_step, micro.number, cuda=task.device.type != "cpu")
        with self.statistics.taken_for(micro), working_on(micro, task.config, training=True):
            yield

    @contextlib.contextmanager
    def rehearsal(self, micro: MicroBatch) -> Iterator[MicroBatch]:
        """Around a forward pass that computes what the real one will, and counts for nothing. Yields its input."""
        with self._started_afresh(micro), self.clock.labelled("forward"), self.observer.forward_pass():
            yield micro._replace(number=FILLER, batch=copy.deepcopy(micro.batch))
        torch.clear_autocast_cache()

    def _run_spare_pass(self, step: Step) -> None:
        """A filler. It comes first, so that every rank sends its gradient during the same pass."""
        first = step.micro_batches[0]
        micro = first._replace(number=FILLER, batch=copy.deepcopy(first.batch))
        with self._started_afresh(micro):
            with self.observer.forward_pass():
                outcome = self.measure(micro, step.size)
            self._backward_for_nothing(outcome.loss)

    def _backward(self, loss: torch.Tensor) -> None:
        without_autocast = torch.autocast(self.task.device.type, enabled=False)
        with self.clock.labelled("backward"), without_autocast, self.observer.backward_pass():
            self.task.manual_backward(loss)

    def _backward_for_nothing(self, loss: torch.Tensor) -> None:
        self._backward(loss * 0.0)
        self.task.zero_grad()
        torch.clear_autocast_cache()

    def _count(self, micro: MicroBatch, outcome: Outcome) -> None:
        moved = self.statistics.change()
        probe = outcome.loss.detach()
        if moved is not None:
            probe = probe + moved.sum()
        self.measured.append(Measured(samples=micro.samples, probe=probe))
        self.tally.add(micro, outcome.loss, outcome.weight, moved)

    def measure(self, micro: MicroBatch, step_size: int | None) -> Outcome:
        """The task's `measure`, with what it logs weighed like the loss. `step_size` is None outside training."""
        logs = self.task.logged_values
        share = step_size and len(micro.samples) / step_size
        with logs.micro_batch(micro.real, share, self.position_of(micro, step_size)):
            outcome = self.objective.measure(micro.batch)
            if micro.real:
                logs.weigh(outcome.weight)
        return outcome

    def after_forward_passes(self) -> None:
        """Once in a step, on every rank. A `Sum` that is started here has arrived when the tally is read."""

    def position_of(self, micro: MicroBatch, step_size: int | None) -> tuple[int, int, int]:
        """It sorts the run's micro-batches as one rank would meet them."""
        return self.task.global_step, int(bool(step_size)), micro.number

    # 2. The gradient's scale

    def finish_gradient(self, factor: float) -> torch.Tensor:
        """`factor` replaces the divisor with the whole weight. Returns the norm before clipping."""
        norm = self.gradient_norm(factor)
        self.scale_and_clip(factor, self.task.config.trainer.gradient_clip_val, norm)
        return norm

    def gradient_norm(self, factor: float = 1) -> torch.Tensor:
        """Without the loss scale, and once the gradient is multiplied by `factor`."""
        return total_norm(self.trained_gradients()) * factor / loss_scale(self.task)

    def scale_and_clip(self, factor: float, limit: float | None, norm: torch.Tensor) -> None:
        """Under 16-mixed the gradients stay multiplied by the loss scale, which Lightning's optimizer step removes."""
        if not limit and factor == 1:
            return
        by_norm = self.task.config.trainer.gradient_clip_algorithm == "norm"
        gradients = [local(gradient) for gradient in self.trained_gradients()]
        if limit and by_norm:
            torch_private.foreach_mul_(gradients, factor * (limit / (norm + 1e-6)).clamp(max=1))
        elif factor != 1:
            torch_private.foreach_mul_(gradients, factor)
        if limit and not by_norm:
            scale: Any = loss_scale(self.task)
            for gradient in gradients:  # What is non-finite must stay so.
                gradient.copy_(gradient.clamp(-limit * scale, limit * scale).where(gradient.isfinite(), gradient))

    def trained_gradients(self) -> list[torch.Tensor]:
        """Those of the optimizer's parameters. Nothing clears the gradient of one that it lacks."""
        trained = {id(weight) for group in self.schedule.optimizer.param_groups for weight in group["params"]}
        return [weight.grad for weight in self.task.parameters() if weight.grad is not None and id(weight) in trained]

    # 3. Whether it is skipped

    def _judge(self, is_finite: bool, moved: torch.Tensor, norm: torch.Tensor) -> torch.Tensor:
        """Sets `skip`, and returns the `Cause`. A loss scaler checks the gradient by itself."""
        if not is_finite:
            self.skip = True
            return torch.full((), Cause.LOSS, device=moved.device)
        checked: torch.Tensor | None = norm
        if loss_scaler(self.task):
            checked = None
        elif self.alters_gradient():
            checked = total_norm(self.trained_gradients())
        cause = self.guard.find_cause(moved, norm, checked)
        self.skip = cause != Cause.NONE
        if not skips_on_device(self.schedule.optimizer, cause.device):
            self.skip = bool(self.skip)
        return cause

    def alters_gradient(self) -> bool:
        """Whether `finish_gradient` can leave a usable gradient where the norm was not finite, or the reverse."""
        settings = self.task.config.trainer
        return bool(settings.gradient_clip_val) and settings.gradient_clip_algorithm == "value"

    def keep_state(self) -> None:
        """Before a step, which may have to be taken back."""
        self.statistics.begin()
        self.buffers.begin()
        self.metrics.begin(self.task.logged_values.held.by_path.values())

    def take_back_if_skipped(self) -> None:
        """Once the hooks of the step's end have run, so that what they made of it goes too."""
        self.metrics.put_back_if(self.skip)
        if self.task.logged_values.every_step:  # There are such hooks.
            self._put_buffers_back()

    def _put_buffers_back(self) -> None:
        self.statistics.put_back_if(self.skip)
        self.buffers.put_back_if(self.skip)

    # 4. The update

    def _update(self, number: int) -> dict[str, float]:
        """Of the weights, the learning rates and the moving average. Returns the rates that it was made with."""
        task = self.task
        self.schedule.set_rates(number - 1, task.config.optimizer.lr)
        with (
            self.clock.labelled("optimizer"),
            torch.autocast(task.device.type, enabled=False),
            held_back(self.schedule.optimizer, self.skip),
        ):
            self.apply_optimizer(task.optimizers())
        self._put_buffers_back()
        rates = self.schedule.rates()
        self.schedule.advance(task, number)
        if task.average:
            task.average.update(task.model, number, self.skip)
        self.clock.mark("optimizer")
        return rates

    def apply_optimizer(self, optimizer: Any) -> None:
        optimizer.step()
        optimizer.zero_grad()

    def _settle_scale(self, number: int, overflowed: torch.Tensor, excess: float) -> None:
        """A loss that is summed over `excess` times its samples would overflow in as many more halvings."""
        if number == 1 and excess >= 2 and overflowed:
            scaler = loss_scaler(self.task)
            scaler.update(scaler.get_scale() / 2 ** int(math.log2(excess)))

    # Which steps are read

    def is_logged(self, number: int) -> bool:
        return number % self.task.config.trainer.log_every_n_steps == 0 or number == self.schedule.total

    def wants_logs(self, number: int) -> bool:
        """Whether anything reads what this step logs, for which the ranks must meet."""
        return self.task.logged_values.every_step or self.wants_verdict(number)

    def wants_verdict(self, number: int) -> bool:
        """Whether the host must know by this step's end if it was skipped."""
        timeline = self.task.trainer.datamodule.timeline
        return (
            any(each.reduce_on_plateau and each.interval == "step" for each in self.schedule.schedulers)
            or timeline.validates_after(number)
            or timeline.ends_epoch(number)
            or self.is_logged(number)
        )


def loss_scaler(task: LightningModule) -> Any:
    """None, unless the precision is 16-mixed."""
    return getattr(task.trainer.precision_plugin, "scaler", None)


def loss_scale(task: LightningModule) -> torch.Tensor | float:
    scaler = loss_scaler(task)
    if scaler is None:
        return 1.0
    return scaler.scale(torch.ones((), device=task.device))


def checked_outcome(outcome: Any, task: LightningModule, method: str) -> Outcome:
    """Puts a slip in what that method of the task returned into words."""
    loss = getattr(outcome, "loss", None)
    if loss is None or getattr(outcome, "weight", None) is None:
        found = f"a {type(outcome).__name__} in place of an Outcome"
    elif task.training and not torch.is_tensor(loss):
        found = f"a {type(loss).__name__} as the loss"
    elif torch.is_tensor(loss) and loss.numel() != 1:
        found = f"a loss of shape {list(loss.shape)}"
    else:
        return outcome
    raise UserError(
        f"{type(task).__name__}.{method} returned {found}. Return Outcome(loss, weight), "
        "with the loss summed into a tensor of one value, and the count that it was summed over."
    )
