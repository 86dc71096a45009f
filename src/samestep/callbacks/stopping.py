"""Ending a run early when a callback asks, at the same step whether or not the run was resumed on the way."""

from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from samestep.batching.loader import TrainingData
from samestep.callbacks.state import RunState
from samestep.engine.task import Task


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

    def _askers(self) -> list[str]:
        """Lightning's own early stopping tells that it asked. Otherwise it could have been any callback."""
        reasons = {name: getattr(callback, "stopping_reason", None) for name, callback in self.own.items()}
        asked = [name for name, reason in reasons.items() if reason not in (None, EarlyStoppingReason.NOT_STOPPED)]
        return asked or list(self.own)
