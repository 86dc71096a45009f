"""Texts to classify, as the Hugging Face hub and Kaggle publish them. `datasets` writes and judges its own files."""

import csv
import gzip
import json
import re
import shlex

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import torch
from conftest import random_rows, write_table
from launching import forked, train

from samestep.config.checks import check
from samestep.config.compose import compose
from samestep.data.tables import Table
from samestep.errors import UserError
from samestep.run.data.splits import describe_data, read_splits
from samestep.run.tasks import build_task

NAMES = ["zebra", "ant", "moth", "unseen"]  # in no order, and one has no sample
FEATURES = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=NAMES)})


def data_set(count, seed, labels=(0, 1, 2)):
    texts = [text for text, _ in random_rows(count, seed)]
    return datasets.Dataset.from_dict({"text": texts, "label": (list(labels) * count)[:count]}, FEATURES)


@pytest.fixture
def read(text):
    """Each split's rows as the model gets them, and what the console says."""

    def read(root, *settings):
        task = build_task(compose([*text, f"data.root={root}", *settings]))
        splits, _ = read_splits(task)
        rows = {}
        for name, samples in splits.items():
            inputs, classes = samples.collate([samples.load(index, False) for index in range(len(samples))])
            texts = task.source.tokenizer.batch_decode(inputs["input_ids"], skip_special_tokens=True)
            rows[name] = [(words, task.card["labels"][at]) for words, at in zip(texts, classes, strict=True)]
        return rows, task.card["labels"], "\n".join(describe_data(task, splits))

    return read


@pytest.mark.parametrize("layout", ["", "data", "save_to_disk"])
def test_what_datasets_writes_is_read_as_datasets_reads_it(layout, read, tmp_path):
    written = datasets.DatasetDict(train=data_set(26, 0), validation=data_set(7, 1), test=data_set(5, 2))
    root = tmp_path / "root"
    if layout == "save_to_disk":
        written.save_to_disk(root, num_shards={"train": 12, "validation": 1, "test": 2})
        theirs = datasets.load_from_disk(root)
        theirs["train"].map(lambda row: {"label": 0})  # It leaves a cache file among the shards.
    else:
        for split, count in [("train", 12), ("validation", 1), ("test", 2)]:
            for number in range(count):
                name = f"{split}-{number:05}-of-{count:05}.parquet"
                written[split].shard(count, number).to_parquet(root / layout / name)
        theirs = datasets.load_dataset(str(root), cache_dir=tmp_path / "cache")
    ours, labels, console = read(root)
    label = theirs["train"].features["label"]
    assert labels == label.names
    for split, name in [("train", "train"), ("val", "validation"), ("test", "test")]:
        assert ours[split] == [(row["text"], label.int2str(row["label"])) for row in theirs[name]]
    assert "(12 files); uses text, label" in console and "warning" not in console


def test_every_format_is_read_at_a_url_as_on_disk(read, tmp_path, url):
    rows = data_set(9, 0)
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path / "arrow")
    rows.to_parquet(tmp_path / "parquet/data/train-00000-of-00001.parquet")
    rows.to_csv(tmp_path / "csv/train.csv")
    rows.to_json(tmp_path / "jsonl/train.jsonl")
    rows.to_json(tmp_path / "json/train.json", lines=False)
    for number, row in enumerate(rows):
        (tmp_path / f"texts/train/{row['label']}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"texts/train/{row['label']}/{number}.txt").write_text(row["text"])
    for name in ("arrow", "parquet", "csv", "jsonl", "json", "texts"):
        assert read(f"{url}/{name}")[:2] == read(tmp_path / name, f"data.cache_dir={tmp_path}/cache")[:2]


def test_values_of_mixed_types_are_read_as_datasets_reads_them(tmp_path):
    rows = [{"calls": [{"n": 1, "more": {"a": 1.5}}, {"n": "x"}]}]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(tmp_path / "t.parquet")
    assert list(Table(tmp_path / "t.parquet").rows("calls", nested=True)) == [[rows[0]["calls"]]]


def test_minus_one_is_no_label_only_where_metadata_names_the_classes(read, tmp_path):
    rows = data_set(10, 0, (0, 1, 2, -1, None))
    rows.to_parquet(tmp_path / "hub" / "train.parquet")
    write_table(tmp_path / "hub" / "val.csv", [("w1", 1), ("w2", 0)])
    ours, _, console = read(tmp_path / "hub")
    assert ours["train"] == [(rows[at]["text"], NAMES[at % 5]) for at in (0, 1, 2, 5, 6, 7)]
    assert ours["val"] == [("w1", "ant"), ("w2", "zebra")]
    assert "4 rows of train left out: unlabelled" in console
    assert read(tmp_path / "hub")[2] == console  # from the cache
    plain = write_table(tmp_path / "plain.csv", [("w1", -1), ("w2", 1), ("w3", -1), ("w4", 1)])
    assert read(plain)[1] == ["-1", "1"]


def test_every_file_and_column_is_used_or_named(read, tmp_path):
    rows = random_rows(20, 0, "ab")
    for name, start in [("train", 0), ("train_2", 4), ("val_1", 8), ("val_2", 12), ("test_set", 16), ("old", 0)]:
        lines = [json.dumps({"id": 1, "text": text, "label": label}) for text, label in rows[start : start + 4]]
        (tmp_path / f"{name}.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    ours, _, console = read(tmp_path)
    assert ours == {"train": rows[:8], "val": rows[8:16], "test": rows[16:]}
    assert console.splitlines()[:4] == [
        "train    train.jsonl.gz, train_2.jsonl.gz; uses text, label; ignores id",
        "val      val_1.jsonl.gz, val_2.jsonl.gz; uses text, label; ignores id",
        "test     test_set.jsonl.gz; uses text, label; ignores id",
        "warning: these look like data, and are not used: old.jsonl.gz",
    ]


def test_a_missing_shard_and_shards_of_two_data_sets_are_named(read, tmp_path):
    data_set(9, 0).to_parquet(tmp_path / "train-00000-of-00002.parquet")
    with pytest.raises(UserError, match=r"train has only 1 of its 2 numbered files.*data\.train_files"):
        read(tmp_path)
    assert len(read(tmp_path, "data.train_files=train-00000-*")[0]["train"]) == 6
    other = data_set(9, 0).cast_column("label", datasets.ClassLabel(names=NAMES[::-1]))
    other.to_parquet(tmp_path / "train-00001-of-00002.parquet")
    with pytest.raises(UserError, match="name their labels differently"):
        read(tmp_path)


@pytest.mark.parametrize("content", ["id,text\n1,w1\n", "text,label\nw1,\nw2,\n"])
def test_a_test_split_without_labels_is_not_scored(content, read, tmp_path):
    write_table(tmp_path / "train.csv", random_rows(8, 0, "ab"))
    (tmp_path / "test.csv").write_text(content)
    ours, _, console = read(tmp_path)
    assert list(ours) == ["train", "val"] and f"input={tmp_path}/test.csv" in console and "warning" not in console
    (tmp_path / "test.csv").write_text("text,label\nw1,\nw2,a\n")
    with pytest.raises(UserError, match="line 2: the 'label' cell is empty"):
        read(tmp_path)


def test_the_command_that_is_printed_predicts_an_unlabelled_test_split(text, tmp_path):
    root = tmp_path / "hub"
    datasets.DatasetDict(train=data_set(12, 0), test=data_set(5, 1, [-1])).save_to_disk(
        root, num_shards={"train": 2, "test": 2}
    )
    run = train(tmp_path / "run", *text, f"data.root={root}", "trainer.max_epochs=1").ok()
    (line,) = [line for line in run.output.splitlines() if "has no labels" in line]
    forked(*shlex.split(line.partition("samestep ")[2])[:-1], f"output={tmp_path}/out.csv").ok()
    predictions = [row["prediction"] for row in csv.DictReader((tmp_path / "out.csv").open())]
    assert len(predictions) == 5 and set(predictions) <= set(NAMES)
    assert "has no labels" in forked("eval", f"ckpt_path={run.path}", "split=test", path=tmp_path / "eval").last_line


def test_a_table_without_a_header(read, tmp_path):
    rows = random_rows(12, 0, "01")
    for name, part in [("train", rows[:8]), ("dev", rows[8:10]), ("test", rows[10:])]:
        (tmp_path / f"{name}.txt").write_text("".join(f"{text}\t{label}\n" for text, label in part))
    with pytest.raises(UserError, match=r"data\.text_column.*data\.label_column.*data\.header=false"):
        read(tmp_path)
    ours, _, _ = read(tmp_path, "data.header=false", "data.text_column=0", "data.label_column=1")
    assert ours == {"train": rows[:8], "val": rows[8:10], "test": rows[10:]}


def test_one_text_in_each_file(read, text, tmp_path):
    root = tmp_path / "imdb"
    files = {"train/neg/1.txt": "w1\nw2\n", "train/pos/2.txt": "w3", "val/pos/3.txt": "w4", "test/4.txt": "w5"}
    for name, content in (files | {"train/unsup/5.txt": "w6", "train/urls_pos.txt": "w7"}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    ours, _, console = read(root)
    assert ours == {"train": [("w1 w2", "neg"), ("w3", "pos")], "val": [("w4", "pos")]}
    for words in ["1 row of train left out: unlabelled (in unsup/)", "not used: urls_pos.txt", f"input={root}/test"]:
        assert words in console
    task = build_task(compose(text))
    assert task.read_inputs(str(root / "test")).name(0) == "4.txt"
    (root / "val/pos/3.txt").write_text("w8 w9")
    assert read(root)[0]["val"] == [("w8 w9", "pos")]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("C50train", "C50test"),
        ("news/bydate-train", "news/bydate-test"),
        ("imdb/train", "imdb/test"),
        ("train/train", "test/test"),
    ],
)
def test_the_folders_of_splits_and_archives_are_no_classes(train, test, read, tmp_path):
    for name in [f"{train}/a/1.txt", f"{train}/a/2", f"{train}/b/3.txt", f"{test}/a/4.txt", f"{test}/b/5.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"w{name.removesuffix('.txt')[-1]}")
    ours, _, _ = read(tmp_path)
    assert sorted(ours["train"] + ours["val"]) == [("w1", "a"), ("w2", "a"), ("w3", "b")]
    assert ours["test"] == [("w4", "a"), ("w5", "b")]


def test_a_file_that_only_resembles_a_split_stops_no_run_on_train_csv(read, tmp_path):
    write_table(tmp_path / "train.csv", random_rows(8, 0, "ab"))
    for name in ("val_split.txt", "test/results.json", "dev/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("17\n")
    ours, _, console = read(tmp_path)
    assert [len(rows) for rows in ours.values()] == [6, 2] and "not used: val_split.txt, dev/, test/" in console
    assert "what looks like a val split is not used, because" in console
    write_table(tmp_path / "more/train.csv", random_rows(8, 0, "ab"))
    write_table(tmp_path / "more/val_data.csv", [("w1", "a"), ("w2", "bb")])
    with pytest.raises(UserError, match=r"val_data\.csv.*'bb'.*data\.val_files=\[\]"):
        read(tmp_path / "more")


def test_a_declared_key_is_checked_for_every_task_and_may_have_a_plus():
    own = "task._target_=odd_tasks.FromDataset"
    assert check(compose([own, "+data.header=false"])).data.header is False
    for wrong in ("data.header=2", "task.problem=binary", "data.fold=first", "+predict.top_k=many"):
        with pytest.raises(UserError, match=f"{wrong.lstrip('+')} is not allowed"):
            check(compose([own, wrong]))


def as_first_release(run):
    """Its checkpoints have a fingerprint of the training data and of nothing else."""
    for path in (run.path / "checkpoints").glob("*.ckpt"):
        saved = torch.load(path, weights_only=False)
        saved["samestep"]["format"] = 1
        saved["samestep"].pop("inputs", None)  # Two names may be one file.
        torch.save(saved, path)
    (run.path / "result.json").unlink()


def without_metadata(rows, path):
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows.to_list()), path)


@pytest.mark.slow
def test_an_old_run_resumes_where_it_read_rightly_and_is_told_why_not_elsewhere(text, tmp_path):
    """The first release ignored metadata and further files, so a run without them stands for one of its runs."""
    root = tmp_path / "data"
    job = [*text, f"data.root={root}", "scheduler=constant", "data.max_length=256"]
    without_metadata(data_set(24, 0), root / "train.parquet")
    whole = train(tmp_path / "whole", *job).ok()
    as_first_release(old := train(tmp_path / "old", *job, "trainer.max_epochs=1").ok())

    data_set(24, 0, (0, 1, 2, -1)).to_parquet(root / "train.parquet")
    assert re.search("training data changed.*samestep 0.1 wrote this run", train(old.path, *job).last_line)
    data_set(24, 0).to_parquet(root / "train.parquet")
    for name in ("train_2", "val_1"):
        data_set(6, 1).to_parquet(root / f"{name}.parquet")
    refusal = train(old.path, *job).last_line
    assert "training data changed" in refusal and "'data.val_files=[]' goes on as before" in refusal
    resumed = train(old.path, *job, "data.train_files=train.parquet", "data.val_files=[]").ok()
    assert resumed.result["digest"] == whole.result["digest"]
    assert (
        "already finished" in train(old.path, *job, "data.train_files=train.parquet", "data.val_files=[]").ok().output
    )
    scored = forked("eval", f"ckpt_path={old.path}/checkpoints/last.ckpt", path=tmp_path / "eval").ok()
    assert scored.result["val/loss"] == pytest.approx(whole.result["val/loss"])
