"""Counting the steps that the loss scaler of `16-mixed` skips, and ending a run that no longer takes any."""

import logging
import math
from typing import Any

import torch
from lightning import Callback, Trainer

from samestep.engine.step import loss_scale
from samestep.engine.task import Task
from samestep.errors import UserError

log = logging.getLogger(__name__)
LONGEST_STREAK = 25  # Each skip halves the scale, which starts at 2**16. If this many do not help, none will.


class SkippedSteps(Callback):
    """The counts stay on the device, and are read only now and then, so that the host need not wait for each step."""

    def __init__(self) -> None:
        self.count, self.streak, self.longest = torch.tensor(0), torch.tensor(0), torch.tensor(0)

    def state_dict(self) -> dict[str, Any]:
        return {"count": int(self.count), "streak": int(self.streak)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.count, self.streak = torch.tensor(state_dict["count"]), torch.tensor(state_dict["streak"])

    def on_train_batch_start(self, trainer: Trainer, task: Task, *_: Any) -> None:
        self.scale = loss_scale(task)

    def on_train_batch_end(self, trainer: Trainer, task: Task, outputs: Any, *_: Any) -> None:
        if not outputs:
            return
        skipped = loss_scale(task) < self.scale
        self.count, self.streak = self.count + skipped, (self.streak + 1) * skipped
        self.longest = torch.maximum(self.streak, self.longest)
        step = trainer.global_step
        is_finite = outputs["empty"] or math.isfinite(outputs["train/loss"])
        if step == 1 and outputs["excess"] >= 2 and skipped:
            # The loss is summed over more than its samples. Halving step by step would skip as many more.
            scaler = trainer.precision_plugin.scaler  # type: ignore[attr-defined]
            scaler.update(scaler.get_scale() / 2 ** int(math.log2(outputs["excess"])))
        if is_finite and step % LONGEST_STREAK and step < task.total_steps:
            return
        # The first steps may overflow while the scale settles, even all of a very short run's. A loss may not.
        longest = int(self.longest)
        if longest >= LONGEST_STREAK or (longest == task.total_steps and not is_finite):
            raise UserError(
                f"by step {step}, the loss or the gradient was non-finite in {longest} steps in a row, so the loss "
                "scaler skipped them all. Set trainer.precision=bf16-mixed, or find the cause with debug=anomaly."
            )
        if not is_finite:
            log.warning(f"warning: the loss of step {step} is {outputs['train/loss']}, so the loss scaler skips it.")
