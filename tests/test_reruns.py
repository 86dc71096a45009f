"""One rule for running again in a run's directory, and nothing earlier is lost by it."""

import csv
import json
import re
import shutil

import pytest
import torch
import yaml
from conftest import random_rows, write_images, write_table
from damage import damage
from launching import assert_same_run, forked, start_forked, train
from PIL import Image
from probes import probe
from safetensors.torch import load_file, save_file

from samestep.commands import train as train_command
from samestep.processes import INTERRUPTED, StopRequest

WORSENING = ["task._target_=odd_tasks.Worsening", "checkpoint.monitor=val/loss", "trainer.max_epochs=9"]


def killed(step, at="start"):
    return {"FAULT": json.dumps({"action": "SIGKILL", "step": step, "at": at})}


def files(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.suffix in (".json", ".jsonl", ".yaml", ".ckpt")
    }


@pytest.fixture
def job(text, tables, tmp_path):
    """On data of its own, which a test may edit."""
    root = shutil.copytree(tables, tmp_path / "data")
    return [*text, f"data.root={root}", "checkpoint.every_n_steps=1", probe("Planned")]


def edit_a_label(path):
    path.write_text(re.sub(r",a\n", ",b\n", path.read_text(), count=1))


def test_a_finished_run_does_not_pass_for_another(job, tmp_path):
    shutil.copy(tmp_path / "data" / "val.csv", tmp_path / "data" / "test.csv")
    run = train(tmp_path / "run", *job).ok()
    before = files(run.path)
    for change in (
        *("trainer.gradient_clip_val=0.1", "trainer.precision=bf16-mixed", f"init_from={run.path}", "seed=1"),
        *("checkpoint.monitor=val/loss", "trainer.max_epochs=1", "callbacks=early_stopping"),
    ):
        again = train(run.path, *job, change)
        assert again.code and change.partition("=")[0] in again.last_line, again.output
    assert train(run.path, *job, "optimizer.lr=1", "resume.allow=[optimizer.lr]").code
    for split, words in [("train", "training"), ("val", "validation"), ("test", "test")]:
        content = (table := tmp_path / "data" / f"{split}.csv").read_bytes()
        edit_a_label(table)
        again = train(run.path, *job)
        assert again.code == 2 and f"the {words} data changed" in again.last_line
        table.write_bytes(content)
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    free = [
        f"data.root={moved}",
        "data.num_workers=1",
        "logger=csv",
        "watchdog.timeout=9",
        "trainer.max_time=00:01:00:00",
    ]
    assert "already finished" in train(run.path, *job, *free, layout=(2, 1)).ok().output
    assert files(run.path) == before


@pytest.mark.slow
def test_a_finished_sweep_does_not_pass_for_another(job, monkeypatch, tmp_path):
    monkeypatch.setattr("samestep.sweep.jobs.start", start_forked)
    stop = StopRequest.__new__(StopRequest)
    stop.signal = 0
    sweep, summary = ["-m", *job, f"hydra.sweep.dir={tmp_path / 'sweep'}"], tmp_path / "sweep" / "summary.csv"

    def statuses():
        return {
            row["job"]: (row["status"], bool(row["val/loss"]))
            for row in csv.DictReader(summary.read_text().splitlines())
        }

    assert train_command.main([*sweep, "seed=0,1", "trainer.max_time=00:00:00:00"], stop) == INTERRUPTED
    assert statuses() == dict.fromkeys("01", ("interrupted", False))  # The limit is each job's own.
    assert train_command.main([*sweep, "seed=0,1"], stop) == 0
    before = summary.read_text()
    run = forked("train", *sweep, "seed=0,1", "trainer.gradient_clip_val=0.1")
    assert run.code == 2 and "trainer.gradient_clip_val was unset and is now 0.1" in run.last_line
    edit_a_label(tmp_path / "data" / "val.csv")
    assert "the validation data changed" in forked("train", *sweep, "seed=0,1").last_line
    assert summary.read_text() == before
    assert train_command.main([*sweep, "seed=2,3"], stop) == 0
    assert statuses() == dict.fromkeys("01", ("outdated", False)) | dict.fromkeys("23", ("finished", True))


def test_what_may_change_is_said_and_recorded_and_the_rest_is_refused(job, tmp_path):
    train(path := tmp_path / "run", *job, env=killed(2))
    for change, words in [
        ("+optimizer.amsgrad=true", "optimizer.amsgrad was unset and is now True"),
        ("trainer.limit_train_batches=1", "was 1.0 and is now 1."),
        ("optimizer.lr=0.1", "resume.allow=[optimizer.lr]"),
        ("resume.allow=[optimiser.lr]", "Did you mean optimizer.lr?"),
        (f"ckpt_path={path}/checkpoints/previous.ckpt", "has checkpoints of its own"),
        (f"init_from={path}", "init_from was unset"),
    ]:
        refused = train(path, *job, change)
        assert refused.code and words in refused.last_line, refused.output
    second = [*job, "trainer.gradient_clip_val=0.1", "trainer.precision=bf16-mixed"]
    output = train(path, *second, env=killed(4)).output
    assert "after step 2: trainer.precision was 32-true and is now bf16-mixed" in output
    run = train(path, *second, "+optimizer.amsgrad=true", "resume.allow=[optimizer.amsgrad]", layout=(1, 2)).ok()
    assert sorted((change["step"], change["what"], change["now"]) for change in run.result["changes"]) == [
        *[(2, "trainer.gradient_clip_val", 0.1), (2, "trainer.precision", "bf16-mixed")],
        *[(4, "optimizer.amsgrad", True), (4, "the layout", "1 x 2 on cpu")],
    ]
    assert yaml.safe_load((path / "config.yaml").read_text())["about"]["changes"] == run.result["changes"]
    assert "trainer.gradient_clip_val</td>" in (path / "report.html").read_text()
    (optimizer,) = run.checkpoint()["optimizer_states"]
    assert optimizer["param_groups"][0]["amsgrad"] and optimizer["state"][0]["max_exp_avg_sq"].any()
    assert optimizer["state"][0]["step"] == 6


def test_the_advice_for_a_non_finite_loss_can_be_followed(job, tmp_path):
    job = [*job, "scheduler=constant"]
    diverging = ["task._target_=odd_tasks.Overflowing", "+task.overflows=[3]", "trainer.skip_limit=1"]
    failed = train(tmp_path / "run", *job, *diverging)
    assert failed.code == 1 and "resume.allow=[optimizer.lr]" in failed.last_line
    mended = ["task._target_=odd_tasks.Overflowing", "+task.overflows=[]", "resume.allow=[optimizer.lr,task]"]
    run = train(tmp_path / "run", *job, *mended, "optimizer.lr=1e-4").ok()
    assert "the learning rate jumps from 0.003 to 0.0001" in run.output
    rates = {"SWITCH": json.dumps([[3e-3, None]] * 2 + [[1e-4, None]] * 4)}
    assert_same_run(run, train(tmp_path / "unbroken", *job, probe("Switch"), env=rates).ok())


def test_another_optimizer_or_other_data_goes_on_if_allowed_but_other_labels_do_not(job, tmp_path):
    train(path := tmp_path / "run", *job, env=killed(2))
    write_table(tmp_path / "data" / "train.csv", random_rows(29, 5, labels="abcdefg"))
    assert "the labels have changed" in train(path, *job, "resume.allow=[data.root]").last_line
    write_table(tmp_path / "data" / "train.csv", random_rows(29, 5))
    assert "resume.allow=[data.root]" in train(path, *job).last_line
    assert "does not fit the model" in train(path, *job, "model.lora=true", "resume.allow=[data,model]").last_line
    run = train(path, *job, "optimizer=sgd", "resume.allow=[data.root,optimizer]").ok()
    assert "starts without the state" in run.output and "the training data" in str(run.result["changes"])
    assert run.checkpoint()["optimizer_states"][0]["state"][0].keys() == {"momentum_buffer"}


def test_a_replaced_image_is_noticed_among_many(image, tmp_path):
    paths = sorted(write_images(tmp_path / "data" / "train", 600, 0).glob("*/*"))
    job = [*image, f"data.root={tmp_path / 'data'}", "trainer.max_steps=1"]
    train(tmp_path / "run", *job).ok()
    Image.new("RGB", (9, 9)).save(paths[1])  # The fingerprint reads 256 files, and this is not one of them.
    assert "content of the training data changed" in train(tmp_path / "run", *job).last_line


@pytest.mark.parametrize(
    "change", ["checkpoint.monitor=val/samples checkpoint.mode=min", "checkpoint.mode=max", "val.csv"]
)
def test_the_best_is_judged_anew_when_scores_cannot_be_compared(job, change, tmp_path):
    """The loss is lowest at step 6, by far, and the kill comes after step 10."""
    job = [*job, *WORSENING, "trainer.max_epochs=5"]
    train(tmp_path / "run", *job, env=killed(10))
    assert "Did you mean val/loss?" in train(tmp_path / "run", *job, "checkpoint.monitor=val/los").last_line
    if change == "val.csv":
        edit_a_label(tmp_path / "data" / change)
    run = train(tmp_path / "run", *job, *(change.split() if "=" in change else [])).ok()
    assert "best.ckpt is judged anew" in run.output
    assert run.checkpoint("best")["global_step"] == (15 if change == "checkpoint.mode=max" else 12)
    assert run.checkpoint("earlier-best-step6")["global_step"] == 6


def test_a_damaged_best_is_mended_from_its_twin_or_named(job, tmp_path):
    job = [*job, *WORSENING, "trainer.max_epochs=4"]
    train(tmp_path / "first", *job, env=killed(7))
    path = shutil.copytree(tmp_path / "first", tmp_path / "run")  # A copy has no hard links.
    damage(best := path / "checkpoints" / "best.ckpt")
    run = train(path, *job).ok()
    assert f"{best} is damaged" in run.output and run.checkpoint("best")["global_step"] == 6
    damage(best)
    before = files(path)
    again = train(path, *job)
    assert again.code and f"{best} is damaged" in again.last_line and files(path) == before


@pytest.mark.parametrize(
    ("settings", "kills", "end"),
    [
        (["trainer.min_epochs=5"], [(10, "start"), (15, "validation")], 15),
        (["trainer.min_steps=11"], [(10, "start"), (11, "validation")], 11),
        (
            ["callbacks.early_stopping.check_on_train_epoch_end=null", "callbacks.early_stopping.patience=2"],
            [(9, "start")],
            12,
        ),
    ],
)
def test_early_stopping_ends_where_stock_lightning_does_despite_kills(job, settings, kills, end, tmp_path):
    """The loss first worsens at step 9. The ends are those of Lightning's own loop, which the release ran."""
    job = [*job, *WORSENING, "callbacks=early_stopping", "callbacks.early_stopping.patience=1", *settings]
    for kill in kills:
        assert train(tmp_path / "run", *job, env=killed(*kill)).code < 0
    run, reference = (train(tmp_path / name, *job).ok() for name in ("run", "reference"))
    assert (reference.result["step"], run.result["step"]) == (end, end)
    assert_same_run(run, reference)


@pytest.mark.slow
def test_a_raised_patience_takes_effect(job, tmp_path):
    job = [*job, *WORSENING, "callbacks=early_stopping"]
    stopped = train(tmp_path / "run", *job, "callbacks.early_stopping.patience=2").ok()
    assert stopped.result["step"] == 12
    reason = stopped.result["reason"]
    assert re.fullmatch(r"stopped early, after 12 of \d+ steps, because val/loss has not fallen .* of 2", reason)
    assert reason in stopped.output and reason in (stopped.path / "report.html").read_text()
    for change in (
        "callbacks.early_stopping.patience=1",
        "callbacks.early_stopping.min_delta=0.1",
        "trainer.max_epochs=20",
    ):
        assert (
            "no step is left" in train(tmp_path / "run", *job, "callbacks.early_stopping.patience=2", change).last_line
        )
    run, reference = (
        train(tmp_path / name, *job, "callbacks.early_stopping.patience=4").ok() for name in ("run", "ref")
    )
    assert run.result["step"] == 18
    assert_same_run(run, reference)


@pytest.mark.parametrize(
    "limit",
    [
        "trainer.max_time=00:00:00:00",
        "+callbacks.timer={_target_:lightning.pytorch.callbacks.Timer,duration:{seconds:0}}",
    ],
)
@pytest.mark.slow
def test_a_run_that_its_time_limit_cuts_is_interrupted_and_continues(job, limit, tmp_path):
    job = [*job, "trainer.max_steps=4"]
    for step in (1, 2, 3):
        run = train(tmp_path / "run", *job, limit, layout=(2, 1))
        assert (run.code, run.result["status"], run.result["step"]) == (INTERRUPTED, "interrupted", step)
    run = train(tmp_path / "run", *job, limit, layout=(2, 1)).ok()
    assert_same_run(run, train(tmp_path / "reference", *job, layout=(2, 1)).ok())


@pytest.mark.slow
def test_no_failure_at_start_up_costs_the_earlier_result(job, tmp_path):
    run = train(tmp_path / "run", *job).ok()
    before, result, longer = files(run.path), run.result, [*job, "trainer.max_epochs=4"]
    faults = [probe("Broken", hook=hook) for hook in ("setup", "on_train_start", "on_before_backward")]
    for fault in (*faults, "logger.name=other"):
        assert train(run.path, *longer, fault).code == (2 if "logger" in fault else 1)
        assert files(run.path) == before
    signalled = probe("Fault", action="SIGTERM", step=6, at="validation")
    assert train(run.path, *longer, "trainer.num_sanity_val_steps=1", signalled).code == INTERRUPTED
    assert files(run.path) == before
    output = train(run.path, *longer, "scheduler.name=linear").ok().output
    assert json.loads((run.path / "earlier-result-step6.json").read_text()) == result
    rates = dict(run.series("train/lr"))
    assert (
        f"jumps from {rates[6]:.3g} to {rates[7]:.3g}, because the schedule now spans 12 steps instead of 6" in output
    )


def test_eval_keeps_off_a_training_run_that_has_no_checkpoints(job, tmp_path):
    run, other = (
        train(tmp_path / "run", *job, "trainer.enable_checkpointing=false").ok(),
        train(tmp_path / "other", *job),
    )
    assert "holds a training run" in forked("eval", f"ckpt_path={other.path}", path=run.path).last_line
    assert "no step is left" in train(run.path, *job, "trainer.max_epochs=1").last_line
    edit_a_label(tmp_path / "data" / "train.csv")
    assert "the training data changed" in train(run.path, *job, "trainer.enable_checkpointing=false").last_line


@pytest.mark.slow
def test_first_weights_that_changed_block_no_resume_but_are_named(job, bert, tmp_path):
    source, model = (
        train(tmp_path / "source", *job, "trainer.max_steps=1").ok(),
        shutil.copytree(bert, tmp_path / "bert"),
    )
    train(tmp_path / "run", *job, f"init_from={source.path}", env=killed(2))
    train(source.path, *job, "trainer.max_steps=2", "checkpoint.monitor=val/loss").ok()
    assert "only step 0 reads, changed" in train(tmp_path / "run", *job, f"init_from={source.path}").ok().output
    other = shutil.copy(source.path / "checkpoints" / "previous.ckpt", tmp_path)
    assert "init_from was" in train(tmp_path / "run", *job, f"init_from={other}", "trainer.max_epochs=3").last_line

    train(tmp_path / "pretrained", *job, f"model.name={model}").ok()
    weights = load_file(model / "model.safetensors")
    save_file({name: 2 * tensor for name, tensor in weights.items()}, model / "model.safetensors", {"format": "pt"})
    assert "the weights in model.name" in train(tmp_path / "pretrained", *job, f"model.name={model}").last_line


def test_scores_in_a_result_are_those_of_its_last_step(job, tmp_path):
    stopping = ["callbacks=early_stopping", "callbacks.early_stopping.check_on_train_epoch_end=true"]
    settings = [*WORSENING, *stopping, "callbacks.early_stopping.patience=1", "trainer.val_check_interval=2"]
    run = train(tmp_path / "run", *job, *settings).ok()  # The loss worsens at step 8, and the epoch ends at 9.
    assert run.series("val/loss")[-1] == (9, run.result["val/loss"]) and run.result["step"] == 9
    run = train(run.path, *job, *WORSENING, "trainer.max_epochs=4", "trainer.limit_val_batches=0").ok()
    assert run.result["step"] == 12 and "val/loss" not in run.result


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_step_is_written_once(job, strategy, tmp_path):
    settings = [f"strategy={strategy}", "checkpoint.every_n_minutes=1e-9", "trainer.val_check_interval=2"]
    run = train(
        tmp_path / "run", *job, *WORSENING, "trainer.max_steps=6", *settings, probe("Saves"), layout=(2, 1)
    ).ok()
    assert (run.path / "saves0").read_text().split() == list("123456")
    best, last = (run.path / "checkpoints" / f"{name}.ckpt" for name in ("best", "last"))
    pairs = zip(sorted(best.iterdir()), sorted(last.iterdir()), strict=True) if best.is_dir() else [(best, last)]
    assert all(one.samefile(other) for one, other in pairs)
    assert torch.load(best / "meta.pt" if best.is_dir() else best)["global_step"] == 6
    if strategy == "fsdp":  # A file that only one of the two has lost comes back from the other.
        (best / "__1_0.distcp").unlink()
        again = train(run.path, *job, *WORSENING, "trainer.max_steps=6", *settings, probe("Saves"), layout=(2, 1))
        assert f"{best} is damaged" in again.ok().output and (best / "__1_0.distcp").exists()
