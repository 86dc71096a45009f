"""The end of a step and of an epoch, once the user's own hooks have run: logged values, and plateau schedulers."""

import contextlib
import logging
from typing import Any

from lightning.pytorch.callbacks import Checkpoint

from samestep.callbacks.checkpoints import validation_follows
from samestep.callbacks.journal import Journal
from samestep.callbacks.own import refuse_callbacks
from samestep.callbacks.skipped import SkippedSteps
from samestep.checkpoint.state import RunState
from samestep.engine.task import has_plain_optimizer

log = logging.getLogger(__name__)


class Closing(Checkpoint):
    """Lightning runs a `Checkpoint` after every other callback, and at an epoch's end after the task's hook too."""

    def __init__(self, journal: Journal, state: RunState, skipped: SkippedSteps) -> None:
        self.journal, self.state, self.skipped = journal, state, skipped

    def on_fit_start(self, trainer: Any, task: Any) -> None:
        refuse_callbacks(trainer.callbacks)  # A task's configure_callbacks has added its own by now.
        if not has_plain_optimizer(task):
            log.info(f"update   {task.stepper.schedule.describe()}")

    def on_train_batch_end(self, trainer: Any, task: Any, outputs: Any, *_: Any) -> None:
        if not outputs:
            return
        logs = task.logged_values
        # A metric's value for the step is computed as it would have been in the step, where 64-true sets the type.
        with trainer.precision_plugin.forward_context() if logs.step_metrics else contextlib.nullcontext():
            logged = logs.close_step(task.stepper.wants_logs(trainer.global_step), self.skipped.latest_is_bad)
        if "train/grad_norm" in outputs:
            ours = {name: value for name, value in outputs.items() if name.startswith("train/")}
            if outputs["empty"]:  # A mean over nothing has no value.
                del ours["train/loss"]
            elif "train/loss" in logs.by_epoch_only:  # The task's own value keeps its name.
                ours["train/loss_step"] = ours.pop("train/loss")
            self.journal.write(trainer, ours | logged)
        is_skipped = self.skipped.latest_is_bad is True
        if task.stepper.schedule.schedulers and "train/loss" not in logs.by_epoch_only:
            logs.publish({"train/loss": self.skipped.latest_loss if is_skipped else outputs["train/loss"]})
        if not (is_skipped or validation_follows(trainer)):
            self._judge(trainer, task, "step")

    def on_validation_end(self, trainer: Any, task: Any) -> None:
        if not trainer.sanity_checking:
            self._judge(trainer, task, "step", validated=True)

    def on_train_epoch_end(self, trainer: Any, task: Any) -> None:
        if task.logged_values.epoch.steps:
            logged = task.logged_values.close_period()
            if logged:
                self.journal.write(trainer, logged)
            self._judge(trainer, task, "epoch")

    def _judge(self, trainer: Any, task: Any, interval: str, validated: bool = False) -> None:
        task.stepper.schedule.judge(task, interval, may_be_missing=not (validated or self.state.validated))
