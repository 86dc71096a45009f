"""Telling the watchdog what this rank is doing, and when it fails."""

from typing import Any

from lightning import Callback, LightningModule, Trainer

from samestep.distributed.watchdog import Watchdog
from samestep.processes import Interrupted


class Phases(Callback):
    """Tells the watchdog what this rank is doing, and when it fails."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog, self.activity = watchdog, watchdog.activity

    def on_exception(self, trainer: Trainer, task: LightningModule, exception: BaseException) -> None:
        if not isinstance(exception, Interrupted):  # Lightning's teardown comes next, and can block.
            self.activity.step = trainer.global_step
            self.watchdog.fail(exception)

    def _tick(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.activity.step = trainer.global_step
        self.activity.ticks += 1

    def _train(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.activity.step = trainer.global_step
        self.activity.enter("training")

    def _evaluate(self, *_: Any, **__: Any) -> None:
        self.activity.enter("evaluating")

    def _score(self, *_: Any, **__: Any) -> None:
        self.activity.enter("scoring")

    def _finish(self, *_: Any, **__: Any) -> None:
        self.activity.enter("finishing")

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.activity.enter("training")
        else:
            self.activity.enter("finishing")

    on_after_backward = on_train_batch_end = _tick
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _tick
    on_train_start = _train
    on_validation_start = on_test_start = on_predict_start = _evaluate
    on_validation_epoch_end = on_test_epoch_end = _score
    on_train_end = on_test_end = on_predict_end = _finish
