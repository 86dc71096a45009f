"""A bad batch is skipped and named, and leaves no trace."""

import re
import shutil

import pytest
import stand_in
import torch
from launching import distance, train
from probes import probe
from spoilt_modules import BATCH, PLACE, Spoilt, job
from test_scores import words_of
from test_steps import global_batches
from torch import nn
from torchmetrics import CatMetric, SumMetric

from samestep.engine.ema import average_name
from samestep.engine.snapshots import MetricStates, SavedBuffers

slow = pytest.mark.slow
BAD = {"nan": [3], "steep": [1, 7]}
SKIPPED = [1, 3, 7]
EXACT = ["trainer.precision=64-true", "model.ema_decay=0.5", probe("First")]


def kill(step):
    return probe("Fault", action="SIGKILL", step=step, rank=-1)


def flat(states):
    return {f"{number}.{name}": value for number, state in states.items() for name, value in state.items()}


def assert_equals_a_loop_without_those_steps(run, **options):
    assert run.ok().result["skipped_steps"] == SKIPPED
    module = Spoilt(**BAD, **options).double()
    first = torch.load(run.path / "first.pt", "cpu")
    module.net.load_state_dict({name: first[f"net.{name}"] for name in module.net.state_dict()})
    optimizer, losses = module.configure_optimizers(), []
    averages = {name: each.clone() for name, each in module.state_dict().items() if each.is_floating_point()}
    for step, (images, *rest) in enumerate(module.train_dataloader(), 1):
        if step in SKIPPED:
            continue
        optimizer.zero_grad()
        loss = module.losses([images.double(), *rest]).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        for name, average in averages.items():
            average.lerp_(module.state_dict()[name], 1 - min(0.5, step / (step + 9)))

    expected = module.state_dict()
    expected |= {f"average.{average_name(f'module.{name}')}": each for name, each in averages.items()}
    saved = run.checkpoint()
    assert distance({name: saved["state_dict"][name] for name in expected}, expected) < 1e-9
    states = optimizer.state_dict()["state"]
    if "optimizer_0" in saved:  # as FSDP saves it
        assert distance(saved["optimizer_0"], flat(states)) < 1e-9
    else:
        assert distance(flat(saved["optimizer_states"][0]["state"]), flat(states)) < 1e-9
    mean = sum(losses) / len(losses)
    assert (run.result["logged"], run.result["metric"]) == pytest.approx((mean, mean), abs=1e-6)
    return losses


@pytest.mark.parametrize(
    ("layout", "more"),
    [
        ((1, 1), []),
        ((3, 1), ["trainer.gradient_clip_val=1e9", "trainer.gradient_clip_algorithm=value"]),
        ((2, 2), ["trainer.deterministic=false", "trainer.gradient_clip_val=1e9"]),
        pytest.param((2, 1), ["strategy=fsdp"], marks=slow),
    ],
)
def test_a_run_equals_a_plain_loop_that_leaves_the_bad_batches_out(layout, more, tmp_path):
    """BatchNorm equals a plain loop's only if the batch is not cut."""
    batch_norm = layout == (1, 1)
    run = train(tmp_path, *job(**BAD, batch_norm=batch_norm), *EXACT, *more, layout=layout)
    assert_equals_a_loop_without_those_steps(run, batch_norm=batch_norm)
    assert "step 3 is skipped, because the loss is non-finite" in run.output


@slow
@pytest.mark.parametrize(
    ("ranks", "options", "more"),
    [
        (1, {"fused": True}, []),
        (1, {"fused": True, "optimizer": "SGD"}, []),
        (1, {}, []),
        (2, {"fused": True, "batch_norm": False}, []),
        (2, {"fused": True, "batch_norm": False}, ["strategy=fsdp"]),
    ],
)
def test_so_it_does_on_a_gpu_where_the_host_learns_of_a_skip_a_step_later(ranks, options, more, tmp_path):
    settings = [*job(**BAD, **options), *EXACT, "trainer.log_every_n_steps=50", *more]
    run = train(tmp_path, *settings, layout=(ranks, 1), env=stand_in.environment(ranks))
    assert_equals_a_loop_without_those_steps(run, **options)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=slow)])
def test_a_modules_attributes_and_buffers_keep_no_trace(on_gpu, tmp_path):
    options = {"batch_norm": False, "fused": True}
    env = stand_in.environment(2) if on_gpu else None
    run = train(tmp_path, *job("Keeping", **BAD, **options), *EXACT, layout=(2, 2), env=env)
    losses = assert_equals_a_loop_without_those_steps(run, **options)
    assert run.result["seen"] == run.result["kept"] == BATCH * len(losses)
    assert run.result["summed"] == pytest.approx(sum(losses) / len(losses))
    for name in ("small", "large"):
        assert run.weights[name].max().item() == pytest.approx(sum(losses))


def test_a_large_buffer_is_copied_only_while_it_may_change():
    model = nn.Module()
    for name in ("mask", "queue"):
        model.register_buffer(name, torch.zeros(2**17))
    buffers = SavedBuffers(model)

    def copied_in_a_step(*changed, skip=False):
        buffers.begin()
        for tensor in changed:
            tensor.add_(1)
        buffers.put_back_if(skip)
        return [place.name for place in buffers.before]

    assert copied_in_a_step(model.queue.data, skip=True) == copied_in_a_step(model.queue.data) == ["mask", "queue"]
    assert copied_in_a_step(model.queue.data, skip=True) == copied_in_a_step(model.mask) == ["queue"]
    assert copied_in_a_step(model.mask, skip=True) == ["mask", "queue"]
    assert model.mask.max() == model.queue.max() == 1


@pytest.mark.parametrize(("kind", "expected"), [(SumMetric, 9), (CatMetric, [2, 7])])
def test_a_metric_is_copied_again_only_once_it_has_changed(kind, expected):
    metric, states = kind(), MetricStates()
    metric.update(1)
    states.begin([metric])
    (first,) = states.before.values()
    states.begin([metric])
    assert next(iter(states.before.values())) is first

    metric.reset()
    metric.update(2)  # The count of updates is as it was.
    for value, skip in [(100, True), (200, True), (7, False), (300, True)]:
        states.begin([metric])
        metric.update(value)
        states.put_back_if(skip)
    assert metric.compute().tolist() == expected


@slow
def test_the_skips_and_the_bits_depend_neither_on_the_ranks_nor_on_a_kill(tmp_path):
    """The second kill leaves too few steps before the spike to judge it by, unless the earlier ones were saved."""
    bad = job("Keeping", steps=20, nan=[3], steep=[7], huge=[9], spikes=[16])
    settings = [*bad, "trainer.skip_spikes=10", "trainer.micro_batches=4", "checkpoint.every_n_steps=2"]
    names = ("digest", "same_bits", "skipped_steps", "skip_details", "logged", "metric", "summed", "seen")

    def outcome(run):
        return {name: run.ok().result[name] for name in names}

    alone = outcome(train(tmp_path / "1", *settings))
    assert alone["skipped_steps"] == [3, 7, 9, 16] and alone["same_bits"]
    for detail, words in zip(alone["skip_details"], ("loss", "gradient", "BatchNorm", "spike"), strict=True):
        assert words in detail["cause"] and f"index {(detail['step'] - 1) * BATCH + PLACE}" in detail["samples"]
    assert [detail["sample_count"] for detail in alone["skip_details"]] == [2, BATCH, 2, BATCH]
    for ranks in (2, 3):
        assert outcome(train(tmp_path / str(ranks), *settings, layout=(ranks, 1))) == alone
    assert train(tmp_path / "moved", *settings, kill(7), layout=(2, 1)).code < 0
    assert train(tmp_path / "moved", *settings, kill(15)).code < 0
    moved = train(tmp_path / "moved", *settings, layout=(3, 1))
    assert "resumed at step 14" in moved.output and outcome(moved) == alone


def test_a_spike_is_trained_on_without_the_key(tmp_path):
    run = train(tmp_path, *job(steps=14, spikes=[13])).ok()
    norms = [norm for _, norm in run.series("train/grad_norm")]
    assert run.result["skipped_steps"] == [] and norms[12] > 10 * max(norms[:12])


def test_the_loss_scaler_keeps_its_scale_after_a_bad_loss_and_its_own_skips_are_listed(tmp_path):
    settings = ["trainer.precision=16-mixed", "trainer.micro_batches=2", "trainer.max_epochs=null"]
    settings += [*job(nan=[12], steep=[10])]
    before = train(tmp_path / "before", *settings, "trainer.max_steps=11").ok()
    run = train(tmp_path / "run", *settings, layout=(2, 1)).ok()
    assert run.result["skipped_steps"] == [*before.result["skipped_steps"], 12] and 10 in run.result["skipped_steps"]
    assert run.result["train/skipped_steps"] == len(run.result["skipped_steps"])
    assert run.result["digest"] == before.result["digest"]
    assert run.checkpoint()["MixedPrecision"]["scale"] == 2 ** (16 - len(before.result["skipped_steps"]))


@pytest.mark.parametrize(
    ("bad", "more", "cause"),
    [
        ({"nan": range(4, 9)}, [], "5 steps in a row were skipped. In step 8, the loss is non-finite"),
        ({"steep": range(2, 13, 2)}, [], "6 of 12 steps were skipped, .* 5%. In step 12, the gradient"),
        ({"nan": [28, 29, 30]}, [], "the run's last 3 steps were skipped. In step 30, the loss"),
        ({"steep": range(1, 26)}, ["trainer.precision=16-mixed"], "by step 25, .* in 25 steps in a row"),
    ],
)
def test_too_many_skips_end_the_run_with_their_cause(bad, more, cause, tmp_path):
    bad = {kind: list(steps) for kind, steps in bad.items()}
    run = train(tmp_path, *job(steps=30, **bad), *more, layout=(2, 1))
    assert run.code == 1 and re.search(cause, run.last_line), run.output
    assert run.result["status"] == "failed" and [run.result["skipped_steps"]] == list(bad.values())


def test_a_streak_spares_the_checkpoints_before_it_and_the_run_goes_on_without_the_limit(tmp_path):
    settings = [*job(nan=[4, 5, 6, 7, 8]), "checkpoint.every_n_steps=1"]
    run = train(tmp_path, *settings)
    assert "trainer.skip_limit=null" in run.last_line and run.checkpoint("previous")["global_step"] == 3
    assert train(tmp_path, *settings, "trainer.skip_limit=null").ok().result["skipped_steps"] == [4, 5, 6, 7, 8]


def test_the_result_and_the_report_name_a_tables_lines_as_text(text, tables, tmp_path):
    root = shutil.copytree(tables, tmp_path / "<i>&amp;")
    settings = [*text, f"data.root='{root}'", "task._target_=odd_tasks.Overflowing", "+task.overflows=[3]"]
    run = train(tmp_path / "run", *settings, probe("Record"), layout=(2, 1)).ok()
    (detail,) = run.result["skip_details"]
    lines = [f"{root / 'train.csv'}, line {index + 2}" for index in sorted(global_batches(run)[2])]
    assert run.result["skipped_steps"] == [3] and detail["samples"] == lines
    assert "; ".join(lines) in words_of(run.path / "report.html")
    assert dict(run.series())[3] is None
