"""What a label or a target cell means: classes, numbers, label sets and flags as people write them."""

import json
import logging
import string
import unicodedata

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import write_images, write_table
from launching import forked, train
from sklearn import metrics

import samestep
from samestep.config.checks import check
from samestep.config.compose import compose
from samestep.data.columns import CarriedColumns, read_groups
from samestep.errors import UserError
from samestep.metrics import classes as label_metrics
from samestep.run.data.splits import describe_data, read_splits
from samestep.run.tasks import build_task

REGRESSION, SETS = "task.problem=regression", "task.problem=multilabel"
FLAGS = [SETS, "data.label_column=[a,b,c]"]
NFC, NFD = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))


def targets(task, split):
    return task.answers(split.collate([split.load(index, False) for index in range(len(split))]))


@pytest.fixture
def read(text, tmp_path_factory):
    """The task and the targets of train and val, for tables with these label cells."""

    def read(cells, *keys, val=None, separator=",", card=None, resumed=None):
        root = tmp_path_factory.mktemp("cells")
        for split, own in [("train", cells), ("val", val or cells)]:
            rows = [[f"{split} w{n}", *(row if isinstance(row, tuple) else [row])] for n, row in enumerate(own)]
            header = ["text", *(["a", "b", "c"] if len(rows[0]) > 2 else ["label"])]
            quoted = [['"' + str(cell).replace('"', '""') + '"' for cell in row] for row in [header, *rows]]
            (root / f"{split}.csv").write_text("".join(separator.join(row) + "\n" for row in quoted))
        config = check(compose([*text, f"data.root={root}", *keys]))
        task = build_task(config)
        if card:
            task = type(task)(config, card)
        if resumed:
            task.continue_from(resumed)
        return task, *(targets(task, task.read(split))["target"] for split in ("train", "val"))

    return read


@pytest.mark.parametrize(
    ("cells", "val", "labels", "in_val"),
    [
        (["0", "0.0", "1.00", "1", "10.0"], ["1.0", "10"], ["0", "1", "10"], ["1", "10"]),
        (["0.0", "1.0"], ["1", "0"], ["0.0", "1.0"], ["1.0", "0.0"]),
        ([NFD, NFC, "tea"], [NFD], [NFC, "tea"], [NFC]),
        ([NFD, "tea"], [NFC], [NFD, "tea"], [NFD]),
        (["007", "1.10", "1.2"], ["1.10"], ["007", "1.10", "1.2"], ["1.10"]),
        (["EU", "NA", "None"], ["NA"], ["EU", "NA", "None"], ["NA"]),
        (["-1", "0", "1"], ["-1"], ["-1", "0", "1"], ["-1"]),
        (["-2", "-1", "0", "2"], ["-1"], ["-2", "-1", "0", "2"], ["-1"]),
    ],
)
def test_equal_labels_are_one_and_a_single_spelling_stays(read, cells, val, labels, in_val):
    task, _, found = read(cells, val=val)
    assert (task.card["labels"], found) == (labels, in_val)


@pytest.mark.parametrize(
    "pair",
    [("Good", "good"), ("01", "1"), ("1.1", "1.10"), ("so  so", "so so"), ("a", "a\u200b"), ("ok", "\uff4f\uff4b.")],
)
def test_labels_that_differ_in_writing_alone_are_refused_with_their_lines(read, pair):
    cells = [pair[0], "7", pair[1]]
    with pytest.raises(UserError, match=r"train.csv, line 2\).*train.csv, line 4\).*data.exact_labels=true"):
        read(cells)
    assert read(cells, "data.exact_labels=true")[1] == cells


@pytest.mark.parametrize("cells", [["Good", "good", "bad"], ["0", "0.0", "1"], ["-1", "0", "1", "2"]])
def test_a_stored_run_keeps_its_classes(read, cells):
    assert read(cells, card={"labels": cells})[1] == read(cells, resumed={"labels": cells})[1] == cells


def test_an_alphabet_has_both_cases(read):
    assert read([*string.ascii_letters])[1] == [*string.ascii_letters]
    with pytest.raises(UserError, match="differ only in how they are written"):
        read([*"YNyn"])


def test_merged_spellings_and_a_dash_are_pointed_out(read, caplog):
    with caplog.at_level(logging.INFO, "samestep"):
        read(["250.0", "250.00", "other", "-"])
    assert "'250.0' are read as '250' (data.exact_labels)" in caplog.text
    assert "warning: '-' counts as a class" in caplog.text
    with pytest.raises(UserError, match=r"'250.0' .*line 2\) and '250.00' .*line 3\).*data.exact_labels=true"):
        read(["250.0", "250.00", "V58.6"])


def test_another_case_in_val_is_named_with_its_line(read):
    with pytest.raises(UserError, match=r"Did you mean good\?.*'Good' is in .*val.csv, line 3"):
        read(["good", "bad"], val=["bad", "Good"])


def test_class_folders_are_labels_too(image, tmp_path):
    for split in ("train", "val"):
        write_images(tmp_path / split, 6, 0)
    (tmp_path / "train" / "cat").rename(tmp_path / "train" / NFD)
    (tmp_path / "val" / "cat").rename(tmp_path / "val" / NFC)
    task = build_task(check(compose([*image, f"data.root={tmp_path}"])))
    assert targets(task, task.read("train"))["target"].count(NFD) == 2
    assert targets(task, task.read("val"))["target"].count(NFD) == 2
    (tmp_path / "val" / NFC).rename(tmp_path / "train" / NFC.upper())
    with pytest.raises(UserError, match=f"train/{NFC.upper()}\\).*train/{NFD}\\)"):
        build_task(task.config).read("train")


@pytest.mark.parametrize(
    ("others", "gap"), [("xy", "#N/A"), ("xy", "NaN"), ("01", "NA"), ("01", "null"), ("012", "-1"), ("12", "-1.0")]
)
def test_a_missing_label_is_no_class(read, others, gap):
    cells = [*others, gap]
    with pytest.raises(UserError, match=f"train.csv, line {len(cells) + 1}: ") as refusal:
        read(cells)
    leave_out, keep = (part for part in str(refusal.value).split("'") if part.startswith("data."))
    assert read(cells, leave_out)[1] == [*others] and read(cells, keep)[1] == cells


def test_na_among_words_is_pointed_out(read, caplog):
    with caplog.at_level(logging.INFO, "samestep"):
        read(["good", "bad", "NA"])
    assert "warning: 'NA' counts as a class" in caplog.text


@pytest.mark.parametrize(
    ("cells", "separator", "keys", "numbers"),
    [
        (["0", "1,250", "0,25", "-3,5e1"], ";", [], [0, 1.25, 0.25, -35]),
        (["950", "1.200", "1.234,5"], ",", [], [950, 1200, 1234.5]),
        (["950", "1.200", "1.200.000"], ";", [], [950, 1200, 1.2e6]),
        (["1,200", "1,234,567.5"], ",", [], [1200, 1234567.5]),
        (["1.200", "0.125"], ";", [], [1.2, 0.125]),
        (["950", "1.200", "12.500"], ",", [], [950, 1.2, 12.5]),
        (["5.000", "3.800"], "\t", [], [5, 3.8]),
        ([*["0"] * 1001, "1,250", "2,5"], ";", [], [*[0] * 1001, 1.25, 2.5]),
        ([*["1.250"] * 1001, "2.500,5"], ",", [], [*[1250] * 1001, 2500.5]),
        (["950", "1.200", "12.500"], ";", ["data.decimal=comma"], [950, 1200, 12500]),
        (["950", "1.200", "12.500"], ";", ["data.decimal=point"], [950, 1.2, 12.5]),
        (["1\u202f200,5", "\u22123", "12 000", "1'000"], ";", [], [1200.5, -3, 12000, 1000]),
        (["$1,200.50", "-$3", "$ 4"], ",", [], [1200.5, -3, 4]),
        (["1", "NA", "-999.0", "2", ""], ",", ["data.missing_labels=[NA,-999,null]"], [1, 2]),
    ],
)
def test_numbers_as_people_write_them(read, cells, separator, keys, numbers):
    assert read(cells, REGRESSION, *keys, separator=separator)[1:] == (numbers, numbers)


@pytest.mark.parametrize(
    ("cells", "separator", "message"),
    [
        (["950", "1.200", "12.500"], ";", r"line 3: .* 1.2 with data.decimal=point, and 1200 with data.decimal=comma"),
        (["950", "1.200"], "\t", "line 3: .*data.decimal=comma"),
        (["950", "1,200"], ";", r"line 3: .* 1200 with data.decimal=point, and 1.2 with data.decimal=comma"),
        (["950 €", "1.200 €"], ",", "line 3: .*data.decimal=comma"),
        (["0,5", "2.5"], ";", "line 3: .* decimal comma, as '0,5' shows"),
        ([*["1"] * 1000, "0,5", "2.5"], ";", "line 1003: .* decimal comma, as '0,5' shows"),
        (["$3", "€4"], ",", "line 3: .* one unit"),
        (["3", "12%"], ",", "line 3: .* 12 or as 0.12"),
        *((["3", cell], ",", "line 3: .* needs a number") for cell in ("1 2", "1,2,3", "(5)", "5$5", "1e999", "-")),
    ],
)
def test_a_number_with_two_readings_or_none_is_refused(read, cells, separator, message):
    with pytest.raises(UserError, match=message):
        read(cells, REGRESSION, separator=separator)


def test_the_training_split_settles_the_decimal_mark(read):
    assert read(["0,5", "3"], REGRESSION, val=["1,250", "1.500"])[2] == [1.25, 1500]
    task, _, val = read(["0.5", "3"], REGRESSION, val=["1,250", "1.500"], separator=";")
    assert val == [1250, 1.5]
    with pytest.raises(UserError, match=r"val.csv, line 2: .* decimal comma, as the training data has"):
        read(["0,5", "3"], REGRESSION, val=["2.5"])
    task.card["decimal"] = "point"  # as the upgrade of an old checkpoint sets it
    assert read(["950", "1.200"], REGRESSION, separator=";", card=task.card)[1] == [950, 1.2]


def test_stored_numbers_have_no_decimal_comma(text, tmp_path):
    (tmp_path / "train.jsonl").write_text('{"text": "w1", "label": 1.200}\n{"text": "w2", "label": "1.200"}\n')
    task = build_task(check(compose([*text, f"data.root={tmp_path}", REGRESSION, "data.decimal=comma"])))
    assert targets(task, task.read("train"))["target"] == [1.2, 1200]


@pytest.mark.parametrize("problem", ["regression", "multiclass"])
def test_a_last_row_of_totals_is_no_sample(text, tmp_path, problem):
    for part in (0, 1):
        write_table(tmp_path / f"train-{part}.csv", [("Total", 1), (f"w{part}", 2), ("Grand Total:", 3)])
    task = build_task(check(compose([*text, f"data.root={tmp_path}", f"task.problem={problem}"])))
    samples = task.read("train")
    assert [*map(float, targets(task, samples)["target"])] == [1, 2, 1, 2]
    assert samples.account().left_out == {"a last row of totals": 2}


@pytest.mark.parametrize(
    ("cells", "keys"),
    [
        (['{joy,"women\'s health"}', "{joy}", "{}", '{"women\'s health",NULL}'], []),
        (["{joy,women's health}", "{joy}", "{}", "{women's health}"], ["data.label_separator=,"]),
        (["[women's health, joy]", "[joy]", "[]", "[women's health]"], []),
        (["[joy; women's health]", "[joy]", "", "[women's health]"], ["data.label_separator=;"]),
        (['c("joy", "women\'s health")', "joy", "character(0)", "women's health"], []),
        (['"joy", "women\'s health"', "'joy'", "()", "['women\\'s health']"], []),
        (["joy|women's health", "joy", "NA", "women's health"], ["data.label_separator=|", "data.missing_labels=[NA]"]),
    ],
)
def test_lists_without_quotes_give_the_clean_labels(read, cells, keys):
    assert read(cells, SETS, *keys)[1] == [["joy", "women's health"], ["joy"], [], ["women's health"]]


def test_a_separator_is_asked_for_though_no_part_stands_alone(read):
    cells = ["No Finding", "Mass|Edema", "Hernia|Nodule"]
    with pytest.raises(UserError, match=r"looks like several labels.*label_separator='\|'"):
        read(cells, SETS)
    assert read(cells, SETS, "data.label_separator=|")[1] == [["No Finding"], ["Edema", "Mass"], ["Hernia", "Nodule"]]


def test_what_a_list_holds_is_whole(read):
    sets = [["I.2; I.4", "cs.CV"], [":(", "I.2"], ["I.4"]]
    assert read([*map(str, sets)], SETS)[1] == sets
    assert read([str(np.array(own)) for own in ([0, 3, 17], [3], [])], SETS)[1] == [["0", "3", "17"], ["3"], []]
    with pytest.raises(UserError, match="line 4: 'a,b' looks like several labels"):
        read(["[a, b]", "[a]", "a,b"], SETS)


@pytest.mark.parametrize("keys", [[], [REGRESSION]])
def test_a_last_text_may_be_the_word_total(text, tmp_path, keys):
    write_table(tmp_path / "train.csv", [("w1", 1), ("w2", 0), ("w3", 1), ("Total", 1)])
    task = build_task(check(compose([*text, f"data.root={tmp_path}", *keys])))
    assert [*map(float, targets(task, task.read("train"))["target"])] == [1, 0, 1, 1]


def test_labels_in_sets_follow_the_rules_for_classes(read):
    keys = [SETS, "data.label_separator=|"]
    cells = [f"NA|{NFC}", NFD, "(no genre)", "NA"]
    assert read(cells, *keys)[1] == [["NA", NFC], [NFC], ["(no genre)"], ["NA"]]
    assert read(["a|A", "NA"], *keys, resumed={"labels": ["A", "NA", "a"]})[1] == [["A", "a"], ["NA"]]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        *((["joy,love", gap], "line 3: .* may stand for a missing label") for gap in ("NA", "nan", "None", "-")),
        (["joy,love", "Love"], r"'Love' \(.*line 3\) and 'love' \(.*line 2\)"),
        (["(joy, love)", "(joy)"], "differ only in how they are written"),
        (["joy,love", "joy;love"], "line 3: .*data.label_separator=';'"),
        (["joy love", "joy", "love"], "line 2: .*data.label_separator=' '"),
        (["list(joy,love)", "joy"], "line 2: .* a piece of a list"),
        (["{joy: 1, 'love': 0}", "joy"], "line 2: .* no list of names"),
    ],
)
def test_doubtful_label_sets_are_refused(read, cells, message):
    with pytest.raises(UserError, match=message):
        read(cells, SETS, "data.label_separator=,")


@pytest.mark.parametrize("keys", [[], [REGRESSION], [SETS, "data.label_column=[label,other]"]])
def test_groups_and_carried_cells_follow_the_rows_that_are_kept(text, tmp_path, keys):
    rows = [("w1", 0, 1, "p"), ("w2", "NA", -1, "q"), ("w3", 1, 0, "r"), ("Total", 1, 1, "")]
    write_table(tmp_path / "train.csv", rows, ("text", "label", "other", "patient"))
    task = build_task(check(compose([*text, f"data.root={tmp_path}", "data.missing_labels=[NA]", *keys])))
    samples, data = task.read("train"), task.config.data
    assert read_groups(samples, data, "patient").names == ["p", "r"]
    assert [*CarriedColumns(samples, data, ["patient"], None).rows()] == [["p"], ["r"]]


def test_flags_in_any_spelling(read):
    cells = [("1.0", "", "no"), ("TRUE", "-1.0", "Yes"), ("", "", ""), ("-1", "-1", "-1"), ("0,0", "1.000e+00", "-1")]
    task, found, _ = read(cells, *FLAGS)
    assert found == [["a"], ["a", "c"], [], ["b"]]
    assert targets(task, task.read("train"))["unsure"] == [[], ["b"], [], ["c"]]
    task, *_ = read([(1, 0, 0), (0, 1, "")], *FLAGS)
    samples = task.read("train")
    assert samples.collate([samples.load(0, False)])[1].dtype == torch.bool


def test_a_column_of_minus_one_and_one_has_two_readings(read):
    cells = [(1, -1, 1), (-1, 1, 1), (-1, -1, -1)]
    with pytest.raises(UserError, match=r"'a' has -1 and no 0.*missing_labels=\[\].*missing_labels=\[-1\]"):
        read(cells, *FLAGS)
    for key, rows, unsure in [("[]", 3, None), ("[-1]", 2, [["b"], ["a"]])]:
        task, found, _ = read(cells, *FLAGS, f"data.missing_labels={key}")
        assert found == [["a", "c"], ["b", "c"], []][:rows]
        assert targets(task, task.read("train")).get("unsure") == unsure


def test_a_sorted_table_of_flags_is_judged_as_a_whole(read):
    assert read([*[(-1, 1, 0)] * 1001, (0, 0, 1)], *FLAGS)[1] == [*[["b"]] * 1001, ["c"]]
    with pytest.raises(UserError, match="'a' has -1 and no 0"):
        read([*[(1, 1, 0)] * 1001, (-1, 0, 1)], *FLAGS)


def test_outputs_without_a_column_are_not_scored(read):
    card = {"problem": "multilabel", "labels": ["C", "other", "A", "B"]}
    task, found, _ = read([(1, 0, 0), (0, 1, 1)], *FLAGS, card=card)
    assert found == [["A"], ["C", "B"]]
    samples, scores = task.read("val"), label_metrics.LabelScores(4, 0.5)
    _, wanted = samples.collate([samples.load(index, False) for index in (0, 1)])
    scores.update(torch.tensor([[0.0, 1, 1, 0], [1, 1, 0, 1]]), wanted)
    assert scores.compute()["f1_micro"] == scores.compute()["f1_macro"] == 1


def random_flags(count, seed):
    return np.random.default_rng(seed).choice([-1, 0, 1], (count, 3), p=[0.2, 0.45, 0.35])


@pytest.mark.parametrize("second_pass", [False, True])
def test_average_precision_leaves_out_unsure_flags(second_pass, monkeypatch):
    monkeypatch.setattr("samestep.metrics.base.KEPT_SCORES", 10 if second_pass else 10**6)
    flags, scores = random_flags(60, 0), np.random.default_rng(1).integers(0, 5, (60, 3)) / 4
    batch = torch.tensor(scores), torch.tensor(np.where(flags < 0, np.nan, flags))
    metric = label_metrics.AveragePrecision(3)
    metric.update(*batch)
    if second_pass:
        metric.start_second_pass()
        metric.update_again(*batch)
    pairs = zip(flags.T, scores.T, strict=True)
    expected = [metrics.average_precision_score(true[true >= 0], said[true >= 0]) for true, said in pairs]
    assert metric.compute()["label_average_precision"].tolist() == pytest.approx(expected)


def test_unsure_flags_have_no_gradient_and_no_weight(read):
    flags = random_flags(30, 0)
    flags = flags[(flags >= 0).any(1)]
    task, *_ = read([*map(tuple, flags.tolist())], *FLAGS, "task.label_smoothing=0.2")
    samples = task.read("train")
    weights = task.problem.balanced_weights(samples, torch.float64)
    assert weights.tolist() == pytest.approx((flags == 0).sum(0) / (flags == 1).sum(0))
    logits, known = torch.randn(flags.shape, dtype=torch.float64, requires_grad=True), torch.tensor(flags >= 0)
    _, wanted = samples.collate([samples.load(index, False) for index in range(len(samples))])
    outcome = task.other_problem.measure(logits, wanted, weights, training=True)
    smooth = torch.tensor(flags * 0.8 + 0.1)
    plain = F.binary_cross_entropy_with_logits(logits, smooth, pos_weight=weights, reduction="none")[known].mean()
    found, expected = (torch.autograd.grad(loss, logits)[0] for loss in (outcome.loss / outcome.weight, plain))
    assert torch.allclose(found, expected) and not found[~known].any()


@pytest.fixture
def scans(tmp_path):
    """Images with a table of flags for train and val. Returns their folder, and val's paths and flags."""
    root = tmp_path / "scans"
    for seed, split in enumerate(("train", "val")):
        paths, flags = sorted(write_images(root / "images" / split, 27, seed).rglob("*.*")), random_flags(27, seed)
        flags[(flags < 0).all(1), 0] = 1
        cells = [[flag or "" for flag in row] for row in flags.tolist()]
        rows = [(path.relative_to(root), *row) for path, row in zip(paths, cells, strict=True)]
        write_table(root / f"{split}.csv", rows, ("image", "a", "b", "c"))
    return root, paths, flags


@pytest.mark.slow
def test_unsure_flags_on_any_number_of_ranks(image, scans, tmp_path):
    root, paths, flags = scans
    keys = [*image, f"data.root={root}", *FLAGS, "task.mixup=0.4", "task.class_weights=true", "trainer.max_epochs=1"]
    keys += ["trainer.deterministic=true"]
    runs = [train(tmp_path / str(layout[0]), *keys, layout=layout).ok() for layout in [(1, 2), (2, 1)]]
    assert runs[0].result["digest"] == runs[1].result["digest"]
    last = runs[0].path / "checkpoints" / "last.ckpt"
    said = samestep.load(last).predict(paths, probabilities=True)
    scores, known = np.array([[row[f"probability_{name}"] for name in "abc"] for row in said]), flags >= 0
    columns = [(flags[own, at], scores[own, at]) for at, own in enumerate(known.T)]
    expected = {
        "val/f1_micro": metrics.f1_score(flags[known], scores[known] > 0.5),
        "val/f1_macro": np.mean([metrics.f1_score(true, own > 0.5) for true, own in columns]),
        "val/map": np.mean([metrics.average_precision_score(*column) for column in columns]),
        "val/loss": metrics.log_loss(flags[known], scores[known]),
    }
    for run in (*runs, forked("eval", f"ckpt_path={last}", path=tmp_path / "eval", ranks=3).ok()):
        assert {name: run.result[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_shards_and_folds_keep_unsure_flags(image, scans, tmp_path):
    root, _, flags = scans
    forked("shard", f"input={root}", f"output={tmp_path / 'shards'}", "shard.workers=1", *FLAGS).ok()
    task = build_task(check(compose([*image, f"data.root={tmp_path / 'shards'}", SETS])))
    splits, _ = read_splits(task)
    expected = sorted([[*np.array([*"abc"])[row == flag]] for flag in (1, -1)] for row in flags)
    found = targets(task, splits["val"])
    assert sorted(map(list, zip(found["target"], found["unsure"], strict=True))) == expected
    assert any("cells are unsure" in line for line in describe_data(task, splits))

    keys = [f"data.root={root}", "data.train_files=val.csv", "data.val_files=[]", *FLAGS, "data.folds=2"]
    rows = []
    for fold in (0, 1):
        run = train(tmp_path / f"fold{fold}", *image, *keys, f"data.fold={fold}", "trainer.max_steps=1").ok()
        rows += map(json.loads, (run.path / "val_predictions.jsonl").read_text().splitlines())
    assert sorted([row["target"], row["unsure"]] for row in rows) == expected
