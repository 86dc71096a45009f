"""Keeping a CPU rank's memory at that of one micro-batch, in a step that runs the model many times."""

from typing import Any

from lightning import Callback

from samestep.batching.loader import Step
from samestep.distributed.cores import return_freed_memory

FEW = 4  # micro-batches on a rank


class Heap(Callback):
    """What a pass keeps lies among its activations, so the next finds gaps that are too small, and takes new pages.

    Sixteen passes took nearly twice the activations' memory that way. To give the pages back costs the time to fault
    them in again, so a step with few passes keeps them.
    """

    def on_train_batch_start(self, trainer: Any, task: Any, step: Step, *_: Any) -> None:
        self.stepper, self.has_many = task.stepper, len(step.micro_batches) > FEW
        task.stepper.between_passes = self._tidy

    def _tidy(self) -> None:
        if self.has_many and self.stepper.objective.joins_micro_batches:
            return_freed_memory()
