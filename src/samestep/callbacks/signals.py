"""Ranks agree at batch boundaries on what only some of them know: a stop signal, or that a timed save is due."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from samestep.callbacks.checkpoints import Checkpoints
from samestep.engine.collectives import Sum
from samestep.processes import StopRequest


class Interrupted(Exception):
    """Raised on every rank after the same batch."""


class Signals(Callback):
    def __init__(self, request: StopRequest, checkpoints: Checkpoints | None) -> None:
        self.request, self.checkpoints = request, checkpoints

    def _vote(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        """The votes travel while the batch runs, so no rank waits for them."""
        overdue = trainer.training and self.checkpoints is not None and self.checkpoints.overdue()
        votes = torch.tensor([bool(self.request.signal), overdue], dtype=torch.float32)
        self.votes = Sum(votes.to(pl_module.device, non_blocking=True))

    def _count(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        stop, overdue = self.votes.numbers()
        if (stop or overdue) and self.checkpoints and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.checkpoints.save(trainer)
        if stop:
            raise Interrupted

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _vote
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _count
