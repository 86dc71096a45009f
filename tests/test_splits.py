"""Which files make each split, in the layouts in which data is published."""

import pytest

from samestep.data.account import Account
from samestep.data.sources import describe_unused
from samestep.data.splits import find_table, find_tables, input_tables
from samestep.data.tables import Table
from samestep.errors import UserError

SHARDS = "train-00000-of-00002.parquet train-00001-of-00002.parquet"


def make(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return str(root)


def found(root, **keys):
    return [" ".join(path[len(root) + 1 :] for path in find_tables(root, s, keys)) for s in ("train", "val", "test")]


@pytest.mark.parametrize(
    ("train", "val", "test", "others"),
    [
        ("Train.CSV", "dev.tsv", "", ".val.csv ~$val.csv notes.txt"),
        ("train.jsonl", "validation.parquet", "", "train.json train.jsonl.gz"),
        ("reviews.csv", "", "", "README.txt meta.json train_notes.json"),
        ("test_set.csv", "", "", ""),
        ("train.csv", "valid.xlsx", "", "train.xlsx"),
        ("train.en.csv", "val.de.csv", "", ""),
        (SHARDS, "validation-00000-of-00001-9f3a.parquet", "", "unsupervised-00000-of-00001.parquet README.md"),
        ("data/train-0.parquet data/train-1.parquet", "", "data/test-0.parquet", "scripts/list.csv"),
        ("plain_text/train-00000-of-00001.parquet", "", "plain_text/test-00000-of-00001.parquet", "docs/a.md"),
        ("train/0000.parquet train/0001.parquet", "validation/0000.parquet", "", ""),
        ("train/data-00000-of-00001.arrow", "", "", "dataset_dict.json train/state.json train/cache-5f.arrow"),
        ("data-00000-of-00002.arrow data-00001-of-00002.arrow", "", "", "state.json dataset_info.json"),
        ("train.parquet/part-00000-ab.snappy.parquet", "", "", "train.parquet/_SUCCESS"),
        ("train.csv train_2.csv", "val_1.csv val_2.csv", "test_set.csv", "train_old.csv test_results.csv"),
        ("train.csv", "", "", "train_1000.csv train_v2.csv validation_matched.csv"),
        ("train9.csv train10.csv", "", "", ""),
        ("train.csv", "", "", "test1.zip test_set.xlsx"),
        ("reddit_submissions.csv", "", "", ""),
        ("data.csv", "", "test.csv.gz", ""),
        ("data/train-00000-of-00001.parquet", "", "", "config.json sample.csv"),
        ("", "", "data/test-00000-of-00001.parquet", ""),
        ("part-00000-9f-c000.snappy.parquet part-00001-9f-c000.snappy.parquet", "", "", ""),
        ("c4-train.00000-of-00002.json.gz c4-train.00001-of-00002.json.gz", "c4-validation.00000.json.gz", "", ""),
        ("train_sft-00000-of-00001.parquet", "", "test_sft-00000-of-00001.parquet", "test_gen-0.parquet"),
        ("train.tsv.zip", "", "test.tsv.zip", "sampleSubmission.csv"),
        ("trainLabels.csv", "", "", "sampleSubmission.csv train.zip train/1.png"),
        ("labels.csv", "", "", "sample_submission.csv train/1.png test/2.png"),
        ("alpaca_data.json", "", "", "README.md"),
        ("", "", "", "train/pos/1.txt train/urls_pos.txt"),
        ("", "val.csv", "", "old/train.csv"),
        ("train.xlsx", "val.ods", "", "notes.xlsx"),
        ("train_set.xlsx", "", "test_set.xlsx", ""),
        ("reviews.xlsx", "", "", "~$reviews.xlsx images/1.png"),
        ("reviews.csv", "", "", "train.xlsx"),
        ("train.csv.gz", "", "", "train.xlsx"),
        ("alpaca.json", "", "", "notes.xlsx"),
        ("train/0.parquet", "", "", "train/notes.xlsx"),
        ("data/train.csv", "", "", "notes.xlsx"),
        ("", "", "", "notes.xlsx pos/1.txt neg/2.txt"),
    ],
)
def test_splits_are_found(train, val, test, others, tmp_path):
    assert found(make(tmp_path, f"{train} {val} {test} {others}")) == [train, val, test]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("train.csv train.jsonl", "data.train_files"),
        ("books.csv films.csv", "data.train_files"),
        ("train_sft-0.parquet train_gen-0.parquet", "data.train_files"),
        ("train_v1.csv train_v2.csv", "data.train_files"),
        (f"{SHARDS} train-00000-of-00001.parquet", "data.train_files"),
        ("train_fold_0.csv train_fold_1.csv", "data.train_files"),
        ("train_100.csv train_1000.csv", "data.train_files"),
        ("train-00000-of-00001-ab.parquet train-00000-of-00001-cd.parquet", "data.train_files"),
        ("train.csv val.csv dev.csv", "data.val_files"),
        ("cola/train-0.parquet sst2/train-0.parquet", "several data sets: cola, sst2. Choose one"),
    ],
)
def test_a_choice_is_left_to_the_user(names, words, tmp_path):
    with pytest.raises(UserError, match=words):
        found(make(tmp_path, names))


def test_a_copy_is_no_part(tmp_path):
    (tmp_path / "train 2.csv").touch()
    assert found(make(tmp_path, "train.csv")) == ["train.csv", "", ""]


def test_the_pattern_for_a_split_matches_nothing_else(tmp_path):
    root = make(tmp_path, "train.csv test_1.csv test_2.csv test_labels.csv")
    table = Table.find({"root": root}, "test")
    assert input_tables(table.input) == table.paths == [f"{root}/test_1.csv", f"{root}/test_2.csv"]


def test_keys_choose_the_files(tmp_path):
    root = make(tmp_path, "train.csv val.csv test.csv more/a-2.csv more/a-10.csv more/b.csv")
    keys = {"train_files": ["more/a-*", "train.csv"], "val_files": "test.csv"}
    assert found(root, **keys) == ["more/a-2.csv more/a-10.csv train.csv", "test.csv", ""]
    assert found(root, val_files=[], test_files=f"{root}/more/b.*") == ["train.csv", "", "more/b.csv"]
    with pytest.raises(UserError, match=r"data\.val_files=dev\* matches nothing"):
        found(root, val_files="dev*")
    assert input_tables(f"{root}/more/a*") == input_tables(f"{root}/more")[:2] != []


def test_a_caller_that_takes_one_file_never_gets_a_part_of_a_split(tmp_path):
    root = make(tmp_path, f"{SHARDS} val.csv")
    assert find_table(root, "val") == f"{root}/val.csv"
    with pytest.raises(UserError, match=r"2 files.*Table\.find"):
        find_table(root, "train")


def test_every_file_that_looks_like_data_is_used_or_named(tmp_path):
    parts = " ".join(f"data/extra-{number}.parquet" for number in range(11))
    root = make(tmp_path, f"data/train.csv {parts} old.xlsx README.md run.py code/a.py scans/a/b.png test/c.png")
    assert list(describe_unused([Account([f"{root}/data/train.csv"])], root, [f"{root}/test"])) == [
        "warning: these look like data, and are not used: old.xlsx, "
        "data/extra-0.parquet to data/extra-10.parquet (11 files), scans/"
    ]
