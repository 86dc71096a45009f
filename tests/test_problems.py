"""task.problem=multilabel and regression, judged by scikit-learn, SciPy and transformers' pipeline."""

import csv
import itertools
import json
import logging

import numpy as np
import pytest
import torch
from conftest import write_images, write_table
from launching import forked, train
from problem_data import LABELS, image_numbers, label_sets, pair_numbers
from scipy import stats
from sklearn import metrics

import samestep
from samestep.config.checks import check
from samestep.config.compose import compose, expand
from samestep.data.classes import likely_problem
from samestep.errors import UserError
from samestep.metrics import classes as label_metrics
from samestep.run.data.splits import describe_data, read_splits
from samestep.run.tasks import build_task
from samestep.tasks.text_classification import TextClassification

MULTILABEL = ["task.problem=multilabel", "data.label_separator=|"]


def read(*overrides):
    task = build_task(check(compose(list(map(str, overrides)))))
    return task, read_splits(task)[0]


def answers(task, samples):
    return task.answers(samples.collate([samples.load(index, False) for index in range(len(samples))]))["target"]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_multilabel_texts_from_training_to_export(text, tmp_path):
    from transformers import pipeline

    rows = label_sets(45, 1)
    for split, own in [("train", label_sets(200, 0)), ("val", rows)]:
        write_table(tmp_path / "data" / f"{split}.csv", [(words, "|".join(labels)) for words, labels in own])
    settings = [*MULTILABEL, f"data.root={tmp_path / 'data'}", "optimizer.lr=1e-2", "trainer.max_epochs=3"]
    run = train(tmp_path / "run", *text, *settings, "task.threshold=0.4", "trainer.precision=64-true").ok()
    assert "nothing reads" not in run.output
    last = run.path / "checkpoints" / "last.ckpt"
    texts = [words for words, _ in rows]
    said = samestep.load(last).predict(texts, probabilities=True, top_k=2)
    scores = np.array([[row[f"probability_{label}"] for label in LABELS] for row in said])
    assert [row["prediction"] for row in said] == [np.array(LABELS)[own > 0.4].tolist() for own in scores]
    assert [row["prediction_2"] for row in said] == [LABELS[own.argsort()[-2]] for own in scores]
    true = np.array([[label in own for label in LABELS] for _, own in rows])
    expected = {
        "val/f1_micro": metrics.f1_score(true, scores > 0.4, average="micro"),
        "val/f1_macro": metrics.f1_score(true, scores > 0.4, average="macro"),
        "val/map": metrics.average_precision_score(true, scores),
        "val/loss": metrics.log_loss(true.ravel(), scores.ravel()),
    }
    assert expected["val/map"] > 0.6
    others = [forked("eval", f"ckpt_path={last}", path=tmp_path / str(ranks), ranks=ranks).ok() for ranks in (2, 4)]
    for scored in (run, *others):
        assert {name: scored.result[name] for name in expected} == pytest.approx(expected, abs=1e-9)
    details = json.loads((run.path / "details.json").read_text())
    table = metrics.precision_recall_fscore_support(true, scores > 0.4, zero_division=0)
    for name, values in zip(("precision", "recall", "f1", "support"), table, strict=True):
        assert details[f"val/label_{name}"] == pytest.approx(values)

    forked("export", f"ckpt_path={last}", f"output={tmp_path / 'export'}").ok()
    found = pipeline("text-classification", str(tmp_path / "export"), top_k=None)(texts[:1])[0]
    assert {each["label"]: each["score"] for each in found} == pytest.approx(
        dict(zip(LABELS, scores[0], strict=True)), abs=1e-4
    )
    refused = forked("eval", f"ckpt_path={last}", "task.problem=regression", path=tmp_path / "other")
    assert "trained with task.problem=multilabel" in refused.last_line


def test_regression_on_pairs_is_the_same_at_any_scale(text, tmp_path):
    from transformers import pipeline

    runs = {}
    for scale, layout in [(1e-4, (1, 2)), (3e4, (2, 1))]:
        root, rows = tmp_path / f"data{scale}", pair_numbers(45, 1, scale)
        for split, own in [("train", pair_numbers(200, 0, scale)), ("val", rows)]:
            write_table(root / f"{split}.csv", own, ("text", "other", "score"))
        data = [f"data.root={root}", "data.text_pair_column=other", "data.label_column=score"]
        settings = ["task.problem=regression", "optimizer.lr=1e-2", "trainer.precision=64-true"]
        runs[scale] = train(tmp_path / str(scale), *text, *data, *settings, layout=layout).ok()
    small, large = runs.values()
    assert small.result["val/mae"] / 1e-4 == pytest.approx(large.result["val/mae"] / 3e4, rel=1e-6)

    last = large.path / "checkpoints" / "last.ckpt"
    said = [row["prediction"] for row in samestep.load(last).predict([row[:2] for row in rows])]
    true = [row[2] for row in rows]
    expected = {
        "val/mae": metrics.mean_absolute_error(true, said),
        "val/rmse": metrics.root_mean_squared_error(true, said),
        "val/pearson": stats.pearsonr(true, said).statistic,
        "val/spearman": stats.spearmanr(true, said).statistic,
    }
    assert expected["val/pearson"] > 0.8 and expected["val/mae"] < 3e4
    others = [forked("eval", f"ckpt_path={last}", path=tmp_path / str(ranks), ranks=ranks).ok() for ranks in (1, 4)]
    for scored in (large, *others):
        assert {name: scored.result[name] for name in expected} == pytest.approx(expected, rel=1e-9)
    forked("export", f"ckpt_path={last}", f"output={tmp_path / 'export'}").ok()
    found = pipeline("text-classification", str(tmp_path / "export"))({"text": rows[0][0], "text_pair": rows[0][1]})
    assert found["score"] == pytest.approx(said[0], rel=1e-5)
    exported = [f"model.name={tmp_path / 'export'}", "task.problem=regression", *data]
    baseline = forked("eval", "task=text_classification", *exported, path=tmp_path / "baseline").ok()
    assert baseline.result["val/mae"] == pytest.approx(expected["val/mae"], rel=1e-3)
    further = train(tmp_path / "further", *text, *exported, "trainer.max_steps=2").ok()
    assert further.series()[0][1] < 3  # The exported head gives prices, which are far from standard units.


def test_multilabel_images_with_a_column_for_each_label(image, tmp_path):
    paths = sorted(write_images(tmp_path / "data" / "images", 30, 0).rglob("*.*"))
    flags = [(int(path.parent.name == "cat"), int(path.stem) % 2, 0) for path in paths]
    rows = [(path.relative_to(tmp_path / "data"), *own) for path, own in zip(paths, flags, strict=True)]
    write_table(tmp_path / "data" / "train.csv", rows, ("image", "red", "png", "never"))
    settings = [*image, f"data.root={tmp_path / 'data'}", "task.problem=multilabel"]
    settings += ["data.label_column=[red,png,never]", "task.mixup=0.2", "task.cutmix=1.0", "task.label_smoothing=0.1"]
    run = train(tmp_path / "run", *settings, "data.val_fraction=0.3", layout=(2, 1)).ok()
    assert "labels   png 15, red 10, never 0" in run.output and 0 < run.result["val/map"] <= 1
    output = tmp_path / "said.csv"
    arguments = [f"input={tmp_path / 'data' / 'images'}", f"output={output}", "task.threshold=0.0"]
    forked("predict", f"ckpt_path={run.path}", *arguments, path=tmp_path / "predict").ok()
    assert {row["prediction"] for row in csv.DictReader(output.open(encoding="utf-8-sig"))} == {
        '["red", "png", "never"]'
    }
    shown = forked("preview", *settings[:-3], f"output={tmp_path / 'sheet.png'}").ok().output
    assert "red, png" in shown and "no label" in shown


@pytest.mark.slow
def test_an_image_regression_is_exported_in_its_own_units(image, tmp_path):
    import onnxruntime

    root = image_numbers(tmp_path / "data")
    run = train(tmp_path / "run", *image, f"data.root={root}", "task.problem=regression", "task.mixup=0.2").ok()
    forked("export", f"ckpt_path={run.path}", f"output={tmp_path / 'export'}").ok()
    predictor, path = samestep.load(run.path), next(root.rglob("*.png"))
    inputs = predictor.task._normalised(predictor.task.batch_of([path])[0]).contiguous().numpy()
    (found,) = onnxruntime.InferenceSession(tmp_path / "export" / "model.onnx").run(None, {"pixels": inputs})
    assert 1e5 < found.item() == pytest.approx(predictor.predict([path])[0]["prediction"], rel=1e-5)


@pytest.mark.parametrize("second_pass", [False, True])
def test_average_precision_with_ties_and_an_absent_label(second_pass, monkeypatch):
    monkeypatch.setattr("samestep.metrics.base.KEPT_SCORES", 10 if second_pass else 10**6)
    rng = np.random.default_rng(0)
    scores, flags = rng.integers(0, 9, (70, 5)) / 8, rng.random((70, 5)) < [0.5, 0.1, 0.0, 1.0, 0.3]
    metric, batches = label_metrics.AveragePrecision(5), [slice(0, 1), slice(1, 40), slice(40, 70)]
    for part in batches:
        metric.update(torch.tensor(scores[part]), torch.tensor(flags[part]))
    if second_pass:
        metric.start_second_pass()
        for part in batches:
            metric.update_again(torch.tensor(scores[part]), torch.tensor(flags[part]))
    found, present = metric.compute(), [0, 1, 3, 4]
    expected = metrics.average_precision_score(flags[:, present], scores[:, present], average=None)
    assert found["label_average_precision"][present].tolist() == pytest.approx(expected)
    assert found["map"].item() == pytest.approx(expected.mean()) and found["label_average_precision"][2].isnan()


def test_every_spelling_of_label_sets_gives_the_same_answers(text, tmp_path):
    import datasets
    import pandas

    rows = label_sets(20, 0)
    texts, sets = map(list, zip(*rows, strict=True))
    numbers = [[LABELS.index(label) for label in own] for own in sets]

    def cells(name, labels):
        return write_table(tmp_path / name / "train.csv", zip(texts, labels, strict=True)).parent

    for name in ("jsonl", "hub", "pandas", "numbers"):
        (tmp_path / name).mkdir()
    frame = pandas.DataFrame({"text": texts, "label": sets})
    frame.to_json(tmp_path / "jsonl" / "train.jsonl", orient="records", lines=True)
    frame.to_csv(tmp_path / "pandas" / "train.csv")
    features = {"text": datasets.Value("string"), "label": datasets.Sequence(datasets.ClassLabel(names=LABELS))}
    described = datasets.Dataset.from_dict({"text": texts, "label": numbers}, datasets.Features(features))
    described.to_parquet(tmp_path / "hub" / "train.parquet")
    published = [f"{words}\t{','.join(map(str, own))}\tid\n" for words, own in zip(texts, numbers, strict=True)]
    (tmp_path / "numbers" / "train.tsv").write_text("".join(published))
    (tmp_path / "numbers" / "labels.txt").write_text("\r\n".join(LABELS))
    flags = [(words, *(label in own for label in LABELS)) for words, own in rows]
    write_table(tmp_path / "flags" / "train.csv", flags, ("text", *LABELS))
    forms = {
        **{tmp_path / name: [] for name in ("jsonl", "hub", "pandas")},
        cells("numpy", [str(np.array(own)) for own in sets]): [],
        cells("tuples", [str(tuple(map(np.str_, own))) for own in sets]): [],
        cells("sets", [str(set(own)) for own in sets]): [],
        cells("gaps", [str([*own, float("nan")]) for own in sets]): [],
        cells("untidy", [" ; ".join([*own[::-1], *own[:1], ""]) for own in sets]): ["data.label_separator=;"],
        tmp_path / "flags": [f"data.label_column={json.dumps(LABELS)}"],
        tmp_path / "numbers": [
            "data.header=false",
            "data.text_column=0",
            "data.label_column=1",
            "data.label_separator=,",
        ],
    }
    for root, keys in forms.items():
        task, splits = read(*text, "task.problem=multilabel", f"data.root={root}", *keys)
        assert task.card["labels"] == LABELS and answers(task, splits["train"].whole) == sets, root
        assert not [line for line in describe_data(task, splits) if "not used" in line]


@pytest.mark.parametrize(
    ("keys", "train_cell", "val_cell", "message"),
    [
        (["task.problem=regression"], "1,5,", "1", r"train.csv, line 4: the 'label' cell holds '1,5,'"),
        (["task.problem=regression"], "nan", "1", r"train.csv, line 4: .* needs a number"),
        (["task.problem=regression"], "3", "", r"val.csv, line 3: the 'label' cell is empty"),
        (MULTILABEL, "1|2", "1|22", r"val.csv, line 3: the training data lacks the label '22'"),
        *((MULTILABEL, cell, "1", "line 4: .* a flag or a share") for cell in ("[0, 1, 0]", "[0. 0.]", "[0.2 0.8]")),
        (MULTILABEL, "[{'id': 1, 'name': 'Comedy'}]", "1", "line 4: .* no list of names"),
        (["task.problem=multilabel", "data.label_column=[flag,label]"], "1", "1", r"line 3: .* must be 0 or 1"),
        (["task.problem=regression", "data.label_column=[flag,label]"], "1", "1", "has one target"),
    ],
)
def test_a_bad_label_is_named_with_its_file_and_line(text, tmp_path, keys, train_cell, val_cell, message):
    for split, labels in [("train", ["1", "2", train_cell]), ("val", ["1", val_cell])]:
        write_table(tmp_path / f"{split}.csv", [("w1", 1, label) for label in labels], ("text", "flag", "label"))
    with pytest.raises(UserError, match=message):
        read(*text, f"data.root={tmp_path}", *keys)


def test_placeholders_are_no_labels_and_numbers_in_labels_txt_no_positions(text, tmp_path):
    header = ("text", "a", "b", "label")
    rows = [("w1", 1, 0, "1|2"), ("w2", 0, 1, "3"), ("w3", -1, -1, "2")]
    for split, own in [("train", rows), ("val", rows), ("test", [("w1", 0, 0, "")])]:
        write_table(tmp_path / f"{split}.csv", own, header)
    (tmp_path / "labels.txt").write_text("1\n2\n3")
    for keys, expected in [
        (MULTILABEL, [["1", "2"], ["3"], ["2"]]),
        (["task.problem=multilabel", "data.label_column=[a,b]"], [["a"], ["b"]]),
        (["task.problem=regression", "data.label_column=a"], [1, 0, -1]),
    ]:
        task, splits = read(*text, f"data.root={tmp_path}", *keys)
        assert answers(task, splits["val"]) == expected and "test" not in splits


def test_a_file_of_weights_tells_its_labels_by_its_head(tmp_path):
    import safetensors.torch
    import timm

    safetensors.torch.save_file(
        timm.create_model("test_resnet", num_classes=3).state_dict(), tmp_path / "w.safetensors"
    )
    (tmp_path / "config.json").write_text('{"preprocessing": {}, "problem": "multilabel", "labels": ["a", "b", "c"]}')
    task = build_task(check(compose(["model.name=timm/test_resnet", f"model.weights={tmp_path / 'w.safetensors'}"])))
    with pytest.raises(UserError, match=r"Set task\.problem=multilabel"):
        list(task.prepare_baseline(False))
    (tmp_path / "config.json").unlink()
    assert "numbered" in "".join(task.prepare_baseline(False)) and len(task.card["labels"]) == 3


def test_data_that_looks_like_another_problem_is_pointed_out(text, tmp_path, caplog):
    def hint(*labels):
        return "".join(likely_problem(labels, "train.csv"))

    assert "task.problem=multilabel data.label_separator=','" in hint("1", "2", "1,2", "2,7")
    assert "data.label_separator=' '" in hint("haze", "road", "water", "haze road")
    assert hint("['a']", "['a', 'b']").endswith("task.problem=multilabel")
    assert "task.problem=regression" in hint("0.5", "3") and "regression" in hint(*map(str, range(0, 9000, 100)))
    prices = range(200_000, 500_000, 7_919)
    for labels in (map(str, prices), map("{:,}".format, prices), [*(f"{n % 5},{n}" for n in range(20))]):
        assert "task.problem=regression" in hint(*labels)
    assert "task.problem=regression" in hint("N/A", *(str(n / 7) for n in range(20)))
    assert "multilabel" in hint(*map(" ".join, itertools.combinations(["a", "b", "c", "d", "e", "f"], 3)))
    assert not hint("1.0", "2.0") and not hint(*map(str, range(1000)))
    assert not hint("tench, Tinca tinca", "goldfish, Carassius auratus", "cat")
    assert not hint("positive", "negative", "very positive", "very negative") and not hint("Sci/Tech", "World")
    write_table(tmp_path / "train.csv", [("w1", number / 7) for number in range(20)])
    with caplog.at_level(logging.INFO, "samestep"), pytest.raises(UserError):
        read(*text, f"data.root={tmp_path}")
    assert "task.problem=regression" in caplog.text


@pytest.mark.parametrize("problem", ["multilabel", "regression"])
def test_embedded_data_is_held_out_by_its_targets(bert, problem):
    for settings in (["task=text_classification", f"model.name={bert}"], ["data.image_size=8"]):
        task, splits = read(*settings, f"task.problem={problem}")
        assert task.config.checkpoint.monitor == {"multilabel": "val/f1_micro", "regression": "val/mae"}[problem]
        assert task.higher_is_better(task.config.checkpoint.monitor[4:]) == (problem == "multilabel")
        found = [answers(task, splits[split]) for split in ("train", "val")]
        sizes = [np.mean([len(each) if problem == "multilabel" else each for each in own]) for own in found]
        assert sizes[1] == pytest.approx(sizes[0], rel=0.25)


def test_shards_hold_numbers_and_sets(image, tmp_path):
    root = image_numbers(tmp_path / "data")
    for problem in ("regression", "multilabel"):
        output, key = tmp_path / problem, f"task.problem={problem}"
        forked("shard", f"input={root}", f"output={output}", "shard.workers=1", key).ok()
        found = [read(*image, f"data.root={place}", key) for place in (root, output)]
        loose, packed = (sorted(answers(task, splits["val"])) for task, splits in found)
        assert loose == packed and len(loose) == 11
        for path in root.glob("*.csv"):
            _, *rows = csv.reader(path.open())
            write_table(path, [(name, LABELS[: n % 4]) for n, (name, _) in enumerate(rows)], ("image", "label"))


def test_a_comma_is_a_separator_in_a_sweep_too():
    jobs = expand(["-m", "seed=0,1", "task.problem=multilabel", "data.label_separator=,", "data.label_column=[a,b]"])
    assert [(job.config.data.label_separator, job.config.data.label_column) for job in jobs] == [(",", ["a", "b"])] * 2


class OwnLoss(TextClassification):
    def measure(self, batch):
        return super().measure(batch)


def test_a_subclass_gets_only_the_problems_that_it_knows(text):
    with pytest.raises(UserError, match=r"OwnLoss does not take task\.problem=regression"):
        read(*text, "task._target_=test_problems.OwnLoss", "task.problem=regression")
