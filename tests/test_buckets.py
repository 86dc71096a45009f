"""The fixed order does with gradients what autograd and DDP do, and holds and sends no more than it must."""

import json
import math

import pytest
import torch
from awkward_module import ROWS, SPARSE_ROWS
from launching import distance, train

from samestep.parallel.rows import mark_used, summed_by_row

JOB = ["task=lightning", "trainer.max_epochs=1", "strategy.bucket_cap_mb=0.0002", "trainer.threads=1"]
AWKWARD = [*JOB, "model._target_=awkward_module.Awkward", "trainer.gradient_clip_val=null"]
WITHOUT_THE_ORDER = ["trainer.deterministic=false", "model.options.plain=true"]
slow = pytest.mark.slow


def kept(run, name, rank=0):
    return [json.loads(line) for line in (run.path / f"{name}{rank}").read_text().splitlines()]


def kinds(run):
    return [{name: is_sparse for name, (is_sparse, _) in step.items()} for step in kept(run, "gradients")]


@pytest.mark.parametrize("habit", ["clearing", pytest.param("zeroing", marks=slow)])
def test_hooks_find_the_same_bits_on_any_ranks_and_the_step_is_that_of_ddp(habit, tmp_path):
    """The last step has three samples, which leaves a rank without any. One row of the table's gradient is -0.0."""
    job = [*AWKWARD, f"model.options.habit={habit}"]
    fixed = [*job, "trainer.deterministic=true", "data.micro_batch_size=3"]
    alone = train(tmp_path / "alone", *fixed).ok()
    for ranks in (2, 5) if habit == "clearing" else (3,):
        spread = train(tmp_path / str(ranks), *fixed, layout=(ranks, 1)).ok()
        assert kept(spread, "gradients", ranks - 1) == kept(alone, "gradients")
    usual = train(tmp_path / "usual", *job, *WITHOUT_THE_ORDER, layout=(2, 4)).ok()
    assert kinds(alone) == [step | {"picked": True} for step in kinds(usual)]
    assert kinds(alone)[0]["bag.weight"] and "late.bias" in kinds(alone)[1].keys() - kinds(alone)[0].keys()
    assert distance(alone.weights, usual.weights) < 1e-6


def test_only_used_rows_are_sent_and_an_unused_parameter_holds_nothing_up(tmp_path):
    traffic = "+callbacks.traffic._target_=awkward_module.Traffic"
    first, _, third, _ = kept(train(tmp_path, *AWKWARD, traffic, layout=(2, 2)).ok(), "traffic")
    assert max(first["lengths"] + third["lengths"]) < 500 < min(ROWS, SPARSE_ROWS)
    assert first["early"] == [0, 0]
    assert third["early"][0] == 0 and third["early"][1] > 0


@pytest.mark.parametrize(("leaves", "most"), [(1, 10), (3, 11)])
def test_one_rank_copies_no_gradient_and_holds_no_second_one(leaves, most, tmp_path):
    job = [*JOB, "model._target_=awkward_module.Deep", "+callbacks.storage._target_=awkward_module.Storage"]
    last = kept(train(tmp_path, *job, "trainer.max_steps=2", layout=(1, leaves)).ok(), "storage")[-1]
    assert last == {"most": most, "own": [True] * 10}


@slow
@pytest.mark.parametrize(("habit", "layout"), [("reentrant", (1, 8)), ("late", (2, 2))])
def test_rarer_habits_give_what_they_do_without_the_order(habit, layout, tmp_path):
    job = [*AWKWARD, f"model.options.habit={habit}"]
    fixed = train(tmp_path / "fixed", *job, layout=layout).ok()
    usual = train(tmp_path / "usual", *job, *WITHOUT_THE_ORDER, layout=layout).ok()
    assert distance(fixed.weights, usual.weights) < 1e-6


def test_a_row_counts_as_used_unless_all_its_bits_are_zero():
    gradient = torch.tensor([[0.0, 0.0], [0.0, -0.0], [math.nan, 0.0], [0.0, 1e-45]])
    assert mark_used(gradient).bool().tolist() == [False, True, True, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sparse_gradient_is_summed_as_if_it_were_made_dense(dtype):
    rng = torch.Generator().manual_seed(0)
    rows, values = torch.randint(20, (1, 500), generator=rng) * 7, torch.randn(500, 3, generator=rng).to(dtype)
    values[rows[0] == 7] = -0.0
    values[rows[0] == 14, 0] = -0.0
    gradient = torch.sparse_coo_tensor(rows, values, (200, 3), check_invariants=True)
    found, expected = summed_by_row(gradient), gradient.to_dense().to_sparse(1)
    assert torch.equal(found.indices(), expected.indices())
    assert torch.equal(found.values().view(torch.uint8), expected.values().view(torch.uint8))
