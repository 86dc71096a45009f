"""A run's length and its validations, counted in steps. The step count alone locates a run in its data."""

import math
from dataclasses import dataclass, replace

from samestep.batching.settings import LengthSettings


@dataclass(frozen=True)
class Timeline:
    steps_per_epoch: int
    total: int  # the steps after which the run ends
    planned: int  # The schedule keeps this length, even if the run stops early.
    validate_every_steps: int
    validate_every_epochs: int | None  # None: count validate_every_steps across epochs
    least: int = 0  # steps before which no callback ends the run

    @classmethod
    def of(cls, trainer: LengthSettings, batches: int, done: int = 0) -> "Timeline":
        """Read Lightning's keys, for an epoch of `batches` global batches.

        `done` steps have been taken. A run that is already past a shortened length ends there.
        """
        per_epoch = min(batches, max(1, count(trainer.limit_train_batches, batches)))
        total = trainer.max_steps if trainer.max_steps > 0 else (trainer.max_epochs or 0) * per_epoch
        interval = max(1, count(trainer.val_check_interval, per_epoch))
        every_epochs = trainer.check_val_every_n_epoch if interval <= per_epoch else None
        least = max(trainer.min_steps or 0, (trainer.min_epochs or 0) * per_epoch)
        total = max(total, done)
        return cls(
            steps_per_epoch=per_epoch,
            total=total,
            planned=total,
            validate_every_steps=interval,
            validate_every_epochs=every_epochs,
            least=least,
        )

    @property
    def epochs(self) -> int:
        return math.ceil(self.total / self.steps_per_epoch)

    def epoch_of(self, step: int) -> int:
        """The epoch, from 0, in which the `step`-th step is taken."""
        return max(step - 1, 0) // self.steps_per_epoch

    def ends_epoch(self, step: int) -> bool:
        return step >= self.total or step % self.steps_per_epoch == 0

    def ended_early(self, step: int) -> "Timeline":
        """That of a run whose end a callback has asked for by `step`."""
        return replace(self, total=min(max(step, self.least), self.total))

    def validates_after(self, step: int) -> bool:
        if step >= self.total:
            return True
        if self.validate_every_epochs is None:
            return step % self.validate_every_steps == 0
        epoch = self.epoch_of(step)
        within = step - epoch * self.steps_per_epoch
        return (epoch + 1) % self.validate_every_epochs == 0 and within % self.validate_every_steps == 0


def count(limit: float, whole: int) -> int:
    """Lightning's rule for its limits: an int counts batches, and a float is a share."""
    return limit if isinstance(limit, int) else int(limit * whole)
