"""The record of the steps whose update was skipped, and the limits beyond which they end the run."""

import json
import logging
import math
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

from samestep import atomic
from samestep.batching.loader import training_data
from samestep.collectives import gather, rank
from samestep.data.places import Places
from samestep.engine.guard import Cause, Skip, Verdict
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.report.records import SKIPPED, samples_in_words

log = logging.getLogger(__name__)

FORMAT = 1
LARGEST_SHARE = 0.05  # of the steps so far
MOST_OVERFLOWS = 25  # in a row. Each halves the loss scale, which starts at 2**16. If this many do not help, none will.
MOST_DETAILS = 20  # steps
MOST_SAMPLES = 512  # of each
NAMED = 8  # samples in a message

CAUSES = {
    Cause.LOSS: "the loss is non-finite",
    Cause.STATISTICS: "BatchNorm's statistics are non-finite",
    Cause.GRADIENT: "the gradient or its norm is non-finite",
    Cause.SPIKE: "the gradient's norm has a spike",
    Cause.OVERFLOW: "the gradient overflows under the loss scale",
}
FIXES = {
    Cause.SPIKE: "If the norm has risen for good, raise trainer.skip_spikes or set it to null.",
    Cause.OVERFLOW: "Set trainer.precision=bf16-mixed, or find the cause with debug=anomaly.",
}
USUAL_FIX = (
    "Fix those samples, lower optimizer.lr and add 'resume.allow=[optimizer.lr]', set trainer.gradient_clip_val, "
    "or find the cause with debug=anomaly."
)


class SkippedSteps(Checkpoint):
    """All ranks keep the same record. Lightning runs a `Checkpoint` after the user's callbacks.

    On a GPU, the host learns of a step's verdict in the next step, unless something needs it before.
    """

    def __init__(self, task: Task, run_dir: Path, places: Places) -> None:
        self.task = task
        self.path = run_dir / SKIPPED
        self.places = places
        self.unread: Verdict | None = None
        self.steps: list[int] = []
        self.details: list[dict[str, Any]] = []  # a step, its cause and its samples
        self.bad = 0  # the skipped steps that were no overflows
        self.overflows = 0
        self.bad_in_a_row = 0  # This and the next count since the latest update.
        self.overflows_in_a_row = 0
        self.latest_loss = math.nan  # of the latest step that was not bad
        self.latest_is_bad: Skip = False

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        return {
            "steps": list(self.steps),
            "details": list(self.details),
            "bad": self.bad,
            "overflows": self.overflows,
            "bad_in_a_row": self.bad_in_a_row,
            "overflows_in_a_row": self.overflows_in_a_row,
            "latest_loss": self.latest_loss,
            "norms": [norm for norm in self.task.stepper.guard.norms.tolist() if math.isfinite(norm)],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = dict(state_dict)
        norms = self.task.stepper.guard.norms
        known = state.pop("norms")
        norms[len(norms) - len(known) :] = torch.tensor(known)
        vars(self).update(state)

    def on_fit_start(self, trainer: Trainer, task: Task) -> None:
        """Forget what was written after the checkpoint that this run starts from."""
        if self.steps or self.path.exists():
            self._write()

    def on_train_batch_end(self, trainer: Trainer, task: Task, outputs: Any, *_: Any) -> None:
        if not outputs:
            return
        stepper = task.stepper
        stepper.take_back_if_skipped()
        if self.unread:  # This step has waited for its tally since.
            self._read(self.unread, self.unread.cause_on_host)
        self.unread = stepper.verdict
        self.latest_is_bad = stepper.skip
        if stepper.verdict.cause.is_cpu or stepper.wants_verdict(trainer.global_step):
            self.settle()
        if trainer.global_step >= training_data(trainer).timeline.total:
            self.check_whole_run(trainer.global_step)

    def settle(self) -> None:
        """On every rank at once. The host waits for the latest step, if it has not yet."""
        if self.unread:
            self._read(self.unread, self.unread.cause)

    def _read(self, verdict: Verdict, code: torch.Tensor) -> None:
        self.unread = None
        cause = Cause(int(code))
        self.latest_is_bad = cause not in (Cause.NONE, Cause.OVERFLOW)
        if not self.latest_is_bad:
            self.latest_loss = verdict.loss
        if cause == Cause.NONE:
            self.bad_in_a_row = self.overflows_in_a_row = 0
            return

        detail = self._describe(verdict, cause)
        self.steps.append(verdict.number)
        self._keep(detail)
        self._write()
        if cause == Cause.OVERFLOW:
            self.overflows += 1
            self.overflows_in_a_row += 1
        else:
            self.bad += 1
            self.bad_in_a_row += 1
            samples = samples_in_words(detail, NAMED)
            log.warning(f"warning: step {verdict.number} is skipped, because {detail['cause']}. It holds {samples}.")
        gather(None)  # Whichever rank ends the run does so after that file and that line.
        self._check_limits(verdict.number, cause)

    def _describe(self, verdict: Verdict, cause: Cause) -> dict[str, Any]:
        """The samples are those of the micro-batches that were non-finite, or else all of the step's."""
        own = [(each.samples.tolist(), math.isfinite(each.probe)) for each in verdict.measured]
        micro_batches = [each for theirs in gather(own) for each in theirs]
        suspects = [samples for samples, is_finite in micro_batches if not is_finite]
        if not suspects:
            suspects = [samples for samples, _ in micro_batches]
        indices = sorted({index for samples in suspects for index in samples})
        names = gather(self.places.of(indices[:MOST_SAMPLES]) if rank() == 0 else None)[0]
        return {"step": verdict.number, "cause": CAUSES[cause], "sample_count": len(indices), "samples": names}

    def _keep(self, detail: dict[str, Any]) -> None:
        """Overflows make room first. Of the others, the first and the latest stay."""
        self.details.append(detail)
        if len(self.details) > MOST_DETAILS:
            overflows = (place for place, each in enumerate(self.details) if each["cause"] == CAUSES[Cause.OVERFLOW])
            del self.details[next(overflows, MOST_DETAILS // 2)]

    def _write(self) -> None:
        if rank() == 0:
            record = {"format": FORMAT, "skipped_steps": self.steps, "skip_details": self.details}
            atomic.write_text(self.path, json.dumps(record) + "\n")

    def _check_limits(self, step: int, cause: Cause) -> None:
        limit = self.task.config.trainer.skip_limit
        if self.overflows_in_a_row >= MOST_OVERFLOWS:
            raise UserError(
                f"by step {step}, the gradient was non-finite in {self.overflows_in_a_row} steps in a row, so the loss "
                f"scaler skipped them all. {FIXES[Cause.OVERFLOW]}"
            )
        if not limit or cause == Cause.OVERFLOW:
            return
        if self.bad_in_a_row >= limit:
            self._end(f"{self.bad_in_a_row} steps in a row were skipped")
        if self.bad > max(limit, LARGEST_SHARE * step):
            self._end(f"{self.bad:,} of {step:,} steps were skipped, which is more than {LARGEST_SHARE:.0%}")

    def check_whole_run(self, steps: int) -> None:
        """It must not pass for finished if it has learnt hardly anything, or has diverged in its last steps."""
        self.settle()
        limit = self.task.config.trainer.skip_limit
        if limit and self.bad > steps / 2:
            self._end(f"{self.bad:,} of the run's {steps:,} steps were skipped")
        if limit and self.bad_in_a_row > limit / 2:
            self._end(f"the run's last {self.bad_in_a_row} steps were skipped")

    def _end(self, what: str) -> None:
        latest = [each for each in self.details if each["cause"] != CAUSES[Cause.OVERFLOW]][-1]
        cause = next(cause for cause, words in CAUSES.items() if words == latest["cause"])
        raise UserError(
            f"{what}. In step {latest['step']}, {latest['cause']}, and it holds {samples_in_words(latest, NAMED)}. "
            f"result.json has the others, and the checkpoints are kept. {FIXES.get(cause, USUAL_FIX)} "
            "To go on regardless, run again with trainer.skip_limit=null."
        )
