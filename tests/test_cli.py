"""The command line: what it prints, what it writes, and what it refuses."""

import csv
import sys

import pytest
import torch
import yaml
from conftest import write_table
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from launching import ROOT, Command, command, forked, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from samestep.config import overrides
from samestep.config.compose import compose
from samestep.errors import UserError


def test_two_ranks_from_the_real_command_line(tmp_path):
    job = ["model.name=timm/test_resnet", "trainer.devices=2", "data.micro_batch_size=16", "trainer.max_steps=12"]
    run = command(*job, cwd=tmp_path).ok()
    (run.path,) = (tmp_path / "runs").iterdir()
    assert "2 CPU ranks on gloo" in run.output
    assert "a global batch of 64 samples = 2 ranks x 2 micro-batches x 16 samples" in run.output
    assert len(run.output.splitlines()) < 28 and "warning" not in run.output.lower()
    assert f"digest   {run.result['digest']}" in run.output
    assert run.result.items() >= {"status": "finished", "step": 12, "world_size": 2, "val/samples": 179}.items()
    assert run.result["train/samples_per_second"] > 0
    assert sorted(path.name for path in (run.path / "logs").iterdir()) == ["rank0.log", "rank1.log"]
    assert yaml.safe_load((run.path / "config.yaml").read_text())["about"]["libraries"]["torch"] in torch.__version__
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("train/loss")
    assert [(event.step, pytest.approx(event.value)) for event in events] == run.series()
    assert run.checkpoint("best")["samestep"]["format"] == 3


@pytest.mark.slow
def test_the_default_resnet152_learns_the_digits(tmp_path):
    """`python train.py`, for two of its four epochs. Its threads must not spin while another test has the core."""
    threads = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}
    with Command("trainer.max_epochs=2", path=tmp_path, env=threads) as job:
        job.process.wait(900)
        run = job.finish().ok()
    assert "resnet152, from scratch, 58.2M parameters" in run.output and run.result["val/accuracy"] > 0.7


def test_help_imports_no_torch():
    code = "import sys; from samestep.cli import run; run(['eval', '-h']); run([]); assert 'torch' not in sys.modules"
    assert "ckpt_path" in command(program=(sys.executable, "-c", code)).ok().output


def test_own_images_get_the_defaults_of_real_work():
    for config, expected in [(compose([]), (32, "none", False)), (compose(["data.root=x"]), (224, "basic", True))]:
        assert (config.data.image_size, config.data.augment, config.model.pretrained) == expected


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("optimiser.lr=1", "Did you mean optimizer.lr?"),
        ("trainer.max_epoch=1", "Did you mean trainer.max_epochs?"),
        ("data.batch_size=8", "Set data.global_batch_size"),
        ("+data.batch_size=8", "Set data.global_batch_size"),
        ("data.root=/no/such/folder", "/no/such/folder does not exist"),
        ("data.global_batch_size=0", "a whole number from 1 up"),
        ("optimizer=lion", "Choose from: adamw, sgd"),
        ("trainer.precision=bf16-true", "32-true or bf16-mixed"),
        ("trainer.accelerator=gpu", "this machine shows 0"),
        ("trainer.num_nodes=2", "needs cluster=slurm, srun or torchrun"),
        ("data.text_column=body", "no column 'body'. It has: 'text', 'label'"),
        ("model.options.hiden_size=3", "Did you mean hidden_size?"),
        ("checkpoint.monitor=val/acuracy", "Did you mean val/accuracy?"),
        ("optimizer.lr=1e30", "non-finite"),
        ("ckpt_path=/no/such.ckpt", "/no/such.ckpt does not exist"),
        ("epochs", "key=value"),
    ],
)
def test_bad_input_gets_a_short_error(text, override, words, tmp_path):
    run = train(tmp_path, *text, override)
    assert run.code != 0
    assert words in run.last_line and "Traceback" not in run.output, run.output


def test_a_label_that_only_validation_has_is_refused_by_name(text, tmp_path):
    write_table(tmp_path / "train.csv", [("w1", "spam"), ("w2", "ham")])
    write_table(tmp_path / "val.csv", [("w1", "Spam")])
    run = train(tmp_path / "run", *text, f"data.root={tmp_path}", layout=(2, 1))
    assert "'Spam'. Did you mean spam?" in run.last_line
    assert run.output.count("error:") == 1 and run.result["status"] == "failed"


@given(st.text("ab/ 图é=,()[]{}'\"~\\:#*", min_size=1).map("x{}".format))
def test_any_path_passes_through_hydra(path):
    (parsed,) = OverridesParser.create().parse_overrides(overrides.prepare([f"data.root={path}"]))
    assert parsed.value() == path


def test_the_csv_logger(text, tmp_path):
    run = train(tmp_path, *text, "logger=csv").ok()
    rows = csv.DictReader((tmp_path / "csv" / "metrics.csv").read_text().splitlines())
    assert [(int(row["step"]), float(row["train/loss"])) for row in rows if row["train/loss"]] == run.series()


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_extra_says_what_to_install(name, monkeypatch, tmp_path):
    from samestep.run.training.loggers import build_logger

    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UserError, match=rf"pip install -e '.\[{name}\]'"):
        build_logger(compose([f"logger={name}"]).logger, tmp_path, 0, 0)


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "conf" / "debug").iterdir()))
def test_debug_configs_run(text, name, tmp_path):
    assert forked("train", *text, f"debug={name}", path=tmp_path).ok().result["status"] == "finished"
