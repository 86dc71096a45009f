"""The base of every task. A task builds a model and measures batches; it knows nothing of ranks."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from torch import nn
from torchmetrics import Metric

from samestep.data.module import Step
from samestep.data.samples import Samples
from samestep.engine.averaging import Average
from samestep.engine.clock import Clock
from samestep.engine.metrics import Evaluation
from samestep.engine.norms import RunningStatistics
from samestep.engine.optimizers import build_optimizer, rate_factor
from samestep.engine.step import accumulate, finish_gradients
from samestep.errors import UserError
from samestep.settings import Settings


class Outcome(NamedTuple):
    """What a task makes of one micro-batch."""

    loss: torch.Tensor  # summed, never averaged
    weight: float | torch.Tensor  # what it was summed over: samples, or target tokens
    predictions: Any = None  # with `targets`, the arguments of each metric's `update`
    targets: Any = None


class Outputs(NamedTuple):
    """For some inputs, the model's outputs and those of each file that was exported."""

    expected: torch.Tensor
    found: dict[str, torch.Tensor]


class Task(LightningModule):
    model: nn.Module

    def __init__(self, config: Settings, card: dict[str, Any] | None = None) -> None:
        """`card` is what the task learnt from its data and its model's source, such as label names.

        It is saved in checkpoints and handed back here, so it holds only plain values and tensors.
        """
        super().__init__()
        self.config, self.card = config, card or {}
        self.automatic_optimization = False
        self.total_steps = self.steps_per_epoch = 0  # set by the runner, as is the average
        self.average: Average | None = None
        self.scores: dict[str, Any] = {}  # of the latest evaluation

    # What a task writes.

    def read(self, split: str) -> Samples | None:
        """The "train", "val" or "test" split, or None if there is none. Training reads "train" first."""
        raise NotImplementedError

    def build_model(self, pretrained: bool) -> nn.Module:
        """`pretrained` is False also when a checkpoint is about to replace the weights."""
        raise NotImplementedError

    def measure(self, batch: Any) -> Outcome:
        raise NotImplementedError

    def metrics(self) -> Mapping[str, Metric]:
        """New metrics for one evaluation, by name."""
        return {}

    def mistakes(self, outcome: Outcome) -> torch.Tensor | None:
        """For the report, a row for each sample: the confidence (0 if it is right), the class said, the true one."""
        return None

    def read_inputs(self, place: str) -> Samples:
        """Unlabelled samples for `predict`, from a path or a URL."""
        raise UserError(f"{type(self).__name__} cannot predict: it defines no read_inputs.")

    def predict(self, batch: Any) -> Mapping[str, list[Any]]:
        """The columns of the predictions file, with one value for each sample."""
        raise NotImplementedError

    def batch_of(self, items: Sequence[Any]) -> Any:
        """A batch for `predict`, from inputs that a Python program holds."""
        raise UserError(f"{type(self).__name__} cannot predict from Python: it defines no batch_of.")

    def export(self, folder: Path) -> Outputs:
        raise UserError(f"{type(self).__name__} cannot be exported: it defines no export.")

    # What Lightning calls.

    def configure_model(self) -> None:
        """Lightning's FSDP strategy insists on this hook. The runner has built and sharded the model by now."""

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self, self.config.optimizer)

    def on_fit_start(self) -> None:
        self.clock = Clock(self.device, running=self.config.monitor.enabled)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self.trainer.training:
            self.clock.mark("data")
        return batch

    def on_train_start(self) -> None:
        self.statistics = RunningStatistics(self, self.device)

    def training_step(self, step: Step) -> dict[str, Any] | None:
        if not step.micro_batches:
            return None
        totals = accumulate(self, step)
        weight = totals.weight or 1.0
        done = self.trainer.global_step + 1
        logged = done % self.config.trainer.log_every_n_steps == 0 or done == self.total_steps
        norm = finish_gradients(self, step.size / weight, measure=logged)

        optimizer: Any = self.optimizers()
        rate = self.config.optimizer.lr * rate_factor(
            self.config.scheduler, done - 1, self.total_steps, self.steps_per_epoch
        )
        for group in optimizer.param_groups:
            group["lr"] = rate
        with self.clock.labelled("optimizer"), torch.autocast(self.device.type, enabled=False):
            optimizer.step()
        optimizer.zero_grad()
        if self.average:
            self.average.update(self.model, done)
        self.clock.mark("optimizer")
        line = {"train/loss": totals.loss / weight, "train/lr": rate, "skipped": totals.skipped}
        return line | {"train/grad_norm": float(norm)} if logged and norm is not None else line

    def on_validation_epoch_start(self) -> None:
        self.evaluation = Evaluation(self.metrics(), self.device)

    def validation_step(self, step: Step) -> None:
        (micro,) = step.micro_batches
        with self._averaged():
            outcome = self.measure(micro.batch)
        if step.again:
            self.evaluation.add_again(outcome, micro.real)
            return
        self.evaluation.skipped += step.skipped
        if micro.real:
            self.evaluation.add(outcome, micro.samples, self.mistakes(outcome))

    def on_validation_epoch_end(self) -> None:
        split = "test" if self.trainer.testing else "val"
        self.scores = {f"{split}/{name}": value for name, value in self.evaluation.compute().items()}
        del self.evaluation
        self.log_dict({name: float(value) for name, value in numbers(self.scores).items()}, logger=False)

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, step: Step) -> None:
        self.validation_step(step)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def predict_step(self, step: Step) -> dict[str, list[Any]]:
        (micro,) = step.micro_batches
        with self._averaged():
            columns = self.predict(micro.batch)
        return {"id": micro.samples.tolist(), **columns} if micro.real else {}

    def _averaged(self) -> contextlib.AbstractContextManager:
        return self.average.applied(self.model) if self.average else contextlib.nullcontext()


def numbers(scores: Mapping[str, Any]) -> dict[str, float]:
    """The scores that are single numbers, without per-class lists and matrices."""
    return {name: value for name, value in scores.items() if isinstance(value, int | float)}
