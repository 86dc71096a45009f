"""The plan, the cut, the deal and the public sampler."""

from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from torch.utils.data import DataLoader, DistributedSampler

from samestep.batching.cut import FILLER, Layout, cost, cut
from samestep.batching.plan import ShuffledPlan
from samestep.batching.sampler import BucketedDistributedSampler
from samestep.batching.settings import LengthSettings
from samestep.batching.timeline import Timeline
from samestep.data.splits.hold_out import deal_share

lengths = st.lists(st.integers(1, 512), min_size=1, max_size=150).map(np.array)
small = st.integers(1, 5)


@given(lengths, st.integers(1, 40), st.integers(0, 3), st.integers(0, 6), st.booleans())
def test_an_epoch_holds_each_sample_once(lengths, size, seed, pool, drop_last):
    plan = ShuffledPlan(len(lengths), size, seed=seed, lengths=lengths, pool=pool, drop_last=drop_last)
    batches = list(plan.batches(1))
    seen = [index for batch in batches for index in batch]
    assert len(batches) == len(plan)
    assert len(set(seen)) == len(seen) == len(lengths) - drop_last * (len(lengths) % size)
    assert all(len(batch) == size for batch in batches[:-1])
    assert [batch.tolist() for batch in plan.batches(1, start=2)] == [batch.tolist() for batch in batches[2:]]


@given(st.lists(st.integers(1, 99), min_size=1, max_size=10).map(np.array), small, st.integers(1, 2))
def test_no_other_cut_of_the_sorted_batch_is_cheaper(lengths, count, smallest):
    parts = cut(np.arange(len(lengths)), lengths, count, smallest)
    assert sorted(np.concatenate(parts)) == list(range(len(lengths)))
    assert len(parts) == max(1, min(count, len(lengths) // smallest))
    least = min(smallest, len(lengths))
    assert min(map(len, parts)) >= least
    ordered = sorted(lengths, reverse=True)
    cuts = [list(pairwise([0, *ends, len(lengths)])) for ends in combinations(range(1, len(lengths)), len(parts) - 1)]
    best = min(max((b - a) * ordered[a] for a, b in c) for c in cuts if all(b - a >= least for a, b in c))
    assert max(cost(part, lengths) for part in parts) == best


@given(lengths, small, small, st.integers(1, 2), st.booleans())
def test_layouts_with_the_same_k_run_the_same_micro_batches(lengths, ranks, each, smallest, equal):
    def real(layout):
        hands = layout.share(np.arange(len(lengths)), None if equal else lengths)
        assert [len(hand) for hand in hands] == [layout.accumulation] * layout.ranks
        return sorted((part.number, part.samples.tolist()) for hand in hands for part in hand if part.number != FILLER)

    assert real(Layout(ranks, each, smallest)) == real(Layout(1, ranks * each, smallest))


def skewed(count):
    return np.random.default_rng(0).lognormal(4.7, 0.9, count).clip(8, 512).astype(int)


@pytest.mark.parametrize(("ranks", "each", "samples"), [(2, 1, 16), (4, 1, 32), (16, 1, 8), (4, 2, 16)])
def test_bucketing_leaves_little_padding_and_little_waiting(ranks, each, samples):
    lengths = skewed(6000)
    steps = ShuffledPlan(6000, ranks * each * samples, lengths=lengths, pool=50).batches(0)
    hands = [Layout(ranks, each).share(batch, lengths) for batch in steps]
    slowest = sum(max(sum(cost(part.samples, lengths) for part in hand) for hand in step) for step in hands)
    assert lengths.sum() / (ranks * slowest) > 0.94


def test_step_order_shows_no_sawtooth():
    lengths = skewed(20_000)
    means = np.array([lengths[batch].mean() for batch in ShuffledPlan(20_000, 16, lengths=lengths, pool=50).batches(0)])
    assert abs(spearmanr(means[:-1], means[1:]).statistic) < 0.1
    assert abs(spearmanr(means, np.arange(len(means)) % 50).statistic) < 0.1


@pytest.mark.parametrize("size", [23, 25, 2])
def test_the_sampler_gives_a_plain_loop_the_mean_of_each_global_batch(size):
    values, lengths = torch.arange(size, dtype=torch.float64) ** 2, skewed(size)
    orders = []
    for epoch in (0, 1, 0):
        means = 0
        for rank in range(3):
            sampler = BucketedDistributedSampler(values, lengths, 12, accumulation=2, num_replicas=3, rank=rank)
            assert isinstance(sampler, DistributedSampler)
            sampler.set_epoch(epoch)
            loader = DataLoader(values, batch_sampler=sampler)
            scaled = [batch.sum() * scale for batch, scale in zip(loader, sampler.scales(), strict=True)]
            assert len(scaled) == len(loader)
            means += torch.stack(scaled).view(-1, 2).sum(1) / 3
        assert means.tolist() == pytest.approx([values[batch].mean().item() for batch in sampler.plan.batches(epoch)])
        orders.append(list(sampler))
    assert orders[0] == orders[2]
    assert orders[0] != orders[1] or size == 2


def test_the_hold_out_is_stratified_and_seeded():
    classes = np.repeat([0, 1, 2], [200, 20, 1])
    held = deal_share(classes, 0.1, 0)
    assert np.bincount(classes[held]).tolist() == [20, 2]
    assert held.dtype == bool and len(held) == 221
    assert held.tolist() == deal_share(classes, 0.1, 0).tolist() != deal_share(classes, 0.1, 1).tolist()


@pytest.mark.parametrize(
    ("changes", "steps"),
    [
        ({}, [10, 20, 30]),
        ({"max_steps": 45}, [10, 20, 30, 40, 45]),
        ({"max_steps": 4}, [4]),
        ({"check_val_every_n_epoch": 2}, [20, 30]),
        ({"val_check_interval": 0.5, "max_epochs": 2}, [5, 10, 15, 20]),
        ({"val_check_interval": 7, "check_val_every_n_epoch": None}, [7, 14, 21, 28, 30]),
        ({"val_check_interval": 12}, [12, 24, 30]),
        ({"limit_train_batches": 2}, [2, 4, 6]),
    ],
)
def test_when_a_run_validates(changes, steps):
    keys = {"max_epochs": 3, "max_steps": -1, "check_val_every_n_epoch": 1, "val_check_interval": 1.0}
    timeline = Timeline.of(LengthSettings(keys | {"limit_train_batches": 1.0} | changes), 10)
    assert [step for step in range(1, timeline.total + 1) if timeline.validates_after(step)] == steps
