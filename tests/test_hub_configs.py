"""The `configs` in the README of a data set from the hub. `datasets` judges which rows make each split."""

import datasets
import pytest
import yaml
from launching import forked
from test_published_images import CLASSES, TRAIN, VAL, VAL_ROWS, console, hub_rows, lay_out, seen, write_parquet
from test_published_images import task_at as task_at

from samestep.config.compose import compose
from samestep.data.account import NoLabels
from samestep.data.splits import find_tables
from samestep.data.tables import Table
from samestep.errors import UserError
from samestep.run.data.splits import read_splits
from samestep.run.tasks import build_task

SPLITS = ("train", "val", "test")
FILES = ["data/b.csv", "data/a10.csv", "data/a2.csv", "data/deep/c.csv", "held/x.csv", "held/y.csv", "val.csv"]


def readme(*configs):
    return {"README.md": f"---\n{yaml.safe_dump({'license': 'mit', 'configs': list(configs)})}---\n# Title\n\n---\n"}


def config(name="default", **splits):
    return {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}


def tables(*names):
    return {name: f"text,label\nw1 {name},a\nw2 {name},b\n" for name in names}


def rows(root, split, **keys):
    table = Table.find({"root": str(root), **keys}, split)
    return list(table.rows("text", "label")) if table else []


def names(root, **keys):
    return [" ".join(path.removeprefix(f"{root}/") for path in find_tables(str(root), s, keys)) for s in SPLITS]


@pytest.mark.parametrize(
    ("configs", "name"),
    [
        ([{"config_name": "default", "data_files": "data/*.csv"}], None),
        ([{"config_name": "only", "data_files": ["data/b.csv", "held/*"]}], None),
        ([config(train=["data/b.csv", "data/a*"], validation="held/x.csv", test="held/y.csv")], None),
        ([config(train="data/**", dev="*/[xy].csv")], None),
        ([config(train="**/c.csv", test="**/a?.csv") | {"data_dir": "data"}], None),
        ([config("one", train="data/b.csv"), config("two", train="held/*") | {"default": True}], None),
        ([config(train="data/b.csv"), config("two", train="held/x.csv", test="held/y.csv")], "two"),
        ([config(train="data/b.csv"), {"config_name": "named", "data_dir": "named"}], "named"),
    ],
)
def test_the_rows_are_those_that_datasets_reads(configs, name, tmp_path, url):
    root = lay_out(tmp_path / "hub", tables(*FILES, "named/train.csv", "named/test.csv") | readme(*configs))
    theirs = datasets.load_dataset(str(root), name, cache_dir=str(tmp_path / "cache"))
    theirs = {{"validation": "val", "dev": "val"}.get(split, split): found for split, found in theirs.items()}
    for split in SPLITS:
        expected = [[row["text"], row["label"]] for row in theirs.get(split, [])]
        assert rows(root, split, config_name=name) == rows(f"{url}/hub", split, config_name=name) == expected


@pytest.mark.parametrize(
    ("options", "content"),
    [
        ({"sep": "|"}, "text|label\nw1, w2; w3|a\n"),
        ({"encoding": "cp1251"}, "text,label\nя,a\n"),
        ({"delimiter": "\t", "quoting": 3}, 'text\tlabel\n"w1"\ta\n'),
        ({"sep": ";", "column_names": ["label", "text"]}, "a;w1, w2\nb;w3, w4\n"),
        ({"header": 0, "names": ["label", "text"]}, "x,y\na,w1\n"),
    ],
)
def test_options_apply_as_in_datasets_and_only_to_the_configs_files(options, content, tmp_path):
    root = lay_out(tmp_path / "hub", tables("mine.csv") | readme(config(train="all.csv") | options))
    (root / "all.csv").write_text(content, options.get("encoding", "utf-8"))
    theirs = datasets.load_dataset(str(root), cache_dir=str(tmp_path / "cache"))["train"]
    assert rows(root, "train") == [[row["text"], row["label"]] for row in theirs]
    assert rows(root, "val", val_files="mine.csv") == [["w1 mine.csv", "a"], ["w2 mine.csv", "b"]]


def test_keys_come_first(tmp_path):
    first, second = config("one", train="data/a*", test="held/x.csv"), config(2, train="data/b.csv", test="held/y.csv")
    root = lay_out(tmp_path, tables(*FILES) | readme(first, second))
    with pytest.raises(UserError, match=r"several configs.*one, 2.*data\.config_name=one"):
        names(root)
    with pytest.raises(UserError, match=r"data\.config_name=three is no config.*one, 2"):
        names(root, config_name="three")
    assert names(root, config_name=2) == names(root, train_files="data/b.csv") == ["data/b.csv", "", "held/y.csv"]
    assert names(root, config_name="one", val_files="data/a2.csv", test_files=[]) == ["data/a10.csv", "data/a2.csv", ""]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (readme(config(train=["data/b.csv", "data/gone.csv"])), r"lists data/gone\.csv for train, which is not there"),
        (readme(config(train="gone/*", test="held/x.csv")), r"lists gone/\* for train"),
        (readme(config(train="data/b.csv", test="gone.csv")), r"gone\.csv.*data\.test_files=\[\]"),
        (readme(config(train="data/../../outside.csv")), r"must lie within data\.root"),
        (readme(config(train="/outside.csv")), r"must lie within data\.root"),
        (readme(config(train="memory://outside.csv")), r"must lie within data\.root"),
        (readme({"config_name": "default", "data_dir": ".."}), r"must lie within data\.root"),
        (readme(config(train="data/*", test="data/b.csv")), r"b\.csv twice"),
        (readme(config(train=["data/*", "data/b.csv"])), r"b\.csv twice"),
        (readme(config(train_a="data/*", train_b="held/*")), r"no single train split.*data\.train_files"),
        (readme(config(train="data/*", dev="held/x*", validation="held/y*")), r"no single val split"),
        (
            readme({"config_name": "default", "data_files": [{"split": "train"}]}),
            r"cannot read the configs.*data\.train_files",
        ),
        ({"README.md": "---\nconfigs:\n- a: [\n---\n"}, r"cannot read the configs.*line 3"),
    ],
)
def test_a_readme_that_cannot_be_followed_is_refused_and_the_keys_get_past_it(files, words, tmp_path):
    root = lay_out(tmp_path / "hub", tables(*FILES, "../outside.csv") | files)
    with pytest.raises(UserError, match=words):
        names(root)
    assert names(root, train_files="held/x.csv", val_files=[], test_files=[]) == ["held/x.csv", "", ""]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"README.md": "# configs\n"}, ""),
        ({"README.md": "---\ntitle: [broken\n---\n"}, ""),
        (readme("old", "names"), ""),
        (readme(config(train="data/train-*")), ""),
        (readme(config(train="gone/*"), config("fetched", train="data/*")), "data.config_name is fetched"),
        (readme(config(train="data/train-*", test="data/test-*")), "lists data/test-* for test, which is not there"),
        (readme(config(train="converted/*")), "lists only archives or missing files"),
        (readme(config(train="all.zip")) | {"all.zip": ""}, "lists only archives or missing files"),
        (readme(config(train="data/train-*") | {"comment": "#"}), "not applied: comment"),
    ],
)
def test_what_the_names_told_rightly_keeps_its_order_and_fingerprint(files, words, text, tmp_path):
    lay_out(tmp_path, tables("data/train-9.csv", "data/train-10.csv"))
    job = compose([*text, f"data.root={tmp_path}"])
    before = read_splits(build_task(job))[1]
    lay_out(tmp_path, files)
    task = build_task(job)
    assert read_splits(task)[1] == before
    assert names(tmp_path)[0] == "data/train-9.csv data/train-10.csv" and words in console(task)


def test_folders_of_texts_and_tagged_words(text, tmp_path):
    files = {"old/a/1.txt": "w1", "old/b/2.txt": "w2", "old/b/3.txt": "w3", "new/b/4.txt": "w4", "other/c/5.txt": "w5"}
    root = lay_out(tmp_path / "texts", files | readme(config(train="old/**", validation="new/*/*.txt")))
    task = build_task(compose([*text, f"data.root={root}"]))
    assert [task.read(split).classes.tolist() for split in ("train", "val")] == [[0, 1, 1], [1]]
    files = {"a.conll": "w1 B-x\n\nw2 O\n", "b.conll": "w3 B-x\n", "train.conll": "w4 O\n"}
    root = lay_out(tmp_path / "words", files | readme(config(train="a.conll", test="b.conll")))
    task = build_task(compose([*text, "task=token_classification", f"data.root={root}"]))
    assert [len(task.read(split) or ()) for split in SPLITS] == [2, 0, 1]


def moved(folder):
    return {name.replace("train", folder): number for name, number in CLASSES.items()}


@pytest.mark.parametrize(
    ("files", "splits"),
    [
        (CLASSES | {"val/dog/x.png": 4, "val/cat/y.png": 5}, {"train": "train/**", "validation": "val/*/*.png"}),
        (moved("old") | {"new/dog/x.png": 4, "new/cat/y.png": 5}, {"train": "old/**", "dev": "new/**"}),
        (CLASSES | {"train/dog/x.png": 4, "train/cat/y.png": 5}, {"train": "*/*/[a-d].*", "dev": "train/*/[xy].png"}),
        (
            {"a/cat/a.png": 0, "b/cat/b.png": 1, "a/dog/c.png": 2, "b/dog/d.png": 3}
            | {"c/x.png": 4, "c/y.png": 5, "c/metadata.csv": VAL_ROWS},
            {"train": ["a/**", "b/**"], "validation": "c/*"},
        ),
    ],
)
def test_listed_images_are_labelled_by_their_folders_or_metadata(files, splits, task_at, tmp_path):
    task = task_at(lay_out(tmp_path, files | {"rest/z.png": 6} | readme(config(**splits, test="rest/*"))))
    assert (sorted(seen(task, "train")), sorted(seen(task, "val"))) == (TRAIN, VAL)
    with pytest.raises(NoLabels):
        task.read("test")


def test_images_in_tables_or_a_data_dir_and_the_fingerprint_of_folders(task_at, tmp_path):
    for name, numbers in [("a", [0, 1, 2]), ("b", [3]), ("c", [4])]:
        write_parquet(tmp_path / f"hub/{name}.parquet", hub_rows(numbers))
    task = task_at(lay_out(tmp_path / "hub", readme(config(train=["b.parquet", "a.parquet"], test="c.*"))))
    assert [[number for number, _ in seen(task, split) or ()] for split in SPLITS] == [[3, 0, 1, 2], [], [4]]
    before = task_at(lay_out(tmp_path / "plain", CLASSES)).read("train").fingerprint()
    samples = task_at(lay_out(tmp_path / "plain", readme(config(train="train/**")))).read("train")
    assert samples.fingerprint() == before
    both = readme(*({"config_name": name, "data_dir": name} for name in ("hub", "plain")))
    assert seen(task_at(lay_out(tmp_path, both), config_name="plain"), "train") == TRAIN


def test_listed_images_and_chats_are_read_at_a_url(task_at, lm, tmp_path, url):
    lay_out(tmp_path / "photos", moved("old") | {"new/dog/x.png": 4} | readme(config(train="old/**", dev="new/*/*")))
    task = task_at(f"{url}/photos/")
    assert (seen(task, "train"), seen(task, "val")) == (TRAIN, VAL[:1]) and "not used" not in console(task)
    row = '{"prompt": "w1", "completion": "w2"}\n'
    lay_out(tmp_path / "lm", {"a.jsonl": row * 3, "b.jsonl": row} | readme(config(train="a.jsonl", test="b.jsonl")))
    task = build_task(compose([*lm, f"data.root={url}/lm"]))
    assert [len(task.read(split) or ()) for split in SPLITS] == [3, 0, 1]


def test_shard_reads_a_table_as_the_readme_says(task_at, tmp_path):
    options = {"sep": "|", "encoding": "cp1251", "names": ["file_name", "label"]}
    root = lay_out(tmp_path / "hub", {"a.png": 0, "b.png": 1} | readme(config(train="list.csv") | options))
    (root / "list.csv").write_text("a.png|да\nb.png|ёж\n", "cp1251")
    forked("shard", f"input={root}", f"output={tmp_path / 'shards'}", "shard.workers=1").ok()
    assert sorted(seen(task_at(tmp_path / "shards"), "train")) == [(0, "да"), (1, "ёж")]
