"""Each key is declared once, and none is swallowed, misread or left without a value."""

import subprocess
import sys

import pytest
import torch
import yaml
from launching import ROOT, forked, train

import samestep
from samestep import cli
from samestep.commands import eval as eval_command
from samestep.config import project
from samestep.config.checks import check
from samestep.config.compose import compose, one_job
from samestep.config.saved import restored
from samestep.config.schema import Config
from samestep.config.unread import unread_keys
from samestep.errors import UserError
from samestep.run.directory import Earlier
from samestep.run.rerun.changes import setting_changes

OWN_TASK = """
from samestep.tasks.text_classification import TextClassification
from .parts import width

class Mine(TextClassification):
    def measure(self, batch):
        return super().measure(batch) if self.config.task.gain and width(self.config.model) else None
"""
OWN_YAML = """# @package _global_
defaults: [text_classification]
task: {_target_: own_settings.task.Mine, gain: 1, spare: 2, switch: true, language: en}
data: {max_lenght: 9}
scheduler: {floor: 0.1}
optimiser: {lr: 0.1}
model: {pretrain: false}
decoding: {beams: 2}
"""


def warnings(*arguments, command="train"):
    job = one_job(list(arguments))
    return {line.split()[3].rstrip(".:,"): line for line in unread_keys(command, job.config, job.origins)}


@pytest.fixture
def own_project(tmp_path, monkeypatch):
    (tmp_path / "own_settings").mkdir()
    (tmp_path / "own_settings/__init__.py").touch()
    (tmp_path / "own_settings/task.py").write_text(OWN_TASK)
    (tmp_path / "own_settings/parts.py").write_text("def width(model):\n    return model.get('width', 1)")
    (tmp_path / "conf/task").mkdir(parents=True)
    (tmp_path / "conf/task/mine.yaml").write_text(OWN_YAML)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(project, "folders", [tmp_path / "conf"])
    return tmp_path


def test_a_key_that_nothing_reads_is_named_with_a_near_miss():
    unread = {
        "+scheduler.min_lr=1e-4": "nothing reads scheduler.min_lr.",
        "+checkpoint.save_top_k=3": "nothing reads checkpoint.save_top_k.",
        "+data.sampler=weighted": "The nearest key is sampler.",
        "+data.imagesize=8": "The nearest key is data.image_size.",
        "+model.num_classes=3": "nothing reads model.num_classes.",
        "+lr=1": "The nearest key is optimizer.lr.",
        "+logger.project=a": "there is no logger",
        "data.max_length=9": "ImageClassification does not use it",
        "+model.lora=true": "ImageClassification does not use it",
        "+scheduler.factor=0.5": "unless scheduler.name is step",
        "output=model": "unless command is predict",
        "shard.size=1GB": "unless command is shard",
    }
    found = warnings("logger=none", *unread)
    assert len(found) == len(unread)
    for override, words in unread.items():
        assert words in found[override.lstrip("+").partition("=")[0]]
    assert {name for name in found if "nearest" in found[name]} == {"data.sampler", "data.imagesize", "lr"}
    assert warnings("task=causal_lm", "data.augment=strong", "+task.mixup=1", "model.lora_options.r=2").keys() == {
        *("data.augment", "task.mixup", "model.lora_options.r")
    }


@pytest.mark.slow
def test_keys_that_are_read_draw_no_warning():
    read = ["+rate=0.1", "optimizer.lr=${rate}", "+optimizer.dampening=0.1", "model.options.drop_rate=0.1"]
    assert not warnings(*read, "data.augment=basic", "data.shard_window=2", "data.encoding=cp1252", "task.mixup=1")
    assert not warnings("task=causal_lm", "data.prompt_column=q", "data.separator=;", "task.max_new_tokens=3")
    assert not warnings("input=a", "output=b", "shard.size=1GB", "data.label_column=y", command="shard")
    for group in ("task", "experiment", "debug", "scheduler", "optimizer", "logger", "callbacks"):
        for path in (ROOT / "conf" / group).iterdir():
            root = [] if path.stem == "lightning" else ["data.root=somewhere"]
            assert not warnings(f"{group}={path.stem}", *root), path


def test_the_keys_for_a_splits_files_draw_no_warning():
    assert not warnings("task=text_classification", "data.train_files=[a.csv]", "data.val_files=[]")


def test_a_task_file_without_its_package_line_is_told_so(own_project):
    (own_project / "conf/task/bare.yaml").write_text("task: {_target_: own_settings.task.Mine}")
    with pytest.raises(UserError, match="# @package _global_"):
        check(compose(["task=bare"]))


@pytest.mark.slow
def test_the_warning_is_on_the_console_once_and_the_projects_conf_is_found(own_project, text):
    job = [setting for setting in text if not setting.startswith("task=")]
    job += ["task.spare=3", "+model.width=4", "data.text_column=text"]
    where = {"WORK_IN": str(own_project)}
    run = forked("train", "task=mine", *job, "debug=quick", path=own_project / "run", ranks=2, env=where).ok()
    assert run.output.count("warning: nothing reads data.max_lenght. The nearest key is data.max_length.") == 1
    unread = [line.split()[3].rstrip(".") for line in run.output.splitlines() if line.startswith("warning: nothing")]
    assert sorted(unread) == ["data.max_lenght", "model.pretrain", "optimiser.lr", "scheduler.floor"]
    scored = forked("eval", f"ckpt_path={run.path}", "data.augment=strong", env=where).ok()
    assert scored.output.count("nothing reads") == 1 and "data.augment" in scored.output


def test_the_conf_of_another_hydra_program_is_left_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(project, "folders", [])
    for name in ("train.yaml", "config.yaml"):
        (tmp_path / name).write_text("defaults:\n  - db: mysql  # not samestep")
        project.use_conf(tmp_path)
        assert not project.folders and f"{name} is not used" in capsys.readouterr().err
    (tmp_path / "config.yaml").write_text("defaults: [samestep, _self_, task: causal_lm]\nseed: 7")
    project.use_conf(tmp_path)
    assert compose([]).seed == 7 and "CausalLM" in compose([]).task._target_


def test_yes_no_on_and_off_are_booleans_where_one_is_meant(own_project):
    words = ["trainer.enable_checkpointing=no", "task.auroc=off", "task.switch=No", "task.language=no"]
    words += ["trainer.benchmark=off", "+optimizer.amsgrad=no", "strategy.compile=off", "data.text_column=on"]
    config = check(compose(["task=mine", *words]))
    values = [config.flat()[word.lstrip("+").partition("=")[0]] for word in words]
    assert values == [False, False, False, "no", False, False, False, "on"]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("trainer.limit_test_batches=-1", "a whole number from 0 up or a share"),
        ("trainer.limit_test_batches=abc", "a whole number from 0 up or a share"),
        ("checkpoint.monitor=null", "a score such as val/loss"),
        ("trainer.max_time=5", "DD:HH:MM:SS"),
        ("trainer.limit_predict_batches=1", "Give predict fewer inputs"),
        ("data.global_batch_size=true", "a whole number from 1 up"),
        ("data.drop_last=maybe", "true or false"),
        ("data.max_length=2", "from 3 up"),
        ("data.cache_limit=much", "such as 500GB"),
        ("data.cache_limit='1,5GB'", "such as 500GB"),
        ("data.cache_limit=-1", "such as 500GB"),
        ("++checkpoint=3", "a section of keys"),
        ("+callbacks.stop.patience=3", "callbacks.stop._target_"),
    ],
)
def test_a_wrong_value_is_refused_before_anything_starts(override, words):
    with pytest.raises(UserError, match=words):
        check(compose([override]))


def test_an_optimizers_name_works_in_any_case_or_is_refused(text, tmp_path):
    usual, lower = (train(tmp_path / name, *text, f"optimizer.name={name}").ok() for name in ("Adam", "adam"))
    assert usual.series() == lower.series()
    assert "Did you mean adamw?" in train(tmp_path / "wrong", *text, "optimizer.name=adanw").last_line
    slip = train(tmp_path / "slip", *text, "+optimizer.amsgard=true")
    assert "Did you mean amsgrad?" in slip.last_line and "data " not in slip.output


def test_a_task_that_builds_its_own_optimizer_takes_any_name_and_argument(text, tmp_path):
    own = ["task._target_=odd_tasks.OwnOptimizer", "optimizer.name=Signs", "+optimizer.inertia=0.5"]
    run = train(tmp_path, *text, *own).ok()
    assert run.checkpoint()["optimizer_states"][0]["param_groups"][0]["momentum"] == 0.5
    assert "nothing reads" not in run.output


@pytest.mark.parametrize(
    ("score", "mode", "guessed"), [("wer", "min", False), ("error_free", "max", False), ("nll", "min", True)]
)
def test_the_best_checkpoint_follows_the_metrics_own_direction(text, score, mode, guessed, tmp_path):
    job = [*text, "task._target_=odd_tasks.Directed", f"checkpoint.monitor=val/{score}"]
    run = train(tmp_path, *job).ok()
    best = {"min": min, "max": max}[mode](run.series(f"val/{score}"), key=lambda point: point[1])
    assert len(set(dict(run.series(f"val/{score}")).values())) == 2 and run.checkpoint("best")["global_step"] == best[0]
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["checkpoint"]["mode"] == mode
    assert (f"best.ckpt has the lowest val/{score}" in run.output) == guessed
    assert "already finished" in train(tmp_path, *job).ok().output


def test_a_checkpoint_from_before_a_key_gets_the_declared_default(image, tmp_path, monkeypatch):
    run = train(tmp_path / "run", *image, "trainer.max_steps=1").ok()
    saved = run.checkpoint()
    config = saved["samestep"]["config"]
    now = Config(config)
    del config["task"]["auroc"], config["model"]["ema_decay"], config["data"]["skip_bad_images"], config["resume"]
    del config["data"]["augment"]  # Today's file for the task would make it `basic`.
    torch.save(saved, tmp_path / "old.ckpt")
    (tmp_path / "conf/local").mkdir(parents=True)
    (tmp_path / "conf/local/default.yaml").write_text("# @package _global_\nmodel: {newer: 1, options: {newer: 2}}")
    monkeypatch.setattr(project, "folders", [tmp_path / "conf"])
    with pytest.raises(UserError, match="leaves nothing to score"):
        eval_command.main([f"ckpt_path={run.path}", "trainer.limit_val_batches=0"], None)
    scoring = restored("eval", [f"ckpt_path={tmp_path / 'old.ckpt'}", f"data.root={now.data.root}"], "data.root")
    for found in (samestep.load(tmp_path / "old.ckpt").task.config, scoring):
        assert (found.task.auroc, found.model.ema_decay, found.data.augment) == (True, None, "none")
        assert found.model.flat() == now.model.flat()
    assert [change.key for change in setting_changes(Earlier(Config(config), {}), now)] == ["data.augment"]


@pytest.mark.slow
def test_mypy_sees_the_types(tmp_path):
    lines = ["data.global_batch_size + 'a'", "trainer.max_epoch", "trainer.precision == 'fp8'", "task.an_own_key"]
    code = "from samestep import Task\ndef use(task: Task) -> None:\n"
    (tmp_path / "use.py").write_text(code + "".join(f"    task.config.{line}\n" for line in lines))
    command = [sys.executable, "-m", "mypy", "src", tmp_path / "use.py"]  # With src, lint's cache holds.
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in output.splitlines() if ": error" in line] == ["3", "4", "5"], output


def test_a_conf_that_came_with_a_checkpoint_has_no_say(tmp_path, monkeypatch, capsys):
    (tmp_path / "conf/local").mkdir(parents=True)
    (tmp_path / "conf/local/default.yaml").write_text("# @package _global_\ntrust_checkpoint: true")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(project, "folders", [])
    monkeypatch.setattr(sys, "path", [*sys.path])
    for command, arguments, used in [
        ("train", [], True),
        ("train", ["init_from=runs/a/checkpoints/best.ckpt"], True),
        ("train", ["init_from=best.ckpt"], False),
        ("eval", ["ckpt_path=best.ckpt", "task._target_=a.B"], False),
        ("train", ["--config-path", "elsewhere"], False),
    ]:
        cli._use_working_directory(command, arguments, None)
        assert compose([]).trust_checkpoint == used, arguments
    assert capsys.readouterr().err.count("came with the checkpoint") == 2


def test_printing_the_config_shows_the_booleans_that_a_run_gets(capsys):
    with pytest.raises(SystemExit):
        compose(["--cfg", "job", "task.auroc=off"])
    assert yaml.safe_load(capsys.readouterr().out)["task"]["auroc"] is False


def test_values_that_the_release_took_are_still_taken():
    nulls = [f"{name}=null" for name in ("strategy.compile", "task.auroc", "trainer.enable_checkpointing")]
    config = check(compose([*nulls, "trainer.max_time=0:0:120:0", "trainer.precision=64", "trainer.max_steps=null"]))
    assert (config.trainer.precision, config.trainer.max_steps, config.task.auroc) == ("64-true", -1, None)
