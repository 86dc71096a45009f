"""`samestep compare`, on real runs, on the first release's, and on copies of those with planted differences."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from launching import ROOT, forked, train
from test_report import HOSTILE, Page

from samestep.commands import compare as command
from samestep.errors import UserError

RELEASE = Path(__file__).parent / "release" / "c78a0b3"


@pytest.fixture
def compare(capsys, tmp_path, monkeypatch):
    """Gives the console's table as a dict of rows, and the text below it as one line."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capsys.readouterr()
        assert command.main([*map(str, arguments)], None) == 0
        table, _, text = capsys.readouterr().out.partition("\n\n")
        rows = [re.split(r"  +", line) for line in table.split("\n")]
        return {row[0]: row[1:] for row in rows}, " ".join(text.split())

    return call


@pytest.fixture(scope="module")
def runs(text, tmp_path_factory):
    """Six steps with dropout and K = 2."""
    folder, fixed = tmp_path_factory.mktemp("runs"), "trainer.deterministic=true"
    return {
        "alone": train(folder / "alone", *text, fixed, layout=(1, 2)).ok(),
        "spread": train(folder / "spread", *text, fixed, "trainer.log_every_n_steps=2", layout=(2, 1)).ok(),
        "whole": train(folder / "whole", *text, fixed, layout=(1, 1)).ok(),
    }


def copy(source, target, loss=None, keep=None, result=None, settings=None, about=None):
    """With the loss of some steps multiplied, only the steps in `keep`, and other entries in the other two files."""
    target = Path(shutil.copytree(source, target, ignore=shutil.ignore_patterns("checkpoints")))
    lines = [json.loads(line) for line in (target / "metrics.jsonl").read_text().splitlines()]
    for line in lines:
        if "train/loss" in line:
            line["train/loss"] *= (loss or {}).get(line["step"], 1)
    kept = (line for line in lines if keep is None or line["step"] in keep)
    (target / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in kept))
    was = json.loads((target / "result.json").read_text())
    (target / "result.json").write_text(json.dumps(was | (result or {})))
    config = yaml.safe_load((target / "config.yaml").read_text())
    for key, value in (settings or {}).items():
        section, _, name = key.rpartition(".")
        (config[section] if section else config)[name] = value
    config["about"] |= about or {}
    (target / "config.yaml").write_text(yaml.safe_dump(config))
    return target


def test_real_runs_are_the_same_on_two_layouts_and_part_with_another_k(runs, compare):
    alone, spread, whole = runs.values()
    before = {path: path.read_bytes() for path in alone.path.glob("*.*") if path.is_file()}
    rows, text = compare(alone.path, spread.path, whole.path)
    assert rows["run"] == ["alone", "spread", "whole"]
    assert rows["trainer.accumulate_grad_batches"] == ["2", "1", "1"]
    assert not rows.keys() & {"seed", "optimizer.lr", "run_dir", "training data"}
    assert rows["val/loss"] == [f"{run.result['val/loss']:.4f}" for run in runs.values()]
    assert f"alone and spread are the same run: their final weights have the digest {alone.result['digest']}" in text
    assert "alone and whole part at step 1," in text and "K, the micro-batches in a step (2 and 1)" in text
    page = Page(Path("compare.html"))
    assert page.is_inert() and {"train/loss", "val/accuracy", "How far apart"} <= set(page.texts)
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize(
    ("loss", "keep", "expected", "alarm"),
    [
        ({4: 1.25}, None, ["part at step 4, where train/loss", "difference of 0.2.", "a real difference:"], True),
        ({2: 1 + 1e-7}, None, ["part at step 2,", "be drift", "at most 1e-07 up to step 6"], False),
        ({2: 1 + 1e-7, 3: 1.00001, 4: 1.01}, None, ["part at step 2,", "grown to 0.0099 by step 4"], False),
        ({2: 1 + 1e-7, 5: 2}, None, ["part at step 2,", "at step 5 it leaps from 1e-07 to 0.5"], False),
        ({4: 1.25, 5: 1.25}, [2, 5], ["between steps 3 and 5", "may or may not", "log_every_n_steps=1"], False),
        ({5: 1.25}, [5], ["between steps 1 and 5"], False),
        ({5: 1.25}, [2, 4], ["the 2 steps that both logged, from 2 to 4, but their final weights differ"], False),
        ({}, [], ["logged no step in common, but their final weights differ"], False),
    ],
)
def test_the_first_step_is_named_and_judged(runs, compare, loss, keep, expected, alarm):
    free = {"trainer.deterministic": False, "data.num_workers": 3, "data.root": "/moved"}
    other = copy(runs["alone"].path, "other", loss, keep, {"digest": "0" * 16}, free, {"fixed_order": False})
    _, text = compare(runs["alone"].path, other)
    assert all(part in text for part in expected), text
    assert Page(Path("compare.html")).classes().count("alarm") == alarm


def test_the_fixed_order_allows_no_drift(runs, compare):
    other = copy(runs["alone"].path, "other", {3: 1 + 1e-7}, result={"digest": "0" * 16})
    assert "no bit should differ" in compare(runs["alone"].path, other)[1]
    assert "alarm" in Page(Path("compare.html")).classes()


def test_what_defines_a_run_is_more_than_its_settings(runs, compare):
    source = runs["alone"].path
    inputs = yaml.safe_load((source / "config.yaml").read_text())["about"]["inputs"]

    def text(name, digest="0" * 16, **changes):
        return compare(source, copy(source, name, {5: 2}, result={"digest": digest}, **changes))[1]

    assert "differ in the training data. They part at step 5" in text("a", about={"inputs": inputs | {"train": "x"}})
    rate = {"step": 4, "what": "optimizer.lr", "was": 0.1, "now": 0.003}
    assert "differ in what was changed on a resume" in text("b", about={"changes": [rate]})
    layout = {"step": 4, "what": "the layout", "was": "2 x 1 on cpu", "now": inputs["layout"]}
    assert "no bit should differ" in text("c", about={"changes": [layout]})
    assert "split into micro-batches" in text("d", about={"changes": [layout | {"was": "3 x 1 on cpu"}]})
    assert "other versions, of torch" in text("e", about={"libraries": {"torch": "1.0"}})
    same = text("f", runs["alone"].result["digest"], settings={"trainer.gradient_clip_val": 1e9})
    assert "same final weights, although they differ in trainer.gradient_clip_val" in same


def test_unfinished_and_failed_runs(runs, compare):
    killed = copy(runs["alone"].path, "killed", keep=range(5))
    (killed / "result.json").unlink()
    with (killed / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "tra')
    Path("stillborn").mkdir()
    Path("stillborn/result.json").write_text(json.dumps({"status": "failed", "step": 0, "error": HOSTILE}))
    rows, text = compare(runs["alone"].path, killed, "stillborn")
    assert rows["status"] == ["finished", "not ended", "failed"] and rows["scored at step"] == ["6", "3", "-"]
    assert rows["val/loss"][1] == f"{dict(runs['alone'].series('val/loss'))[3]:.4f}" and "seed" not in rows
    assert "at every step from 1 to 4. Their weights are not compared, because killed has not finished" in text
    assert f"stillborn failed: {HOSTILE}" in text and Page(Path("compare.html")).is_inert()


def test_an_evaluation_shows_no_settings_of_training(runs, compare):
    scored = forked("eval", f"ckpt_path={runs['alone'].path}", path=Path("scored").absolute()).ok()
    rows, _ = compare(runs["alone"].path, scored.path)
    assert rows["val/loss"][1] == f"{scored.result['val/loss']:.4f}" and rows["digest"][1] == "-"
    assert "ckpt_path" in rows and not [key for key in rows if key.startswith(("optimizer.", "trainer.max_"))]


def test_the_first_release_and_other_tasks(runs, compare):
    rows, text = compare(RELEASE / "sweep")
    assert rows["run"] == ["sweep/0", "sweep/1"] and rows["optimizer.lr"] == ["0.01", "0.001"]
    assert "differ in optimizer.lr" in text
    _, text = compare(RELEASE / "sweep/0", copy(RELEASE / "sweep/0", "again"))
    assert "at every step from 1 to 13" in text and "recorded no digest" in text
    rows, text = compare(*sorted(RELEASE.glob("stopped/*")), runs["alone"].path, "output=pages/all.html")
    assert rows["status"] == [*["interrupted"] * 6, "finished"] and "No two of these runs" in text
    assert rows["val/perplexity"] == ["43.6355", *"-" * 6] and Page(Path("pages/all.html")).is_inert()


def test_a_sweep_of_many_jobs_has_a_row_and_a_curve_for_each(compare):
    for job in range(30):
        copy(RELEASE / "sweep/0", f"many/{job}", settings={"seed": job}, result={"val/mae": None})
    Path("many/sweep.json").write_text(json.dumps({"format": 1, "jobs": [{"folder": str(n)} for n in range(31)]}))
    rows, text = compare("many")
    assert dict(zip(rows["run"], rows["many/29"], strict=True)).items() >= {"seed": "29", "val/mae": "n/a"}.items()
    assert "many/30 is left out" in text
    page = Page(Path("compare.html"))
    styles = [attributes["style"] for tag, attributes in page.tags if tag == "g"]
    assert len(styles) == 30 * page.classes().count("chart") and len(set(styles)) == 25
    assert "the other 6" in page.texts


def test_short_errors(compare):
    run, other = copy(RELEASE / "sweep/0", "runs/a"), RELEASE / "sweep/1"
    for name, content in {"foreign": "lr: 3\n", "broken": "a: [", "newer": "about: {format: 99}"}.items():
        Path(name).mkdir()
        Path(name, "config.yaml").write_text(content)
    Path("empty").mkdir()
    Path("notes.txt").touch()
    cases = {
        "given no run": [],
        "given one run": [run],
        "named twice": [run, "runs/../runs/a"],
        "nowhere does not exist": [run, "nowhere"],
        "empty holds no run and no sweep": [run, "empty"],
        "notes.txt is a file": [run, "notes.txt"],
        r"give runs/\*/": [other, "runs"],
        "part of a run": [run, other / "checkpoints/best.ckpt"],
        "foreign is no run": [run, "foreign"],
        "broken is no run": [run, "broken"],
        "format 99": [run, "newer"],
        "and not seed=1": [run, other, "seed=1"],
        "must name an .html file": [run, other, "output=runs/a/result.json"],
        "not overwritten": [run, other, "output=runs/a/report.html"],
        "cannot write": [run, other, "output=notes.txt/page.html"],
    }
    for message, arguments in cases.items():
        with pytest.raises(UserError, match=message):
            compare(*arguments)
    assert not Path("compare.html").exists()


def test_the_command_imports_no_torch(tmp_path):
    code = "import sys; from samestep.cli import run; run(sys.argv[1:]); assert 'torch' not in sys.modules"
    arguments = ["compare", RELEASE / "sweep", f"output={tmp_path / 'page.html'}"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, cwd=ROOT, capture_output=True)
    assert "sweep/1" in Page(tmp_path / "page.html").texts
