"""Promise 4: a stopped run continues bit for bit."""

import csv
import os
import shutil
import signal

import pytest
import torch
from conftest import random_rows, write_table
from launching import assert_same_run, distance, forked, train
from probes import probe, recorded
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from samestep.processes import INTERRUPTED
from samestep.run.directory import RunDirectory

THREE = (3, 1)  # On two ranks, a sum does not depend on its order.


@pytest.fixture(scope="module")
def job(image):
    """With torch's DDP. test_default_mode.py and the promises resume in the fixed order."""
    return [*image, "trainer.max_epochs=3", "checkpoint.every_n_steps=1", "trainer.deterministic=false"]


@pytest.fixture(scope="module")
def reference(job, tmp_path_factory):
    return train(tmp_path_factory.mktemp("reference"), *job, layout=THREE).ok()


def kill(step, at="start", rank=0):
    return probe("Fault", action="SIGKILL", step=step, at=at, rank=rank)


def test_kills_mid_epoch_before_validation_and_at_an_epochs_end(job, reference, tmp_path):
    stops = [(2, "start"), (3, "validation"), (3, "start"), (6, "start"), (9, "validation")]
    for number, (step, at) in enumerate(stops):
        workers = f"data.num_workers={number % 2}"
        run = train(tmp_path, *job, workers, "logger=tensorboard", kill(step, at, -1), probe("Record"), layout=THREE)
        saved = step - 1 if at == "validation" else step  # A step is saved once, after its validation.
        assert run.code == -signal.SIGKILL and run.checkpoint()["global_step"] == saved
    run = train(tmp_path, *job, "logger=tensorboard", layout=THREE).ok()
    assert_same_run(run, reference)
    assert run.lines == reference.lines
    assert run.result["val/loss"] == reference.result["val/loss"]
    assert distance(run.checkpoint("best")["state_dict"], reference.checkpoint("best")["state_dict"]) == 0
    assert sum(len(line["samples"]) for line in recorded(run)) == 3 * 29 + 5  # and the third step again
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 10))


def test_steps_after_the_checkpoint_are_logged_once(text, tmp_path):
    job = [*text, "logger=csv", "trainer.precision=16-mixed", "trainer.val_check_interval=2"]
    train(tmp_path / "run", *job, kill(4))
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "ep')
    run, reference = train(tmp_path / "run", *job).ok(), train(tmp_path / "reference", *job).ok()
    assert "resumed at step 2" in run.output
    assert run.lines == reference.lines
    assert run.checkpoint()["MixedPrecision"] == reference.checkpoint()["MixedPrecision"]
    rows = csv.DictReader((run.path / "csv" / "metrics.csv").read_text().splitlines())
    assert [int(row["step"]) for row in rows if row["train/loss"]] == [1, 2, 3, 4, 5, 6]


def test_pretrained_weights_compute_as_resumed_ones_do(text, tmp_path):
    """Micro-batches of one text reach the kernels that round by a weight's address."""
    train(tmp_path / "run", *text, kill(3), layout=(1, 12))
    assert_same_run(*(train(tmp_path / name, *text, layout=(1, 12)).ok() for name in ("run", "reference")))


def test_a_resume_loads_no_skipped_sample(text, tmp_path):
    job = [*text, "task._target_=odd_tasks.Counting", "trainer.max_epochs=1", "checkpoint.every_n_steps=1"]
    train(tmp_path, *job, kill(2))
    assert train(tmp_path, *job).ok().output.count("loaded for training") == 5


def test_best_last_and_early_stopping_survive_a_resume(text, tmp_path):
    job = [*text, "task._target_=odd_tasks.Worsening", "checkpoint.monitor=val/loss", "trainer.max_epochs=9"]
    job += ["callbacks=early_stopping", "callbacks.early_stopping.patience=3"]
    train(tmp_path, *job, kill(10))
    run = train(tmp_path, *job).ok()
    steps = {path.stem: run.checkpoint(path.stem)["global_step"] for path in (tmp_path / "checkpoints").iterdir()}
    assert steps == {"best": 6, "previous": 12, "last": 15}
    (tmp_path / "result.json").unlink()  # as if killed after the last save
    assert train(tmp_path, *job).ok().result["step"] == 15


def test_a_finished_run_does_nothing_until_it_is_lengthened(text, tmp_path):
    job = [*text, "scheduler=constant"]
    train(tmp_path / "run", *job, "trainer.max_steps=3").ok()
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert "already finished" in train(tmp_path / "run", *job, "trainer.max_steps=3").ok().output
    assert stamps == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    elsewhere = train(tmp_path / "elsewhere", *job, "trainer.max_steps=6", f"ckpt_path={tmp_path / 'run'}").ok()
    reference = train(tmp_path / "reference", *job, "trainer.max_steps=6").ok()
    assert_same_run(train(tmp_path / "run", *job, "trainer.max_steps=6").ok(), reference)
    assert distance(elsewhere.weights, reference.weights) == 0
    assert elsewhere.result["repeat"] == reference.result["repeat"] != []  # Its rates were those of the longer run.


@pytest.mark.parametrize("damage", ["truncate", "flip", "kill_in_save", "full"])
def test_a_bad_save_loses_no_good_checkpoint(text, damage, tmp_path):
    job = [*text, "checkpoint.every_n_steps=1"]
    last = tmp_path / "run" / "checkpoints" / "last.ckpt"
    if damage in ("truncate", "flip"):
        train(tmp_path / "run", *job, kill(5))
        content = bytearray(last.read_bytes())
        weights = next(iter(torch.load(last)["state_dict"].values())).numpy().tobytes()
        content[content.index(weights) + 99] ^= 1
        last.write_bytes(content if damage == "flip" else content[: len(content) // 2])
    else:
        failed = train(tmp_path / "run", *job, probe("Fault", action=damage, step=5, at="save"))
        assert failed.code != 0
        assert damage != "full" or f"cannot write {last}: File too large" in failed.last_line
    run = train(tmp_path / "run", *job).ok()
    assert "resumed at step 4" in run.output
    assert (f"{last} is damaged" in run.output) == (damage in ("truncate", "flip"))
    assert not list(last.parent.glob(".*"))
    assert_same_run(run, train(tmp_path / "reference", *job).ok())


def test_an_unwritable_checkpoint_folder_is_an_error(text, tmp_path):
    os.close(RunDirectory(tmp_path).claim())  # In a folder that is not ours, that name would be refused.
    (tmp_path / "checkpoints").touch()
    run = train(tmp_path, *text, layout=(2, 1))
    assert run.code == 1 and f"cannot write {tmp_path / 'checkpoints' / 'last.ckpt'}" in run.last_line


def test_saves_by_time(text, tmp_path):
    job = [*text, "checkpoint.every_n_minutes=1e-9"]
    assert train(tmp_path, *job, kill(2, rank=-1), layout=(2, 1)).checkpoint()["global_step"] == 2


def test_changed_data_or_batch_size_is_refused_and_the_weights_can_be_reused(text, tables, tmp_path):
    shutil.copytree(tables, tmp_path / "data")
    run = train(tmp_path / "run", *text, probe("Fault", action="SIGTERM", step=0))
    assert run.code == INTERRUPTED
    kept = {name: (run.path / name).read_text() for name in ("config.yaml", "result.json", "metrics.jsonl")}
    refusal = train(run.path, *text, "data.global_batch_size=8").last_line
    assert "data.global_batch_size was 12 and is now 8" in refusal and "init_from=" in refusal
    write_table(tmp_path / "data" / "train.csv", random_rows(29, 9, labels="abcdefg"))
    moved = [*text, f"data.root={tmp_path / 'data'}"]
    assert "the training data changed" in train(run.path, *moved).last_line
    assert kept == {name: (run.path / name).read_text() for name in kept}

    fresh = train(tmp_path / "fresh", *moved, f"init_from={run.path}", probe("Record")).ok()
    first = torch.load(fresh.path / "first.pt")
    assert [name for name in first if not torch.equal(first[name], run.weights[name])] == list(first)[-2:]
    assert fresh.series()[0][0] == 1
    shutil.copy(tables / "train.csv", tmp_path / "data")
    train(run.path, *moved).ok()  # The same data may move.


def test_a_checkpoint_from_a_gpu_opens_on_a_cpu(text, tmp_path, monkeypatch):
    run = train(tmp_path / "run", *text, probe("Fault", action="SIGTERM", step=0))
    saved, path = run.checkpoint(), run.path / "checkpoints" / "last.ckpt"
    with monkeypatch.context() as patch:  # The file's storages get the tag that a GPU gives them.
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(saved, path)
    assert b"cuda:3" in path.read_bytes()
    forked("eval", f"ckpt_path={path}").ok()
    assert_same_run(train(run.path, *text).ok(), train(tmp_path / "reference", *text).ok())


def test_a_checkpoint_of_a_later_format_is_refused(text, tmp_path):
    torch.save({"samestep": {"format": 99}}, tmp_path / "later.ckpt")
    assert "Upgrade" in forked("eval", f"ckpt_path={tmp_path / 'later.ckpt'}").last_line
