"""What a module's steps add up is observed. It does not depend on how that is spelt, or on there being a source."""

import copy
import pickle
import py_compile
from collections import defaultdict
from types import SimpleNamespace

import collecting_module
import numpy as np
import pytest
import torch
from launching import train
from test_lightning import EXACT, assert_equals_stock, stock

from samestep.adapter.attributes import Attributes, Habits
from samestep.adapter.tracing import Trace, plain

JOB = ["task=lightning", "model._target_=collecting_module.Tallies", *EXACT]


@pytest.fixture(scope="module")
def in_one_process(tmp_path_factory):
    return stock(JOB, tmp_path_factory.mktemp("stock"))


@pytest.mark.filterwarnings("ignore")
def test_tallies_of_a_module_without_a_source_file_are_those_of_one_process(in_one_process, tmp_path):
    py_compile.compile(collecting_module.__file__, tmp_path / "compiled.pyc")
    job = [*JOB, "model._target_=compiled.Tallies"]
    run = train(tmp_path / "run", *job, layout=(3, 2), env={"WORK_IN": str(tmp_path)}).ok()
    assert len(in_one_process[1]) == 22 and "warning" not in run.output
    assert_equals_stock(run, *in_one_process)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_tallies_are_the_same_in_the_fixed_order_and_when_compiled(in_one_process, tmp_path):
    fixed = [*JOB, "trainer.deterministic=true", "data.micro_batch_size=4"]
    alone, spread = (train(tmp_path / str(ranks), *fixed, layout=(ranks, 1)).ok() for ranks in (1, 2))
    assert_equals_stock(spread, *in_one_process)
    assert all(alone.series(name) == spread.series(name) for name in in_one_process[1])
    compiled = train(tmp_path / "compiled", *JOB, "strategy.compile=eager", layout=(2, 1)).ok()
    assert_equals_stock(compiled, *in_one_process)


def test_what_only_involves_an_addition_is_no_sum():
    kept = SimpleNamespace(best=0.0, smooth=1.0, previous=2.0, mean=torch.ones(2), queue=np.ones(3))
    kept.highest = defaultdict(float)
    habits = Habits(kept)
    with habits.observing(training=True):
        kept.best = max(kept.best, 0.5)
        kept.smooth = (kept.smooth + 3.0) / 2
        kept.gain, kept.previous = kept.previous - 1.5, 1.5
        kept.mean.mul_(0.5)
        kept.mean.add_(1)
        kept.queue[:2] = 7
        kept.highest["a"] = max(kept.highest["a"], 0.25)
    assert not habits.sums and habits.recursive == {"best", "smooth"}
    assert [type(value) for value in vars(kept).values()] == [
        *[float] * 3,
        torch.Tensor,
        np.ndarray,
        defaultdict,
        float,
    ]
    assert (kept.smooth, kept.gain, kept.mean.tolist(), kept.queue.tolist()) == (2.0, 0.5, [1.5, 1.5], [7, 7, 1])
    assert kept.highest.default_factory is float


@pytest.mark.parametrize("value", [3, 0.1, np.float32(0.1), np.int64(3), np.full(2, 0.1, "f"), torch.full((2,), 0.1)])
def test_a_tracer_computes_what_its_value_does(value):
    other = torch.full((2,), 0.3) if torch.is_tensor(value) else np.full(2, 0.3, np.float32)
    uses = [
        *(lambda x: x + other, lambda x: other + x, lambda x: other * x, lambda x: x * other, lambda x: x - 0.5),
        *(lambda x: 0.5 - x, lambda x: x / 7, lambda x: x**2, lambda x: -x, lambda x: x < 2, lambda x: x == value),
        *(copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), str, lambda x: f"{x}"),
    ]
    for use in uses:
        found, expected = plain(use(Trace(value).tracer)), use(value)
        assert type(found) is type(expected) and repr(found) == repr(expected)


def test_what_a_step_hands_to_another_object_is_saved_all_the_same():
    module, part, attributes = SimpleNamespace(warmth=0.0), SimpleNamespace(), Attributes()
    attributes.add("part", part)
    with Habits(module).observing(training=True):
        part.weights = [module.warmth + 0.5]
    assert attributes.state_dict() == {"part": {"weights": [0.5]}}


def test_a_gradient_passes_through_a_tracer():
    weight, total = torch.ones(2, requires_grad=True), Trace(torch.zeros(())).tracer
    total += (3 * weight).sum()
    (total + Trace(0).tracer + weight[0]).backward()
    assert weight.grad.tolist() == [4, 3]
