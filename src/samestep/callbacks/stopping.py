"""Ending a run early when a callback asks, at the same step whether or not the run was resumed on the way."""

from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from samestep.callbacks.state import RunState


class Stopping(Checkpoint):
    """Lightning keeps a request to stop only in memory while min_epochs are not over. Here it shortens the timeline.

    Lightning runs a `Checkpoint` after every other callback, so this one sees what any of them asked for.
    """

    def __init__(self, own: dict[str, Callback], state: RunState, rescored: bool) -> None:
        """`own` are the user's callbacks by name.

        `rescored` says that validation scores from before this start cannot be compared with those to come.
        """
        self.own, self.state, self.rescored = own, state, rescored

    def on_load_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        states = checkpoint["callbacks"]
        for callback in trainer.early_stopping_callbacks:
            if callback.state_key not in states:
                continue
            if self.rescored:
                del states[callback.state_key]
            else:  # Lightning would replace the configured patience with the saved one.
                states[callback.state_key]["patience"] = callback.patience

    def _settle(self, trainer: Any, *_: Any, **__: Any) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        data = trainer.datamodule
        if trainer.should_stop and not self.state.stopped:
            self.state.stopped, self.state.stopped_by = True, self._askers()
            data.end_early(trainer.global_step)
        trainer.should_stop = self.state.stopped and trainer.global_step >= data.timeline.total

    on_train_batch_end = on_validation_end = _settle

    def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
        self._settle(trainer)
        if trainer.should_stop and trainer.limit_val_batches and self.state.validated < trainer.global_step:
            # The last step is always validated. That takes one more epoch, whose only batch is empty.
            trainer.should_stop = False
            trainer.datamodule.owe_validation()

    def _askers(self) -> list[str]:
        """Lightning's own early stopping tells that it asked. Otherwise it could have been any callback."""
        reasons = {name: getattr(callback, "stopping_reason", None) for name, callback in self.own.items()}
        asked = [name for name, reason in reasons.items() if reason not in (None, EarlyStoppingReason.NOT_STOPPED)]
        return asked or list(self.own)
