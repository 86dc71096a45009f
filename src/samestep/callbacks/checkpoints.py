"""When to save, and which checkpoints to keep: the last, the one before it, and the best."""

import math
import shutil
import time
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer

from samestep import atomic
from samestep.callbacks.pulse import Pulse
from samestep.callbacks.replicas import check_replicas
from samestep.engine.checkpoint import BEST, FORMAT, LAST, PREVIOUS
from samestep.engine.task import numbers
from samestep.errors import UserError, did_you_mean
from samestep.settings import Settings


class Checkpoints(Callback):
    def __init__(self, config: Settings, folder: Path, pulse: Pulse, fingerprint: str) -> None:
        self.config, self.folder, self.pulse, self.fingerprint = config, folder, pulse, fingerprint
        self.state: dict[str, Any] = {
            "best": None,  # the monitored score
            "validated": 0,  # the step of the latest validation
            "scores": {},  # its numbers
            "stopped": False,  # a callback ended the run early
        }
        self.saved: tuple[int, int] | None = None
        self.saved_at = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = state_dict | {"best": state_dict["best"] if (self.folder / BEST).exists() else None}

    def on_save_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["samestep"] = {
            "format": FORMAT,
            "config": self.config.plain(),
            "card": task.card,
            "data": self.fingerprint,
        }

    def on_load_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.pop("loops", None)  # The runner places the loop from the step count.

    def on_train_batch_end(self, trainer: Trainer, task: Any, outputs: Any, *_: Any) -> None:
        every = self.config.checkpoint.every_n_steps
        if outputs and every and trainer.global_step % every == 0:
            self.save(trainer)

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        if trainer.sanity_checking:
            return
        scores, monitor = numbers(task.scores), self.config.checkpoint.monitor
        self.state |= {"validated": trainer.global_step, "scores": scores, "stopped": trainer.should_stop}
        improved = monitor in scores and self._improves(scores[monitor])
        if improved:
            self.state["best"] = scores[monitor]
        self.save(trainer, best=improved)
        if monitor not in scores:
            hint = did_you_mean(monitor, scores)
            raise UserError(f"checkpoint.monitor={monitor} is not among {', '.join(scores)}.{hint}")

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        self.save(trainer)

    def overdue(self) -> bool:
        minutes = self.config.checkpoint.every_n_minutes
        return bool(minutes) and time.monotonic() - self.saved_at > minutes * 60

    def save(self, trainer: Trainer, best: bool = False) -> None:
        """On every rank at once. A kill at any line leaves whole files that agree with each other."""
        moment = (trainer.global_step, self.state["validated"])
        if moment == self.saved or not self.config.trainer.enable_checkpointing:
            return
        with self.pulse.during("saving"):
            check_replicas(trainer.lightning_module)  # Bad weights must not push out good ones.
            newest, last = self.folder / ".newest.partial", self.folder / LAST
            try:
                trainer.save_checkpoint(newest, weights_only=False)
            except UserError as error:
                raise UserError(f"{str(error).replace(str(newest), str(last))} Earlier saves are kept.") from error
            if trainer.is_global_zero:
                if best:
                    with atomic.replacing(self.folder / BEST) as staged:
                        shutil.copytree(newest, staged) if newest.is_dir() else shutil.copyfile(newest, staged)
                if last.exists():
                    atomic.replace(last, self.folder / PREVIOUS)
                newest.replace(last)
                atomic.sync(self.folder)
            trainer.strategy.barrier()
        self.saved, self.saved_at = moment, time.monotonic()

    def _improves(self, score: float) -> bool:
        best = self.state["best"]
        if best is None or math.isnan(best):
            return True
        return score < best if self.config.checkpoint.mode == "min" else score > best
