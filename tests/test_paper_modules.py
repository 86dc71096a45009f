"""Modules that gather, move state or optimize by hand, judged against stock Lightning in one process."""

import pytest
import torch
from launching import distance, train
from paper_modules import job
from probes import probe
from test_lightning import assert_equals_stock, stock

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore")
EXACT = "trainer.precision=64-true"
QUICK = ["VicReg", "Moco", "Gan"]
OTHERS = ["Clip", "Whitening", "Byol", "GatheringMoco", "InlineQueues", "Dino", "OwnScheduler", "Wgan", "ManualVicReg"]
EVERY = [*QUICK, *(pytest.param(name, marks=slow) for name in OTHERS)]


def kill(step):
    return probe("Fault", action="SIGKILL", step=step, rank=-1)


@pytest.mark.parametrize("name", EVERY)
def test_it_equals_stock_lightning(name, tmp_path):
    """The three micro-batches are two on one rank and one on the other."""
    module, series = stock(job(name), tmp_path, max_epochs=2, default_root_dir=tmp_path)
    run = train(tmp_path / "run", *job(name), EXACT, "trainer.micro_batches=3", layout=(2, 1)).ok()
    assert_equals_stock(run, module, series)
    assert run.result["same_bits"] and run.result["step"] == 6, run.output


@slow
@pytest.mark.parametrize("name", ["Clip", "Moco", "InlineQueues", "OwnScheduler", "Gan", "Wgan"])
def test_it_has_one_digest_on_other_ranks_and_after_a_kill(name, tmp_path):
    """Four ranks do not divide an epoch's last batch. A callback sees `global_step` count each optimizer's steps."""
    third = {"Gan": 6, "Wgan": 4}.get(name, 3)
    settings = [*job(name, noisy=True), "trainer.micro_batches=4", "checkpoint.every_n_steps=1"]
    alone = train(tmp_path / "alone", *settings).ok()
    assert train(tmp_path / "moved", *settings, kill(third), layout=(4, 1)).code < 0
    moved = train(tmp_path / "moved", *settings, layout=(3, 1)).ok()
    assert "resumed at step 3" in moved.output and moved.result["same_bits"], moved.output
    assert (moved.result["digest"], moved.lines) == (alone.result["digest"], alone.lines)


@slow
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("VicReg", "strategy=fsdp"),
        ("GatheringMoco", "trainer.deterministic=false"),
        ("Wgan", "trainer.deterministic=false"),
    ],
)
def test_it_equals_stock_lightning_without_the_fixed_order(name, setting, tmp_path):
    module, series = stock(job(name), tmp_path, max_epochs=2)
    assert_equals_stock(train(tmp_path / "run", *job(name), EXACT, setting, layout=(2, 2)).ok(), module, series)


@slow
def test_one_micro_batch_leaves_an_idle_rank_with_the_same_queue(tmp_path):
    settings = [*job("Moco", noisy=True), "trainer.micro_batches=1", "checkpoint.every_n_steps=1"]
    alone = train(tmp_path / "alone", *settings).ok()
    assert train(tmp_path / "moved", *settings, kill(2), layout=(2, 1)).code < 0
    assert train(tmp_path / "moved", *settings).ok().result["digest"] == alone.result["digest"]


@slow
@pytest.mark.parametrize("name", ["VicReg", "Gan"])
def test_float16_follows_float64(name, tmp_path):
    exact, half = (
        train(tmp_path / precision, *job(name), f"trainer.precision={precision}", layout=(1, 3)).ok()
        for precision in ("64-true", "16-mixed")
    )
    assert half.series()[0][1] == pytest.approx(exact.series()[0][1], rel=0.02)
    assert len(half.result["skipped_steps"]) < 6 and distance(half.weights, exact.weights) < 0.1


@slow
def test_a_rank_with_one_micro_batch_pays_no_second_pass(tmp_path):
    """The first step starts again, once it has shown that the module gathers."""
    run = train(tmp_path, *job("Clip", samples=24), layout=(2, 1)).ok()
    assert len((run.path / "passes").read_text()) == 2 * (4 + 1)


@slow
def test_a_bad_batch_takes_back_the_update_that_came_before_it(tmp_path):
    settings = [*job("Spoilt"), "checkpoint.every_n_steps=1", "trainer.skip_limit=null"]
    one, two = (train(tmp_path / str(n), *settings, f"trainer.max_steps={n}", layout=(1, 2)).ok() for n in (1, 2))
    assert two.result["skipped_steps"] == [2] and distance(one.weights, two.weights) == 0
    states = [run.checkpoint()["optimizer_states"][0]["state"][0] for run in (one, two)]
    assert all(torch.equal(states[0][key], states[1][key]) for key in states[0])


@slow
def test_its_own_collectives_run_as_under_ddp_or_are_refused_by_name(tmp_path):
    module, series = stock(job("SimClr", samples=24), tmp_path, max_epochs=2)
    run = train(tmp_path / "even", *job("SimClr", samples=24), EXACT, layout=(2, 1)).ok()
    assert_equals_stock(run, module, series)
    assert run.result["same_bits"] is False and "the collective all_gather in GatherWithGradient.forward" in run.output
    uneven = train(tmp_path / "uneven", *job("SimClr"), layout=(2, 1))
    assert "unequal shares of 9. Set data.drop_last=true" in uneven.output and uneven.result["step"] == 0
    assert "needs one micro-batch on each rank" in train(tmp_path / "two", *job("SimClr"), layout=(2, 2)).output


@slow
def test_a_gradient_that_bypasses_manual_backward_is_refused(tmp_path):
    run = train(tmp_path, *job("BareBackward"), layout=(1, 2))
    assert "different values in critic." in run.last_line and "self.manual_backward" in run.last_line


@slow
def test_a_step_that_returns_none_is_left_out(tmp_path):
    module, _ = stock(job("Choosy"), tmp_path, max_epochs=2)
    run = train(tmp_path / "run", *job("Choosy"), EXACT, layout=(2, 2)).ok()
    assert distance(run.weights, module.state_dict()) < 1e-9 and run.output.count("returned None") == 1
