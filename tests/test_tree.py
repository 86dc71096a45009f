"""The order of addition, without processes: the tree's plan, and the real exchange on simulated ranks."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.batching.tree import tree_of
from samestep.parallel import exchange, tree_sum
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
    assert folded(nodes, tree.merges) == [by_halves(range(leaves), lambda *pair: pair)]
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


class Network:
    """Collectives among ranks that take turns in one thread. Data moves once the last of them has called."""

    def __init__(self, ranks):
        self.ranks, self.rank, self.calls, self.moved = ranks, 0, [[] for _ in range(ranks)], 0

    def all_to_all_single(self, inbox, values, coming, going, async_op):
        return self.note(inbox.split(coming), values.split(going))

    def broadcast(self, part, owner, async_op):
        return self.note(part, owner)

    def note(self, *call):
        self.calls[self.rank].append(call)
        while all(len(calls) > self.moved for calls in self.calls):
            everyone = [calls[self.moved] for calls in self.calls]
            self.moved += 1
            for rank, (target, source) in enumerate(everyone):
                if isinstance(source, int):
                    target.copy_(everyone[source][0])
                    continue
                for sender, part in enumerate(target):
                    part.copy_(everyone[sender][1][rank])
        return self

    def wait(self):
        pass


@settings(max_examples=40)
@given(st.integers(1, 80), st.integers(1, 64), st.integers(0, 2**32))
def test_the_exchange_gives_the_bits_of_one_process(leaves, ranks, seed):
    """The values span twelve orders of magnitude, so that another order would show. Some are missing, some -0.0."""
    rng = torch.Generator().manual_seed(seed)
    values = torch.randn(leaves, 3, 7, generator=rng) * 10.0 ** torch.randint(-6, 6, (leaves, 3, 7), generator=rng)
    values[:, 0, 0] = -0.0
    missing = (torch.rand(leaves, generator=rng) < 0.2).tolist()
    network, sums = Network(ranks), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exchange, "dist", network)
        for module in (exchange, tree_sum):
            patch.setattr(module, "ranks", lambda: ranks)
            patch.setattr(module, "rank", lambda: network.rank)
        for network.rank in range(ranks):
            each = tree_sum.TreeSum([values[0]], 2**20)
            each.begin(leaves)
            for position in range(len(each.share.merges)):
                leaf = each.share.first + position
                each.add(position, 0, None if missing[leaf] else values[leaf])
            each.send(1)
            sums.append(each)
        found = []
        for network.rank, each in enumerate(sums):
            found += each.finish()
    present = [None if gone else value for gone, value in zip(missing, values, strict=True)]
    expected = by_halves(present, lambda a, b: b if a is None else a if b is None else a + b)
    expected = -torch.zeros(3, 7) if expected is None else expected
    assert all(torch.equal(total.view(torch.int32), expected.view(torch.int32)) for total in found)


@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1, max_size=50))
def test_a_fixed_point_sum_is_the_exact_one(numbers):
    values = torch.tensor(numbers, dtype=torch.float64)
    found = from_digits(to_digits(values).sum(0), values.sum())
    assert found.item() == pytest.approx(float(sum(map(Fraction, numbers))), rel=1e-15, abs=50 * 2.0**-128)


@pytest.mark.parametrize("odd", [math.inf, -math.inf, math.nan, 1e300])
def test_a_sum_beyond_fixed_point_stays_as_it_is(odd):
    values = torch.tensor([1.0, odd], dtype=torch.float64)
    assert from_digits(to_digits(values).sum(0), values.sum()).item() == pytest.approx(odd, nan_ok=True)
