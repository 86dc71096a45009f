"""The losses of a module's step, which are those that its `training_step` returns, or gives to `manual_backward`."""

import contextlib
import logging
from typing import Any

import torch

from samestep.adapter.gathering import Gathering
from samestep.adapter.holder import Halt
from samestep.adapter.meetings import UNEQUAL, Meetings
from samestep.adapter.seats import Seat, WorldSize
from samestep.batching.cut import Layout, even_size
from samestep.batching.loader import MicroBatch, Step, TrainingData, training_data
from samestep.collectives import rank, ranks
from samestep.engine.step import Pass, StartAgain, loss_scale
from samestep.errors import UserError

log = logging.getLogger(__name__)


class ModuleLoss:
    """A sum over the micro-batches, until the step is seen to call `self.all_gather`. That step then starts again."""

    def __init__(self, stepper: Any, device: torch.device) -> None:
        self.stepper = stepper
        self.task = stepper.task
        self.meetings = Meetings()
        self.gathering = Gathering(self.meetings, device)
        self.gathers = False  # whether a step of this run has
        self.starts_again = False
        self.calls_collectives = False  # whether the step is known to call torch.distributed's own
        self.layout: Layout | None = None  # of the step under way

    @property
    def data(self) -> TrainingData:
        return training_data(self.task.trainer)

    @property
    def joins_micro_batches(self) -> bool:
        return self.gathers

    def prepare(self, step: Step) -> None:
        self.layout = self.data.layout
        self.meetings.begin(step)
        if self.joins_micro_batches:
            self.meetings.rehearse(self._rehearse)

    def forward(self, step: Step, position: int, micro: MicroBatch) -> Pass:
        meetings = self.meetings
        meetings.enter(position)
        try:
            outcome = self.stepper.measure(micro, step.size)
            if self.starts_again:
                self.starts_again = False
                self.cut_evenly()
                raise StartAgain
            target = outcome.loss if meetings.has_halted else self.completed(outcome.loss)
        finally:
            self.gathering.links = []
        meetings.leave()
        return Pass(outcome, target)

    def seat(self) -> Seat | None:
        """Of the micro-batch under way. A trial before training has none."""
        if self.layout is None:
            return None
        number, leaves = self.meetings.micro.number, self.meetings.step.leaves
        if self.gathers and self.layout.has_several:
            return Seat(max(number, 0), leaves, is_first=number == 0)
        if self.calls_collectives:
            return Seat(rank(), ranks(), is_first=rank() == 0)
        if not self.layout.fixed:
            return Seat(None, WorldSize.of(leaves), is_first=rank() == 0)
        return Seat(None, WorldSize.of(leaves), is_first=rank() == 0 and number == 0)

    def all_gather(self, data: Any) -> Any:
        """Within `training_step`."""
        if not (self.layout and self.layout.has_several):
            return data
        if not self.gathers:
            if self.meetings.position:
                raise UserError(UNEQUAL)
            self.gathers = self.starts_again = True
            self.meetings.halt()
        return self.gathering.all_gather(data)

    def note_collective(self) -> None:
        """`training_step` is about to call one of torch.distributed's, and so must know the true ranks."""
        if not self.calls_collectives and self.task.view.seat is not None:
            self.calls_collectives = self.starts_again = True
            self.meetings.halt()

    def completed(self, loss: torch.Tensor) -> torch.Tensor:
        if not self.gathering.links:
            return loss
        factor = loss_scale(self.task) / self.meetings.step.divisor
        return self.gathering.completed(loss, factor, fixed_order=bool(self.data.layout.fixed))

    def cut_evenly(self) -> None:
        """What is gathered is stacked, so the micro-batches of a step must be of one size."""
        data = self.data
        if data.layout.even or not (self.gathers and data.layout.has_several):
            return
        data.cut_evenly()
        whole, count = data.settings.global_batch_size, data.layout.micro_batches
        size = even_size(whole, data.layout.even)
        if size < min(data.layout.smallest, whole):
            raise UserError(
                f"self.all_gather needs micro-batches of one size, and BatchNorm needs two samples in each, which a "
                f"global batch of {whole} does not allow. Set data.global_batch_size to a multiple of {count}."
            )
        if whole % count and whole > count:
            log.info(f"note     self.all_gather needs equal micro-batches, so a step has {whole // size} of {size}")

    def _rehearse(self, position: int) -> None:
        step = self.meetings.step
        with self.stepper.rehearsal(step.micro_batches[position]) as micro, contextlib.suppress(Halt):
            self.forward(step, position, micro)
