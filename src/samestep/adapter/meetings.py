"""The points within a module's step that need all of its micro-batches: `self.all_gather`, and `manual_backward`.

A rank with one micro-batch waits there for the other ranks. A rank with several cannot, because it holds the graph of
one at a time. It rehearses each up to the first such point, then each up to the next, and in the end runs each whole.
"""

from collections.abc import Callable
from typing import Any, Protocol

from samestep.adapter.holder import Halt
from samestep.batching.loader import MicroBatch, Step
from samestep.errors import UserError

UNEQUAL = (
    "the micro-batches of one step do not make the same calls of self.all_gather and self.manual_backward, as the "
    "ranks of DDP must too. Decide on those by batch_idx or global_step, and not by the batch."
)


class Meeting(Protocol):
    def join(self, position: int, own: Any) -> None:
        """For each of this rank's micro-batches in turn."""

    def close(self) -> None:
        """On every rank at once, after the last."""


class Meetings:
    """Of the step under way."""

    step: Step
    has_halted = is_rehearsing = False

    def begin(self, step: Step) -> None:
        self.step = step
        self.closed: list[Meeting] = []
        self.open: Meeting | None = None
        self.is_rehearsing = False
        self.enter(0)

    @property
    def micro(self) -> MicroBatch:
        return self.step.micro_batches[self.position]

    def enter(self, position: int) -> None:
        """Before each run of the module's step."""
        self.position = position
        self.reached = 0
        self.has_halted = False

    def leave(self) -> None:
        """After it."""
        if not self.has_halted and (self.open or self.reached < len(self.closed)):
            raise UserError(UNEQUAL)

    def meet(self, kind: type, make: Callable[[], Meeting], own: Any) -> Any:
        """Returns the meeting, once it is closed. `make` gives a new one of this kind."""
        number = self.reached
        self.reached += 1
        if number < len(self.closed):
            return _checked(self.closed[number], kind)
        if self.step.last_position and not self.is_rehearsing:
            raise UserError(UNEQUAL)
        if self.position == 0:
            self.open = make()
        meeting = _checked(self.open, kind)
        meeting.join(self.position, own)
        if self.position == self.step.last_position:
            meeting.close()
            self.closed.append(meeting)
            self.open = None
        if self.is_rehearsing:
            self.halt()
        return meeting

    def halt(self) -> None:
        self.has_halted = True
        raise Halt

    def rehearse(self, run: Callable[[int], Any]) -> None:
        """Until every meeting is closed. `run` takes a position, and ends at a `Halt`."""
        self.is_rehearsing = self.step.last_position > 0
        while self.is_rehearsing:
            for position in range(self.step.last_position + 1):
                run(position)
                if not self.has_halted:
                    self.is_rehearsing = False
                    break


def _checked(meeting: Meeting | None, kind: type) -> Any:
    if not isinstance(meeting, kind):
        raise UserError(UNEQUAL)
    return meeting
