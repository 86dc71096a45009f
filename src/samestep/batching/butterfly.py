"""Which ranks swap slices, and in what order, to add up their branches of the tree in `tree.py`.

The rank count is factored, and each factor is a stage. In a stage of 2, two ranks that hold the same slice of two
neighbouring runs of leaves take half of that slice each, and add up the branches that are now whole. The ranks of one
machine come first, so what leaves it is added up already. In the end each rank has one slice of the total, and the
stages are run backwards to hand it to all.
"""

from functools import cache
from typing import NamedTuple

from samestep.batching.tree import merges_of, tree_of


class Stage(NamedTuple):
    """One rank's group in it. The slice that its members hold is cut into a part for each."""

    members: range  # ranks, in the order of their leaves
    branches: list[int]  # how many each member holds
    merges: list[int]  # for all of those in order, as in `Share`


def groups(rank: int, ranks: int, per_node: int) -> list[range]:
    """The members of each of its stages, which are the same for any number of leaves."""
    found = []
    stride = 1
    for factor in _factors(per_node) + _factors(ranks // per_node):
        first = rank - rank // stride % factor * stride
        found.append(range(first, first + factor * stride, stride))
        stride *= factor
    return found


@cache
def stages(leaves: int, rank: int, ranks: int, per_node: int) -> list[Stage]:
    found = []
    for members in groups(rank, ranks, per_node):
        # A run of ranks that has added up all it can holds what one rank would, if there were so many fewer.
        shares = tree_of(leaves, ranks // members.step).shares
        held = [shares[member // members.step].nodes for member in members]
        merges = merges_of([branch for branches in held for branch in branches], leaves)
        found.append(Stage(members=members, branches=[len(branches) for branches in held], merges=merges))
    return found


def traffic(leaves: int, ranks: int, per_node: int) -> float:
    """What the busiest node sends to the others, as a multiple of what a ring all-reduce has it send.

    If there is only one node, it is what the busiest rank sends.
    """
    unit = per_node if per_node < ranks else 1
    most = 0.0
    for rank in range(0, ranks, unit):  # Between nodes, all ranks of one send alike.
        sent = 0.0
        for stage in stages(leaves, rank, ranks, per_node):
            stride, size = stage.members.step, len(stage.members)
            if stride >= unit:
                parts = stage.branches[stage.members.index(rank)] + 1  # The last is the total, on its way back.
                sent += unit * parts * (size - 1) / (size * stride)
        most = max(most, sent)
    return most / (2 * (ranks - 1) / ranks)


def _factors(count: int) -> list[int]:
    """Its primes, with the twos last: the top of the tree is cut in halves."""
    found = []
    factor = 2
    while count > 1:
        if count % factor:
            factor += 1
        else:
            found.append(factor)
            count //= factor
    return found[::-1]
