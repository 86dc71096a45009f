"""Telling `engine/logs.py` where the run is, and saving what it and the task keep beside the weights."""

from typing import Any

from lightning import Callback

from samestep.engine.collectives import gather
from samestep.errors import check_format

FORMAT = 1


class Logged(Callback):
    """It runs before all other callbacks, so that they find the values in `trainer.callback_metrics`."""

    def __init__(self) -> None:
        self.resumed: list[dict[str, Any]] | None = None  # each rank's state
        self.before_validation: dict[str, Any] | None = None

    def setup(self, trainer: Any, task: Any, stage: str) -> None:
        self.task = task

    def state_dict(self) -> dict[str, Any]:
        """A validation that a signal cuts short is made again, so nothing of it is saved."""
        return {"format": FORMAT, "ranks": gather(self.before_validation or self.task.running_state())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format("the checkpoint's logged values", state_dict["format"], FORMAT)
        self.resumed = state_dict["ranks"]
        self.task.load_running_state(self.resumed, training=True)

    def _put_back(self) -> None:
        """A resume runs the hooks of the run's start again, and of its epoch's. What they changed is restored."""
        if self.resumed:
            self.task.load_running_state(self.resumed, training=True)

    def _connect(self, trainer: Any, task: Any) -> None:
        task.logged_values.callback_metrics = trainer.callback_metrics
        task.logged_values.held.adopt()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._connect(trainer, pl_module)

    on_train_start = on_predict_start = on_fit_start

    def on_train_epoch_start(self, trainer: Any, task: Any) -> None:
        self._put_back()
        if trainer.global_step == trainer.current_epoch * task.steps_per_epoch:  # The epoch is a new one.
            self.resumed = None

    def on_train_batch_start(self, trainer: Any, task: Any, step: Any, *_: Any) -> None:
        self._put_back()
        self.resumed = None
        if step.micro_batches:
            task.logged_values.open_step(trainer.global_step + 1, task.stepper.wants_logs(trainer.global_step + 1))

    def on_train_epoch_end(self, trainer: Any, task: Any) -> None:
        if task.logged_values.epoch.steps:  # An epoch without any only makes up for a validation.
            task.logged_values.summarise()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit":
            self.before_validation = self.task.running_state()
        self._connect(trainer, self.task)
        self.task.logged_values.open_evaluation()

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.task.logged_values.summarise()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self.task.add_logged_scores(self.task.logged_values.close_period())
        self.before_validation = None

    on_test_start, on_test_epoch_end, on_test_end = on_validation_start, on_validation_epoch_end, on_validation_end
