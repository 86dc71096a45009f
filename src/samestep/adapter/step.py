"""The module's training step and what it returns, and its hooks around the batch and the gradient."""

import contextlib
import itertools
import logging
from collections.abc import Mapping
from typing import Any

import torch

from samestep import torch_private
from samestep.adapter.collected import Collected
from samestep.adapter.early_gather import EarlyGather
from samestep.adapter.evaluating import Evaluator
from samestep.adapter.hooks import Hooks
from samestep.adapter.objective import ModuleLoss
from samestep.adapter.sources import Sources
from samestep.batching.loader import MicroBatch, Step
from samestep.collectives import ranks
from samestep.engine.step import Outcome, Stepper, loss_scale
from samestep.errors import UserError

log = logging.getLogger(__name__)
NOTHING = Outcome(torch.zeros(()), 0)
GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")


def loss_of(result: Any) -> torch.Tensor | None:
    loss = result.get("loss") if isinstance(result, Mapping) else result
    if torch.is_tensor(loss) and loss.numel() == 1 and loss.is_floating_point():
        return loss.reshape(()) if loss.ndim else loss
    return None


class ModuleStepper(Stepper):
    objective: ModuleLoss
    weight: Any  # of the micro-batch under way

    def __init__(self, task: Any, device: torch.device) -> None:
        super().__init__(task, device)
        self.sources: Sources = task.sources
        self.hooks: Hooks = task.hooks
        self.collected: Collected = task.collected
        self.objective = ModuleLoss(self, device)
        self.evaluator = Evaluator(self)
        self.early_gather = EarlyGather(device)
        self.batch_index = 0  # that of the step under way, within its epoch
        self.batch_weight = getattr(task.module, "batch_weight", None)
        self.has_left_out = False
        self.empty_steps = 0  # of this process
        self.last: tuple[Any, Any] | None = None  # the result and the batch of this rank's latest micro-batch

    def take(self, step: Step) -> dict[str, Any] | None:
        if not step.micro_batches:
            return None
        if self.objective.gathers:
            self.objective.cut_evenly()
            if not step.is_even:  # It was loaded before that was known.
                step = self.load_again()
        line = super().take(step)
        self.collected.receive_sums(self.early_gather)
        self.empty_steps += bool(line and line["empty"])
        if self.has_left_out and self.empty_steps == self.task.global_step == self.schedule.total:
            raise UserError("training_step returned None for every batch of the run. Return the batch's mean loss.")
        return line

    def global_step(self) -> int:
        """As the module sees it."""
        return self.task.global_step

    def state_dict(self) -> dict[str, Any]:
        """What a resume needs, which all ranks have alike."""
        return {"gathers": self.objective.gathers}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.objective.gathers = saved["gathers"]

    def after_forward_passes(self) -> None:
        self.collected.send_sums(self.early_gather)

    def measure(self, micro: MicroBatch, step_size: int | None) -> Outcome:
        with self.task.logged_values.micro_batch(micro.real, None, self.position_of(micro, step_size)):
            if step_size:
                return self._train_on(micro, step_size)
            return self.evaluator.score(micro)

    def _train_on(self, micro: MicroBatch, step_size: int) -> Outcome:
        task, meetings = self.task, self.objective.meetings
        index = self.batch_index = task.global_step % (task.steps_per_epoch or 1)
        with self.collecting(micro, task.global_step, training=self.has_begun):
            batch = self.sources.transfer(micro.batch, task.device)
            self.weight = self.weight_of(micro, batch)
            task.logged_values.held.share = self.weight / step_size
            # A filler must also set the rates and unfreeze what the others do in this hook.
            if -1 in self.hooks.call("on_train_batch_start", batch, index):
                raise UserError("on_train_batch_start returned -1, to cut the epoch short. Set trainer.should_stop.")
            with task.view.seated(self.objective.seat()):
                result = task.model.run("training_step", batch, index)
            if meetings.has_halted:
                return NOTHING
            outcome = self.outcome_of_step(micro, result)
        if self.hooks.receivers("on_train_batch_end") and not meetings.is_rehearsing and (micro.real or not self.last):
            self.last = result, batch
        return outcome

    def outcome_of_step(self, micro: MicroBatch, result: Any) -> Outcome:
        if result is None and self.objective.seat() is not None:
            return self._left_out(micro)
        outcome = self.outcome_of(micro, result, self.weight)
        if not outcome.loss.requires_grad:
            found = "None" if result is None else f"a {type(result).__name__} without a loss that has a gradient"
            raise UserError(
                f"{type(self.sources.module).__name__}.training_step returned {found}. Return the batch's mean loss as "
                "a tensor of one value, or a dict with it as loss."
            )
        return outcome

    def _left_out(self, micro: MicroBatch) -> Outcome:
        """A micro-batch for which the step has returned None. DDP and FSDP need a backward pass all the same."""
        if micro.real:
            self.task.logged_values.weigh(self.weight)
        if self.objective.gathers:
            raise UserError("training_step returned None, but other micro-batches' losses depend on what it gathered.")
        if not self.has_left_out:
            self.has_left_out = True
            log.warning("warning: training_step returned None. Each micro-batch for which it does is left out.")
        zero = torch.zeros((), device=self.task.device, requires_grad=True)
        if ranks() > 1 and not self.collected.exact:
            zero = zero + 0 * sum(weight.sum() for weight in self.task.parameters() if weight.requires_grad)
        return Outcome(zero, 0)

    def collecting(self, micro: MicroBatch, index: int, training: bool = False) -> contextlib.AbstractContextManager:
        """One process whose step is one micro-batch has nothing to bring together."""
        trainer = self.task._trainer
        layout = trainer and trainer.datamodule.layout
        is_whole_step = not layout or (layout.accumulation == 1 and not layout.tokens)
        if ranks() == 1 and micro.real and is_whole_step and not self.collected.exact:
            return contextlib.nullcontext()
        return self.collected.micro_batch((index, micro.number), micro.real, training)

    def weight_of(self, micro: MicroBatch, batch: Any) -> Any:
        return self.batch_weight(batch) if self.batch_weight else len(micro.samples)

    def outcome_of(self, micro: MicroBatch, result: Any, weight: Any) -> Outcome:
        """From a step's mean loss to its sum. What the step has logged is weighed alike."""
        if micro.real:
            self.task.logged_values.weigh(weight, result.get("loss") if isinstance(result, Mapping) else result)
        loss = loss_of(result)
        if loss is None:
            return NOTHING
        return self.summed(loss, weight)

    def summed(self, loss: torch.Tensor, weight: Any) -> Outcome:
        if loss.element_size() < 4:
            loss = loss.float()
        summed = loss * weight
        if self.batch_weight:  # A mean over nothing is NaN.
            summed = summed.where(torch.as_tensor(weight != 0), 0)
        return Outcome(summed, weight)

    def last_of_step(self, loss: float) -> tuple[Any, Any, int]:
        """The arguments of `on_train_batch_end`: the step's loss, and otherwise this rank's last micro-batch."""
        result, batch = self.last or (None, None)
        self.last = None
        outputs = dict(result) if isinstance(result, Mapping) else {}
        outputs["loss"] = torch.full((), loss, dtype=torch.float64, device=self.task.device)
        return outputs, batch, self.batch_index

    def finish_gradient(self, factor: float) -> torch.Tensor:
        """The hooks see the whole step's gradient, without the loss scale and before it is clipped."""
        if not any(map(self.hooks.receivers, GRADIENT_HOOKS)):
            return super().finish_gradient(factor)
        settings, optimizer, scale = self.task.config.trainer, self.schedule.optimizer, loss_scale(self.task)
        norm = self.gradient_norm(factor)
        self.scale_and_clip(factor, None, norm)
        self._multiply_gradient(1 / scale)
        self.hooks.call_seeded("on_after_backward")
        self.hooks.call_seeded("on_before_optimizer_step", optimizer)
        own = self.hooks.receivers("configure_gradient_clipping")
        for clip in own:
            clip(optimizer, settings.gradient_clip_val, settings.gradient_clip_algorithm)
        self._multiply_gradient(scale)
        if settings.gradient_clip_val and not own:
            self.scale_and_clip(1, settings.gradient_clip_val, self.gradient_norm())
        return norm

    def alters_gradient(self) -> bool:
        return super().alters_gradient() or any(map(self.hooks.receivers, GRADIENT_HOOKS))

    def keep_state(self) -> None:
        super().keep_state()
        self.collected.begin_step()

    def forget_passes(self) -> None:
        super().forget_passes()
        self.collected.take_back_if(True)

    def take_back_if_skipped(self) -> None:
        super().take_back_if_skipped()
        if self.skip is not False:
            self.collected.take_back_if(self.skip)

    def apply_optimizer(self, optimizer: Any) -> None:
        task, module = self.task, self.sources.module
        done = task.global_step
        calls = itertools.count()

        def closure() -> None:
            """The gradient is computed already."""
            if next(calls):
                raise UserError(
                    f"{type(optimizer).__name__} asks for the loss twice in a step. Set automatic_optimization = "
                    "False, and give optimizer.step a closure in training_step."
                )

        module.optimizer_step(task.current_epoch, self.batch_index, optimizer, closure)
        if task.global_step != done + 1:
            raise UserError(f"{type(module).__name__}.optimizer_step must call optimizer.step once in every step.")
        self.hooks.call("on_before_zero_grad", optimizer)
        module.optimizer_zero_grad(task.current_epoch, self.batch_index, optimizer)

    def _multiply_gradient(self, factor: Any) -> None:
        if torch.is_tensor(factor) and (gradients := self.trained_gradients()):
            torch_private.foreach_mul_(gradients, factor)
