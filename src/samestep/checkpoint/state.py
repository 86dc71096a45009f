"""What a run knows of its own course."""

from dataclasses import dataclass, field


@dataclass
class RunState:
    """The callbacks keep it up to date. Checkpoints store it as the state of `Checkpoints`, under these names."""

    validated: int = 0  # the step of the latest validation
    scores: dict[str, float] = field(default_factory=dict)  # its numbers
    best: float | None = None  # the monitored score
    best_step: int | None = None
    best_scores: dict[str, float] = field(default_factory=dict)  # all numbers of that step's validation
    loss_breaks_ties: bool = True  # False: the first of equal scores stays the best
    stopped: bool = False  # A callback has asked to end the run early.
    stopped_by: list[str] = field(default_factory=list)  # the names of those that can have
    withdrawn: list[str] = field(default_factory=list)  # the reasons against the claim of equal bits
    step_follows_ranks: bool = False  # One of them is that the step calls a collective, or changes state of its own.
    may_refuse: bool = True  # False: the run began when trainer.deterministic=true only warned of a reason
