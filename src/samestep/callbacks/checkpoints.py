"""When to save, and which step is the best."""

import logging
import math
import time
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

from samestep import redact
from samestep.callbacks.claim import Claim
from samestep.callbacks.health import FiniteState, check_replicas
from samestep.callbacks.logged import refuse_unclear_loss, settle_main_loss
from samestep.callbacks.settings import CheckpointSettings
from samestep.callbacks.skipped import SkippedSteps
from samestep.checkpoint.base_model import BaseModel
from samestep.checkpoint.format import BEST, LAST, scores_in
from samestep.checkpoint.saving import Writer
from samestep.distributed.heartbeats import Activity
from samestep.errors import UserError, did_you_mean
from samestep.formats import Entry
from samestep.scores.logs import Logs
from samestep.scores.names import numbers

log = logging.getLogger(__name__)
LOSS = "val/loss"


def validation_follows(trainer: Any) -> bool:
    return bool(trainer.limit_val_batches) and trainer.datamodule.timeline.validates_after(trainer.global_step)


def epoch_end_follows(trainer: Any) -> bool:
    return trainer.datamodule.timeline.ends_epoch(trainer.global_step)


def check_monitor(monitor: str, scores: dict[str, float], advice: str = "") -> None:
    if monitor not in scores:
        hint = did_you_mean(monitor, scores)
        raise UserError(f"checkpoint.monitor={monitor} is not among {', '.join(scores)}.{hint}{advice}")


class Checkpoints(Checkpoint):
    """A step is saved once, when all that belongs to it is done: its validation, and the hooks of its epoch's end.

    Lightning runs a `Checkpoint` after every other callback, so the state of those is complete by then.
    """

    def __init__(
        self,
        settings: CheckpointSettings,
        folder: Path | None,
        trust: bool,
        activity: Activity,
        entry: Entry,
        claim: Claim,
        skipped: SkippedSteps,
        base: BaseModel | None = None,
    ) -> None:
        """Without a `folder` nothing is saved. Each checkpoint gets the `entry`, with the task's card of then.

        The weights of `base` are left out.
        """
        self.settings, self.folder, self.trust = settings, folder, trust
        self.activity, self.entry, self.claim = activity, entry, claim
        self.state = state = claim.state
        self.skipped, self.base = skipped, base
        self.writer = Writer(folder, trust, keeps_best=state.best is not None) if folder else None
        self.due = False  # This step is to be saved, once all that belongs to it is done.
        self.unjudged = False  # Its validation has not been compared with the best yet.
        self.improved = False  # It is the best.
        self.warned = False
        self.saved: tuple[int, int] | None = None  # the step of the latest save, and of its latest validation
        self.saved_at = time.monotonic()
        self.finite = FiniteState()
        best = self.best()
        if best and not state.best_scores:  # Only that file has them.
            state.best_step, state.best_scores = scores_in(best, trust)

    def setup(self, trainer: Trainer, task: Any, stage: str) -> None:
        if stage == "fit":
            self.finite.note_start(task)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.state)

    def on_save_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        card = redact.stored_data(task.card)
        checkpoint["samestep"] = replace(self.entry, card=card).stored()
        if self.base:
            self.base.leave_out(checkpoint)

    def on_load_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.pop("loops", None)  # The runner places the loop from the step count.

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        """A callback may read the latest scores before this process has validated."""
        task.logged_values.publish(self.state.scores)
        task.logged_values.publish_scores(self.state.scores)
        self.finite.note_start(task)
        if self.settings.monitor == LOSS and trainer.limit_val_batches:
            settle_main_loss(trainer, task, None if self.state.best is None else self.state.scores)

    def on_train_batch_end(self, trainer: Trainer, task: Any, outputs: Any, *_: Any) -> None:
        self._check_write()
        if self.base:
            self.base.check_frozen()
        checked_every = task.config["watchdog"].replica_check_every_n_steps
        if outputs and checked_every and trainer.global_step % checked_every == 0:
            self._compare_ranks(task)
            self.finite.check(trainer)
        every = self.settings.every_n_steps
        if outputs and every and trainer.global_step % every == 0:
            self.save_after_this_step(trainer)

    def on_after_backward(self, *_: Any) -> None:
        self._check_write()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._check_write()

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        if trainer.sanity_checking:
            return
        self.state.validated = trainer.global_step
        self.state.scores = task.logged_values.latest | numbers(task.scores)
        self.due = self.unjudged = True
        if not epoch_end_follows(trainer):
            self._judge(trainer, task)
            self.save(trainer)

    def on_train_epoch_end(self, trainer: Any, task: Any) -> None:
        if self.unjudged:
            self._judge(trainer, task)
        # Saves go with validations, and a task without a validation split would have none.
        if self.due or "val" not in trainer.datamodule.splits:
            self.save(trainer)

    def _judge(self, trainer: Trainer, task: Any) -> None:
        """At an epoch's end this waits for its hooks, because the monitored value may be one of training."""
        self.unjudged, monitor = False, self.settings.monitor
        self.state.scores = scores = task.logged_values.latest | numbers(task.scores)
        self._check_can_choose(trainer, task.logged_values)
        if monitor in scores:
            if self._improves(scores):
                self.state.best, self.state.best_scores = scores[monitor], scores
                self.state.best_step = trainer.global_step
                self.improved = True
        elif monitor == LOSS:  # The default, for a LightningModule that validates without a loss.
            if not self.warned:
                log.warning(f"warning: no best.ckpt is kept. Set checkpoint.monitor to one of {', '.join(scores)}.")
            self.warned = True
        elif monitor not in task.logged_values.by_epoch_only:  # Such a value first exists at the first epoch's end.
            self.save(trainer, wait=True)
            check_monitor(monitor, scores)

    def _check_can_choose(self, trainer: Trainer, logs: Logs) -> None:
        """The step is saved first, so that the run can go on with another monitor."""
        names = logs.losses if self.settings.monitor == LOSS else [self.settings.monitor]
        if len(names) > 1 or logs.differing.intersection(names):
            self.save(trainer, wait=True)
            refuse_unclear_loss(names)
            raise UserError(
                f"{names[0]} differs between the ranks, so it cannot choose best.ckpt. Compute it from a torchmetrics "
                "Metric or from a list that each step appends to, or set checkpoint.monitor to another score."
            )

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        self.save(trainer, wait=True)

    def overdue(self) -> bool:
        minutes = self.settings.every_n_minutes
        return bool(minutes and time.monotonic() - self.saved_at > minutes * 60)

    def save_after_this_step(self, trainer: Trainer) -> None:
        self.due = True
        if not (validation_follows(trainer) or epoch_end_follows(trainer)):
            self.save(trainer)

    def save(self, trainer: Any, wait: bool = False) -> None:
        """On every rank at once. With `wait`, and after the run's last step, the files are there when it returns."""
        moment, is_best = (trainer.global_step, self.state.validated), self.improved
        self.due = self.improved = False
        self.skipped.settle()
        if not self.writer:
            self.finite.check(trainer)
            return
        if self.skipped.bad_in_a_row > 1 and not (wait or is_best):
            return  # The run may have diverged, and the earlier checkpoints are the way back.
        wait = wait or not self.settings.background or trainer.global_step >= trainer.datamodule.timeline.total
        if moment != self.saved or is_best:
            with self.activity.during("saving"):
                self.writer.finish(trainer)  # So there is never more than one copy of the state.
                self.finite.check(trainer)  # Bad state must not push out good state.
                self._compare_ranks(trainer.lightning_module)
                self.writer.save(trainer, is_best=is_best, in_background=not wait)
            self.saved, self.saved_at = moment, time.monotonic()
        if wait and self.writer.is_pending:
            with self.activity.during("saving"):
                self.writer.finish(trainer)

    def _compare_ranks(self, task: Any) -> None:
        """What a step changes by itself is each rank's own, as under DDP, and rank 0's is saved."""
        self.claim.share()
        check_replicas(task, only_trained=self.state.step_follows_ranks)

    def _check_write(self) -> None:
        if self.writer:
            self.writer.check()

    def best(self) -> Path | None:
        """best.ckpt, if it holds the best step of the run."""
        if self.folder and self.state.best is not None:
            return self.folder / BEST
        return None

    def as_model_checkpoint(self) -> SimpleNamespace:
        """What people's code reads of Lightning's ModelCheckpoint."""
        if self.writer:  # Such code may go on to open the paths.
            self.writer.wait()
        score = self.state.best
        return SimpleNamespace(
            dirpath=self.folder and str(self.folder),
            monitor=self.settings.monitor,
            best_model_path=str(self.best() or ""),
            best_model_score=None if score is None else torch.tensor(score),
            last_model_path=str(self.folder / LAST) if self.folder and self.saved else "",
        )

    def _improves(self, scores: dict[str, float]) -> bool:
        score, best = scores[self.settings.monitor], self.state.best
        if best is None or math.isnan(best):
            return True
        if score == best and self.state.loss_breaks_ties:
            return scores.get(LOSS, math.nan) < self.state.best_scores.get(LOSS, math.nan)
        return score < best if self.settings.mode == "min" else score > best
