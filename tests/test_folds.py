"""Cross-validation: the folds, the groups, and what a sweep over them writes."""

import csv
import json
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
from conftest import random_pairs, random_rows, write_images, write_table
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import Run, forked, start_forked, train
from sklearn.metrics import accuracy_score, f1_score, log_loss
from sklearn.model_selection import StratifiedGroupKFold

from samestep.commands import report
from samestep.commands import train as train_command
from samestep.config.checks import check
from samestep.config.compose import compose
from samestep.data.splits.hold_out import deal_groups, deal_samples
from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.run.data.splits import describe_data, read_splits
from samestep.run.tasks import build_task
from samestep.sweep.means import means_text, write_means
from samestep.sweep.results import JobResult, find_repeats

HEADER = ("text", "label", "author")
OWN_TASK = """
import torch
from samestep import Task

class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index

class Grouped(Numbers):
    def groups_by(self, column):
        return torch.arange(12) % int(column)

class Plain(Task):
    def read(self, split):
        return (Grouped if self.config.task.get("grouped") else Numbers)() if split == "train" else None
"""


def authored(count):
    return [
        (text, label, f"author {number**2 % 23}") for number, (text, label) in enumerate(random_rows(count, 0, "abc"))
    ]


@pytest.fixture(scope="module")
def base(text):
    return compose(text)


def divided(config, **data):
    """The positions of the training and the validation samples, and what the console says."""
    task = build_task(check(config.replace({f"data.{key}": value for key, value in data.items()})))
    splits, _ = read_splits(task)
    positions = [getattr(splits[name], "indices", np.array([])).tolist() for name in ("train", "val")]
    return *positions, "\n".join(describe_data(task, splits))


def all_folds(config, count, size, **data):
    """Each sample's fold, once it is clear that the folds are a partition."""
    found = np.full(size, -1)
    for fold in range(count):
        trained, validated, _ = divided(config, folds=count, fold=fold, **data)
        assert sorted(trained + validated) == list(range(size)) and validated and set(found[validated]) == {-1}
        found[validated] = fold
    assert found.min() == 0
    return found


def assert_whole_groups(folds, groups):
    assert pd.Series(folds).groupby(np.array(groups)).nunique().max() == 1


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 11)), min_size=2, max_size=60), st.integers(2, 6))
def test_folds_are_even_in_every_class_and_none_is_empty(samples, folds):
    classes, groups = (np.unique(column, return_inverse=True)[1] for column in zip(*samples, strict=True))
    dealt = deal_samples(classes, folds, 0)
    for members in (dealt, *(dealt[classes == kind] for kind in set(classes))):
        assert np.ptp(np.bincount(members, minlength=folds)) <= 1
    assert len(set(deal_groups(classes, groups, np.ones(folds), 0))) == min(folds, groups.max() + 1)


def test_grouped_folds_are_about_as_even_as_scikit_learns():
    unevenness = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        groups = np.repeat(np.arange(60), rng.geometric(0.1, 60))
        classes = rng.choice(3, 60, p=[0.5, 0.3, 0.2])[groups]
        theirs = np.zeros(len(groups), int)
        for fold, (_, validated) in enumerate(StratifiedGroupKFold(5).split(groups, classes, groups)):
            theirs[validated] = fold
        ours, other = (deal_groups(classes, groups, np.ones(5), split_seed)[groups] for split_seed in (0, 1))
        assert (ours != other).any()
        tables = [pd.crosstab(folds, classes).to_numpy() for folds in (ours, theirs)]
        unevenness.append([[table.sum(1).std(), (table / table.sum(0)).std(0).mean()] for table in tables])
    ours, theirs = np.mean(unevenness, 0)
    assert ours[0] < theirs[0] and ours[1] < 1.2 * theirs[1]  # in size, and in their shares of each class


def test_folds_follow_the_split_seed_and_take_the_place_of_a_validation_split(base):
    folds = all_folds(base, 4, 29)
    assert folds.tolist() == [int(digit) for digit in "01110133320321203002231210032"]  # Stored runs depend on it.
    assert (all_folds(base.replace({"seed": 7}), 4, 29) == folds).all()
    assert (all_folds(base, 4, 29, split_seed=1) != folds).any()
    console = divided(base, folds=4, fold=1, val_fraction=0.3)[2]
    for words in ("val      fold 1 of", "own validation split of 11 samples is not used", "val_fraction has no effect"):
        assert words in console
    assert "look like data" not in console
    with pytest.raises(UserError, match="no column 'author'"):
        divided(base, group_column="author")


def test_groups_stay_with_their_rows_when_the_reader_leaves_some_out(base, tmp_path):
    rows = authored(40)
    write_table(tmp_path / "csv/train.csv", [*rows[:3], HEADER, (), *rows[3:25]], HEADER)
    write_table(tmp_path / "csv/train_2.csv", [row[::-1] for row in rows[25:]], HEADER[::-1])
    coded = [{"text": text, "label": "abc".index(label), "author": author} for text, label, author in rows]
    coded[2:2] = [{"text": "w1", "label": -1, "author": None}] * 3
    hub = datasets.Dataset.from_list(coded).cast_column("label", datasets.ClassLabel(names=list("abc")))
    hub.to_parquet(tmp_path / "hub/train.parquet")
    authors = [author for *_, author in rows]
    for root in ("csv", "hub"):
        config = base.replace({"data.root": str(tmp_path / root), "data.group_column": "author"})
        assert_whole_groups(all_folds(config, 3, 40), authors)
        trained, validated, console = divided(config, val_fraction=0.25)
        assert_whole_groups([number in trained for number in range(40)], authors)
        assert 8 <= len(validated) <= 12 and "uses text, label, author" in console and "12 groups by author" in console


def test_images_shards_and_language_models_have_folds(image, lm, folders, tmp_path):
    images = compose(image)
    assert np.bincount(all_folds(images, 3, 29)).tolist() == [10, 10, 9]
    forked("shard", f"input={folders}", f"output={tmp_path / 'shards'}", "shard.size=40KB", "shard.workers=1").ok()
    assert np.bincount(all_folds(images, 3, 29, root=str(tmp_path / "shards"))).tolist() == [10, 10, 9]
    for root in (folders, tmp_path / "shards"):
        with pytest.raises(UserError, match="group_column=patient needs a table"):
            divided(images, root=str(root), folds=3, fold=0, group_column="patient")

    # One table lists the images of two splits, in turn.
    for split in ("train", "test"):
        write_images(tmp_path / "listed" / split, 12, 0)
    paths = sorted((tmp_path / "listed").glob("*/*/*"), key=lambda path: path.name)
    rows = [(path.relative_to(tmp_path / "listed"), path.parent.name, int(path.stem) % 5) for path in paths]
    for split in ("train", "test"):
        for path in (tmp_path / "listed" / split).glob("*/*"):
            path.rename(path.parents[1] / path.name)
    flat = [(f"{path.parts[0]}/{path.name}", *rest) for path, *rest in rows]
    write_table(tmp_path / "listed/metadata.csv", flat, ("file_name", "label", "patient"))
    with pytest.raises(UserError, match="train and test share 5 of the groups"):
        divided(images, root=str(tmp_path / "listed"), group_column="patient")
    folds = all_folds(images, 3, 12, root=str(tmp_path / "listed"), group_column="patient", test_files=[])
    assert_whole_groups(folds, np.arange(12) % 5)

    chats = [(*pair, number // 3) for number, pair in enumerate(random_pairs(12, 0))]
    write_table(tmp_path / "lm/train.csv", chats, ("prompt", "completion", "user"))
    assert_whole_groups(
        all_folds(compose(lm), 2, 12, root=str(tmp_path / "lm"), group_column="user"), np.arange(12) // 3
    )


def test_a_task_of_ones_own_has_folds(base, tmp_path, monkeypatch):
    (tmp_path / "folded_task.py").write_text(OWN_TASK)
    monkeypatch.syspath_prepend(tmp_path)
    own = base.replace({"task._target_": "folded_task.Plain", "data.root": None})
    assert np.bincount(all_folds(own, 5, 12)).tolist() == [3, 3, 2, 2, 2]
    assert_whole_groups(all_folds(own.replace({"task.grouped": True}), 2, 12, group_column="4"), np.arange(12) % 4)
    with pytest.raises(UserError, match=r"define groups_by\(column\)"):
        divided(own, group_column="4")
    with pytest.raises(UserError, match="cannot be matched with the samples: the task made 12 of the 29 rows"):
        divided(own, root=base.data.root, group_column="label")
    with pytest.raises(UserError, match=r"data\.fold=a is not allowed"):
        divided(own, folds=2, fold="a")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"data.folds": 5, "data.fold": 5}, "data.fold=5 is not among data.folds=5"),
        ({"data.fold": 0}, "data.fold=0 needs data.folds"),
        ({"data.folds": 5}, "data.folds=5 needs data.fold"),
        ({"data.folds": 1, "data.fold": 0}, "data.folds=1 is not allowed"),
        ({"data.folds": 30, "data.fold": 0}, "more than the 29 samples"),
        ({"data.folds": 7, "data.fold": 0, "data.group_column": "label"}, "more than the 6 groups"),
        ({"data.folds": 2, "data.fold": 0, "data.group_column": "who"}, "group_column: .* no column 'who'.*'label'"),
        ({"data.group_column": "a", "task._target_": "samestep.tasks.lightning.LightningTask"}, "its own loaders"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(base, keys, words):
    with pytest.raises(UserError, match=words):
        divided(base.replace(keys))


def test_a_row_without_a_group_is_named(base, tmp_path):
    write_table(tmp_path / "train.csv", [*authored(5), ("w1", "a", " ")], HEADER)
    with pytest.raises(UserError, match=r"train\.csv, line 7: the 'author' cell is empty"):
        divided(base, root=str(tmp_path), group_column="author")


def test_means_are_over_folds_and_seeds_and_only_whole_ones_are_ranked(base, tmp_path):
    rng, members = np.random.default_rng(0), []
    for rate, seed, fold in np.ndindex(3, 2, 3):
        typed = {"optimizer.lr": str(rate), "seed": str(seed), "data.fold": str(fold)}
        config = base.replace({"seed": seed, "data.folds": 4, "data.fold": fold})
        status = "failed" if (rate, seed, fold) == (2, 1, 0) else "finished"
        scores = {"val/f1": rng.random() + rate, "val/auroc": None if fold else 0.5}
        members.append(JobResult(tmp_path / str(len(members)), status, typed, typed, config, scores=scores))
    (tmp_path / "sweep.json").touch()
    write_means(tmp_path, find_repeats(members), "val/f1", "max")
    means = pd.read_csv(tmp_path / "means.csv")
    assert means[means.score == "val/auroc"]["mean"].isna().all()
    means = means[means.score == "val/f1"]
    assert means["optimizer.lr"].tolist() == [1, 0, 2] and means["rank"].fillna(0).tolist() == [1, 2, 0]
    jobs = pd.DataFrame(member.typed | member.scores for member in members if member.status == "finished")
    for _, row in means.iterrows():
        own = jobs[jobs["optimizer.lr"] == str(row["optimizer.lr"])]
        spreads = [own.groupby(key)["val/f1"].mean().std() for key in ("data.fold", "seed")]
        assert [*row[["mean", "std_over_folds", "std_over_seeds"]]] == pytest.approx([own["val/f1"].mean(), *spreads])
    console = means_text(tmp_path)
    assert "fold 0 with seed 1 (failed)" in console and "fold 3 with seed 1 (not in the sweep)" in console
    assert not find_repeats([member for member in members if (member.fold, member.seed) == ("0", "0")])


@pytest.fixture
def sweep(monkeypatch, tmp_path, capsys):
    """A sweep whose jobs are real, but forked. Returns its exit code and its console."""
    monkeypatch.setattr("samestep.sweep.jobs.start", start_forked)
    stop = StopRequest.__new__(StopRequest)
    stop.signal = 0

    def run(*more):
        code = train_command.main([*more, "logger=none", f"hydra.sweep.dir={tmp_path / 'sweep'}"], stop)
        return code, capsys.readouterr().out

    return run


@pytest.mark.slow
def test_a_killed_sweep_validates_every_row_once_and_its_means_are_those_of_its_predictions(sweep, text, tmp_path):
    rows, folder = authored(47), tmp_path / "sweep"
    write_table(tmp_path / "data/train.csv", rows, HEADER)
    write_table(tmp_path / "data/test.csv", random_rows(9, 1, "abc"))
    job = [
        *(*text, f"data.root={tmp_path / 'data'}", "data.folds=5", "data.group_column=author"),
        *("predict.probabilities=true", "predict.columns=[author]", "+callbacks.kill._target_=fold_probes.Kill"),
        *("optimizer.lr=3e-2", "checkpoint.monitor=val/loss", "checkpoint.mode=max"),  # The first epoch stays best.
    ]
    code, console = sweep("-m", *job, "data.fold=0,1,2,3,4")
    assert code == 1 and "left out of the mean: fold 1, fold 3 (failed)" in console and "of the 47 samples" in console
    assert "fold 1, fold 3 (failed)" in (folder / "report.html").read_text()
    assert (folder / "3/checkpoints/last.ckpt").exists() and not (folder / "3/val_predictions.jsonl").exists()

    code, console = sweep("-m", *job, "data.fold=range(5)")
    assert code == 0 and console.count("has already finished") == 3 and "left out" not in console
    found = pd.read_csv(folder / "out_of_fold.csv")
    assert found.id.tolist() == list(range(47))
    assert list(zip(found.target, found.author, strict=True)) == [row[1:] for row in rows]
    assert_whole_groups(found.fold, found.author)
    scores = pd.DataFrame(
        {
            "val/accuracy": accuracy_score(part.target, part.prediction),
            "val/f1_macro": f1_score(part.target, part.prediction, average="macro"),
            "val/loss": log_loss(part.target, part.filter(like="probability_"), labels=list("abc")),
            "val/samples": len(part),
        }
        for _, part in found.groupby("fold")
    )
    means = pd.read_csv(folder / "means.csv").set_index("score")
    for name, values in scores.items():
        assert [*means.loc[name, ["mean", "std_over_folds"]]] == pytest.approx([values.mean(), values.std()], abs=1e-6)
    with (folder / "summary.csv").open() as file:
        assert sorted(row["data.fold"] for row in csv.DictReader(file)) == list("01234")
    (folder / "report.html").unlink()
    report.main([str(folder)], None)
    for shown in (console, (folder / "report.html").read_text()):
        assert "std over folds" in shown and f"{scores['val/loss'].mean():.4f}" in shown

    # A run keeps its fold and its groups, in `eval` too.
    last = f"ckpt_path={folder / '3/checkpoints/last.ckpt'}"
    assert forked("eval", last, path=tmp_path / "eval").ok().result["val/loss"] == pytest.approx(scores["val/loss"][3])
    assert "data.fold was 3 in this run" in forked("eval", last, "data.fold=2", path=tmp_path / "eval").last_line
    shutil.copytree(folder / "3/checkpoints", tmp_path / "stopped/checkpoints")
    assert "data.fold was 3 and is now 2" in train(tmp_path / "stopped", *job, "data.fold=2").last_line
    with pytest.raises(UserError, match=r"predict\.top_k was unset and is now 2"):
        sweep("-m", *job, "data.fold=0,1", "predict.top_k=2")
    write_table(tmp_path / "data/train.csv", [(*row[:2], number % 9) for number, row in enumerate(rows)], HEADER)
    assert "or on another of its group" in train(tmp_path / "stopped", *job, "data.fold=3").last_line
    write_table(tmp_path / "data/train.csv", [(*rows[0][:2], "new"), *rows[1:]], HEADER)
    assert "the grouping by data.group_column changed" in train(tmp_path / "stopped", *job, "data.fold=3").last_line


@pytest.mark.slow
def test_seeds_share_their_folds_and_one_file_at_any_rank_count(sweep, image, folders, tmp_path):
    job = [*image, "trainer.max_epochs=1", "data.folds=2", "model.ema_decay=0.5"]
    assert sweep("-m", *job, "data.fold=0,1", "seed=1,2", "trainer.devices=2")[0] == 0
    found = pd.read_csv(tmp_path / "sweep/out_of_fold.csv")
    assert [*found][:5] == ["id", "fold", "seed", "target", "prediction"]
    names = sorted(str(path.relative_to(folders / "train")) for path in folders.glob("train/*/*"))
    assert found.id.tolist() == names * 2 and found.seed.tolist() == [1] * 29 + [2] * 29
    assert found.fold[:29].tolist() == found.fold[29:].tolist()
    assert found.target.tolist() == [name.partition("/")[0] for name in found.id]
    each = (found.target == found.prediction).groupby([found.seed, found.fold]).mean().unstack()
    means = pd.read_csv(tmp_path / "sweep/means.csv").set_index("score").loc["val/accuracy"]
    expected = [each.mean(axis=None), each.mean().std(), each.mean(axis=1).std()]
    assert [*means[["mean", "std_over_folds", "std_over_seeds"]]] == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_a_task_that_cannot_predict_gets_its_means_and_a_note(sweep, lm, tmp_path):
    job = [*lm, "trainer.max_steps=1", "data.folds=2"]
    code, console = sweep("-m", *job, "data.fold=0,1")
    assert code == 0 and "no out-of-fold predictions, because CausalLM defines no answers(batch)" in console
    losses = [Run(0, "", tmp_path / "sweep" / name).result["val/loss"] for name in "01"]
    assert pd.read_csv(tmp_path / "sweep/means.csv")["mean"][0] == pytest.approx(np.mean(losses))
    validated = [json.loads((tmp_path / "sweep" / name / "fold.json").read_text())["validated"] for name in "01"]
    assert sorted(validated[0] + validated[1]) == list(range(29)) and not (tmp_path / "sweep/out_of_fold.csv").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [["-m", "data.fold=0,1"], ["+data={fold:0}", "sweep.space.data.fold=[0,1]"]], ids=["swept", "searched"]
)
def test_a_search_takes_one_fold(sweep, text, keys):
    with pytest.raises(UserError, match="Search on one fold"):
        sweep(*text, "sweep=optuna", "data.folds=2", *keys)
