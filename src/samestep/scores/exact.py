"""Sums in fixed point, which no order of addition can change, and the totals of logged numbers.

Sums in fixed point. Integers add exactly, so no order of addition can change them.

On the host, a sum is one of Python's integers, which is long enough for any float. In a tensor it is eight digits of
32 bits, four on each side of the point, so that a GPU can add without making the host wait. Their 64 bits leave room
for two billion terms, and what lies below 2**-128 is cut off each term.
"""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import torch

PLACES = 2 * 1074  # binary places, which hold the product of any two floats
DIGIT_BITS = 32
DIGITS = 8
LIMIT = 2.0 ** (DIGIT_BITS * DIGITS // 2)
UNITS = [2.0 ** (DIGIT_BITS * place) / LIMIT for place in range(DIGITS)]


class Exact(NamedTuple):
    """A number on the host."""

    units: int = 0  # of 2**-PLACES
    beyond: float = 0.0  # an infinity or NaN, if the number is one

    @classmethod
    def of(cls, value: float | Fraction, factor: float = 1.0) -> "Exact":
        if isinstance(value, float) and not (math.isfinite(value) and math.isfinite(factor)):
            return cls(beyond=value * factor)
        numerator, denominator = value.as_integer_ratio()
        times, divisor = factor.as_integer_ratio()
        places = (denominator * divisor).bit_length() - 1  # Both are powers of two.
        return cls(units=(numerator * times) << (PLACES - places))

    def plus(self, other: "Exact") -> "Exact":
        return Exact(self.units + other.units, self.beyond + other.beyond)

    def over(self, divisor: "Exact") -> float:
        """The quotient, rounded once."""
        if divisor.beyond or not divisor.units:
            return math.nan
        if self.beyond:
            return self.beyond
        try:
            return self.units / divisor.units
        except OverflowError:
            return math.inf if (self.units > 0) == (divisor.units > 0) else -math.inf

    def __float__(self) -> float:
        return self.over(Exact(units=1 << PLACES))

    def stored(self) -> str | float:
        """For a checkpoint, which holds a fraction as text."""
        return self.beyond or str(Fraction(self.units, 1 << PLACES))

    @classmethod
    def read(cls, stored: str | float) -> "Exact":
        return cls.of(Fraction(stored) if isinstance(stored, str) else stored)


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


MOST_WAITING = 4096  # numbers on a GPU. More are read at once, which is the only wait that logging adds.


class Total(NamedTuple):
    value: Exact  # for a mean, times its weight
    weight: Exact
    reduction: str  # mean, sum, max or min

    @classmethod
    def of(cls, value: float, weight: float, reduction: str) -> "Total":
        if reduction != "mean":
            return cls(Exact.of(value), Exact.of(weight), reduction)
        if not weight:  # A mean over nothing is NaN, and counts for nothing.
            return cls(Exact(), Exact(), reduction)
        return cls(Exact.of(value, weight), Exact.of(weight), reduction)

    def plus(self, other: "Total | None") -> "Total":
        if other is None:
            return self
        value = self.value.plus(other.value)
        if self.reduction in ("max", "min") and not (math.isnan(self.value.beyond) or math.isnan(other.value.beyond)):
            choose = max if self.reduction == "max" else min
            value = choose(self.value, other.value, key=float)
        return Total(value, self.weight.plus(other.weight), self.reduction)

    def result(self) -> float:
        if self.reduction == "mean":
            return self.value.over(self.weight)
        return float(self.value)

    def stored(self) -> tuple[Any, ...]:
        return self.value.stored(), self.weight.stored(), self.reduction

    @classmethod
    def read(cls, stored: tuple[Any, ...]) -> "Total":
        value, weight, reduction = stored
        return cls(Exact.read(value), Exact.read(weight), reduction)


class Term(NamedTuple):
    name: str
    value: Any  # this and the weight: a float, or a tensor on a GPU
    weight: Any
    reduction: str
    step: int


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
        if torch.is_tensor(term.value) or torch.is_tensor(term.weight):
            self._waiting.append(term)
            if len(self._waiting) >= MOST_WAITING:
                self._fetch()
        else:
            self._include(term.name, term.step, Total.of(term.value, term.weight, term.reduction))

    def table(self) -> dict[str, tuple[int, Total]]:
        """Each name's step and total."""
        self._fetch()
        return self._totals

    def results(self) -> dict[str, float]:
        return {name: total.result() for name, (_, total) in self.table().items()}

    def _include(self, name: str, step: int, total: Total) -> None:
        latest, earlier = self._totals.get(name, (step, None))
        if step == latest:
            self._totals[name] = step, total.plus(earlier)
        elif step > latest:
            self._totals[name] = step, total

    def _fetch(self) -> None:
        waiting, self._waiting = self._waiting, []
        tensors = [number for term in waiting for number in (term.value, term.weight) if torch.is_tensor(number)]
        if not tensors:
            return
        fetched = iter(torch.stack(tensors).tolist())
        for term in waiting:
            value = next(fetched) if torch.is_tensor(term.value) else term.value
            weight = next(fetched) if torch.is_tensor(term.weight) else term.weight
            self.add(term._replace(value=value, weight=weight))


def as_number(value: Any) -> Any:
    """For a `Term`. A tensor on a GPU is copied, because its owner may change it before it is read."""
    if not torch.is_tensor(value):
        return float(value)
    if value.is_cpu:
        return float(value.item())
    return value.detach().to(torch.float64, copy=True).reshape(())
