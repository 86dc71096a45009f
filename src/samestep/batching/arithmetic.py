"""All that decides how a run rounds, beside its devices and libraries."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Arithmetic:
    """Checkpoints and config.yaml record each field under its name."""

    fixed_order: bool  # Gradients are added in the tree's order, which does not depend on the ranks.
    micro_batches: int  # K: those of one step, over all ranks. A step has a multiple if the token budget needs that.
    micro_batch_tokens: int | None  # the token budget
    threads: int  # of each rank
    deterministic_kernels: bool | Literal["warn"] | None  # as Lightning takes it
