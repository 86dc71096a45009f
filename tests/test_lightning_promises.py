"""The promises for ordinary LightningModules with dropout and shuffling, and those modules under the other commands."""

import csv

import pytest
from launching import assert_same_run, forked, start_forked, train
from ordinary_modules import NAMES, job
from probes import probe

from samestep import cli
from samestep.config.project import CONF
from samestep.testing import Promises

pytestmark = pytest.mark.slow


class TestPromises(Promises):
    conf = CONF

    def pytest_generate_tests(self, metafunc):
        """tests/test_promises.py has the classifier."""
        metafunc.parametrize("task", ["lightning"], scope="module")
        metafunc.parametrize("small", [job(name, noisy=True) for name in NAMES[1:]], ids=NAMES[1:], scope="module")


@pytest.mark.parametrize("name", NAMES)
def test_a_killed_run_continues_bit_for_bit_with_all_that_it_logs(name, tmp_path):
    """It is killed within an epoch, and then stopped in the middle of a validation."""
    settings = [*job(name, noisy=True), "trainer.max_epochs=4", "checkpoint.every_n_steps=1"]
    settings += ["trainer.deterministic=false"]
    unbroken = train(tmp_path / "unbroken", *settings, layout=(2, 1)).ok()
    kill = probe("Fault", action="SIGKILL", step=4, rank=-1)
    for fault in (kill, probe("Fault", action="SIGTERM", step=9, at="validation")):
        assert train(tmp_path / "broken", *settings, fault, layout=(2, 1)).code
    run = train(tmp_path / "broken", *settings, layout=(2, 1)).ok()
    assert "resumed at step 9" in run.output
    assert_same_run(run, unbroken)
    assert run.lines == unbroken.lines
    varying = ("changes", "train/samples_per_second")
    assert run.result | dict.fromkeys(varying) == unbroken.result | dict.fromkeys(varying)


def test_fsdp_and_mixed_precision(tmp_path):
    settings = [*job("segmenter", noisy=True), "trainer.max_epochs=2", "model.ema_decay=0.9"]
    exact = [*settings, "trainer.precision=64-true"]
    replicated = train(tmp_path / "ddp", *exact, layout=(1, 2)).ok()
    sharded = [*job("classifier", noisy=True), "trainer.precision=64-true", "trainer.max_epochs=2"]
    runs = [train(tmp_path / kind, *sharded, f"strategy={kind}", layout=(2, 1)).ok() for kind in ("auto", "fsdp")]
    assert_same_run(*runs, 1e-9)
    half = train(tmp_path / "half", *settings, "trainer.precision=16-mixed", layout=(1, 2)).ok()
    assert half.series("head_gradient")[0][1] == pytest.approx(replicated.series("head_gradient")[0][1], rel=0.05)


@pytest.fixture
def commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "StopRequest", lambda: type("Calm", (), {"signal": 0}))
    for module in ("sweep.jobs", "commands.verify"):
        monkeypatch.setattr(f"samestep.{module}.start", start_forked)


def test_a_sweep_ranks_by_a_logged_name(commands, tmp_path):
    settings = [
        *job("autoencoder"),
        "model.options.lr=0.0,0.03",
        "checkpoint.monitor=val_median",
        "checkpoint.mode=min",
    ]
    assert cli.run(["train", "-m", *settings, "logger=none", "run_dir=sweep"]) == 0
    rows = list(csv.DictReader((tmp_path / "sweep/summary.csv").read_text().splitlines()))
    assert [row["model.options.lr"] for row in rows] == ["0.03", "0.0"]
    assert float(rows[0]["val_median"]) < float(rows[1]["val_median"])


def test_verify_finds_a_loss_that_is_no_mean_and_doctor_takes_a_step(commands, capsys, tmp_path):
    assert cli.run(["verify", "task=lightning", "model._target_=odd_modules.Summing", "trainer.max_steps=3"]) == 1
    output = capsys.readouterr().out
    assert output.count("ok   ") == 3 and "training_step must return a mean" in output
    assert "forward and backward passes take" in forked("doctor", *job("tagger"), path=tmp_path / "doctor").ok().output
