"""Ranks agree at batch boundaries on what only some of them know: a stop signal, or that the clock has run out."""

import math
import time
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from samestep.batching.loader import Step, training_data
from samestep.callbacks.checkpoints import Checkpoints, epoch_end_follows, validation_follows
from samestep.engine.collectives import Sum
from samestep.engine.task import Task
from samestep.processes import SIGNAL, TIME_LIMIT, Interrupted, StopRequest


class Signals(Checkpoint):
    """Ranks agree at batch boundaries on what only some of them know: a stop signal, or that the clock has run out.

    It saves, so it is a `Checkpoint`, which Lightning runs after every other callback.
    """

    def __init__(self, request: StopRequest, checkpoints: Checkpoints | None, seconds: float = math.inf) -> None:
        """`seconds` is how long this start may train."""
        self.request, self.checkpoints, self.seconds = request, checkpoints, seconds
        self.reason: str | None = None

    def on_train_start(self, *_: Any) -> None:
        self.deadline = time.monotonic() + self.seconds

    def on_train_batch_start(self, trainer: Trainer, task: Task, step: Step, *_: Any) -> None:
        """Each start takes a step, however short the time limit."""
        overdue = self.checkpoints is not None and self.checkpoints.overdue()
        self._vote(task, overdue, late=bool(step.micro_batches) and time.monotonic() > self.deadline)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        signal, overdue, late = self.votes.numbers()
        if signal:
            self.reason = SIGNAL
        elif late and trainer.global_step < training_data(trainer).timeline.total:
            self.reason = TIME_LIMIT
        # A resume makes up for a validation, and then ends the epoch. Without one, the epoch must end here.
        if self.reason and (validation_follows(trainer) or not epoch_end_follows(trainer)):
            self._stop(trainer, self.reason)
        if overdue and self.checkpoints:
            self.checkpoints.save_after_this_step(trainer)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.reason:
            self._stop(trainer, self.reason)

    def _before_evaluating(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._vote(pl_module)

    def _after_evaluating(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self.votes.numbers()[0]:
            self._stop(trainer, SIGNAL)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _before_evaluating
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _after_evaluating

    def _vote(self, task: LightningModule, overdue: bool = False, late: bool = False) -> None:
        """The votes travel while the batch runs, so no rank waits for them."""
        votes = torch.tensor([bool(self.request.signal), overdue, late], dtype=torch.float32)
        self.votes = Sum(votes.to(task.device, non_blocking=True))

    def _stop(self, trainer: Trainer, reason: str) -> None:
        if self.checkpoints and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.checkpoints.save(trainer, wait=True)
        raise Interrupted(reason)
