"""A task's loss over the whole global batch, judged against a plain loop in one process."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import two_towers
from launching import distance, train
from probes import probe
from two_towers import Towers, job

from samestep.batching.plan import ShuffledPlan
from samestep.seeds import reseed

slow = pytest.mark.slow
SEED = ["seed=3", probe("First")]


def plain_loop(run, mean_loss, count=15, **options):
    """`mean_loss` gets the model, the step and the samples. Returns the losses."""
    model = Towers(**options).double()
    model.load_state_dict({name[6:]: value for name, value in torch.load(run.path / "first.pt").items()})
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5, 0.9), []
    plan = ShuffledPlan(count, 6, seed=3, drop_last=False, lengths=None, pool=0, shuffle=True)
    for step, batch in enumerate(batch for epoch in range(2) for batch in plan.batches(epoch, 0)):
        optimizer.zero_grad()
        loss = mean_loss(model, step, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert [loss for _, loss in run.series()] == pytest.approx(losses, abs=1e-9)
    assert distance(run.weights, {f"model.{name}": value for name, value in model.state_dict().items()}) < 1e-9
    return model


def with_dropout_of(micro_batches):
    """One graph over the whole batch. Only the dropout is drawn as the run's micro-batches draw it."""

    def mean_loss(model, step, batch):
        data, count, encoded = two_towers.Pairs(15), min(micro_batches, len(batch)), []
        for number, part in enumerate(np.split(batch, np.arange(1, count) * len(batch) // count)):
            reseed(3, "model", step, number)
            encoded.append(model(data.left[part], data.right[part]))
        return model.mean_loss(*map(torch.cat, zip(*encoded, strict=True)))

    return mean_loss


def encoded_on(run, rank):
    return len((run.path / f"encoded{rank}").read_text().split())


def test_dropout_repeats_and_the_temperature_counts_once_on_any_layout(tmp_path):
    """The last batch of an epoch has three samples, which leaves a rank of the three with one, or of four with none."""
    layouts = [(1, 6), (2, 3), (3, 2)]
    runs = [train(tmp_path / str(each[0]), *job(dropout=0.3), *SEED, layout=each).ok() for each in layouts]
    for run in runs:
        model = plain_loop(run, with_dropout_of(6), dropout=0.3)
    assert len({(run.result["digest"], run.result["same_bits"], run.result["val/loss"]) for run in runs}) == 1
    assert runs[0].result["same_bits"] and [rows for _, rows in runs[1].series("train/rows")] == [6, 6, 3] * 2

    data = two_towers.Pairs(14)
    parts = [(left, right) for left, right in zip(data.left.split(6), data.right.split(6), strict=True)]
    expected = sum(len(part[0]) * model.eval().mean_loss(*model(*part)).item() for part in parts) / 14
    assert (runs[0].result["val/loss"], runs[0].result["val/samples"]) == (pytest.approx(expected, abs=1e-9), 14)


def test_a_rank_encodes_its_first_micro_batch_once_and_batch_norm_moves_once(tmp_path):
    settings = [*job(norm=True), *SEED, "trainer.micro_batches=3", "trainer.max_steps=2"]
    alone, spread, idle = (train(tmp_path / str(ranks), *settings, layout=(ranks, 1)).ok() for ranks in (1, 2, 4))
    assert [encoded_on(alone, 0), encoded_on(spread, 0), encoded_on(spread, 1)] == [2 * 5, 2 * 3, 2 * 1]
    assert alone.result["digest"] == spread.result["digest"] == idle.result["digest"]
    assert alone.weights["model.left.1.num_batches_tracked"] == 2


@slow
@pytest.mark.parametrize(
    ("task", "setting"), [("Clip", "trainer.deterministic=false"), ("ShardedClip", "strategy=fsdp")]
)
def test_other_ways_to_take_the_gradient(task, setting, tmp_path):
    run = train(tmp_path, *job(task, dropout=0.3), *SEED, setting, layout=(2, 2)).ok()
    plain_loop(run, with_dropout_of(4), dropout=0.3)


@slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_a_killed_run_has_the_same_bits_in_each_precision(precision, tmp_path):
    settings = [*job(dropout=0.3), f"trainer.precision={precision}", "checkpoint.every_n_steps=1", "optimizer.lr=0.1"]
    exact = train(tmp_path / "exact", *settings, "trainer.precision=64-true", layout=(1, 3)).ok()
    unbroken = train(tmp_path / "unbroken", *settings, layout=(1, 3)).ok()
    kill = probe("Fault", action="SIGKILL", step=2, rank=-1)
    assert train(tmp_path / "moved", *settings, kill, layout=(3, 1)).code < 0
    assert train(tmp_path / "moved", *settings, layout=(2, 1)).ok().result["digest"] == unbroken.result["digest"]
    assert unbroken.series()[0][1] == pytest.approx(exact.series()[0][1], rel=0.05)


def test_pieces_are_cut_by_length_and_each_anchor_keeps_its_positive(tmp_path):
    settings = [*job("Retrieval"), *SEED, "data.micro_batch_tokens=20", "sampler.pool=0"]
    runs = [train(tmp_path / str(n), *settings, "trainer.micro_batches=2", layout=(n, 1)).ok() for n in (1, 3)]
    sides = two_towers.Triplets(15).sides

    def mean_loss(model, step, batch):
        pieces = torch.tensor([3 * index + n for index in batch for n in range(3) if sides.lengths[3 * index + n]])
        loss, count = two_towers.retrieval_loss(F.normalize(model.left(sides.values[pieces])), pieces % 3)
        return loss / count

    plain_loop(runs[1], mean_loss)
    assert runs[0].result["digest"] == runs[1].result["digest"]


@slow
def test_samples_that_cannot_be_read_are_no_negatives(tmp_path):
    settings = [*job(), *SEED, "+task.unreadable=[1,4,5]", "trainer.deterministic=false"]
    run, data = train(tmp_path, *settings, layout=(2, 2)).ok(), two_towers.Pairs(15)

    def mean_loss(model, step, batch):
        kept = [index for index in batch if index not in (1, 4, 5)]
        return model.mean_loss(*model(data.left[kept], data.right[kept]))

    plain_loop(run, mean_loss)
    assert (run.result["val/samples"], run.result["val/skipped"]) == (11, 3)


def test_slips_are_named(tmp_path):
    assert "Clip.batch_loss uses a parameter" in train(tmp_path / "fsdp", *job(), "strategy=fsdp").last_line
    assert "Unpooled.encode returned [4] for 6 samples" in train(tmp_path / "mean", *job("Unpooled")).last_line
