"""Ending a run before its time: for a signal, at the time limit, or because a callback asks."""

import math
import time
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from samestep.batching.loader import Step, TrainingData, training_data
from samestep.callbacks.checkpoints import Checkpoints, epoch_end_follows, validation_follows
from samestep.checkpoint.state import RunState
from samestep.collectives import Numbers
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
        signal, overdue, late = self.votes.totals()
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
        if self.votes.totals()[0]:
            self._stop(trainer, SIGNAL)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _before_evaluating
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _after_evaluating

    def _vote(self, task: LightningModule, overdue: bool = False, late: bool = False) -> None:
        """The votes travel while the batch runs, so no rank waits for them."""
        self.votes = Numbers(3, task.device)
        for place, vote in enumerate([bool(self.request.signal), overdue, late]):
            self.votes.add(place, vote)
        self.votes.send(fetch=True)

    def _stop(self, trainer: Trainer, reason: str) -> None:
        if self.checkpoints and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.checkpoints.save(trainer, wait=True)
        raise Interrupted(reason)


class Stopping(Checkpoint):
    """Ends a run early when a callback asks, at the same step whether or not the run was resumed on the way.

    Lightning keeps such a request only in memory while min_epochs are not over. Here it shortens the timeline.
    Lightning runs a `Checkpoint` after every other callback, so this one sees what any of them asked for.
    """

    def __init__(self, own: dict[str, Callback], state: RunState, data: TrainingData, rescored: bool) -> None:
        """`own` are the user's callbacks by name.

        `rescored` says that validation scores from before this start cannot be compared with those to come.
        """
        self.own, self.state, self.data, self.rescored = own, state, data, rescored

    def on_load_checkpoint(self, trainer: Trainer, task: Task, checkpoint: dict[str, Any]) -> None:
        states = checkpoint["callbacks"]
        for callback in trainer.early_stopping_callbacks:
            if callback.state_key not in states:
                continue
            if self.rescored:
                del states[callback.state_key]
            else:  # Lightning would replace the configured patience with the saved one.
                states[callback.state_key]["patience"] = callback.patience

    def _settle(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if trainer.should_stop and not self.state.stopped:
            self.state.stopped, self.state.stopped_by = True, self._askers()
            self.data.end_early(trainer.global_step)
        trainer.should_stop = self.state.stopped and trainer.global_step >= self.data.timeline.total

    on_train_batch_end = on_validation_end = _settle

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        self._settle(trainer)
        if trainer.should_stop and self.data.validates and self.state.validated < trainer.global_step:
            # The last step is always validated. That takes one more epoch, whose only batch is empty.
            trainer.should_stop = False
            self.data.owe_validation()

    def reason(self) -> str:
        """Why the run is shorter than was planned. Empty if it is not."""
        timeline = self.data.timeline
        if not self.state.stopped or timeline.total >= timeline.planned:
            return ""
        reason = f"stopped early, after {timeline.total:,} of {timeline.planned:,} steps"
        for name in self.state.stopped_by:
            callback: Any = self.own.get(name)
            if getattr(callback, "stopping_reason", None) == EarlyStoppingReason.PATIENCE_EXHAUSTED:
                better = "fallen" if callback.mode == "min" else "risen"
                return f"{reason}, because {callback.monitor} has not {better} within a patience of {callback.patience}"
        return f"{reason}, because a callback or the task asked for that"

    def _askers(self) -> list[str]:
        """Lightning's own early stopping tells that it asked. Otherwise it could have been any callback."""
        reasons = {name: getattr(callback, "stopping_reason", None) for name, callback in self.own.items()}
        asked = [name for name, reason in reasons.items() if reason not in (None, EarlyStoppingReason.NOT_STOPPED)]
        return asked or list(self.own)
