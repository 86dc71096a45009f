"""A key that the user gave decides which files are read. Where two readings fit, the error names the key."""

import json

import pytest
from test_published_images import CLASSES, TRAIN, console, lay_out, picture, seen
from test_published_images import task_at as task_at

from samestep.config.compose import compose
from samestep.data.image_sources import find_images
from samestep.data.splits import find_tables
from samestep.errors import UserError
from samestep.run.data.splits import read_splits
from samestep.run.tasks import build_task

HEADER = ("path", "finding", "tube", "age")
ANSWERS = [(0, 0, 30), (1, 0, 41), (0, 1, 52), (1, 1, 63)]
TEXTS = "text,label\nw1,a\nw2,b\nw3,a\nw4,b\n"


def patients(folder, table, first=0, start="", header=HEADER):
    """A folder for each patient, which is no class."""
    files = {f"{folder}p{first + n}/visit/front.png": first + n for n in range(4)}
    return files | {table: [header, *((start + name, *row) for name, row in zip(files, ANSWERS, strict=True))]}


@pytest.mark.parametrize(
    "files",
    [
        patients("train/", "train.csv") | patients("valid/", "valid.csv", 4),
        patients("train/", "train_labels.csv") | patients("val/", "val_labels.csv", 4),
        patients("", "labels.csv"),
        patients("train/", "train.csv", start="scans/") | patients("valid/", "valid.csv", 4, "/elsewhere/scans/"),
    ],
)
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["data.label_column=finding"], ["0", "1", "0", "1"]),
        (["task.problem=regression", "data.label_column=age"], ["30.0", "41.0", "52.0", "63.0"]),
        (
            ["task.problem=multilabel", "data.label_column=[finding,tube]"],
            [*map(json.dumps, [[], ["finding"], ["tube"], ["finding", "tube"]])],
        ),
    ],
)
def test_a_label_column_chooses_the_table(files, keys, expected, image, tmp_path):
    root = str(lay_out(tmp_path / "scans", files))
    task = build_task(compose([*image, f"data.root={root}", *keys]))
    for split, first in [("train", 0), ("val", 4)][: len(files) // 5]:
        found = find_images(root, split, task.data_settings)
        assert found.labels[found.codes].tolist() == expected and len(task.read(split)) == 4
        assert [found.read(n) for n in range(4)] == [picture(first + n) for n in range(4)]


def test_a_column_that_the_table_lacks_or_no_table_is_refused(image, task_at, tmp_path):
    with pytest.raises(UserError, match=r"train\.csv has no column 'findng'"):
        task_at(lay_out(tmp_path / "a", patients("train/", "train.csv")), label_column="findng").read("train")
    with pytest.raises(UserError, match=r"train\.csv has no column 'label'.*data\.label_column"):
        task_at(lay_out(tmp_path / "a", patients("valid/", "valid.csv", 4))).read("train")
    with pytest.raises(UserError, match="cannot take labels from folders"):
        root = lay_out(tmp_path / "b", CLASSES)
        build_task(compose([*image, f"data.root={root}", "task.problem=multilabel"])).read("train")


def test_a_table_that_groups_the_folders_needs_a_key_unless_validation_has_other_folders(task_at, tmp_path):
    header = ("path", "label", "tube", "age")
    files = patients("train/", "train.csv", header=header)
    before = task_at(lay_out(tmp_path, {name: files[name] for name in [*files][:4]})).read("train").fingerprint()
    with pytest.raises(UserError, match=r"data\.train_files=train\.csv or 'data\.train_files=train/\*/\*'"):
        task_at(lay_out(tmp_path, files)).read("train")
    assert task_at(tmp_path, train_files="train/*/*").read("train").fingerprint() == before
    expected = [*enumerate("0101")]
    assert seen(task_at(tmp_path, train_files="train.csv"), "train") == expected
    assert seen(task_at(tmp_path, image_column="path"), "train") == expected
    task = task_at(lay_out(tmp_path, patients("val/", "val.csv", 4, header=header)))
    assert seen(task, "train") + seen(task, "val") == [*enumerate("01010101")]


def test_a_table_that_repeats_the_folders_changes_nothing_unless_it_lists_fewer(task_at, tmp_path):
    before = task_at(lay_out(tmp_path, CLASSES)).read("train").fingerprint()
    rows = [(name, name.split("/")[1]) for name in reversed(CLASSES)]
    for listed in (rows, [(name.split("/")[2], label) for name, label in rows]):
        lay_out(tmp_path, {"train.csv": [("file", "kind"), *listed]})
        assert task_at(tmp_path, label_column="kind").read("train").fingerprint() == before
    lay_out(tmp_path, {"train.csv": [("file", "kind"), *rows[1:3]]})
    assert seen(task_at(tmp_path, label_column="kind"), "train") == [TRAIN[2], TRAIN[1]]


def test_a_chosen_table_finds_its_names_in_the_folders_of_its_own_split(task_at, tmp_path):
    rows = [("id", "age"), ("d", "old"), ("a.png", "young"), ("c", "young")]
    lay_out(tmp_path, CLASSES | {"train.csv": rows, "test/dog/d.png": 9})
    task = task_at(tmp_path, image_column="id", label_column="age")
    assert seen(task, "train") == [(3, "old"), (0, "young"), (2, "young")] and "(b.png) is not used" in console(task)
    lay_out(tmp_path, {"train/cat/c.png": 8})
    with pytest.raises(UserError, match="lists c, which both train/cat/ and train/dog/"):
        task.read("train")


def test_images_that_a_key_gives_to_one_split_are_in_no_other(task_at, tmp_path):
    lay_out(tmp_path, CLASSES | {"test/dog/x.png": 4, "empty/notes.md": ""})
    task = task_at(tmp_path, val_files=["test", "train/cat/b.png"])
    assert seen(task, "train") == [TRAIN[0], *TRAIN[2:]] and seen(task, "val") == [(4, "dog"), (1, "cat")]
    assert task.read("test") is None
    with pytest.raises(UserError, match="empty is not a table"):
        task_at(tmp_path, val_files="empty").read("val")


def test_paths_that_begin_with_the_roots_name_divide_a_shared_table(task_at, tmp_path, url):
    files = {"train/a.png": 0, "train/b.png": 1, "test/c.png": 2}
    rows = [(f"input\\set\\{name}", label) for name, label in zip(files, "xyx", strict=True)]
    root = lay_out(tmp_path / "set", files | {"metadata.csv": [("file_name", "label"), *rows]})
    for task in (task_at(f"{root}/"), task_at(f"{url}/set")):
        assert (seen(task, "train"), seen(task, "test")) == ([(0, "x"), (1, "y")], [(2, "x")])
    assert task_at(root).read_inputs(f"{root}/metadata.csv").content(2) == picture(2)
    (root / "train/b.png").unlink()
    with pytest.raises(UserError, match=f"there is no {root}/train/b.png"):
        task_at(root).read("train")


def test_train_files_settles_a_choice_between_tables(text, lm, tmp_path):
    lay_out(tmp_path, {"shop.csv": TEXTS, "mail.csv": TEXTS + "w5,a\n"})
    for task in (text, lm):
        job = compose([*task, f"data.root={tmp_path}", "data.train_files=mail.csv"])
        assert build_task(job).read("val") is None
    splits, _ = read_splits(build_task(compose([*text, f"data.root={tmp_path}", "data.train_files=mail.csv"])))
    assert len(splits["train"]) + len(splits["val"]) == 5
    assert find_tables(str(tmp_path), "train", {"val_files": "shop.csv"}) == [f"{tmp_path}/mail.csv"]
    root = lay_out(tmp_path / "two", {f"{name}/{split}.csv": TEXTS for name in "ab" for split in ("train", "val")})
    assert find_tables(str(root), "val", {"train_files": "b/train.csv"}) == [f"{root}/b/val.csv"]


@pytest.mark.parametrize(
    "keys",
    [
        {"train_files": ["a.csv", "a.csv"]},
        {"train_files": ["*.csv", "./a.csv"]},
        {"train_files": "a.csv", "val_files": "more/../a.csv"},
        {"train_files": "*.csv", "test_files": ["a.csv"]},
    ],
)
def test_a_file_that_is_named_twice_is_refused(keys, tmp_path):
    with pytest.raises(UserError, match=r"a\.csv twice"):
        find_tables(str(lay_out(tmp_path, {"a.csv": TEXTS, "more/b.csv": TEXTS})), "train", keys)
    with pytest.raises(UserError, match=r"a\.csv twice"):
        find_tables(f"{tmp_path}/a.csv", "val", {"val_files": "*.csv"})


def test_a_test_table_of_another_shape_is_not_scored(text, tmp_path):
    lines = "".join(f"s\t{n % 2}\t*\tw{n}\n" for n in range(6))
    lay_out(tmp_path, {"train.tsv": lines, "dev.tsv": lines.replace("w", "w1"), "test.tsv": "index\tsentence\n0\tw9\n"})
    job = compose([*text, f"data.root={tmp_path}", "data.header=false", "data.text_column=3", "data.label_column=1"])
    assert {split: len(rows) for split, rows in read_splits(build_task(job))[0].items()} == {"train": 6, "val": 6}
    assert "note     test is not scored" in console(build_task(job)) and "not used" not in console(build_task(job))
    lay_out(tmp_path, {"test.tsv": "s\t7\t*\tw9\n"})
    with pytest.raises(UserError, match=r"'7'.*data\.test_files=\[\]"):
        read_splits(build_task(job))

    root = lay_out(tmp_path / "named", {"train.csv": TEXTS, "test.csv": "id,sentence\n1,w9\n"})
    job = compose([*text, f"data.root={root}"])
    assert "note     test is not scored" in console(build_task(job))
    lay_out(root, {"test.csv": "sentence,label\nw9,a\n"})
    with pytest.raises(UserError, match=r"no column 'text'.*data\.test_files=\[\]"):
        read_splits(build_task(job))
