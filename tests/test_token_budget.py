"""`data.micro_batch_tokens` and `data.micro_batch_size=auto`."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from launching import assert_same_run, forked, train
from probes import probe, recorded

from samestep.batching.cut import FILLER, Layout, cost
from samestep.batching.loader import Step
from samestep.callbacks.progress import Progress
from samestep.processes import INTERRUPTED
from samestep.run.training.largest_batch import _largest

lengths = st.lists(st.integers(1, 512), min_size=1, max_size=60).map(np.array)
small, budgets = st.integers(1, 5), st.integers(1, 2000)
BUDGET = "data.micro_batch_tokens=64"


def micro_batches(layout, lengths):
    hands = layout.share(np.arange(len(lengths)), lengths)
    assert layout.fixed or len({len(hand) for hand in hands}) == 1  # FSDP's ranks must make equally many passes.
    return sorted((part.number, part.samples.tolist()) for hand in hands for part in hand if part.number != FILLER)


@given(lengths, small, small, budgets)
def test_the_cut_keeps_the_budget_and_depends_only_on_k(lengths, ranks, each, tokens):
    parts = micro_batches(Layout(ranks, each, tokens=tokens), lengths)
    assert parts == micro_batches(Layout(1, ranks * each, tokens=tokens), lengths)
    assert sorted(index for _, part in parts for index in part) == list(range(len(lengths)))
    assert all(len(part) == 1 or cost(np.array(part), lengths) <= tokens for _, part in parts)
    plain = micro_batches(Layout(ranks, each), lengths)
    if all(cost(np.array(part), lengths) <= tokens for _, part in plain):
        assert parts == plain


@given(lengths, small, budgets, st.integers(1, 2))
def test_in_the_fixed_order_the_cut_ignores_the_ranks(lengths, ranks, tokens, smallest):
    parts = micro_batches(Layout(ranks, 1, smallest, 1, tokens), lengths)
    assert parts == micro_batches(Layout(1, 1, smallest, 1, tokens), lengths)
    assert all(len(part) >= min(smallest, len(lengths)) for _, part in parts)


@given(lengths, small, small, budgets)
def test_the_leaves_are_the_cut_in_one_order_for_any_ranks(lengths, ranks, k, tokens):
    def leaves(ranks):
        hands = Layout(ranks, 1, 1, k, tokens).share(np.arange(len(lengths)), lengths)
        return [(part.number, part.samples.tolist()) for hand in hands for part in hand if part.number != FILLER]

    assert leaves(ranks) == leaves(1)
    assert sorted(leaves(1)) == micro_batches(Layout(1, k, tokens=tokens), lengths)


def test_neighbouring_leaves_share_out_the_long_samples():
    lengths = np.array([512, 444, 355, 295, 275, 272, 270, 264])
    hands = Layout(2, 1, 1, 2, 512).share(np.arange(8), lengths)
    assert [sum(cost(part.samples, lengths) for part in hand) for hand in hands] == [1343, 1344]


def test_a_budget_bounds_every_batch_and_gives_one_run_on_any_layout(lm, tmp_path):
    job = [*lm, "trainer.precision=64-true", "trainer.max_steps=4"]
    alone = train(tmp_path / "alone", *job, BUDGET, probe("Shapes"), layout=(1, 2)).ok()
    shapes = [json.loads(line) for line in (alone.path / "shapes0").read_text().splitlines()]
    assert all(rows == 1 or rows * length <= 64 for _, rows, length in shapes)
    assert {training for training, rows, _ in shapes if rows > 1} == {True, False}
    assert "6 samples exceed data.micro_batch_tokens=64" in alone.output

    stop = probe("Fault", action="SIGTERM", step=1)
    assert train(tmp_path / "spread", *job, BUDGET, "strategy=fsdp", stop, layout=(2, 1)).code == INTERRUPTED
    spread = train(tmp_path / "spread", *job, layout=(2, 1)).ok()  # It keeps the budget, which it is not told again.
    assert_same_run(spread, alone, 1e-9)

    (rank,) = json.loads((alone.path / "monitor.json").read_text())["ranks"]
    assert rank["real_tokens"] < rank["padded_tokens"] == sum(rows * n for training, rows, n in shapes if training)
    forked("report", alone.path).ok()
    page = (alone.path / "report.html").read_text()
    assert all(text in page for text in ("real tokens", f">{rank['padded_tokens']:,}<", "peak memory"))


@pytest.mark.slow
def test_leaves_that_are_evened_out_give_the_same_bits_on_any_ranks(lm, tmp_path):
    job = [*lm, BUDGET, "trainer.micro_batches=2", "trainer.max_steps=3", probe("Record")]
    alone, *others = (train(tmp_path / str(ranks), *job, layout=(ranks, 1)).ok() for ranks in (1, 2, 3))
    assert all((run.result["digest"], run.lines) == (alone.result["digest"], alone.lines) for run in others)
    as_run = [json.loads(line) for line in (alone.path / "record0").read_text().splitlines()]
    assert as_run != recorded(alone)  # which are sorted by their numbers


def test_new_runs_have_a_budget_and_the_same_bits_on_any_ranks(lm, tmp_path):
    job = [*lm, "trainer.deterministic=true", "trainer.max_steps=3", probe("Record")]
    alone, spread = train(tmp_path / "alone", *job, layout=(1, 2)).ok(), train(tmp_path / "3", *job, layout=(3, 1)).ok()
    assert alone.checkpoint()["samestep"]["config"]["data"]["micro_batch_tokens"] == 512
    assert (alone.result["digest"], alone.lines) == (spread.result["digest"], spread.lines)
    assert max(line["number"] for line in recorded(alone)) > 0
    assert "accumulate_grad_batches has no effect" in alone.output and "no effect" not in spread.output


def test_a_run_from_before_the_budget_keeps_its_cut(lm, tmp_path):
    job = [*lm, probe("Record")]
    whole = train(tmp_path / "whole", *job, "data.micro_batch_tokens=null").ok()
    train(tmp_path / "old", *job, "data.micro_batch_tokens=null", probe("Fault", action="SIGTERM", step=0))
    path = tmp_path / "old/checkpoints/last.ckpt"
    saved = torch.load(path)
    del saved["samestep"]["config"]["data"]["micro_batch_tokens"]
    torch.save(saved, path)
    assert_same_run(train(tmp_path / "old", *job).ok(), whole)
    assert {line["number"] for line in recorded(whole)} == {0}


def test_refusals(image, tmp_path):
    assert "needs samples that have `lengths`" in train(tmp_path, *image, BUDGET).last_line
    assert "cannot be tried with" in train(tmp_path, *image, "data.micro_batch_size=auto", "strategy=fsdp").last_line


@given(st.sets(st.integers(1, 300), min_size=1).map(sorted), st.integers(0, 310))
def test_the_search_finds_the_largest_size_and_never_leaps(sizes, limit):
    tried = []
    assert _largest(sizes, lambda size: tried.append(size) or size <= limit) == max(
        (size for size in sizes if size <= limit), default=0
    )
    assert max(tried) <= next((size for size in sizes if size >= max(2 * limit, 1)), sizes[-1])


def test_auto_takes_what_fits_on_every_rank_changes_nothing_and_is_kept(image, tmp_path):
    """The model has BatchNorm and dropout. Rank 1 has room for five samples, so its share of six is cut in two."""
    job = [*image, "task._target_=odd_tasks.Cramped", "trainer.max_steps=3"]
    auto, room = "data.micro_batch_size=auto", {"ROOM_1": "5"}
    stopped = train(tmp_path / "auto", *job, auto, probe("Fault", action="SIGTERM", step=0), layout=(2, 1), env=room)
    assert "auto chose 3, the largest that fits" in stopped.output, stopped.output
    resumed = train(tmp_path / "auto", *job, auto, layout=(2, 1)).ok()
    assert "auto chose" not in resumed.output
    assert_same_run(resumed, train(tmp_path / "given", *job, "data.micro_batch_size=3", layout=(2, 1)).ok())
    assert "not even the smallest" in train(tmp_path / "none", *job, auto, env={"ROOM_0": "1"}).last_line


def test_auto_on_a_cpu_stops_before_the_system_would_kill(lm, tmp_path):
    """A token takes 1 MB, the six longest rows have over 100 each, and 375 MB may be used."""
    job = [*lm, "task._target_=odd_tasks.Hungry", "data.micro_batch_size=auto", "trainer.max_steps=1"]
    run = train(tmp_path, *job, "trainer.limit_val_batches=0").ok()
    assert run.checkpoint()["samestep"]["config"]["data"]["micro_batch_size"] == 3, run.output


def test_a_resume_on_three_ranks_keeps_the_bits_although_gradients_move_into_the_buckets(lm, tmp_path):
    job = [*lm, BUDGET, "trainer.max_steps=3", "trainer.limit_val_batches=0", "checkpoint.every_n_steps=2"]
    job += ["trainer.deterministic=false"]
    whole = train(tmp_path / "whole", *job, probe("InBuckets"), layout=(3, 1)).ok()
    assert (whole.path / "in_buckets0").read_text().split() == ["true"]
    resumed = train(tmp_path / "resumed", *job, f"ckpt_path={whole.path}/checkpoints/previous.ckpt", layout=(3, 1))
    assert resumed.ok().result["digest"] == whole.result["digest"]


@pytest.mark.parametrize(("tokens", "shown"), [(0, "4 samples/s"), (3000, "1,000 tokens/s")])
def test_the_progress_bar_shows_the_speed_of_all_ranks(tokens, shown):
    clock = SimpleNamespace(seconds=lambda phase: 3.0 * trainer.global_step)
    progress, step = Progress(False, "val/loss", clock), Step([], 12, tokens=5, all_tokens=tokens)
    for done in range(1, 30):
        trainer = SimpleNamespace(current_epoch=0, max_epochs=1, global_step=done)
        progress.on_train_batch_end(trainer, None, {"empty": False, "train/loss": 1.0}, step)
        assert progress.bar.tasks[0].fields["note"] == f"loss 1.0000  {shown}"
