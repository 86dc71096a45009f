"""The one order in which a step's micro-batches are added up, whichever ranks hold them.

The micro-batches are the leaves of a binary tree, in the order of `as_leaves`. A node is a range of leaves, and its sum
is that of its first half plus that of its second. Each rank holds a range of leaves, and adds up the largest whole
nodes within it. The nodes above those are added after an exchange. Every addition thus has the same two operands on any
number of ranks.

A halving tree gives each rank one node wherever the rank count is a power of two that divides the number of leaves, and
the exchange of `butterfly.py` then moves no more data than an all-reduce.
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch

Node = tuple[int, int]  # the first leaf, and the one after the last
Value = TypeVar("Value", float, torch.Tensor)


class Share(NamedTuple):
    """A rank's leaves. It pushes each on a stack, and then adds the top two entries as often as `merges` says."""

    first: int
    merges: list[int]
    nodes: list[Node]  # what the stack holds in the end
    buffers: int  # the most that it holds at once. A leaf that is added right away needs no place of its own


class Tree(NamedTuple):
    shares: list[Share]  # by rank


def bounds(leaves: int, ranks: int) -> list[int]:
    """Rank r holds the leaves from the r-th of these up to the next."""
    return [-(-rank * leaves // ranks) for rank in range(ranks + 1)]


@cache
def tree_of(leaves: int, ranks: int) -> Tree:
    inner, shares = _inner_nodes(0, leaves), []
    for first, end in pairwise(bounds(leaves, ranks)):
        shares.append(Share(first, *_fold([(leaf, leaf + 1) for leaf in range(first, end)], inner)))
    return Tree(shares)


def most_sums(leaves: int, ranks: int) -> int:
    """The partial sums that the busiest rank holds at once."""
    return max(share.buffers for share in tree_of(leaves, ranks).shares)


def merges_of(nodes: list[Node], leaves: int) -> list[int]:
    """For neighbouring nodes of the tree over `leaves`, as in `Share`."""
    return _fold(nodes, _inner_nodes(0, leaves))[0]


def push(stack: list[Value], value: Value, merges: int) -> None:
    """One step of a `Share`. Tensors are added in place."""
    stack.append(value)
    for _ in range(merges):
        right = stack.pop()
        stack[-1] += right


@cache
def _inner_nodes(first: int, end: int) -> set[Node]:
    if end - first < 2:
        return set()
    middle = (first + end + 1) // 2
    return {(first, end)} | _inner_nodes(first, middle) | _inner_nodes(middle, end)


def _fold(nodes: list[Node], inner: set[Node]) -> tuple[list[int], list[Node], int]:
    stack: list[Node] = []
    merges, buffers = [], 0
    for first, end in nodes:
        count = 0
        while stack and (stack[-1][0], end) in inner:
            first, count = stack.pop()[0], count + 1
        stack.append((first, end))
        merges.append(count)
        buffers = max(buffers, len(stack))
    return merges, stack, buffers
