"""Sweeps from the real command line, and `doctor`."""

import csv
import shlex
import sys

import pytest
from launching import Run, assert_same_run, command, forked, start_forked, train
from probes import probe

from samestep.commands import train as train_command
from samestep.commands.doctor import _infiniband
from samestep.processes import StopRequest

pytestmark = pytest.mark.slow


def summary(folder):
    return list(csv.DictReader((folder / "summary.csv").read_text().splitlines()))


@pytest.fixture
def sweep(text, monkeypatch, tmp_path):
    """A sweep whose jobs are real, but forked."""
    monkeypatch.setattr("samestep.sweep.jobs.start", start_forked)
    stop = StopRequest.__new__(StopRequest)
    stop.signal = 0
    job = [setting for setting in text if not setting.startswith("optimizer.lr")]
    return lambda *more: train_command.main(
        [*job, "trainer.log_every_n_steps=1", f"hydra.sweep.dir={tmp_path}", *more], stop
    )


def test_a_sweep_over_devices_with_a_job_that_fails_on_rank_1(text, tmp_path):
    job = [*text, "trainer.log_every_n_steps=1"]
    fault = probe("Fault", action="raise", step=4, rank=1, once=True)
    arguments = ["-m", *job, "trainer.devices=1,2,1", fault, f"hydra.sweep.dir={tmp_path}"]
    first = command(*arguments)
    assert first.code == 1
    assert first.output.index("job 1 trainer.devices=2 FAILED: rank 1 on") < first.output.index("job 2 trainer")
    rows = summary(tmp_path)
    assert [(row["rank"], row["job"], row["status"]) for row in rows] == [
        *[("1", "0", "finished"), ("2", "2", "finished"), ("", "1", "failed")]
    ]
    assert "planted" in rows[2]["error"] and rows[2]["rerun"] in first.output
    assert shlex.split(rows[2]["rerun"])[:2] == ["samestep", "train"]

    assert "resumed at step 3" in forked(*shlex.split(rows[2]["rerun"])[1:], ranks=2).ok().output
    assert command(*arguments).ok().output.count("has already finished") == 3
    for number, ranks in enumerate([1, 2, 1]):
        run = Run(0, "", tmp_path / str(number))
        assert run.result["world_size"] == ranks and run.result["val/samples"] == 11
        assert {row["job"]: row["digest"] for row in summary(tmp_path)}[str(number)] == run.result["digest"]
        assert_same_run(run, train(tmp_path / f"alone{number}", *job, layout=(ranks, 1)).ok())


def test_a_rerun_resumes_and_finds_its_jobs_among_new_ones(sweep, text, tmp_path):
    stop = probe("Fault", action="SIGTERM", step=1, once=True)
    assert sweep("-m", "optimizer.lr=1e-2,1e-4", stop) == 75
    assert [row["status"] for row in summary(tmp_path)] == ["interrupted", "not run"]
    assert sweep("optimizer.lr=1e-3,1e-4,1e-2", "--multirun", "checkpoint.monitor=val/loss") == 0
    rows = summary(tmp_path)
    assert {row["job"]: float(row["optimizer.lr"]) for row in rows} == {"0": 1e-2, "1": 1e-4, "2": 1e-3}
    assert [float(row["best/val/loss"]) for row in rows] == sorted(float(row["best/val/loss"]) for row in rows)
    for row in rows:
        alone = train(tmp_path / f"alone{row['job']}", *text, f"optimizer.lr={row['optimizer.lr']}").ok()
        assert_same_run(Run(0, "", tmp_path / row["job"]), alone)


def test_optuna_searches_with_ddp_and_continues(sweep, text, tmp_path):
    search = ["sweep=optuna", "sweep.random_trials=2", "trainer.devices=2", "checkpoint.monitor=val/loss"]
    assert sweep(*search, "sweep.trials=2") == 0
    before = summary(tmp_path)
    assert sweep(*search, "sweep.trials=4", "sweep.parallel=2") == 0
    rows = summary(tmp_path)
    assert len({row["optimizer.lr"] for row in rows}) == 4
    assert {row["train/samples_per_second"] for row in before} < {row["train/samples_per_second"] for row in rows}
    chosen = [f"{key}={rows[0][key]}" for key in ("optimizer.lr", "optimizer.weight_decay")]
    assert_same_run(Run(0, "", tmp_path / rows[0]["job"]), train(tmp_path / "alone", *text, *chosen, layout=(2, 1)))


def test_a_bad_value_stops_a_sweep_before_any_job(text, tmp_path):
    run = forked("train", "-m", *text, "seed=1,-1", f"hydra.sweep.dir={tmp_path}")
    assert run.code == 2 and "seed=-1" in run.last_line and not (tmp_path / "0").exists()


def test_slurm_tasks_that_disagree_with_the_config_fail_before_torch_is_imported(text):
    env = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    code = "import atexit, sys, samestep.cli as c; atexit.register(lambda: print('torch' in sys.modules)); c.main()"
    run = command(
        "train", *text, "trainer.num_nodes=2", "trainer.devices=4", program=(sys.executable, "-c", code), env=env
    )
    assert run.code == 2 and run.last_line == "False"
    assert "SLURM started 2 ranks" in run.output and "2 x 4 = 8" in run.output and "--ntasks-per-node=4" in run.output


def test_doctor_measures_a_healthy_job(image, tmp_path):
    output = forked("doctor", *image, path=tmp_path, ranks=2).ok().output
    for words in ("absent  GPU", "29 train, 11 val", "all 2 ranks reach each other", "GB/s", "scaling efficiency"):
        assert words in output
    assert [path.name for path in tmp_path.iterdir()] == ["doctor"]


@pytest.mark.parametrize(("second", "words"), [(None, "does not exist on this node"), ("val.csv", "different data")])
def test_doctor_names_the_rank_with_other_data(text, tables, second, words, tmp_path):
    (tmp_path / "0.csv").symlink_to(tables / "train.csv")
    if second:
        (tmp_path / "1.csv").symlink_to(tables / second)
    run = forked("doctor", *text, f"data.root='{tmp_path}/${{oc.env:RANK}}.csv'", path=tmp_path / "run", ranks=2)
    assert run.code == 1 and words in run.output and "(rank 1 on " in run.output and "fix: " in run.output


def test_doctor_reads_infiniband_ports(tmp_path):
    for name, state in [("mlx5_0", "4: ACTIVE"), ("mlx5_1", "1: DOWN")]:
        (port := tmp_path / name / "ports" / "1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "rate").write_text("200 Gb/sec (4X HDR)\n")
    up, down = _infiniband(True, tmp_path)
    assert (up.status, up.text, down.status) == ("ok", "mlx5_0/1 ACTIVE, 200 Gb/sec (4X HDR)", "warning")
