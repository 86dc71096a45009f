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
# What the console names if a run no longer predicts as it did, and if it no longer resumes as it would have.
PREDICTS_OTHERWISE = {
    "pad_id": "padded with token 0 while its head looked for token 1",
    "left_padding": "padded on the left",
    "zero_tag": "the tag '0' is read as 'O'",
    "alpaca": "the column instruction is read in place of text",
    "turned": "orientation or colours are now corrected",
}
RESUMES_OTHERWISE = PREDICTS_OTHERWISE | {
    "thousands": "1.2 with data.decimal=point",
    "braces": "cells such as {a,b}",
    "word_rows": "joined into sentences",
}
OLD_READING = {"thousands": "data.decimal=point", "alpaca": "task.format=text"}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "samples")


def call(folder, line, path=None):
    return forked(*line.split(), path=path, env={"WORK_IN": str(folder)})


def warnings_of(run):
    return " ".join(line for line in run.output.splitlines() if line.startswith("warning: "))


@pytest.mark.parametrize("name", RUNS)
def test_it_predicts_as_it_did_or_says_what_was_corrected(folder, name):
    is_lora = "model.lora" in RUNS[name]["settings"]
    opened = f"ckpt_path=stopped/{name}" + (f" model.name={folder / 'models/base'}" if is_lora else "")
    inputs = RUNS[name]["input"] or "data/zero_tag/dev.conll data.text_column=0 data.label_column=1"
    run = call(folder, f"predict {opened} input={inputs} output=new.csv").ok()
    if name in PREDICTS_OTHERWISE:
        assert PREDICTS_OTHERWISE[name] in warnings_of(run), run.output
    elif RUNS[name]["input"]:
        assert_same_predictions(folder / "new.csv", SAMPLES / "expected" / name / "predictions.csv")
    call(folder, f"export {opened} output=new").ok()
    if not is_lora:  # Its base is not where it was.
        item = next(folder.glob(f"{inputs}/*/*")) if (folder / inputs).is_dir() else "w1 w2"
        assert "prediction" in samestep.load(folder / "stopped" / name).predict([item])[0]


@same_dropout
@pytest.mark.parametrize("name", RUNS)
def test_it_resumes_as_it_would_have_or_says_what_was_corrected(folder, name):
    run = call(folder, f"train {RUNS[name]['settings']}", folder / "stopped" / name)
    if name in RESUMES_OTHERWISE:
        assert RESUMES_OTHERWISE[name] in (run.last_line if run.code else warnings_of(run)), run.output
        if name not in OLD_READING:
            return
        run = call(folder, f"train {RUNS[name]['settings']} {OLD_READING[name]}", run.path)
        assert "cannot be found again" not in run.output
    assert "resumed at step 4" in run.ok().output
    assert distance(run.weights, load_file(SAMPLES / "expected" / name / "weights.safetensors")) < 1e-8
