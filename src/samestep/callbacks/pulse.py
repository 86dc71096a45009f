"""What this rank is doing, and whether it is getting anywhere."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from lightning import Callback, Trainer

BATCH_PHASES = ("training", "evaluating")  # In these, only a finished micro-batch counts as progress.


class Pulse(Callback):
    def __init__(self) -> None:
        self.phase, self.step, self.ticks = "starting", 0, 0
        self._since = time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)

    def enter(self, phase: str) -> None:
        now = time.perf_counter()
        self._seconds[self.phase] += now - self._since
        self.phase, self._since = phase, now
        self.ticks += 1

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        before = self.phase
        self.enter(phase)
        yield
        self.enter(before)

    def seconds(self, phase: str) -> float:
        """Wall time spent in a phase so far."""
        return self._seconds[phase] + (time.perf_counter() - self._since if phase == self.phase else 0.0)

    def _tick(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.step = trainer.global_step
        self.ticks += 1

    def _train(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.step = trainer.global_step
        self.enter("training")

    def _evaluate(self, *_: Any, **__: Any) -> None:
        self.enter("evaluating")

    def _score(self, *_: Any, **__: Any) -> None:
        self.enter("scoring")

    def _finish(self, *_: Any, **__: Any) -> None:
        self.enter("finishing")

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        self.enter("training" if trainer.state.fn == "fit" and not trainer.sanity_checking else "finishing")

    on_after_backward = on_train_batch_end = _tick
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _tick
    on_train_start = _train
    on_validation_start = on_test_start = on_predict_start = _evaluate
    on_validation_epoch_end = on_test_epoch_end = _score
    on_train_end = on_test_end = on_predict_end = _finish
