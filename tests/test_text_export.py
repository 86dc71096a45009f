"""A text classifier outside the project: exported, or loaded from Python."""

import csv

import pytest
import torch
import transformers
from conftest import random_rows
from launching import forked, train
from probes import probe

import samestep
from samestep.config.saved import saved_config
from samestep.errors import UserError
from samestep.models.text import TextModel
from samestep.tools import export


@pytest.fixture(scope="module")
def run(text, tmp_path_factory):
    job = [*text, "model.lora=true", "model.ema_decay=0.9", "data.max_length=20", "optimizer.lr=0.01", probe("Record")]
    return train(
        tmp_path_factory.mktemp("lora"), *job, "trainer.max_epochs=40", "trainer.check_val_every_n_epoch=40"
    ).ok()


def test_lora_trains_its_adapters_and_the_head(run):
    first = torch.load(run.path / "first.pt")
    last = samestep.Task.load_from_checkpoint(run.path / "checkpoints/last.ckpt").state_dict() | run.weights
    moved = {name for name in first if name.startswith("model.") and not torch.equal(last[name], first[name])}
    assert moved == {name for name in first if name.startswith("model.") and ("lora_" in name or "classifier" in name)}


def test_transformers_alone_gives_the_labels_of_predict(run, tables, tmp_path):
    forked("predict", f"ckpt_path={run.path}", f"input={tables / 'val.csv'}", f"output={tmp_path / 'out.csv'}").ok()
    assert "checked" in forked("export", f"ckpt_path={run.path}", f"output={tmp_path / 'model'}").ok().output
    texts, rows = [text for text, _ in random_rows(11, 1)], list(csv.DictReader((tmp_path / "out.csv").open()))
    theirs = transformers.pipeline("text-classification", str(tmp_path / "model"))(texts, truncation=True)
    ours = samestep.load(run.path).predict(texts)
    assert [row["prediction"] for row in rows] == [row["label"] for row in theirs] == [r["prediction"] for r in ours]
    assert [float(row["confidence"]) for row in rows] == pytest.approx([row["score"] for row in theirs], abs=1e-4)
    assert len({row["prediction"] for row in rows}) > 1
    assert {path.stat().st_mode for path in (tmp_path / "model").iterdir()} == {(tmp_path / "out.csv").stat().st_mode}
    assert "is in use" in forked("export", f"ckpt_path={run.path}", f"output={tmp_path}").last_line


def test_an_export_that_differs_is_not_kept(run, tmp_path, monkeypatch):
    def drifting(source, model, folder, real=TextModel.export):
        outputs = real(source, model, folder)
        return outputs._replace(expected=outputs.expected + 0.1)

    monkeypatch.setattr(TextModel, "export", drifting)
    with pytest.raises(UserError, match="nothing is written"):
        export.export(saved_config(run.path).replace({"output": str(tmp_path / "model")}))
    assert not list(tmp_path.iterdir())
