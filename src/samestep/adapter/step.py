"""The module's own steps, and its hooks around the batch and the gradient, inside the weighted step."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from samestep.adapter.collected import Collected
from samestep.adapter.hooks import Hooks
from samestep.adapter.outputs import columns_of, loss_of
from samestep.adapter.refusals import defines
from samestep.adapter.sources import Sources
from samestep.batching.loader import MicroBatch, Step, eval_batch_size
from samestep.engine.collectives import ranks
from samestep.engine.out_of_memory import working_on
from samestep.engine.step import Outcome, Stepper, loss_scale
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.seeds import reseed

TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
GRADIENT = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")


class Holder(nn.Module):
    """FSDP and torch.compile attach to a module's `forward`, which a LightningModule's steps need not go through."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.trained: list[bool] = []  # Under FSDP, each parameter's requires_grad as the latest step left it.

    def forward(self, step: str, *arguments: Any) -> Any:
        result = getattr(self.module, step)(*arguments)
        if isinstance(self, FSDPModule):
            self.trained = [weight.requires_grad for weight in self.parameters()]
        return result

    def run(self, step: str, *arguments: Any) -> Any:
        """Under FSDP, a step freezes and unfreezes gathered copies, so the slices have to follow."""
        result = self(step, *arguments)
        for trained, weight in zip(self.trained, self.parameters(), strict=False):
            weight.requires_grad_(trained)
        return result


class ModuleStep(Task):
    model: Holder
    sources: Sources
    hooks: Hooks
    collected: Collected
    batch_index = 0

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.argument_counts: dict[str, int] = {}
        self.last: tuple[Any, Any] = None, None  # the result and the batch of this rank's latest micro-batch

    @property
    def named_model(self) -> Any:
        return self.sources.module

    @cached_property
    def transfer(self) -> dict[str, Callable[..., Any]]:
        """The user's own hooks among TRANSFER. As in Lightning, those of the data module come before the module's."""
        owners = (self.named_model, self.sources.datamodule)
        return {hook: getattr(owner, hook) for owner in owners for hook in TRANSFER if defines(owner, hook)}

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """The user's hooks take each micro-batch later, once it is seeded."""
        return batch if self.transfer or device.type == "cpu" else super().transfer_batch_to_device(batch, device, 0)

    def make_stepper(self, device: torch.device) -> Stepper:
        return ModuleStepper(self, device)

    def last_of_step(self, loss: float) -> tuple[Any, Any, int]:
        """The arguments of `on_train_batch_end`: the step's loss, and otherwise this rank's last micro-batch."""
        (result, batch), self.last = self.last, (None, None)
        whole = torch.tensor(loss, dtype=torch.float64, device=self.device)
        return {**(result if isinstance(result, Mapping) else {}), "loss": whole}, batch, self.batch_index

    def predict_step(self, step: Step) -> dict[str, list[Any]]:
        (micro,) = step.micro_batches
        index = self._start_evaluating(micro, "predict")
        with self._averaged(), self._collecting(micro, index), working_on(micro, self.config, training=False):
            batch = self._on_device(micro.batch)
            if micro.real:
                self.hooks.call("on_predict_batch_start", batch, index)
            result = self._call("predict_step", batch, index)
            if not micro.real:
                return {}
            self.hooks.call("on_predict_batch_end", result, batch, index)
        return {"id": micro.samples.tolist(), **columns_of(result, len(micro.samples))}

    def predict(self, batch: Any) -> dict[str, list[Any]]:
        """For `samestep.load`, whose `batch_of` gives the batch and its size."""
        return columns_of(self._call("predict_step", self._on_device(batch[0]), 0), batch[1])

    def on_before_backward(self, loss: torch.Tensor) -> None:
        self.hooks.call("on_before_backward", loss)

    def _start_evaluating(self, micro: MicroBatch, split: str) -> int:
        """The batch's index in the whole split, by which it is seeded."""
        samples = self.trainer.datamodule.splits[split]  # type: ignore[attr-defined]
        index = int(micro.samples[0]) // eval_batch_size(samples, self.config.data)
        reseed(self.config.seed, "evaluation", index, cuda=self.device.type != "cpu")
        return index

    @contextlib.contextmanager
    def _collecting(self, micro: MicroBatch, index: int) -> Iterator[None]:
        alone = ranks() == 1 and micro.real and self.alone_in_step and not self.collected.exact
        position, training = (index, micro.number), self._trainer is not None and self.trainer.training
        with contextlib.nullcontext() if alone else self.collected.micro_batch(position, micro.real, training):
            yield

    @property
    def alone_in_step(self) -> bool:
        if self._trainer is None:
            return True
        layout = self.trainer.datamodule.layout  # type: ignore[attr-defined]
        return layout.accumulation == 1 and not layout.tokens

    def _on_device(self, batch: Any) -> Any:
        if self.transfer:
            before, move, after = map(self.transfer.get, TRANSFER)
            batch = before(batch, 0) if before else batch
            batch = (move or super().transfer_batch_to_device)(batch, self.device, 0)
            batch = after(batch, 0) if after else batch
        return batch

    def _call(self, step: str, batch: Any, index: int) -> Any:
        if step not in self.argument_counts:
            asked = inspect.getfullargspec(inspect.unwrap(getattr(self.named_model, step)))
            required = len(asked.args) - 1 - len(asked.defaults or ())  # A third is dataloader_idx.
            self.argument_counts[step] = 3 if required > 2 else 2 if asked.varargs or len(asked.args) > 2 else 1
        return self.model.run(step, *(batch, index, 0)[: self.argument_counts[step]])

    def _check_loss(self, result: Any, loss: torch.Tensor | None) -> None:
        if loss is None or not loss.requires_grad:
            found = "None" if result is None else f"a {type(result).__name__} without a loss that has a gradient"
            raise UserError(
                f"{type(self.named_model).__name__}.training_step returned {found}. Return the batch's mean loss as a "
                "tensor of one value, or a dict with it as loss. To leave a batch out, have batch_weight return 0."
            )


class ModuleStepper(Stepper):
    """Calls the module's own steps and hooks."""

    task: ModuleStep
    step_begins = False  # whether the next micro-batch is this rank's first of a training step

    def measure(self, micro: MicroBatch, step_size: int | None) -> Outcome:
        task = self.task
        stage = "train" if step_size else "test" if task.trainer.testing else "validation"
        if step_size:
            index = task.batch_index = task.global_step % (task.steps_per_epoch or 1)
        else:
            index = task._start_evaluating(micro, "test" if stage == "test" else "val")
        step, logs = "training_step" if step_size else f"{stage}_step", task.logged_values
        position, first, self.step_begins = self.position_of(micro, step_size), self.step_begins, False
        with logs.micro_batch(micro.real, None, position), task._collecting(micro, position[0] if step_size else index):
            batch = task._on_device(micro.batch)
            weigh = getattr(task.named_model, "batch_weight", None)
            weight = weigh(batch) if weigh else len(micro.samples)
            logs.held.share = step_size and weight / step_size
            # A rank with only fillers must also set the rates and unfreeze what the others do in this hook.
            if (micro.real or first) and -1 in task.hooks.call(f"on_{stage}_batch_start", batch, index):
                raise UserError("on_train_batch_start returned -1, to cut the epoch short. Set trainer.should_stop.")
            result = task._call(step, batch, index)
            if micro.real and not step_size:
                task.hooks.call(f"on_{stage}_batch_end", result, batch, index)
            loss = loss_of(result)
            if micro.real:
                logs.weigh(weight, result.get("loss") if isinstance(result, Mapping) else result)
        if step_size:
            task._check_loss(result, loss)
            if task.hooks.receivers("on_train_batch_end") and (micro.real or task.last[1] is None):
                task.last = result, batch
        if loss is None:
            return Outcome(torch.zeros(()), 0)
        summed = (loss.float() if loss.element_size() < 4 else loss) * weight
        return Outcome(summed.where(torch.as_tensor(weight != 0), 0) if weigh else summed, weight)

    def take(self, step: Step) -> dict[str, Any] | None:
        task = self.task
        self.step_begins = bool(step.micro_batches)
        line = super().take(step)
        if task.collected.exact and task.collected.has_sums(task.device):
            task.collected.share(task.device)  # The next step reads the same sums on every rank.
        return line

    def finish_gradient(self, factor: float, wants_norm: bool) -> torch.Tensor | None:
        """The hooks see the whole step's gradient, without the loss scale and before it is clipped."""
        task = self.task
        if not any(map(task.hooks.receivers, GRADIENT)):
            return super().finish_gradient(factor, wants_norm)
        settings, optimizer, scale = task.config.trainer, self.schedule.optimizer, loss_scale(task)
        norm = self.scale_and_clip(factor, None, wants_norm)
        self._multiply_gradient(1 / scale)
        task.hooks.call_seeded("on_after_backward")
        task.hooks.call_seeded("on_before_optimizer_step", optimizer)
        own = task.hooks.receivers("configure_gradient_clipping")
        for clip in own:
            clip(optimizer, settings.gradient_clip_val, settings.gradient_clip_algorithm)
        self._multiply_gradient(scale)
        if not own:
            self.scale_and_clip(1, settings.gradient_clip_val, wants_norm=False)
        return norm

    def apply_optimizer(self, optimizer: Any) -> None:
        task = self.task
        module, done = task.named_model, task.global_step
        module.optimizer_step(task.current_epoch, task.batch_index, optimizer, _nothing)
        if task.global_step != done + 1:
            raise UserError(f"{type(module).__name__}.optimizer_step must call optimizer.step once in every step.")
        task.hooks.call("on_before_zero_grad", optimizer)
        module.optimizer_zero_grad(task.current_epoch, task.batch_index, optimizer)

    def _multiply_gradient(self, factor: Any) -> None:
        if torch.is_tensor(factor):
            torch._foreach_mul_(self.trained_gradients(), factor)


def _nothing() -> None:
    """Lightning's closure computes the gradient, which is done by now."""
