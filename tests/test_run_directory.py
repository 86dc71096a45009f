"""A folder that holds the user's own files under our names is refused, and is left as it was."""

import shutil
from pathlib import Path

import pytest
import torch
from launching import forked

from samestep.errors import UserError
from samestep.run.directory import check_run_dir, check_sweep_dir

RELEASES = Path(__file__).parent / "release"
THEIRS = {
    "config.yaml": "seed: 3\nlr: 0.1\n",
    "metrics.jsonl": '{"step": 1, "loss": 2}\n',
    "result.json": '{"status": "finished", "accuracy": 0.9}',
    "checkpoints/last.ckpt": "weights",
    "report.html": "<p>mine",
    "details.json": "{}",
    "csv/metrics.csv": "a,b",
    ".ranks/notes": "mine",
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", THEIRS)
def test_each_of_our_names_is_refused(name, tmp_path):
    with pytest.raises(UserError, match=f"holds {name.partition('/')[0]}"):
        check_run_dir(write(tmp_path, {name: THEIRS[name], ".lock": ""} if "ranks" not in name else {name: "mine"}))


def test_the_checkpoints_of_a_plain_trainer_are_refused(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    torch.save({"state_dict": {}, "callbacks": {"ModelCheckpoint": {}}}, tmp_path / "checkpoints/last.ckpt")
    with pytest.raises(UserError, match="holds checkpoints"):
        check_run_dir(tmp_path)


@pytest.mark.parametrize(
    ("command", "more", "name"),
    [
        ("train", ["run_dir={}"], "config.yaml"),
        ("eval", ["run_dir={}"], "result.json"),
        ("train", ["-m", "seed=0,1", "hydra.sweep.dir={}"], "means.csv"),
        ("train", ["-m", "seed=0,1", "run_dir={}"], "1/metrics.jsonl"),
    ],
)
def test_a_command_is_refused_before_it_writes(command, more, name, text, tmp_path):
    before = contents(write(tmp_path, {name: "mine", "multirun.yaml": "mine", ".env.old": "mine"}))
    run = forked(command, *text, *(setting.format(tmp_path) for setting in more))
    assert run.code == 2 and f"holds {Path(name).name}, which samestep did not write" in run.last_line, run.output
    assert contents(tmp_path) == before


def test_other_names_are_welcome(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    check_run_dir(write(tmp_path, {"notes.txt": "", "logs/slurm-1.out": "", "csv/train.csv": ""}))
    check_sweep_dir(tmp_path)


def test_what_the_releases_wrote_is_ours_whole_or_in_part(tmp_path):
    runs = [path.parent for path in RELEASES.glob("*/stopped/*/checkpoints")]
    assert {run.parts[-3] for run in runs} == {"c78a0b3", "e5e2943", "e5e2943_misread"}
    for number, run in enumerate(runs):
        check_run_dir(run)
        check_run_dir(shutil.copytree(run / "checkpoints", tmp_path / str(number) / "checkpoints").parent)
    for sweep in RELEASES.glob("**/sweep.json"):
        check_sweep_dir(sweep.parent)


def test_a_run_killed_at_its_start_is_ours_but_not_the_config_that_it_found(tmp_path):
    killed = write(tmp_path, {".lock": "", ".ranks/0": "", "logs/rank0.log": "", "metrics.jsonl": '{"st'})
    check_run_dir(killed)
    with pytest.raises(UserError, match=r"holds config\.yaml,"):
        check_run_dir(write(killed, {"config.yaml": THEIRS["config.yaml"]}))
