"""Sums in fixed point. Integers add exactly, so no order of addition can change them.

On the host, a sum is one of Python's integers, which is long enough for any float. In a tensor it is eight digits of
32 bits, four on each side of the point, so that a GPU can add without making the host wait. Their 64 bits leave room
for two billion terms, and what lies below 2**-128 is cut off each term.
"""

import math
from fractions import Fraction
from functools import cache
from typing import NamedTuple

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
