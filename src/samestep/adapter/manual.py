"""Manual optimization: the module's step calls `manual_backward` and its optimizers itself, as that of a GAN does.

Each `manual_backward` is an update's meeting, which leaves the gradient of the whole global batch. So every
micro-batch, on any rank, takes the same steps from the same weights.
"""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch.optim import Optimizer

from samestep import torch_private
from samestep.adapter.objective import ModuleLoss
from samestep.adapter.rewinding import Rewind
from samestep.adapter.step import ModuleStepper, loss_of
from samestep.batching.loader import MicroBatch, Step
from samestep.checkpoint.plain_values import from_plain, to_plain
from samestep.engine.guard import Cause
from samestep.engine.internals import count_step
from samestep.engine.schedules import Schedule, SteppedByHand
from samestep.engine.step import Outcome, Pass, Updated, loss_scale, loss_scaler, without_autocast
from samestep.errors import UserError
from samestep.parallel.fsdp import total_norm
from samestep.parallel.gradients import Gradients, PlainGradients
from samestep.parallel.ordered import OrderedGradients
from samestep.parallel.tally import LeafSum, OrderedTally, Tally, Totals
from samestep.seeds import seed_torch

log = logging.getLogger(__name__)


class Update:
    """The meeting of one `manual_backward`: the gradient of its loss, by the parameters that are trained just then."""

    def __init__(self, stepper: "ManualStepper", gradients: Gradients, step: Step) -> None:
        self.stepper, self.gradients, self.step = stepper, gradients, step
        self.weights = list(stepper.task.parameters())
        self.sums = LeafSum(step, stepper.has_fixed_order)

    def join(self, position: int, own: tuple[Outcome, torch.Tensor, Callable[[torch.Tensor], None]]) -> None:
        outcome, target, backward = own
        earlier = [weight.grad for weight in self.weights]
        self._set_gradients(self.found if position else [None] * len(earlier))
        if position == 0:
            self.gradients.begin(self.step)
        with self.gradients.backward_pass(self.step, position, target) as loss:
            if loss is not None:
                backward(loss)
        if position == self.step.last_position:
            self.gradients.finish()
        self.found: list[Any] = [weight.grad for weight in self.weights]
        self._set_gradients(earlier)
        loss = outcome.loss.detach().double()
        self.sums.add(position, torch.stack([loss, torch.as_tensor(outcome.weight).to(loss)]))

    def close(self) -> None:
        loss, weight = self.sums.finish().tolist()
        self.loss = loss / (weight or 1.0)
        found = [gradient for gradient in self.found if gradient is not None]
        if weight not in (0, self.step.divisor) and found:
            torch_private.foreach_mul_(found, self.step.divisor / weight)
        self.norm = total_norm(found) / loss_scale(self.stepper.task)

    def add_to_gradients(self) -> None:
        """As autograd would. The sums themselves may serve again."""
        for weight, gradient in zip(self.weights, self.found, strict=True):
            if gradient is not None and weight.grad is None:
                weight.grad = gradient.clone()
            elif gradient is not None:
                weight.grad += gradient

    def _set_gradients(self, gradients: list[Any]) -> None:
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = gradient


class OwnOptimizer(LightningOptimizer):
    """What `self.optimizers()` gives."""

    def __init__(self, optimizer: Optimizer, stepper: "ManualStepper") -> None:
        super().__init__(optimizer)
        self._stepper = stepper
        self._strategy = stepper.task.trainer.strategy

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        return self._stepper.step_optimizer(self.optimizer, closure, options)


class ManualLoss(ModuleLoss):
    @property
    def joins_micro_batches(self) -> bool:
        return True

    def forward(self, step: Step, position: int, micro: MicroBatch) -> Pass:
        self.stepper.go_back()
        return super().forward(step, position, micro)


class ManualStepper(ModuleStepper):
    objective: ManualLoss
    rewind: Rewind  # to the start of the step under way

    def __init__(self, task: Any, device: torch.device) -> None:
        super().__init__(task, device)
        if task.config.strategy.name == "fsdp":
            raise UserError(
                f"{type(task.module).__name__} uses manual optimization, whose step needs whole weights and gradients, "
                "and strategy=fsdp leaves a rank only slices. Use strategy=ddp."
            )
        self.objective = ManualLoss(self, device)
        self.all_gradients: list[Gradients] = []  # one for each update of a step
        self.updates: list[Update] = []  # those that the micro-batch under way has passed
        self.optimizer_steps = self.steps_before = 0
        self.is_at_start = True
        self.wrapped: list[OwnOptimizer] = []
        task.module.manual_backward, task.module.optimizers = self.manual_backward, self.optimizers

    def __deepcopy__(self, _: object) -> "ManualStepper":
        """The module holds its methods, and a copy of the module must not copy the run."""
        return self

    @property
    def has_fixed_order(self) -> bool:
        return bool(self.objective.data.layout.fixed)

    def global_step(self) -> int:
        """Lightning counts the steps of all optimizers."""
        return self.optimizer_steps

    def make_schedule(self, configured: Any) -> Schedule:
        task, config = self.task, self.task.config
        if config.trainer.max_steps > 0:
            log.info("note     trainer.max_steps counts global batches, however many optimizer steps each takes")
        return SteppedByHand(configured, config.scheduler, task.total_steps, task.steps_per_epoch, config.optimizer.lr)

    def make_exchange(self) -> tuple[Gradients, Tally]:
        return PlainGradients(self.task), OrderedTally() if self.has_fixed_order else Tally()

    def updated_in_step(self) -> list[Any]:
        schedule = self.schedule
        weights = [weight for group in schedule.groups for weight in group["params"]]
        return [*weights, *schedule.optimizers, *(each.scheduler for each in schedule.schedulers)]

    def state_dict(self) -> dict[str, Any]:
        """A gradient may be left for a later step, as when the module accumulates by itself."""
        gradients = {name: weight.grad for name, weight in self.task.module.named_parameters()}
        left = {name: each for name, each in gradients.items() if each is not None and each.to_dense().any()}
        return super().state_dict() | {"optimizer_steps": self.optimizer_steps, "gradients": to_plain(left)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.optimizer_steps = saved["optimizer_steps"]
        for name, gradient in from_plain(saved["gradients"], self.clock.device).items():
            weight = self.task.module.get_parameter(name)
            weight.grad = gradient.to(weight)

    # What the module calls

    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        optimizers = self.schedule.optimizers
        if use_pl_optimizer:
            optimizers = self.wrapped = self.wrapped or [OwnOptimizer(each, self) for each in optimizers]  # type: ignore[assignment]
        return optimizers[0] if len(optimizers) == 1 else optimizers

    def manual_backward(self, loss: torch.Tensor, *arguments: Any, **options: Any) -> None:
        if self.task.view.seat is None or loss_of(loss) is None or arguments or "gradient" in options:
            raise UserError("manual_backward takes the batch's mean loss as one value, and only within training_step.")
        meetings, outcome = self.objective.meetings, self.summed(loss.reshape(()), self.weight)
        target = self.objective.completed(outcome.loss)
        make = partial(Update, self, self._gradients_of(len(self.updates)), meetings.step)
        self.hooks.call("on_before_backward", loss)
        update = meetings.meet(Update, make, (outcome, target, partial(self._backward_with, options)))
        update.add_to_gradients()
        self.updates.append(update)
        self.hooks.call("on_after_backward")

    def step_optimizer(self, optimizer: Optimizer, closure: Callable[[], Any] | None, options: dict[str, Any]) -> Any:
        scaler, settings = loss_scaler(self.task), self.task.config.trainer

        def whole_closure() -> Any:
            """A line search must see the same loss on every rank."""
            before = len(self.updates)
            result = None
            if closure:
                with torch.enable_grad(), self.task.trainer.precision_plugin.forward_context():
                    result = closure()
            if (loss := loss_of(result)) is not None and len(self.updates) > before:
                result = loss.new_tensor(sum(update.loss for update in self.updates[before:]))
            if scaler:
                scaler.unscale_(optimizer)
            self.hooks.call("on_before_optimizer_step", optimizer)
            if settings.gradient_clip_val:
                algorithm = settings.gradient_clip_algorithm
                self.task.trainer.precision_plugin.clip_gradients(optimizer, settings.gradient_clip_val, algorithm)
            return result

        with without_autocast(self.task.device):
            if closure and not scaler:
                result = optimizer.step(closure=whole_closure, **options)
            else:
                result = whole_closure()
                self._step_if_finite(optimizer, options)
        torch.clear_autocast_cache()
        self.optimizer_steps += 1
        return result

    def _step_if_finite(self, optimizer: Optimizer, options: dict[str, Any]) -> None:
        """The whole step will be taken back, but the rest of it might not survive such weights."""
        task, scaler = self.task, loss_scaler(self.task)
        is_finite = all(math.isfinite(update.loss) and (scaler or update.norm.isfinite()) for update in self.updates)
        devices = [] if task.device.type == "cpu" else [task.device]
        with torch.random.fork_rng(devices, device_type=task.device.type if devices else "cuda"):
            seed_torch(task.config.seed, "optimizer", task.global_step, self.optimizer_steps, cuda=bool(devices))
            if is_finite and scaler:
                scaler.step(optimizer, **options)
            elif is_finite:
                optimizer.step(**options)
        if scaler:
            scaler.update()

    def _backward_with(self, options: dict[str, Any], loss: torch.Tensor) -> None:
        with self.clock.labelled("backward"), without_autocast(self.task.device):
            self.task.module.backward(loss * loss_scale(self.task), **options)

    def _gradients_of(self, number: int) -> Gradients:
        """Each keeps its buffers and hooks for its own parameters."""
        if number == len(self.all_gradients):
            ordered = self.has_fixed_order
            self.all_gradients.append(OrderedGradients(self.task, self.clock) if ordered else PlainGradients(self.task))
        return self.all_gradients[number]

    # The step

    def keep_state(self) -> None:
        super().keep_state()
        task, schedule = self.task, self.schedule
        schedule.set_rates(task.global_step, task.config.optimizer.lr)
        self.rates = schedule.rates()
        stateful = [each.scheduler for each in schedule.schedulers]
        if scaler := loss_scaler(task):
            stateful.append(scaler)
        self.rewind = Rewind(task.module, schedule.optimizers, stateful)
        self.steps_before, self.is_at_start = self.optimizer_steps, True

    def go_back(self) -> None:
        """Before each run of the module's step."""
        if not self.is_at_start:
            self.rewind.go_back()
        self.optimizer_steps, self.is_at_start = self.steps_before, False
        self.updates = []

    def forget_passes(self) -> None:
        super().forget_passes()
        self.go_back()

    def measure(self, micro: MicroBatch, step_size: int | None) -> Outcome:
        if step_size and not self.has_begun:
            raise UserError(
                f"{type(self.task.module).__name__} uses manual optimization, so its step cannot be tried without "
                "training. Give data.micro_batch_size a number."
            )
        return super().measure(micro, step_size)

    def compute_gradient(self, step: Step) -> Totals:
        """The module takes the backward passes, and the optimizers' steps too."""
        self.begin_passes(step)
        for position in range(len(step.micro_batches)):
            with self.forward_pass(step, position):
                pass
        return self.end_passes()

    def outcome_of_step(self, micro: MicroBatch, result: Any) -> Outcome:
        """Without a loss that it returns, the step's is the sum of its updates'."""
        outcome = self.outcome_of(micro, result, self.weight)
        if loss_of(result) is None:
            loss = torch.full((), sum(update.loss for update in self.updates), dtype=torch.float64)
            outcome = self.summed(loss.to(self.task.device), self.weight)
        return outcome._replace(loss=outcome.loss.detach())

    def update(self, step: Step, totals: Totals, is_finite: bool) -> Updated:
        task, device = self.task, totals.moved.device
        norm = torch.zeros((), device=device)
        if self.updates:
            norm = torch.stack([update.norm.to(device).double() for update in self.updates]).norm()
        cause = torch.full((), Cause.LOSS, device=device)
        if is_finite and all(math.isfinite(update.loss) for update in self.updates):
            cause = self.guard.find_cause(totals.moved, norm, None if loss_scaler(task) else norm)
        self.skip = bool(cause != Cause.NONE)
        if self.skip:
            self.go_back()
        elif not norm.isfinite():
            cause = torch.full((), Cause.OVERFLOW, device=device)
        del self.rewind
        self.updates = []
        self.seed_for_update()
        count_step(task.trainer)
        self.after_update(task.global_step)
        return Updated(norm, cause, self.rates)
