"""Putting off what would replace an earlier job's files until this job has shown that it works."""

from collections.abc import Callable
from typing import Any

from lightning import Callback


class AfterFirstBatch(Callback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action, self.done = action, False

    def now(self, *_: Any, **__: Any) -> None:
        if not self.done:
            self.done = True
            self.action()

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if not trainer.sanity_checking:
            self.now()

    on_train_batch_end = on_test_batch_end = on_predict_batch_end = now
