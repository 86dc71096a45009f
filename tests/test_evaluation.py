"""Metrics against scikit-learn, and `eval` and `predict` from a checkpoint alone."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from conftest import random_rows, write_images, write_table
from launching import forked, train
from sklearn import metrics


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def trained(text, bert, tmp_path_factory):
    """A run whose training data and model folder are gone, and the same model in plain transformers."""
    root = tmp_path_factory.mktemp("trained")
    write_table(root / "data" / "train.csv", random_rows(300, 0))
    shutil.copytree(bert, root / "model")
    job = [f"data.root={root / 'data'}", f"model.name={root / 'model'}", "trainer.precision=64-true"]
    run = train(root / "run", *text, *job, "trainer.max_epochs=5", "optimizer.lr=5e-3").ok()
    shutil.rmtree(root / "data")
    shutil.rmtree(root / "model")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bert, num_labels=6).double()
    model.load_state_dict({k.removeprefix("model."): v for k, v in run.checkpoint("best")["state_dict"].items()})
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)

    def probabilities(rows):
        with torch.no_grad():
            return np.array([model(**tokenizer(text, return_tensors="pt")).logits[0].softmax(0) for text, _ in rows])

    return run, probabilities


@pytest.mark.parametrize(("ranks", "size"), [(1, 37), (2, 37), (3, 37), (4, 37), (4, 2)])
def test_metrics_equal_scikit_learn(trained, ranks, size, tmp_path):
    run, probabilities = trained
    rows = random_rows(size, 5, labels="abcde")  # "f" is absent
    write_table(tmp_path / "val.csv", rows)
    settings = [f"ckpt_path={run.path}", f"data.root={tmp_path}", "data.eval_batch_size=5"]
    result = forked("eval", *settings, path=tmp_path / "out", ranks=ranks).ok().result
    scores, truth, labels = probabilities(rows), np.array(["abcdef".index(label) for _, label in rows]), range(6)
    said = scores.argmax(1)
    assert size == 2 or 0.2 < result["val/accuracy"] < 1
    assert (result["status"], result["world_size"], result["val/samples"]) == ("finished", ranks, size)
    assert result["val/loss"] == pytest.approx(metrics.log_loss(truth, scores, labels=labels), abs=1e-12)
    assert result["val/accuracy"] == metrics.accuracy_score(truth, said)
    for average in ("macro", "weighted"):
        assert result[f"val/f1_{average}"] == pytest.approx(metrics.f1_score(truth, said, average=average), abs=1e-12)
    assert result["val/top5"] == pytest.approx(metrics.top_k_accuracy_score(truth, scores, k=5, labels=labels))
    areas = [metrics.roc_auc_score(truth == label, scores[:, label]) for label in set(truth)]
    assert result["val/auroc"] == pytest.approx(np.mean(areas))
    details = json.loads((tmp_path / "out" / "details.json").read_text())
    assert details["labels"] == list("abcdef")
    assert details["val/confusion_matrix"] == metrics.confusion_matrix(truth, said, labels=labels).tolist()
    expected = metrics.precision_recall_fscore_support(truth, said, labels=labels, zero_division=0)
    for name, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert details[f"val/class_{name}"] == pytest.approx(values)


def oracle(text, path, rows, ranks):
    write_table(path / "train.csv", [("w0", "A"), ("w1", "B")] * 2)
    write_table(path / "val.csv", rows)
    job = [
        *text,
        "task._target_=odd_tasks.Oracle",
        f"data.root={path}",
        "trainer.max_steps=1",
        "data.eval_batch_size=2",
    ]
    return train(path / "run", *job, layout=(ranks, 1)).ok().result


@pytest.mark.parametrize(
    ("size", "ranks"), [(11, 1), (11, 2), (11, 3), (11, 4), (7, 4), (8, 3), (9, 2), (16, 3), (2, 4)]
)
def test_one_wrong_row_counts_once(text, size, ranks, tmp_path):
    result = oracle(text, tmp_path, [("w0" + " w2" * n, "A") for n in range(size - 1)] + [("w0", "B")], ranks)
    assert (result["val/accuracy"], result["val/samples"]) == ((size - 1) / size, size)


def test_accuracy_is_not_a_macro_figure(text, tmp_path):
    result = oracle(text, tmp_path, [("w0", "A")] * 9 + [("w0", "B")], 2)
    assert (result["val/accuracy"], result["val/f1_macro"]) == (0.9, pytest.approx(9 / 19))


def test_predict_keeps_input_order_and_label_names(trained, tmp_path):
    run, probabilities = trained
    rows = random_rows(11, 7)
    table = write_table(tmp_path / "new.csv", [row[:1] for row in rows], header=["text"])
    settings = [f"ckpt_path={run.path}", f"input={table}", f"output={tmp_path / 'out.csv'}", "data.eval_batch_size=2"]
    forked("predict", *settings, ranks=3).ok()
    written, scores = read_csv(tmp_path / "out.csv"), probabilities(rows)
    assert [row["id"] for row in written] == [str(number) for number in range(11)]
    assert [row["prediction"] for row in written] == ["abcdef"[best] for best in scores.argmax(1)]
    assert [float(row["confidence"]) for row in written] == pytest.approx(scores.max(1), abs=1e-9)


def test_images_are_tested_scored_and_predicted_alike(image, tmp_path):
    labels = ("=cmd()", "-1", "猫")
    for split, count in (("train", 36), ("test", 7)):
        write_images(tmp_path / "数据 (a=1)" / split, count, count, labels)
    job = [f"data.root={tmp_path / '数据 (a=1)'}", "data.augment=basic", "optimizer.lr=0.05", "trainer.max_epochs=8"]
    job += ["checkpoint.monitor=val/loss", "checkpoint.mode=max"]  # An early epoch stays the best.
    run = train(tmp_path / "run", *image, *job).ok()
    assert (run.result["val/samples"], run.result["test/samples"]) == (3, 7)
    best = run.checkpoint("best")["global_step"]
    assert best < run.result["step"] and f"best is best.ckpt, from step {best}," in run.output
    tested = forked("eval", f"ckpt_path={run.path}", "split=test", path=tmp_path / "test").ok().result
    assert tested["test/loss"] == pytest.approx(run.result["test/loss"])
    held_out = forked("eval", f"ckpt_path={run.path / 'checkpoints/last.ckpt'}", path=tmp_path / "val").ok().result
    assert held_out["val/loss"] == pytest.approx(run.result["val/loss"])

    folder = tmp_path / "数据 (a=1)" / "test"
    forked("predict", f"ckpt_path={run.path}", f"input={folder}", f"output={tmp_path / 'out.csv'}", ranks=2).ok()
    written = read_csv(tmp_path / "out.csv")
    assert [row["id"].lstrip("'") for row in written] == sorted(str(p.relative_to(folder)) for p in folder.glob("*/*"))
    assert {row["prediction"] for row in written} == {"'=cmd()", "-1", "猫"}
    right = [row["id"].lstrip("'").startswith(row["prediction"].lstrip("'")) for row in written]
    assert np.mean(right) == pytest.approx(run.result["test/accuracy"])


def test_eval_does_not_overwrite_a_training_run(trained, tables):
    run, _ = trained
    before = run.result
    assert (
        "holds a training run"
        in forked("eval", f"ckpt_path={run.path}", f"data.root={tables}", path=run.path).last_line
    )
    assert run.result == before
