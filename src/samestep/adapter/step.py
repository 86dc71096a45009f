"""The module's own steps and what they return, and its hooks around the batch and the gradient."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from samestep import redact, torch_private
from samestep.adapter.collected import Collected
from samestep.adapter.early_gather import EarlyGather
from samestep.adapter.hooks import Hooks
from samestep.adapter.sources import Sources
from samestep.batching.loader import MicroBatch, Step, eval_batch_size
from samestep.checkpoint.plain_values import NotPlain, to_plain
from samestep.collectives import ranks
from samestep.engine.predicting import outside_training
from samestep.engine.step import Outcome, Stepper, loss_scale
from samestep.errors import UserError
from samestep.seeds import reseed
from samestep.settings import Settings

GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")


def loss_of(result: Any) -> torch.Tensor | None:
    loss = result.get("loss") if isinstance(result, Mapping) else result
    if torch.is_tensor(loss) and loss.numel() == 1 and loss.is_floating_point():
        return loss.reshape(())
    return None


def columns_of(result: Any, samples: int, name: str = "prediction") -> dict[str, list[Any]]:
    """A column for each tensor or list that `predict_step` returned. A sample's array becomes a list."""
    if isinstance(result, tuple):
        result = {f"{name}_{number}": part for number, part in enumerate(result)}
    if isinstance(result, Mapping):
        columns: dict[str, list[Any]] = {}
        for key, part in result.items():
            columns |= columns_of(part, samples, str(key))
        return columns
    if getattr(result, "ndim", None) == 0 and samples == 1:  # after a squeeze
        result = result[None]
    values = result.tolist() if isinstance(result, torch.Tensor | np.ndarray) else result
    if not isinstance(values, list) or len(values) != samples:
        raise UserError(
            f"predict_step returned a {type(result).__name__} as {name}, which has no row for each of the batch's "
            f"{samples} samples. Return a tensor or a list with one, or a dict or a tuple of those."
        )
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    return {"input_id" if name == "id" else name: values}


def plain_hyperparameters(module: Any, section: Settings) -> tuple[dict[str, Any], list[str]]:
    """Those that a checkpoint can hold, which is data, and the names that `load_from_checkpoint` must be given.

    An argument that is no module, such as an optimizer's partial, is kept as its config. Loading seldom calls it.
    """
    options = section.plain().get("options") or {}
    kept, left_out = {}, []
    for name, value in module.hparams.items():
        try:
            kept[name] = to_plain(value)
        except NotPlain:
            if name in options and not isinstance(value, nn.Module):
                kept[name] = options[name]
            elif name in options:  # Otherwise it is the argument's default.
                left_out.append(name)
    return redact.stored(kept), left_out


class Holder(nn.Module):
    """FSDP and torch.compile attach to a module's `forward`, which a LightningModule's steps need not go through."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.argument_counts: dict[str, int] = {}
        self.trained: list[bool] = []  # Under FSDP, each parameter's requires_grad as the latest step left it.

    def forward(self, step: str, *arguments: Any) -> Any:
        result = getattr(self.module, step)(*arguments)
        if isinstance(self, FSDPModule):
            self.trained = [weight.requires_grad for weight in self.parameters()]
        return result

    def run(self, step: str, batch: Any, index: int) -> Any:
        """Under FSDP, a step freezes and unfreezes gathered copies, so the slices have to follow."""
        if step not in self.argument_counts:
            self.argument_counts[step] = _count_arguments(getattr(self.module, step))
        result = self(step, *(batch, index, 0)[: self.argument_counts[step]])
        for trained, weight in zip(self.trained, self.parameters(), strict=False):
            weight.requires_grad_(trained)
        return result


def _count_arguments(step: Callable[..., Any]) -> int:
    """How many of batch, batch_idx and dataloader_idx it is given."""
    asked = inspect.getfullargspec(inspect.unwrap(step))
    named = len(asked.args) - 1  # without self
    if named - len(asked.defaults or ()) >= 3:
        return 3
    if named >= 2 or asked.varargs:
        return 2
    return 1


class ModuleStepper(Stepper):
    def __init__(self, task: Any, device: torch.device) -> None:
        super().__init__(task, device)
        self.sources: Sources = task.sources
        self.hooks: Hooks = task.hooks
        self.collected: Collected = task.collected
        self.early_gather = EarlyGather(device)
        self.batch_index = 0  # that of the step under way, within its epoch
        self.is_first = False  # whether the next micro-batch is this rank's first of a training step
        self.last: tuple[Any, Any] | None = None  # the result and the batch of this rank's latest micro-batch

    def take(self, step: Step) -> dict[str, Any] | None:
        self.is_first = bool(step.micro_batches)
        line = super().take(step)
        if step.micro_batches:
            self.collected.receive_sums(self.early_gather)
        return line

    def after_forward_passes(self) -> None:
        self.collected.send_sums(self.early_gather)

    def measure(self, micro: MicroBatch, step_size: int | None) -> Outcome:
        with self.task.logged_values.micro_batch(micro.real, None, self.position_of(micro, step_size)):
            if step_size:
                return self._train_on(micro, step_size)
            return self._evaluate(micro)

    def _train_on(self, micro: MicroBatch, step_size: int) -> Outcome:
        task = self.task
        index = self.batch_index = task.global_step % (task.steps_per_epoch or 1)
        is_first, self.is_first = self.is_first, False
        with self._collecting(micro, task.global_step):
            batch = self.sources.transfer(micro.batch, task.device)
            weight = self._weight_of(micro, batch)
            task.logged_values.held.share = weight / step_size
            # A rank with only fillers must also set the rates and unfreeze what the others do in this hook.
            if (micro.real or is_first) and -1 in self.hooks.call("on_train_batch_start", batch, index):
                raise UserError("on_train_batch_start returned -1, to cut the epoch short. Set trainer.should_stop.")
            with task.view.training_on(micro.number):
                result = task.model.run("training_step", batch, index)
            outcome = self._outcome(micro, result, weight)
        if not outcome.loss.requires_grad:
            found = "None" if result is None else f"a {type(result).__name__} without a loss that has a gradient"
            raise UserError(
                f"{type(self.sources.module).__name__}.training_step returned {found}. Return the batch's mean loss as "
                "a tensor of one value, or a dict with it as loss. To leave a batch out, have batch_weight return 0."
            )
        if self.hooks.receivers("on_train_batch_end") and (micro.real or not self.last):
            self.last = result, batch
        return outcome

    def _evaluate(self, micro: MicroBatch) -> Outcome:
        task = self.task
        split, stage = ("test", "test") if task.trainer.testing else ("val", "validation")
        index = self._seed_by_index(micro, split)
        with self._collecting(micro, index):
            batch = self.sources.transfer(micro.batch, task.device)
            weight = self._weight_of(micro, batch)
            task.logged_values.held.share = None
            return self._outcome(micro, self._run_within_hooks(stage, micro, batch, index), weight)

    def predict(self, micro: MicroBatch) -> dict[str, list[Any]]:
        index = self._seed_by_index(micro, "predict")
        with outside_training(self.task, micro), self._collecting(micro, index):
            batch = self.sources.transfer(micro.batch, self.task.device)
            result = self._run_within_hooks("predict", micro, batch, index)
        if not micro.real:
            return {}
        return {"id": micro.samples.tolist(), **columns_of(result, len(micro.samples))}

    def _run_within_hooks(self, stage: str, micro: MicroBatch, batch: Any, index: int) -> Any:
        if micro.real:
            self.hooks.call(f"on_{stage}_batch_start", batch, index)
        result = self.task.model.run(f"{stage}_step", batch, index)
        if micro.real:
            self.hooks.call(f"on_{stage}_batch_end", result, batch, index)
        return result

    def _seed_by_index(self, micro: MicroBatch, split: str) -> int:
        """Returns the batch's index in the whole split."""
        task = self.task
        index = int(micro.samples[0]) // eval_batch_size(task.trainer.datamodule.splits[split], task.config.data)
        reseed(task.config.seed, "evaluation", index, cuda=task.device.type != "cpu")
        return index

    def _collecting(self, micro: MicroBatch, index: int) -> contextlib.AbstractContextManager:
        """One process whose step is one micro-batch has nothing to bring together."""
        trainer = self.task._trainer
        layout = trainer and trainer.datamodule.layout
        is_whole_step = not layout or (layout.accumulation == 1 and not layout.tokens)
        if ranks() == 1 and micro.real and is_whole_step and not self.collected.exact:
            return contextlib.nullcontext()
        return self.collected.micro_batch((index, micro.number), micro.real, trainer is not None and trainer.training)

    def _weight_of(self, micro: MicroBatch, batch: Any) -> Any:
        weigh = getattr(self.sources.module, "batch_weight", None)
        return weigh(batch) if weigh else len(micro.samples)

    def _outcome(self, micro: MicroBatch, result: Any, weight: Any) -> Outcome:
        """From a step's mean loss to its sum. What the step has logged is weighed alike."""
        if micro.real:
            self.task.logged_values.weigh(weight, result.get("loss") if isinstance(result, Mapping) else result)
        loss = loss_of(result)
        if loss is None:
            return Outcome(torch.zeros(()), 0)
        if loss.element_size() < 4:
            loss = loss.float()
        summed = loss * weight
        if hasattr(self.sources.module, "batch_weight"):  # A mean over nothing is NaN.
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

    def take_back_if_skipped(self) -> None:
        super().take_back_if_skipped()
        if self.skip is not False:
            self.collected.take_back_if(self.skip)

    def apply_optimizer(self, optimizer: Any) -> None:
        task, module = self.task, self.sources.module
        done = task.global_step
        module.optimizer_step(
            task.current_epoch, self.batch_index, optimizer, lambda: None
        )  # The gradient is computed.
        if task.global_step != done + 1:
            raise UserError(f"{type(module).__name__}.optimizer_step must call optimizer.step once in every step.")
        self.hooks.call("on_before_zero_grad", optimizer)
        module.optimizer_zero_grad(task.current_epoch, self.batch_index, optimizer)

    def _multiply_gradient(self, factor: Any) -> None:
        if torch.is_tensor(factor):
            torch_private.foreach_mul_(self.trained_gradients(), factor)
