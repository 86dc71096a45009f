"""The order of addition, without processes: the plans of the tree and of the exchange, and exact sums."""

import math
from collections import Counter
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.batching.butterfly import groups, stages, traffic
from samestep.batching.tree import merges_of, tree_of
from samestep.scores.exact import from_digits, to_digits


def by_halves(values, add):
    """The order that the manual defines."""
    if len(values) == 1:
        return values[0]
    middle = math.ceil(len(values) / 2)
    return add(by_halves(values[:middle], add), by_halves(values[middle:], add))


def folded(values, merges):
    """With pairs in place of sums, so that the result spells out its order."""
    stack = []
    for value, count in zip(values, merges, strict=True):
        for _ in range(count):
            value = stack.pop(), value
        stack.append(value)
    return stack


def check_order(leaves, ranks):
    tree = tree_of(leaves, ranks)
    nodes = [
        node for each in tree.shares for node in folded(range(each.first, each.first + len(each.merges)), each.merges)
    ]
    merges = merges_of([node for share in tree.shares for node in share.nodes], leaves)
    assert folded(nodes, merges) == [by_halves(range(leaves), lambda *pair: pair)]
    assert max(len(share.merges) for share in tree.shares) == math.ceil(leaves / ranks)
    assert max(share.buffers for share in tree.shares) <= max(1, 2 * math.ceil(math.log2(leaves / ranks)))
    return tree


@given(st.integers(1, 2000), st.integers(1, 64))
def test_any_rank_count_adds_in_the_same_order(leaves, ranks):
    check_order(leaves, ranks)


def test_every_small_layout_does_and_a_power_of_two_sends_one_node():
    for leaves in range(1, 65):
        for ranks in range(1, 65):
            tree = check_order(leaves, ranks)
            if leaves % ranks == 0 and ranks.bit_count() == 1:
                assert {len(share.nodes) for share in tree.shares} == {1}
                assert tree.shares[0].buffers == max(1, (leaves // ranks).bit_length() - 1)


def run_stages(leaves, ranks, per_node):
    """What each rank ends with, its slice as (start, length), and what each has sent to each in gradients."""
    held = [folded(range(s.first, s.first + len(s.merges)), s.merges) for s in tree_of(leaves, ranks).shares]
    slices = [(Fraction(0), Fraction(1))] * ranks
    sent = Counter()
    for step in zip(*(stages(leaves, rank, ranks, per_node) for rank in range(ranks)), strict=True):
        narrower = []
        for rank, stage in enumerate(step):
            assert all(step[member] == stage and slices[member] == slices[rank] for member in stage.members)
            assert stage.branches == [len(held[member]) for member in stage.members]
            start, length = slices[rank][0], slices[rank][1] / len(stage.members)
            narrower.append((start + stage.members.index(rank) * length, length))
            sent.update({(rank, other): (len(held[rank]) + 1) * length for other in stage.members if other != rank})
        held = [folded([each for member in stage.members for each in held[member]], stage.merges) for stage in step]
        slices = narrower
    return held, slices, sent


@settings(max_examples=40, deadline=None)
@given(st.integers(1, 150), st.integers(1, 7), st.integers(1, 8))
def test_the_stages_leave_each_rank_a_slice_of_the_root_and_send_what_is_reckoned(leaves, nodes, per_node):
    ranks = nodes * per_node
    held, slices, sent = run_stages(leaves, ranks, per_node)
    assert held == [[by_halves(range(leaves), lambda *pair: pair)]] * ranks
    assert sorted(slices) == [(Fraction(rank, ranks), Fraction(1, ranks)) for rank in range(ranks)]
    if ranks > 1:
        unit, leaving = per_node if nodes > 1 else 1, Counter()
        for (rank, other), amount in sent.items():
            leaving[rank // unit] += amount * (rank // unit != other // unit)
        assert traffic(leaves, ranks, per_node) == pytest.approx(max(leaving.values()) / (2 - 2 / ranks))


@pytest.mark.parametrize(("nodes", "per_node"), [(2, 1), (2, 3), (2, 4), (4, 6), (4, 8), (16, 8)])
def test_nodes_that_are_a_power_of_two_send_no_more_than_a_ring(nodes, per_node):
    ranks = nodes * per_node
    assert all(traffic(ranks * each, ranks, per_node) <= 1 for each in range(1, 8))
    if nodes <= 4:
        assert all(traffic(leaves, ranks, per_node) <= 1 for leaves in range(1, 100))


def test_few_pairs_connect():
    assert len({member for members in groups(77, 128, 8) for member in members} - {77}) == 7


@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1, max_size=50))
def test_a_fixed_point_sum_is_the_exact_one(numbers):
    values = torch.tensor(numbers, dtype=torch.float64)
    found = from_digits(to_digits(values).sum(0), values.sum())
    assert found.item() == pytest.approx(float(sum(map(Fraction, numbers))), rel=1e-15, abs=50 * 2.0**-128)


@pytest.mark.parametrize("odd", [math.inf, -math.inf, math.nan, 1e300])
def test_a_sum_beyond_fixed_point_stays_as_it_is(odd):
    values = torch.tensor([1.0, odd], dtype=torch.float64)
    assert from_digits(to_digits(values).sum(0), values.sum()).item() == pytest.approx(odd, nan_ok=True)
