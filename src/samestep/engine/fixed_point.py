"""Sums that no order of addition can change, for evaluation, whose batches are too many to keep.

A number becomes eight integer digits of 32 bits, four on each side of the point. Integers add exactly, and 64 bits
leave room for two billion terms. What lies below 2**-128 is cut off each term.
"""

import torch

BITS, DIGITS = 32, 8
LIMIT = 2.0 ** (BITS * DIGITS // 2)
UNITS = [2.0 ** (BITS * place) / LIMIT for place in range(DIGITS)]


def to_digits(values: torch.Tensor) -> torch.Tensor:
    """Of shape (*values.shape, DIGITS). A value that is out of range or not finite gives zeros."""
    values = values.detach().double()
    values = values.where(values.abs() < LIMIT, 0)
    return (values[..., None] / values.new_tensor(UNITS)).trunc_().fmod_(2.0**BITS).long()


def from_digits(digits: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    """The sum in float64. `plain` is the same sum as floats add it, and stands where it is out of range."""
    total = torch.zeros_like(plain, dtype=torch.float64)
    for place in reversed(range(DIGITS)):  # The large digits cancel first.
        total += digits[..., place].double() * UNITS[place]
    return total.where(plain.double().abs() < LIMIT, plain)
