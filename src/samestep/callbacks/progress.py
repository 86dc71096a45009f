"""Showing what a job is doing: to the watchdog, and to the user by a progress bar or by lines in a log file."""

import logging
import sys
import time
from collections import deque
from typing import Any

from lightning import Callback, LightningModule, Trainer
from rich import progress

from samestep.batching.loader import Step, training_data
from samestep.data.splits.sets import score_name, sets_of
from samestep.distributed.heartbeats import Activity
from samestep.distributed.watchdog import Watchdog
from samestep.engine.task import Task
from samestep.processes import Interrupted
from samestep.report.page import cell
from samestep.report.rounding import rounded
from samestep.scores.names import numbers

log = logging.getLogger(__name__)
LINE_EVERY = 30  # seconds
RECENT = 20  # the steps over which the speed is taken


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

    def on_train_start(self, *_: Any) -> None:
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
    on_validation_start = on_test_start = on_predict_start = _evaluate
    on_validation_epoch_end = on_test_epoch_end = _score
    on_train_end = on_test_end = on_predict_end = _finish


class Progress(Callback):
    def __init__(self, bar: bool, monitor: str, activity: Activity) -> None:
        columns = ("{task.description}", progress.BarColumn(), progress.MofNCompleteColumn())
        self.bar = progress.Progress(
            *columns,
            progress.TimeRemainingColumn(),
            "{task.fields[note]}",
            refresh_per_second=2,
            transient=True,
            redirect_stderr=False,
            disable=not (bar and sys.stdout.isatty()),
        )
        self.line = self.bar.add_task("", note="")
        self.monitor, self.printed = monitor, time.monotonic()
        self.activity = activity
        self.done = deque([(0, 0.0)], RECENT + 1)  # after each step: the tokens or samples so far, and their seconds

    def on_train_start(self, trainer: Trainer, task: Task) -> None:
        self.bar.reset(self.line, total=task.total_steps, completed=trainer.global_step)
        self.bar.start()

    def on_train_batch_end(self, trainer: Trainer, task: Task, outputs: Any, step: Step, *_: Any) -> None:
        if not outputs:
            return
        if outputs["empty"]:
            note = f"nothing to learn in this step  {self._speed(step)}"
        else:
            note = f"loss {cell(float(outputs['train/loss']))}  {self._speed(step)}"
        self.bar.update(self.line, completed=trainer.global_step, description=_epoch(trainer), note=note)
        if self.bar.disable and time.monotonic() - self.printed > LINE_EVERY:
            self._print(trainer, task, note)

    def on_validation_end(self, trainer: Trainer, task: Task) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            scores = task.logged_values.latest | numbers(task.scores)
            losses = [score_name(split, "loss") for split in sets_of(training_data(trainer).splits, "val")]
            wanted = dict.fromkeys([*losses, self.monitor, *task.logged_values.shown])
            shown = [name for name in wanted if name in scores]
            self._print(trainer, task, "  ".join(f"{name} {cell(float(scores[name]))}" for name in shown))

    def _evaluated(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.state.fn == "fit":
            self.bar.update(self.line, note=f"validating, batch {batch_idx + 1}")
            return
        counts = {"test": trainer.num_test_batches, "predict": trainer.num_predict_batches}
        total = counts.get(trainer.state.fn or "", trainer.num_val_batches)[dataloader_idx]
        self.bar.update(self.line, description="evaluating", completed=batch_idx + 1, total=total, note="")
        self.bar.start()

    def _speed(self, step: Step) -> str:
        """Over all ranks, without the time of validations and saves."""
        self.done.append((self.done[-1][0] + (step.all_tokens or step.size), self.activity.seconds("training")))
        (before, start), (after, end) = self.done[0], self.done[-1]
        rate = (after - before) / (end - start)
        unit = "tokens" if step.all_tokens else "samples"
        return f"{rounded(rate)} {unit}/s"

    def _hide(self, *_: Any, **__: Any) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def _print(self, trainer: Trainer, task: Task, note: str) -> None:
        log.info(f"{_epoch(trainer)}  step {trainer.global_step}/{task.total_steps}  {note}")
        self.printed = time.monotonic()

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _evaluated
    teardown = on_exception = _hide


def _epoch(trainer: Trainer) -> str:
    return f"epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"
