"""Scores and logged values are summed exactly in every mode, and stay what torchmetrics computes on its own."""

import copy
import math
from fractions import Fraction

import pytest
import torch
import torchmetrics as tm
from hypothesis import given
from hypothesis import strategies as st
from launching import forked, train
from torch import nn

from samestep.config.compose import compose
from samestep.run.assembling import assemble
from samestep.run.tasks import build_task
from samestep.scores.exact import Term, Total, Totals
from samestep.scores.metric_states import HeldMetrics

pytestmark = pytest.mark.filterwarnings("ignore:Metric `Spearman")
FINITE = st.floats(-1e130, 1e130)


class Average(tm.Metric):
    """Its update reads the state that it declares as a sum."""

    def __init__(self):
        super().__init__()
        self.add_state("average", torch.zeros(()), "sum")

    def update(self, said, true):
        self.average = 0.9 * self.average + 0.1 * (said - true).abs().mean()

    def compute(self):
        return self.average


class Latest(tm.Metric):
    """It drops old items of its list, and its count becomes a float."""

    def __init__(self):
        super().__init__()
        self.add_state("errors", [], "cat")
        self.add_state("total", torch.tensor(0), "sum")

    def update(self, said, true):
        self.errors = [*self.errors, said - true][-3:]
        self.total = self.total + said.sum()

    def compute(self):
        return torch.cat(self.errors).sum() + self.total


class Largest(tm.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("largest", torch.zeros(()), lambda states: states.amax(0))

    def update(self, said, true):
        self.largest = torch.maximum(self.largest, (said - true).abs().max())

    def compute(self):
        return self.largest


class Keeping(tm.MeanSquaredError):
    """A reset spares its sum, as it does FID's of the real images."""

    def reset(self):
        kept = self.sum_squared_error
        super().reset()
        self.sum_squared_error = kept


METRICS = {
    **{kind.__name__: kind for kind in (Average, Latest, Largest, tm.MeanSquaredError, tm.R2Score)},
    **{kind.__name__: kind for kind in (tm.PearsonCorrCoef, tm.ConcordanceCorrCoef, tm.SpearmanCorrCoef)},
    **{kind.__name__: kind for kind in (tm.ExplainedVariance, tm.NormalizedRootMeanSquaredError)},
    "wrapped": lambda: tm.MinMaxMetric(tm.MeanAbsoluteError()),
    "composed": lambda: tm.MeanSquaredError() + tm.PearsonCorrCoef(),
    "window": lambda: tm.wrappers.Running(tm.MeanSquaredError(), 3),
    "grouped": lambda: tm.MetricCollection([tm.PearsonCorrCoef(), tm.ConcordanceCorrCoef(), tm.R2Score()]),
}


def batches(count):
    rng = torch.Generator().manual_seed(0)
    return [(pair[0] + pair[1], pair[1]) for pair in torch.rand(count, 2, 5, generator=rng)]


def feed(metric, numbers, call=False):
    held, data = HeldMetrics(nn.ModuleList([metric])), batches(len(numbers))
    for number in numbers:
        with held.micro_batch((0, 0, number)):
            (metric if call else metric.update)(*data[number])
    return held


@pytest.mark.parametrize("call", [False, True])
@pytest.mark.parametrize("name", METRICS)
def test_a_metric_computes_what_it_does_on_its_own(name, call):
    ours, theirs = METRICS[name](), METRICS[name]()
    held = feed(ours, range(9), call)
    for batch in batches(9):
        (theirs if call else theirs.update)(*batch)
    torch.testing.assert_close(ours.compute(), theirs.compute(), rtol=1e-5, atol=1e-6)
    assert bool(held.inexact) == (name in ("Average", "window", "NormalizedRootMeanSquaredError"))


@pytest.mark.parametrize("name", ["MeanSquaredError", "PearsonCorrCoef", "SpearmanCorrCoef", "grouped"])
def test_a_metric_ignores_the_order_of_its_updates(name):
    forward, backward = METRICS[name](), METRICS[name]()
    feed(forward, range(40))
    feed(backward, range(40)[::-1])
    torch.testing.assert_close(forward.compute(), backward.compute(), rtol=0, atol=0)


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_correlation_takes_one_sample_at_a_time(outputs):
    metric, (said, true) = tm.PearsonCorrCoef(outputs), torch.rand(2, 9, outputs).squeeze(-1)
    HeldMetrics(metric)
    for pair in zip(said.split(1), true.split(1), strict=True):
        metric.update(*pair)
    torch.testing.assert_close(metric.compute(), tm.functional.pearson_corrcoef(said, true))


def test_a_sum_that_changes_outside_of_update_stands():
    kept, plain = Keeping(), Keeping()
    feed(kept, range(4))
    for batch in batches(4):
        plain.update(*batch)
    for metric in (kept, plain):
        metric.reset()
        metric.update(*batches(1)[0])
    assert kept.compute().item() == pytest.approx(plain.compute().item())


@pytest.mark.parametrize("adopted", [False, True])
@pytest.mark.parametrize("kind", [tm.MeanSquaredError, tm.PearsonCorrCoef, tm.SpearmanCorrCoef])
def test_a_copy_of_a_held_metric_works(kind, adopted):
    """MetricTracker makes one for each epoch."""
    original, plain = kind(), kind()
    HeldMetrics(original)
    copied = copy.deepcopy(original)
    for number, batch in enumerate(batches(6)):
        if adopted and number == 3:
            HeldMetrics(copied)
        copied.update(*batch)
        plain.update(*batch)
    assert copied.compute().item() == pytest.approx(plain.compute().item(), rel=1e-5)


@pytest.mark.parametrize("call", [False, True])
def test_many_updates_keep_few_tensors(call):
    """torchmetrics copies each of them whenever a metric is called."""
    metric = tm.PearsonCorrCoef()
    feed(metric, range(300), call)
    assert max(len(state) for state in metric.metric_state.values()) < 10


def test_a_huge_sum_of_floats_is_named_and_takes_no_more_memory():
    metric = tm.MeanSquaredError(num_outputs=2**16 + 1)
    assert "sums 65,537 floats" in HeldMetrics(metric).inexact.pop()
    assert len(metric.metric_state) == 2


@pytest.mark.parametrize("deterministic", [False, "auto", "warn", True])
def test_the_deterministic_mode_sums_any_number_of_floats_exactly(deterministic):
    config = compose(["task._target_=odd_tasks.Restless", f"trainer.deterministic={deterministic}"])
    task = build_task(config)
    task.large = tm.MeanSquaredError(num_outputs=2**16 + 1)
    assemble(task, torch.device("cpu"))
    assert bool(task.logged_values.held.inexact) == (deterministic in (False, "auto"))


@given(st.lists(st.tuples(FINITE, st.floats(1e-9, 1e9)), min_size=1, max_size=20))
def test_a_logged_mean_is_rounded_once_whatever_the_ranks(terms):
    ranks = [Totals(), Totals()]
    for number, (value, weight) in enumerate(terms):
        waiting = torch.tensor(value, dtype=torch.float64) if number % 3 else value
        ranks[number % 2].add(Term("x", waiting, weight, "mean", step=0))
    merged = Totals.merged(rank.table() for rank in ranks)
    weighted = sum(Fraction(value) * Fraction(weight) for value, weight in terms)
    _, total = merged.table()["x"]
    assert total.result() == float(weighted / sum(Fraction(weight) for _, weight in terms))
    assert Total.read(total.stored()) == total


@pytest.mark.parametrize("reduction", ["mean", "sum", "max", "min"])
def test_a_logged_nan_shows_wherever_it_comes(reduction):
    good, bad = Total.of(1.0, 2.0, reduction), Total.of(math.nan, 2.0, reduction)
    assert math.isnan(good.plus(bad).result()) and math.isnan(bad.plus(good).result())


def test_sums_beyond_floats_are_infinite():
    small, huge, endless = (Total.of(value, 1.0, "sum") for value in (1.0, 1e308, -math.inf))
    assert small.plus(huge).plus(huge).result() == math.inf
    assert Total.read(small.plus(endless).stored()).result() == -math.inf


@pytest.mark.parametrize(
    ("job", "name"),
    [
        (["task._target_=odd_tasks.Restless", "checkpoint.monitor=val/loss", "data.global_batch_size=12"], "spread"),
        (["task=lightning", "model._target_=demanding_module.Demanding"], "PearsonCorrCoef"),
    ],
    ids=["task", "module"],
)
def test_the_same_weights_score_the_same_on_any_number_of_ranks(job, name, tmp_path):
    """Without trainer.deterministic."""
    run = train(tmp_path / "run", *job, "trainer.max_steps=2").ok()
    settings = [f"ckpt_path={run.path}", "data.eval_batch_size=3", "trainer.threads=1"]
    found = []
    for ranks in (1, 2, 3):
        scored = forked("eval", *settings, path=tmp_path / str(ranks), ranks=ranks).ok()
        found.append({key: value for key, value in scored.result.items() if key.startswith("val/")})
        found[-1].pop("val/error", None)  # The module adds it up by hand, in an attribute.
    assert f"val/{name}" in found[0]
    assert found[0] == found[1] == found[2]
