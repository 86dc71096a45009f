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
from samestep.batching.loader import MicroBatch, Step, training_data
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

    def gradient(self, step: Step) -> contextlib.AbstractContextManager[None]:
        """Around all passes of a step. As it ends, it may raise `StartAgain`."""
        return contextlib.nullcontext()

    def forward_pass(self, micro: MicroBatch) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def backward_pass(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def take_back_if(self, skip: Skip) -> None:
        """Whatever state it keeps for the step."""


class StartAgain(Exception):
    """Raised on every rank at once, when a step's passes have shown that it must be taken in another way."""


class Updated(NamedTuple):
    norm: torch.Tensor  # the gradient's, before clipping
    cause: torch.Tensor  # a `Cause` to skip the step, on the device
    rates: dict[str, float]  # that the step was taken with


class Pass(NamedTuple):
    """A micro-batch's forward pass in training."""

    outcome: Outcome
    target: torch.Tensor  # Its gradient is the micro-batch's part of that of the step's summed loss.


class Objective(Protocol):
    """The losses of a step. Every rank calls `prepare`, and then `forward` for each of its micro-batches in turn."""

    @property
    def joins_micro_batches(self) -> bool:
        """Whether it has the ranks meet by itself."""

    def prepare(self, step: Step) -> None:
        """It may run the model, within `Stepper.rehearsal`."""

    def forward(self, step: Step, position: int, micro: MicroBatch) -> Pass: ...


class SumOverSamples:
    """No sample's loss depends on another micro-batch."""

    joins_micro_batches = False

    def __init__(self, stepper: "Stepper") -> None:
        self.stepper = stepper

    def prepare(self, step: Step) -> None:
        pass

    def forward(self, step: Step, position: int, micro: MicroBatch) -> Pass:
        outcome = self.stepper.measure(micro, step.size)
        return Pass(outcome, outcome.loss)


class Stepper:
    """Takes a task's steps. Its `objective` gives the losses, and a subclass may `update` in another way."""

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
        self.trained_ids: set[int] = set()  # of the optimizer's parameters
        self.trained: list[torch.nn.Parameter] = []  # those, in the model's order
        self.usual_dtype = torch.get_default_dtype()
        self.objective: Objective = SumOverSamples(self)
        self.measure_batch: Callable[[Any], Any] = lambda batch: task.measure(batch)  # one that stands alone
        self.observer = Observer()
        self.between_passes: Callable[[], None] = lambda: None
        self.keeps_pace = False  # Whether a rank with fewer leaves runs as many passes, for the user's collectives.

    def plan_rates(self, configure_optimizers: Callable[[], Any]) -> Any:
        """Stands in for the task's hook. Under manual optimization, Lightning would drop what a scheduler monitors."""
        with self.observer.making_optimizer():
            configured = configure_optimizers()
        self.schedule = self.make_schedule(configured)
        # Lightning saves and restores the schedulers, and steps none.
        schedulers = [{"scheduler": each.scheduler, "name": each.name} for each in self.schedule.schedulers]
        return self.schedule.optimizers, schedulers

    def make_schedule(self, configured: Any) -> Schedule:
        task, config = self.task, self.task.config
        return Schedule(configured, config.scheduler, task.total_steps, task.steps_per_epoch, config.optimizer.lr)

    def make_exchange(self) -> tuple[Gradients, Tally]:
        return self.task.trainer.strategy.exchange(self.task)

    def take(self, step: Step) -> dict[str, Any] | None:
        """`step` is this rank's share of one global batch. Returns what the callbacks are told of it."""
        if not step.micro_batches:
            return None
        if not self.has_begun:
            self._begin_training()
        number = self.task.global_step + 1

        totals = None
        while totals is None:
            self.keep_state()
            try:
                with self.observer.gradient(step):
                    totals = self.compute_gradient(step)
            except StartAgain:
                totals = None
                self.forget_passes()
                step = self.load_again()
        self.statistics.move(totals.moved, totals.micro_batches)
        # There is no weight if data.max_length has cut the answer off every row.
        loss = sum(totals.losses) / totals.weight if totals.weight else math.nan
        is_finite = all(map(math.isfinite, totals.losses))

        norm, cause, rates = self.update(step, totals, is_finite)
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
        self.gradients, self.tally = self.make_exchange()
        self.has_begun = True

    def load_again(self) -> Step:
        """As the loader would give it: outside the precision's context, and untouched by the passes so far."""
        task, within = self.task, torch.get_default_dtype()
        torch.set_default_dtype(self.usual_dtype)
        with without_autocast(task.device):
            step = training_data(task.trainer).load_again()
        torch.set_default_dtype(within)
        return task.transfer_batch_to_device(task.trainer.precision_plugin.convert_input(step), task.device, 0)

    # 1. The loss and its gradient

    def compute_gradient(self, step: Step) -> Totals:
        self.begin_passes(step)
        self.gradients.begin(step)
        if self.keeps_pace and not self.objective.joins_micro_batches:
            for _ in range(math.ceil(step.leaves / ranks()) - len(step.micro_batches)):
                self._run_spare_pass(step)
        for position in range(len(step.micro_batches)):
            with (
                self.forward_pass(step, position) as target,
                self.gradients.backward_pass(step, position, target) as loss,
            ):
                if loss is not None:
                    self._backward(loss)
                elif self.keeps_pace:
                    self._backward_for_nothing(target)
        self.gradients.finish()
        self.seed_for_update()
        return self.end_passes()

    def seed_for_update(self) -> None:
        """What an optimizer or a callback draws must not follow from this rank's last micro-batch."""
        task = self.task
        reseed(task.config.seed, "update", task.global_step, cuda=self.clock.on_gpu)

    def begin_passes(self, step: Step) -> None:
        self.measured: list[Measured] = []
        self.has_run = False
        self.objective.prepare(step)
        self.tally.begin(step, self.statistics.before)

    def end_passes(self) -> Totals:
        totals = self.tally.finish()
        self.task.logged_values.shared |= totals.logged
        self.clock.mark("waiting" if ranks() > 1 else "compute")
        return totals

    @contextlib.contextmanager
    def forward_pass(self, step: Step, position: int) -> Iterator[torch.Tensor]:
        """Yields what to differentiate. A filler only keeps this rank's collectives in step with the others'."""
        micro = step.micro_batches[position]
        with self._started_afresh(micro):
            with self.clock.labelled("forward"), self.observer.forward_pass(micro):
                outcome, target = self.objective.forward(step, position, micro)
            if micro.real:
                self._count(micro, outcome)
            if position == step.last_position:
                self.after_forward_passes()
            self.tally.close_micro_batch(position, logged=self.task.logged_values.used)
            yield target

    @contextlib.contextmanager
    def rehearsal(self, micro: MicroBatch) -> Iterator[MicroBatch]:
        """Around a forward pass that computes what the real one will, and counts for nothing. Yields its input."""
        filler = _as_filler(micro)
        with self._started_afresh(micro), self.clock.labelled("forward"), self.observer.forward_pass(filler):
            yield filler
        torch.clear_autocast_cache()

    @contextlib.contextmanager
    def _started_afresh(self, micro: MicroBatch) -> Iterator[None]:
        """From the step's statistics, and seeded by its number in the cut, so any rank computes the same each time."""
        task = self.task
        if self.has_run:
            self.statistics.put_back()
            self.between_passes()
        self.has_run = True
        reseed(task.config.seed, "model", task.global_step, micro.number, cuda=self.clock.on_gpu)
        with self.statistics.taken_for(micro), working_on(micro, task.config, training=True):
            yield

    def _run_spare_pass(self, step: Step) -> None:
        """A filler. It comes first, so that every rank sends its gradient during the same pass."""
        micro = _as_filler(step.micro_batches[0])
        with self._started_afresh(micro):
            with self.observer.forward_pass(micro):
                _, target = self.objective.forward(step, 0, micro)
            self._backward_for_nothing(target)

    def _backward(self, loss: torch.Tensor) -> None:
        with self.clock.labelled("backward"), without_autocast(self.clock.device), self.observer.backward_pass():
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
            outcome = checked_outcome(self.measure_batch(micro.batch), self.task, "measure")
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
        norm = total_norm(self.trained_gradients())
        if factor != 1:
            norm = norm * factor
        return norm / loss_scale(self.task) if loss_scaler(self.task) else norm

    def scale_and_clip(self, factor: float, limit: float | None, norm: torch.Tensor) -> None:
        """Under 16-mixed the gradients stay multiplied by the loss scale, which Lightning's optimizer step removes."""
        if not limit and factor == 1:
            return
        by_norm = self.task.config.trainer.gradient_clip_algorithm == "norm"
        gradients = [local(gradient) for gradient in self.trained_gradients()]
        if not gradients:
            return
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
        trained = {id(weight) for group in self.schedule.groups for weight in group["params"]}
        if trained != self.trained_ids:
            self.trained_ids = trained
            self.trained = [weight for weight in self.task.parameters() if id(weight) in trained]
        return [gradient for weight in self.trained if (gradient := weight.grad) is not None]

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
        if skips_on_device(self.schedule.optimizer, cause.device):
            self.skip = cause != Cause.NONE
        else:
            self.skip = cause.item() != Cause.NONE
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

    def forget_passes(self) -> None:
        """Takes back all that the step has done so far."""
        logs = self.task.logged_values
        self.skip = True
        self.metrics.put_back_if(True)
        self._put_buffers_back()
        self.task.zero_grad()
        torch.clear_autocast_cache()
        logs.terms.clear()
        if logs.held.calls:
            logs.held.calls.clear()

    def updated_in_step(self) -> list[Any]:
        """The weights, optimizers and schedulers that the passes may change, because the stepper sees to them."""
        return []

    def take_back_if_skipped(self) -> None:
        """Once the hooks of the step's end have run, so that what they made of it goes too."""
        self.metrics.put_back_if(self.skip)
        if self.task.logged_values.every_step:  # There are such hooks.
            self._put_buffers_back()

    def _put_buffers_back(self) -> None:
        self.statistics.put_back_if(self.skip)
        self.buffers.put_back_if(self.skip)
        self.observer.take_back_if(self.skip)

    # 4. The update

    def update(self, step: Step, totals: Totals, is_finite: bool) -> Updated:
        """Of the weights, the learning rates and the moving average. `is_finite` is of the losses."""
        task, weight, number = self.task, totals.weight or 1.0, self.task.global_step + 1
        if not is_finite:  # The loss scale is not to blame, and the scaler must not lower it.
            task.zero_grad(set_to_none=False)
        norm = self.finish_gradient(step.divisor / weight)
        cause = self._judge(is_finite, totals.moved, norm)
        scale = loss_scale(task)
        self.schedule.set_rates(number - 1, task.config.optimizer.lr)
        with (
            self.clock.labelled("optimizer"),
            without_autocast(self.clock.device),
            held_back(self.schedule.optimizer, self.skip),
        ):
            self.apply_optimizer(task.optimizers())
        rates = self.schedule.rates()
        self.after_update(number)
        if torch.is_tensor(scale):
            overflowed = (loss_scale(task) < scale) & (cause == Cause.NONE)
            cause = cause.masked_fill(overflowed, Cause.OVERFLOW)
            self._settle_scale(number, overflowed, excess=weight / step.divisor)
        return Updated(norm, cause, rates)

    def after_update(self, number: int) -> None:
        task = self.task
        self._put_buffers_back()
        self.schedule.advance(task, number)
        if task.average:
            task.average.update(task.model, number, self.skip)
        self.clock.mark("optimizer")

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


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _as_filler(micro: MicroBatch) -> MicroBatch:
    """The step may change its batch in place."""
    return micro._replace(number=FILLER, batch=copy.deepcopy(micro.batch))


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
