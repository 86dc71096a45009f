"""Deciding whether a step's update is skipped, and holding the optimizer back if it is.

Every rank decides from the same sums and the same gradient. The decision is made on the device. A fused optimizer
takes it there, so on a GPU the host need not wait for the backward pass.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

Skip = bool | torch.Tensor  # whether a step is skipped: a tensor, if only the device knows so far
RECENT = 100  # accepted norms, whose median a spike is measured by
FEWEST = 10  # Before there are this many, nothing is a spike.


@functools.lru_cache(maxsize=1)
def is_skipped(skip: Skip) -> bool:
    """The host waits for the device once, however often it asks about one step."""
    return bool(skip)


class Cause(IntEnum):
    NONE = 0
    LOSS = 1
    STATISTICS = 2
    GRADIENT = 3
    SPIKE = 4
    OVERFLOW = 5  # The loss scaler has left the update out. The batch is not bad, so all else goes on.


ON_HOST = {cause: torch.tensor(cause, device="cpu") for cause in Cause}


class Measured(NamedTuple):
    """One of this rank's micro-batches."""

    samples: torch.Tensor  # indices in the split
    probe: torch.Tensor  # It is finite if the loss and the change in BatchNorm's statistics are.


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """On one step."""

    number: int
    loss: float
    cause: torch.Tensor  # a `Cause`, on the device
    cause_on_host: torch.Tensor  # It has arrived once the host has waited for any later work, such as the next tally.
    measured: list[Measured]


class Guard:
    def __init__(self, spike_factor: float | None) -> None:
        self.spike_factor = spike_factor
        self.norms = torch.full((RECENT,), math.nan, dtype=torch.float32)  # the latest accepted ones, oldest first

    def find_cause(self, moved: torch.Tensor, norm: torch.Tensor, checked: torch.Tensor | None) -> torch.Tensor:
        """For a step with a finite loss. `moved` is the change in BatchNorm's statistics.

        `norm` is the gradient's before clipping. `checked` is the norm that must be finite, if any.
        """
        if moved.is_cpu and not (self.spike_factor or len(moved)):  # The host can tell without a tensor operation.
            return ON_HOST[Cause.NONE if checked is None or checked.item() < math.inf else Cause.GRADIENT]
        cause = torch.zeros((), dtype=torch.int64, device=moved.device)
        norm = norm.to(moved.device, non_blocking=True)  # That of no gradient at all is on the host.
        if self.spike_factor:
            cause = cause.masked_fill(self._is_spike(norm, self.spike_factor), Cause.SPIKE)
        if checked is not None:
            cause = cause.where((checked < math.inf).to(cause.device, non_blocking=True), Cause.GRADIENT)
        if len(moved):
            cause = cause.where(moved.sum().isfinite(), Cause.STATISTICS)
        if self.spike_factor:
            self._keep(norm, is_accepted=(cause == Cause.NONE) & norm.isfinite() & (norm > 0))
        return cause

    def _is_spike(self, norm: torch.Tensor, factor: float) -> torch.Tensor:
        """Above the median means above more than half of them, which takes no sorting."""
        self.norms = self.norms.to(norm.device, non_blocking=True)
        known = self.norms.isfinite().sum()
        exceeded = (norm > factor * self.norms).sum()
        return norm.isfinite() & (known >= FEWEST) & (2 * exceeded > known)

    def _keep(self, norm: torch.Tensor, is_accepted: torch.Tensor) -> None:
        with_it = torch.cat([self.norms[1:], norm.to(self.norms.dtype).view(1)])
        self.norms = with_it.where(is_accepted, self.norms)


def skips_on_device(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether its kernel can leave an update out. On a CPU, reading the decision costs nothing."""
    groups = optimizer.param_groups
    if device.type == "cpu" or type(optimizer) not in (Adam, AdamW, SGD) or not all(each["fused"] for each in groups):
        return False
    # A first step that is left out would leave SGD's new momentum uninitialised.
    weights = (weight for group in groups if group.get("momentum") for weight in group["params"])
    return all(weight in optimizer.state for weight in weights if weight.grad is not None)


@contextlib.contextmanager
def held_back(optimizer: Any, skip: Skip) -> Iterator[None]:
    """Meanwhile `optimizer.step` changes nothing if `skip`. Lightning counts the step, and the loss scaler sees it."""
    own = vars(optimizer)
    step, is_patched = optimizer.step, "step" in own  # torch's schedulers patch it too.

    @functools.wraps(step)
    def guarded_step(*arguments: Any, **options: Any) -> Any:
        overflowed = own.get("found_inf", 0) > 0  # The loss scaler sets it for a fused optimizer.
        if torch.is_tensor(skip):
            optimizer.found_inf = (skip | overflowed).float()
        elif skip or overflowed:
            closure: Callable[[], Any] | None = options.get("closure")
            return closure() if closure else None
        return step(*arguments, **options)

    optimizer.step = guarded_step
    try:
        yield
    finally:
        own.pop("found_inf", None)
        del optimizer.step
        if is_patched:
            optimizer.step = step
