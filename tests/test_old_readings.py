"""Runs that e5e2943 stored on files and models that it misread. release/make_misread.py wrote them."""

import json
import shutil
from pathlib import Path

import pytest
from launching import distance, forked
from safetensors.torch import load_file
from test_release import assert_same_predictions, same_dropout

import samestep

pytestmark = pytest.mark.slow
SAMPLES = Path(__file__).parent / "release" / "e5e2943_misread"
RUNS = json.loads((SAMPLES / "samples.json").read_text())
STATEMENT = "samestep 0.2 wrote this run, and CHANGELOG.md lists what it misread"
PREDICTS_OTHERWISE = ("pad_id", "left_padding", "zero_tag", "alpaca", "turned")
HAS_OTHER_SAMPLES = ("zero_tag", "alpaca", "thousands", "braces", "word_rows")
REFUSALS = {"thousands": "1.2 with data.decimal=point"}  # by the reader, before any fingerprint
OLD_READING = {"thousands": "data.decimal=point", "alpaca": "task.format=text"}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "samples")


def call(folder, line, path=None):
    return forked(*line.split(), path=path, env={"WORK_IN": str(folder)})


def warnings_of(run):
    return " ".join(line for line in run.output.splitlines() if line.startswith("warning: "))


@pytest.mark.parametrize("name", RUNS)
def test_it_predicts_as_it_did_unless_it_misread_and_says_which_version_wrote_it(folder, name):
    is_lora = "model.lora" in RUNS[name]["settings"]
    opened = f"ckpt_path=stopped/{name}" + (f" model.name={folder / 'models/base'}" if is_lora else "")
    inputs = RUNS[name]["input"] or "data/zero_tag/dev.conll data.text_column=0 data.label_column=1"
    run = call(folder, f"predict {opened} input={inputs} output=new.csv").ok()
    assert STATEMENT in warnings_of(run), run.output
    if name not in PREDICTS_OTHERWISE and RUNS[name]["input"]:
        assert_same_predictions(folder / "new.csv", SAMPLES / "expected" / name / "predictions.csv")
    call(folder, f"export {opened} output=new").ok()
    if not is_lora:  # Its base is not where it was.
        item = next(folder.glob(f"{inputs}/*/*")) if (folder / inputs).is_dir() else "w1 w2"
        assert "prediction" in samestep.load(folder / "stopped" / name).predict([item])[0]


@same_dropout
@pytest.mark.parametrize("name", RUNS)
def test_it_resumes_as_it_would_have_unless_it_misread_and_says_which_version_wrote_it(folder, name):
    run = call(folder, f"train {RUNS[name]['settings']}", folder / "stopped" / name)
    if name in HAS_OTHER_SAMPLES:
        assert run.code and REFUSALS.get(name, STATEMENT) in run.last_line, run.output
        if name not in OLD_READING:
            return
        run = call(folder, f"train {RUNS[name]['settings']} {OLD_READING[name]}", run.path)
        assert "no record" not in run.output
    assert "resumed at step 4" in run.ok().output and STATEMENT in warnings_of(run)
    if name in OLD_READING or name not in PREDICTS_OTHERWISE:
        assert distance(run.weights, load_file(SAMPLES / "expected" / name / "weights.safetensors")) < 1e-8
