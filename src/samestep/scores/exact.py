"""Exact sums, which no order of addition can change.

On the host, a sum is a fraction. In a tensor it is in fixed point, so that a GPU can add without making the host wait:
eight integer digits of 32 bits, four on each side of the point. Their 64 bits leave room for two billion terms, and
what lies below 2**-128 is cut off each term.
"""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import torch

DIGIT_BITS = 32
DIGITS = 8
LIMIT = 2.0 ** (DIGIT_BITS * DIGITS // 2)
UNITS = [2.0 ** (DIGIT_BITS * place) / LIMIT for place in range(DIGITS)]
EXTREMES: dict[str, Any] = {"max": max, "min": min}
LARGEST = 1e140  # A number beyond it stays a float, so that no fraction is too large to become one again.
MOST_WAITING = 4096  # numbers on a GPU. More are read at once, which is the only wait that logging adds.


def to_digits(values: torch.Tensor) -> torch.Tensor:
    """Of shape (*values.shape, DIGITS). A value that is not finite gives zeros."""
    digits = values.detach().unsqueeze(-1).div(_units(values.device)).trunc_()
    return digits.fmod_(2.0**DIGIT_BITS).nan_to_num_(0).long()


def from_digits(digits: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    """The sum in float64. `plain` is the same sum as floats add it, and stands where it is out of range."""
    total = torch.zeros_like(plain, dtype=torch.float64)
    for place in reversed(range(DIGITS)):  # The large digits cancel first.
        total += digits[..., place].double() * UNITS[place]
    return total.where(plain.double().abs() < LIMIT, plain)


@cache
def _units(device: torch.device) -> torch.Tensor:
    return torch.tensor(UNITS, dtype=torch.float64).to(device, non_blocking=True)


class Total(NamedTuple):
    value: Any  # for a mean, times its weight
    weight: Any
    reduction: str  # mean, sum, max or min

    @classmethod
    def of(cls, value: Any, weight: Any, reduction: str) -> "Total":
        value, weight = _exact(value), _exact(weight)
        if reduction == "mean":  # A mean over nothing is NaN, and counts for nothing.
            value = value * weight if weight else weight
        return cls(value, weight, reduction)

    def plus(self, other: "Total") -> "Total":
        value = self.value + other.value
        if self.reduction in EXTREMES and not (math.isnan(self.value) or math.isnan(other.value)):
            value = EXTREMES[self.reduction](self.value, other.value)
        return Total(value, self.weight + other.weight, self.reduction)

    def result(self) -> float:
        if self.reduction != "mean":
            return float(self.value)
        return float(self.value / self.weight) if self.weight else math.nan

    def stored(self) -> tuple[Any, ...]:
        """A checkpoint holds a fraction as text."""
        return tuple(str(part) if isinstance(part, Fraction) else part for part in self)

    @classmethod
    def read(cls, stored: tuple[Any, ...]) -> "Total":
        value, weight, reduction = stored
        return cls(_exact(value), _exact(weight), reduction)


def _exact(number: float | str) -> Fraction | float:
    return Fraction(number) if isinstance(number, str) or abs(number) < LARGEST else number


class Term(NamedTuple):
    name: str
    value: Any  # this and the weight: a float, or a tensor on a GPU
    weight: Any
    reduction: str
    step: int
    dropped: Any = False  # whether its step was skipped: a bool, or a tensor on a GPU


class Totals:
    """Each name's total over the latest step in which it was logged. For an epoch, all terms are of step 0.

    Numbers on a GPU stay there until the totals are read, so that the host need not wait for them.
    """

    def __init__(self) -> None:
        self._totals: dict[str, tuple[int, Total]] = {}
        self._waiting: list[Term] = []

    @classmethod
    def merged(cls, tables: Iterable[Mapping[str, tuple[int, Total]]]) -> "Totals":
        """Of several ranks, live or in a checkpoint."""
        merged = cls()
        for table in tables:
            for name, (step, total) in table.items():
                merged._include(name, step, total)
        return merged

    def add(self, term: Term) -> None:
        if any(map(torch.is_tensor, term)):
            self._waiting.append(term)
            if len(self._waiting) >= MOST_WAITING:
                self._fetch()
        elif not term.dropped:
            self._include(term.name, term.step, Total.of(term.value, term.weight, term.reduction))

    def table(self) -> dict[str, tuple[int, Total]]:
        """Each name's step and total."""
        self._fetch()
        return self._totals

    def _include(self, name: str, step: int, total: Total) -> None:
        latest, earlier = self._totals.get(name, (-1, total))
        if step > latest:
            self._totals[name] = step, total
        elif step == latest:
            self._totals[name] = step, total.plus(earlier)

    def _fetch(self) -> None:
        waiting, self._waiting = self._waiting, []
        tensors = [number for term in waiting for number in term if torch.is_tensor(number)]
        if not tensors:
            return
        fetched = iter(torch.stack(tensors).tolist())
        for term in waiting:
            self.add(Term._make(next(fetched) if torch.is_tensor(part) else part for part in term))


def as_number(value: Any) -> Any:
    """For a `Term`. A tensor on a GPU is copied, because its owner may change it before it is read."""
    if not torch.is_tensor(value):
        return float(value)
    if value.is_cpu:
        return float(value.item())
    return value.detach().to(torch.float64, copy=True).reshape(())
