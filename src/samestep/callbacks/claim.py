"""A run's claim that any number of ranks would end with its bits: `same_bits` in result.json."""

import logging

from samestep.batching.arithmetic import Arithmetic
from samestep.checkpoint.state import RunState
from samestep.collectives import gather
from samestep.engine.reasons import refuse

log = logging.getLogger(__name__)


class Claim:
    """It holds until there is a reason against it. The reasons are in the run's state, and so outlive a resume."""

    def __init__(self, arithmetic: Arithmetic, state: RunState) -> None:
        self.state = state
        self.is_made = bool(arithmetic.deterministic_kernels)
        self.refuses = arithmetic.deterministic_kernels is True and state.may_refuse
        self.said: set[str] = set()

    @property
    def holds(self) -> bool:
        """As far as this rank knows. All agree after `share`."""
        return self.is_made and not self.state.withdrawn

    def withdraw(self, reason: str, refusable: bool = True) -> None:
        """On any rank. Under `trainer.deterministic=true`, a `refusable` reason ends the run."""
        if not self.is_made:
            return
        if self.refuses and refusable:
            refuse(reason)
        if reason not in self.state.withdrawn:
            self.state.withdrawn.append(reason)
        if reason not in self.said:
            self.said.add(reason)
            log.warning(f"warning: same_bits is false, because {reason}")

    def share(self) -> None:
        """On every rank at once, where they wait for each other anyway."""
        if not self.is_made:
            return
        for reasons, follows_ranks in gather((list(self.state.withdrawn), self.state.step_follows_ranks)):
            self.state.step_follows_ranks |= follows_ranks
            for reason in reasons:
                self.withdraw(reason, refusable=False)
