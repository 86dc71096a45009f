"""Telling `scores/` where the run is, and saving what it and the task keep beside the weights."""

import logging
from typing import Any

from lightning import Callback

from samestep.engine.collectives import gather
from samestep.engine.protocols import KeepsState
from samestep.errors import check_format
from samestep.scores.evaluation import Evaluation

log = logging.getLogger(__name__)
FORMAT = 1


def load_for_scoring(task: Any, checkpoint: dict[str, Any]) -> None:
    """What a checkpoint holds beside the weights, for a task that will not be trained."""
    logged = checkpoint.get("callbacks", {}).get("Logged")
    if logged:
        _load(task, logged["ranks"], training=False)


def _state_of(task: Any) -> dict[str, Any]:
    own = task.running_state() if isinstance(task, KeepsState) else {}
    return {"logs": task.logged_values.state_dict(), **own}


def _load(task: Any, saved: list[dict[str, Any]], training: bool) -> None:
    task.logged_values.load_state_dicts([each["logs"] for each in saved], training)
    if isinstance(task, KeepsState):
        task.load_running_state(saved, training)


class Logged(Callback):
    """It runs before all other callbacks, so that they find the values in `trainer.callback_metrics`."""

    def __init__(self) -> None:
        self.resumed: list[dict[str, Any]] | None = None  # each rank's state
        self.before_validation: dict[str, Any] | None = None
        self.told: set[str] = set()

    def setup(self, trainer: Any, task: Any, stage: str) -> None:
        self.task = task

    def state_dict(self) -> dict[str, Any]:
        """A validation that a signal cuts short is made again, so nothing of it is saved."""
        return {"format": FORMAT, "ranks": gather(self.before_validation or _state_of(self.task))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format("the checkpoint's logged values", state_dict["format"], FORMAT)
        self.resumed = state_dict["ranks"]
        _load(self.task, self.resumed, training=True)

    def _put_back(self) -> None:
        """A resume runs the hooks of the run's start again, and of its epoch's. What they changed is restored."""
        if self.resumed:
            _load(self.task, self.resumed, training=True)

    def _connect(self, trainer: Any, task: Any) -> None:
        task.logged_values.callback_metrics = trainer.callback_metrics
        task.logged_values.held.adopt()
        self._warn_of_inexact(trainer, task)

    def _warn_of_inexact(self, trainer: Any, task: Any) -> None:
        if trainer.world_size > 1 or task.config.trainer.deterministic:
            for reason in sorted(task.logged_values.held.inexact - self.told):
                log.warning(f"warning: {reason}, so its value depends on the layout.")
                self.told.add(reason)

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
        self._warn_of_inexact(trainer, task)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit":
            self.before_validation = _state_of(self.task)
        self._connect(trainer, self.task)
        self.task.logged_values.open_evaluation()

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        task = self.task
        task.evaluation = Evaluation(
            metrics=task.metrics(),
            mistakes=task.mistakes,
            held=task.logged_values.held,
            samples=len(trainer.datamodule.splits[_split(trainer)]),
            seed=task.config.seed,
            device=task.device,
        )

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        task = self.task
        task.scores = {f"{_split(trainer)}/{name}": value for name, value in task.evaluation.compute().items()}
        del task.evaluation
        task.logged_values.summarise_evaluation(task.scores)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self.task.scores = self.task.logged_values.close_evaluation(_split(trainer), self.task.scores)
        self.before_validation = None
        self._warn_of_inexact(trainer, self.task)

    on_test_start = on_validation_start
    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end


def _split(trainer: Any) -> str:
    return "test" if trainer.testing else "val"
