"""`trainer.deterministic=true`: the same bits on any number of ranks."""

import hashlib
import json

import ordinary_modules
import pytest
import yaml
from launching import assert_same_run, distance, train
from probes import probe

from samestep.report.records import read_json

FIXED = ["trainer.deterministic=true", "strategy.bucket_cap_mb=0.01"]
ALL_THAT_FEEDS_BACK = ["trainer.gradient_clip_val=0.5", "model.ema_decay=0.9"]
DEMANDING = ["task=lightning", "model._target_=demanding_module.Demanding", "trainer.max_epochs=3"]
slow = pytest.mark.slow


def stop_at(step):
    """Under a name of its own, or a resume would restore that it has fired."""
    return probe("Fault", action="SIGTERM", step=step).replace("callbacks.Fault", f"callbacks.stop{step}")


def outcome(run):
    """All that a run reports, but for its speed and its layout."""
    varying = ("world_size", "changes", "train/samples_per_second")
    result = {name: value for name, value in run.result.items() if name not in varying}
    return result, run.lines, read_json(run.path / "details.json")


@slow
@pytest.mark.parametrize("k", [6, 8])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("task", ["image", "text", "lm"])
def test_one_digest_on_any_number_of_ranks(task, precision, k, request, tmp_path):
    """An epoch has batches of 24 and of 5. The loss scaler skips the first steps, so its runs are longer."""
    settings = [*request.getfixturevalue(task), *FIXED, *ALL_THAT_FEEDS_BACK, f"trainer.precision={precision}"]
    settings += ["data.global_batch_size=24", f"data.micro_batch_size={24 // k}", "strategy.bucket_cap_mb=0.1"]
    settings += ["task.mixup=0.4", "data.image_size=32"] if task == "image" else []
    settings += ["trainer.max_epochs=4", "trainer.check_val_every_n_epoch=2"] if precision == "16-mixed" else []
    alone, *others = (train(tmp_path / str(ranks), *settings, layout=(ranks, 1)).ok() for ranks in (1, 2, 3, 4))
    assert alone.result.get("train/skipped_steps", 0) <= alone.result["step"] - 2
    assert alone.checkpoint()["samestep"]["micro_batches"] == k
    for run in others:
        assert outcome(run) == outcome(alone)
        assert distance(run.weights, alone.weights) == 0


@slow
@pytest.mark.parametrize("name", ordinary_modules.NAMES)
def test_an_ordinary_module_too(name, tmp_path):
    settings = [*ordinary_modules.job(name, noisy=True), *FIXED, *ALL_THAT_FEEDS_BACK, "trainer.max_epochs=2"]
    alone, spread = (train(tmp_path / str(n), *settings, "data.micro_batch_size=2", layout=(n, 1)).ok() for n in (1, 3))
    assert outcome(spread) == outcome(alone)


def test_an_own_task_with_a_noisy_optimizer_and_scores_that_round(tmp_path):
    settings = ["task._target_=odd_tasks.Restless", "checkpoint.monitor=val/loss", *FIXED, "trainer.max_epochs=2"]
    settings += ["data.global_batch_size=12", "data.micro_batch_size=2"]
    alone, spread = (train(tmp_path / str(ranks), *settings, layout=(ranks, 1)).ok() for ranks in (1, 3))
    assert "val/spread" in alone.result and outcome(spread) == outcome(alone)


def test_a_run_moves_between_rank_counts_and_keeps_its_k_untold(tmp_path):
    """With unused, unfrozen and float64 parameters, running sums, and every kind of metric state."""
    settings = [*DEMANDING, *FIXED, *ALL_THAT_FEEDS_BACK]
    alone = train(tmp_path / "alone", *settings, layout=(1, 4)).ok()
    assert "fixed: each step adds up its K = 4 micro-batches" in alone.output and "warning" not in alone.output
    assert alone.result["seen"] == 3 * 77 and len({line["train/lr"] for line in alone.steps}) > 1
    moved = tmp_path / "moved"
    assert train(moved, *settings, stop_at(1), layout=(2, 2)).code == 75
    second = train(moved, *settings, stop_at(5), layout=(3, 2))
    assert "K = 4 micro-batches evenly, so 33% of the hardware idles. Use 2 or 4 ranks" in second.output
    assert "keeps its K of 4, so trainer.accumulate_grad_batches has no effect" in second.output
    last = train(moved, *settings, layout=(5, 1), env={"OMP_NUM_THREADS": "2"}).ok()
    assert "trainer.threads=1 overrides OMP_NUM_THREADS=2" in last.output
    assert outcome(last) == outcome(alone)
    assert f"digest   {alone.result['digest']}" in last.output
    about = yaml.safe_load((moved / "config.yaml").read_text())["about"]
    arithmetic = {"fixed_order": True, "micro_batches": 4, "micro_batch_tokens": None, "threads": 1}
    for record in (about, last.checkpoint()["samestep"]):
        assert arithmetic.items() <= record.items() and record["deterministic_kernels"] is True


@slow
@pytest.mark.parametrize("habit", ["plain", "sparse", "keeping"])
def test_it_computes_what_autograd_and_torchmetrics_do_on_their_own(habit, tmp_path):
    """With K = 1 nothing is added up in training, so a run without the order is the judge of all else."""
    settings = [*DEMANDING, f"model.options.habit={habit}"]
    usual = train(tmp_path / "usual", *settings, "trainer.deterministic=false").ok()
    fixed = train(tmp_path / "fixed", *settings, *FIXED, "data.micro_batch_size=24", layout=(2, 1)).ok()
    assert distance(fixed.weights, usual.weights) < 1e-6
    for ours, theirs in zip(fixed.lines, usual.lines, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)


@slow
def test_it_is_autograds_step_and_the_digest_is_of_the_saved_weights(image, tmp_path):
    settings = [*image, *ALL_THAT_FEEDS_BACK, "trainer.precision=64-true", "trainer.max_epochs=1"]
    usual = train(tmp_path / "usual", *settings, "trainer.deterministic=false", layout=(1, 3)).ok()
    fixed = train(tmp_path / "fixed", *settings, *FIXED, "data.micro_batch_size=4", layout=(2, 1)).ok()
    assert_same_run(fixed, usual, 1e-9)
    for run in (usual, fixed):
        assert run.result["digest"] == digest_of(run.weights)


def digest_of(weights):
    """As the manual defines it."""
    lines = []
    for name, tensor in sorted(weights.items()):
        content = f"{tensor.dtype} {list(tensor.shape)}".encode() + tensor.numpy().tobytes()
        lines.append(f"{name} {hashlib.sha256(content).hexdigest()}\n")
    return hashlib.sha256("".join(lines).encode()).hexdigest()[:16]


@slow
@pytest.mark.parametrize("setting", ["strategy=fsdp", "strategy.compression=bf16"])
def test_what_cannot_keep_the_order_says_so_and_runs_as_without_it(text, setting, tmp_path):
    settings = [*text, setting, "data.micro_batch_size=4", "trainer.max_epochs=1"]
    usual = train(tmp_path / "usual", *settings, "trainer.deterministic=false", layout=(2, 1)).ok()
    mode = "true" if setting == "strategy=fsdp" else "auto"
    asked = train(tmp_path / "asked", *settings, f"trainer.deterministic={mode}", layout=(2, 1)).ok()
    (reason,) = asked.result["warnings"]
    assert reason.startswith("same_bits is false") and setting.removesuffix("=bf16") in reason
    assert asked.result["same_bits"] is usual.result["same_bits"] is False and not usual.result["warnings"]
    assert asked.result["digest"] == usual.result["digest"] == digest_of(usual.weights)


@slow
def test_a_module_that_breaks_the_order_is_told(tmp_path):
    spectral = train(tmp_path / "spectral", *DEMANDING, "model.options.habit=spectral", layout=(1, 2)).ok()
    assert spectral.result["same_bits"], spectral.output  # Its power iteration moves once in a step.
    assert "the metric RunningMean keeps the latest updates of each rank" in spectral.output
    train(tmp_path / "alone", *DEMANDING, *FIXED, "model.options.habit=reentrant", layout=(1, 2)).ok()
    twice = train(tmp_path / "twice", *DEMANDING, *FIXED, "model.options.habit=reentrant", layout=(2, 1))
    assert twice.code == 1 and "use_reentrant=False" in twice.output


@slow
def test_a_resume_may_turn_the_order_on_and_ask_for_another_k_or_more_threads(tmp_path):
    assert train(tmp_path, *DEMANDING, "trainer.deterministic=false", stop_at(1), layout=(2, 3)).code == 75
    kept = train(tmp_path, *DEMANDING, *FIXED, stop_at(6))
    assert kept.code == 75 and "K = 6 micro-batches" in kept.output
    other = train(tmp_path, *DEMANDING, *FIXED, "data.micro_batch_size=12", "trainer.threads=2").ok()
    assert "K (from 6 to 2)" in other.output and "2 threads each" in other.output
    assert other.checkpoint()["samestep"]["threads"] == 2


@slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_buckets_leave_during_the_last_backward_pass_which_waits_for_no_rank(text, ranks, tmp_path):
    run = train(tmp_path, *text, *FIXED, probe("Exchange"), "strategy.bucket_cap_mb=0.002", layout=(ranks, 2)).ok()
    steps = [json.loads(line) for line in (run.path / "exchange0").read_text().splitlines()]
    assert steps[1]["sent_in_backward"][0] == 0 and steps[1]["sent_in_backward"][1] > 5
    assert steps[1]["buffers"] == steps[2]["buffers"] == steps[4]["buffers"]
