"""What is scored, ranked and shipped is one model, or both are named; and no warning is lost."""

import csv
import json
import math
import re
import shutil

import pytest
import torch
import yaml
from launching import ROOT, Run, forked, start_forked, train
from probes import probe
from scored_modules import job
from test_report import Page

from samestep.checkpoint.format import BEST, LAST, load
from samestep.commands import train as train_command
from samestep.processes import INTERRUPTED, StopRequest
from samestep.scores.names import higher_is_better, losses
from samestep.sweep.results import job_scores

EPOCHS = "trainer.max_epochs=3"


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def words_of(page):
    return " ".join(Page(page).texts)


@pytest.fixture
def sweep(monkeypatch, tmp_path, capsys):
    """A sweep whose jobs are real, but forked. Returns its console."""
    monkeypatch.setattr("samestep.sweep.jobs.start", start_forked)
    stop = StopRequest.__new__(StopRequest)
    stop.signal = 0

    def run(*more):
        assert train_command.main([*more, "logger=none", f"hydra.sweep.dir={tmp_path}"], stop) == 0
        return capsys.readouterr().out

    return run


def test_the_final_and_the_best_scores_are_both_stored_and_named_and_the_loss_breaks_a_tie(tmp_path):
    run = train(tmp_path / "run", *job("Dipping"), EPOCHS, "checkpoint.monitor=val_acc").ok()
    result, best = run.result, run.result["best"]
    assert best["step"] == best["test_steps"] == 4 and result["step"] == 6 and result["warnings"] == []
    assert best["val/loss"] < 0 < result["val/loss"] and best["val_undefined"] is None
    scored = forked("eval", f"ckpt_path={run.path}", path=tmp_path / "eval").ok().result
    assert (scored["step"], scored["val/loss"], scored["warnings"]) == (4, best["val/loss"], [])
    header, row = (line for line in run.output.splitlines() if re.match(r"metric |steps +\S+$", line))
    assert row.split() == ["steps", "4.0000"] and row.index("4.0000") == header.index("best test")
    for shown in (run.output, words_of(run.path / "report.html")):
        assert f"{best['val/loss']:.4f}" in shown and f"{result['val/loss']:.4f}" in shown
        assert "final val" in shown and "best val" in shown and "best.ckpt, from step 4" in shown


@pytest.mark.slow
def test_a_sweep_ranks_by_the_weights_that_its_jobs_load_and_lists_their_warnings(sweep, tmp_path):
    """The deeper dip has the better best.ckpt, and the worse final weights."""
    command = ["-m", *job("Dipping", depth="1,2"), "seed=1,2", EPOCHS, "trainer.tf32=true"]
    console = sweep(*command)
    summary = rows(tmp_path / "summary.csv")
    assert [row["model.options.depth"] for row in summary] == ["2", "2", "1", "1"]
    for row in summary:
        run = Run(0, "", tmp_path / row["job"])
        assert float(row["best/val/loss"]) == dict(run.series("val/loss"))[4] and row["best/step"] == "4"
        assert float(row["val/loss"]) == run.result["val/loss"] and "trainer.tf32 has no effect" in row["warnings"]
    first = rows(tmp_path / "means.csv")[0]
    assert (first["rank"], first["model.options.depth"], first["ranked_by"]) == ("1", "2", "best_mean")
    for column, name in (("mean", "val/loss"), ("best_mean", "best/val/loss")):
        assert float(first[column]) == pytest.approx(sum(float(row[name]) for row in summary[:2]) / 2)
    for shown in (console, words_of(tmp_path / "report.html")):
        assert "ranked by their best checkpoint" in shown and shown.count("tf32 has no effect") == 1
    compared = forked("compare", tmp_path, f"output={tmp_path / 'compare.html'}").ok().output
    assert "best/val/loss" in compared and f"{float(summary[0]['best/val/loss']):.4f}" in compared

    for path in tmp_path.glob("*/result.json"):  # as they were written before
        result = json.loads(path.read_text()) | {"format": 1}
        path.write_text(json.dumps({name: result[name] for name in result if name not in ("best", "warnings")}))
    assert sweep(*command).count("already finished") == 4
    assert [row["best/val/loss"] for row in rows(tmp_path / "summary.csv")] == [r["best/val/loss"] for r in summary]


@pytest.mark.slow
def test_optuna_learns_from_the_weights_that_its_trials_load(sweep, monkeypatch, tmp_path):
    import optuna

    told, create = [], optuna.trial.create_trial
    monkeypatch.setattr(optuna.trial, "create_trial", lambda **trial: told.append(trial["value"]) or create(**trial))
    sweep(*job("Dipping"), EPOCHS, "sweep=optuna", "sweep.trials=2")
    assert told == [dict(Run(0, "", tmp_path / "0").series("val/loss"))[4]]


def test_a_released_sweeps_jobs_have_the_scores_of_their_best_checkpoints():
    jobs = [path.parents[1] for path in (ROOT / "tests/release/e5e2943/sweeps").glob("*/*/checkpoints/best.ckpt")]
    assert jobs
    for folder in jobs:
        run, scores = Run(0, "", folder), job_scores(folder)
        assert scores["best/val/loss"] == dict(run.series("val/loss"))[run.checkpoint("best")["global_step"]]


@pytest.mark.parametrize(
    ("names", "higher"),
    [
        ("val_acc valAcc val/acc1 val_mIoU val/f1_macro val/accuracy_without_overlap val_rougeL", True),
        ("val_loss val/dice_loss valloss val_rmse val/wer val_error val_perplexity", False),
        ("val_ppl val_neg_loss val_elbo val_score val_bpd val_acc_drop val_error_recall val_lossless val_top5", None),
    ],
)
def test_a_name_gives_a_direction_only_if_it_is_clear(names, higher):
    assert {name: higher_is_better(name) for name in names.split()} == dict.fromkeys(names.split(), higher)


def test_a_loss_is_clear_if_it_is_plain_or_alone():
    assert losses(["kl_loss", "val_loss", "val_acc"]) == ["val_loss"]
    assert losses(["val_ce_loss", "val_ce_loss_epoch", "val_gloss_acc"]) == ["val_ce_loss"]
    assert losses(["val/loss_total", "val/loss_kl"]) == ["val/loss_total", "val/loss_kl"]


def test_an_unclear_direction_is_refused_before_training(tmp_path):
    run = train(tmp_path, *job("Dipping"), "checkpoint.monitor=val_ppl")
    assert run.code and "checkpoint.mode=min" in run.last_line and not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.slow
def test_a_run_keeps_the_direction_that_it_has_had(tmp_path):
    settings = [*job("Dipping"), "checkpoint.monitor=val_ppl"]
    train(tmp_path, *settings, "checkpoint.mode=min", "trainer.max_epochs=1").ok()
    assert train(tmp_path, *settings, EPOCHS).ok().result["best"]["step"] == 6
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["checkpoint"]["mode"] == "min"


def test_an_unclear_loss_is_refused_before_training(tmp_path):
    run = train(tmp_path, *job("TwoLosses"), EPOCHS, layout=(2, 1))
    assert run.code and "checkpoint.monitor=val_total_loss" in run.last_line and "val_kl_loss" in run.last_line
    assert not run.lines and not list(tmp_path.glob("checkpoints/*"))


def test_the_trial_of_a_validation_step_leaves_nothing_in_the_module(tmp_path):
    run = train(tmp_path, *job("TwoLosses", names="[val_loss,kl_loss]"), EPOCHS).ok()
    assert run.series("val_calls") == [(2, 1), (4, 2), (6, 3)] and run.result["best"]["step"] == 6


@pytest.mark.slow
def test_losses_of_the_epochs_end_are_refused_once_seen_and_the_run_goes_on_with_a_monitor(tmp_path):
    settings = [*job("TwoLosses", late=True), EPOCHS]
    run = train(tmp_path, *settings)
    assert run.code and "checkpoint.monitor=" in run.last_line and not (tmp_path / "checkpoints/best.ckpt").exists()
    run = train(tmp_path, *settings, "checkpoint.monitor=val_total_loss").ok()
    assert "resumed at step 2" in run.output and run.result["best"]["step"] == 6 and "val/loss" not in run.result


@pytest.mark.slow
def test_a_score_that_differs_between_the_ranks_chooses_nothing(tmp_path):
    run = train(tmp_path, *job("ByRank"), EPOCHS, layout=(2, 1))
    assert run.code and "val_loss differs between the ranks, so it cannot choose" in run.last_line


@pytest.mark.parametrize(
    ("what", "named", "more"),
    [
        ("statistics", "net.1.running_var", []),
        ("optimizer", "Adam's exp_avg_sq of net.0.weight", []),
        pytest.param("optimizer", "Adam's exp_avg_sq of net.0.weight", ["strategy=fsdp"], marks=pytest.mark.slow),
        pytest.param("statistics", "net.1.running_var", ["trainer.enable_checkpointing=false"], marks=pytest.mark.slow),
    ],
)
def test_state_that_turns_non_finite_is_named_and_never_saved(what, named, more, tmp_path):
    run = train(tmp_path, *job("Blowing", what=what), EPOCHS, *more, layout=(1 + ("strategy=fsdp" in more), 1))
    assert run.code == 1 and run.result["status"] == "failed" and named in run.last_line and "mask" not in run.last_line
    if "trainer.enable_checkpointing=false" not in more:
        assert [load(tmp_path / "checkpoints" / name)["global_step"] for name in (LAST, BEST)] == [2, 2]


def test_masks_of_minus_infinity_and_a_step_that_the_scaler_skips_are_fine(tmp_path):
    settings = [*job("Blowing", what="inputs"), "trainer.precision=16-mixed", "model.ema_decay=0.5"]
    assert train(tmp_path, *settings, EPOCHS, probe("Fault", action="SIGTERM", step=2, once=True)).code == INTERRUPTED
    run = train(tmp_path, *settings, EPOCHS, probe("Fault", action="SIGTERM", step=2, once=True)).ok()
    assert run.result["train/skipped_steps"] >= 1 and math.isfinite(run.result["val/loss"])
    odd = {name: tensor.tolist() for name, tensor in run.weights.items() if not torch.isfinite(tensor).all()}
    assert odd.pop("lowest.min_value") == math.inf
    assert len(odd) == 3 and all(values == [0, -math.inf] for values in odd.values())


def test_warnings_from_everywhere_are_kept_across_a_resume_once_each_and_bounded(tmp_path):
    settings = [*job("Warned"), EPOCHS, "logger=none", probe("Fault", action="SIGTERM", step=3, once=True)]
    first = forked("train", *settings, "+data.colour=red", path=tmp_path, ranks=2)
    assert first.code == INTERRUPTED and "module(s) in eval mode" in first.output
    found = train(tmp_path, *settings, "+data.colour=red").ok().result["warnings"]
    flood = [text for text in found if "flood" in text]
    assert len(flood) == 20 and len(found) == len(set(found))
    expected = ["nothing reads data.colour", "rank 0 in fit", "rank 1 in fit", "eval mode", "only in logs/"]
    expected += ["OneCycleLR", *(f"in epoch {number}" for number in range(3))]
    assert [sum(words in text for text in found) for words in expected] == [1] * len(expected)
    assert len(found) == len(flood) + len(expected), found
    assert all(text in words_of(tmp_path / "report.html") for text in found)


@pytest.mark.slow
def test_eval_and_predict_list_their_own_warnings(tmp_path):
    run = train(tmp_path / "run", *job("Warned"), "trainer.max_steps=1").ok()
    for command, more, stage in (("eval", [], "validate"), ("predict", [f"output={tmp_path / 'out.csv'}"], "predict")):
        found = forked(command, f"ckpt_path={run.path}", *more, path=tmp_path / "used", ranks=2).ok().result["warnings"]
        assert sorted(found) == sorted(f"from rank {rank} in {each}" for rank in (0, 1) for each in ("fit", stage))


def test_the_report_says_that_it_shows_samples_and_a_key_leaves_them_out(text, tables, tmp_path):
    texts = [row["text"][:30] for row in rows(tables / "val.csv") if len(row["text"]) > 20]

    def showing(folder):
        files = [path for path in folder.rglob("*") if path.is_file()]
        return {path.name for path in files if any(text.encode() in path.read_bytes() for text in texts)}

    shown = train(tmp_path / "shown", *text, "trainer.max_steps=1").ok().path
    assert showing(shown) == {"report.html", "details.json"}
    assert "shows samples of the data" in words_of(shown / "report.html")
    private = train(tmp_path / "private", *text, "trainer.max_steps=1", "report.samples=false").ok().path
    scored = forked("eval", f"ckpt_path={private}", path=tmp_path / "eval").ok().path
    cleaned = shutil.copytree(shown, tmp_path / "cleaned")
    forked("report", cleaned, "report.samples=false").ok()
    for folder in (private, scored, cleaned):
        page = words_of(folder / "report.html")
        assert not showing(folder) and "Confusion matrix" in page and "shows samples" not in page
