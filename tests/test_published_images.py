"""Images in the shapes in which the Hugging Face hub, Kaggle and others publish them."""

import csv
import io
import json
import os
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from conftest import write_table
from launching import assert_same_run, command, forked, train
from PIL import Image

from samestep.config.compose import compose
from samestep.data.account import NoLabels
from samestep.data.digests import digest
from samestep.data.images import folders
from samestep.data.images import tables as stored
from samestep.data.tables import Table
from samestep.errors import UserError
from samestep.run.data.splits import describe_data, read_splits
from samestep.run.directory import Earlier
from samestep.run.rerun.inputs import with_reasons
from samestep.run.tasks import build_task

NAMES = ["red", "blue", "green"]  # not in alphabetical order


def picture(number, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(number).integers(0, 256, (9, 8, 3), np.uint8)).save(file, kind)
    return file.getvalue()


def lay_out(root, files):
    """Each value is the number of a picture, the text of a file, or the rows of a CSV file with its header."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            write_table(root / name, content[1:], content[0])
        else:
            (root / name).write_bytes(picture(content) if isinstance(content, int) else content.encode())
    return root


def write_parquet(path, columns, names=NAMES, **options):
    features = {"label": {"names": names, "_type": "ClassLabel"}} if names else {}
    table = pyarrow.table(columns).replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path, **options)
    return path


def hub_rows(numbers, labels=None):
    images = [{"bytes": picture(number), "path": None} for number in numbers]
    return {"image": images, "label": labels or [number % 3 for number in numbers]}


@pytest.fixture(scope="module")
def task_at(image):
    config = compose(image)

    def build(root, **data):
        settings = {f"data.{key}": value for key, value in {"root": str(root), **data}.items()}
        return build_task(config.replace(settings))

    return build


def seen(task, split):
    """The number of each picture, and the name of its class."""
    samples, numbers = task.read(split), {picture(number): number for number in range(30)}
    return samples and [
        (numbers[samples.content(n)], task.card["labels"][samples.class_of(n)]) for n in range(len(samples))
    ]


def console(task):
    return "\n".join(describe_data(task, read_splits(task)[0]))


def predictions(run, source):
    forked("predict", f"ckpt_path={run.path}", f"input={source}", f"output={run.path / 'out.csv'}").ok()
    return list(csv.DictReader((run.path / "out.csv").open()))


CLASSES = {"train/cat/a.png": 0, "train/cat/b.png": 1, "train/dog/c.png": 2, "train/dog/d.png": 3}
TRAIN = [(0, "cat"), (1, "cat"), (2, "dog"), (3, "dog")]
VAL = [(4, "dog"), (5, "cat")]
TINY = {
    "wnids.txt": "cat\ndog\n",
    **{name.replace("t/", "t/images/").replace("g/", "g/images/"): number for name, number in CLASSES.items()},
    "train/cat/cat_boxes.txt": "a.png\t0\t0\t7\t7\n",
    "train/dog/dog_boxes.txt": "c.png\t0\t0\t7\t7\n",
    "val/images/val_0.JPEG": 4,
    "val/images/val_1.JPEG": 5,
    "val/val_annotations.txt": "val_0.JPEG\tdog\t0\t0\t7\t7\nval_1.JPEG\tcat\t0\t0\t7\t7\n",
    "test/images/test_0.JPEG": 6,
}
IDS = [("id", "label"), ("000", "cat"), ("1.5", "cat"), ("2", "dog"), ("3", "dog")]
VAL_ROWS = [("image", "label"), ("x.png", "dog"), ("y.png", "cat")]


def by_id(folder, first=0):
    return {f"{folder}/{name}": first + n for n, name in enumerate(["000.jpg", "1.5.PNG", "2.jpeg", "3.tif"])}


def test_parquet_images_train_and_their_unlabelled_test_split_is_predicted(image, task_at, tmp_path):
    root = tmp_path / "hub"
    write_parquet(root / "data/train-00000-of-00002.parquet", hub_rows(range(7), [0, 1, 2, 0, -1, 1, 2]))
    write_parquet(root / "data/train-00001-of-00002.parquet", hub_rows(range(7, 13)))
    write_parquet(root / "data/validation-00000-of-00001.parquet", hub_rows(range(13, 17)))
    for part in (0, 1):
        write_parquet(root / f"data/test-0000{part}-of-00002.parquet", hub_rows([20 + part, 22 + part], [-1, -1]))
    run = train(tmp_path / "run", *image, f"data.root={root}", "trainer.max_epochs=1", "data.num_workers=1").ok()
    for line in ("12 train, 4 val", "classes  red 4, blue 4, green 4", "1 row of train left out", "has no labels"):
        assert line in run.output
    assert f"input={root}/data/test-*.parquet" in run.output and "not used" not in run.output
    inputs = task_at(root).read_inputs(f"{root}/data/test-*.parquet")
    assert [inputs.content(n) for n in range(len(inputs))] == [picture(number) for number in (20, 22, 21, 23)]
    rows = predictions(run, root / "data/test-*.parquet")
    assert [row["id"] for row in rows] == ["0", "1", "2", "3"] and {row["prediction"] for row in rows} <= {*NAMES}


def test_kaggle_ids_train_and_predict(image, tmp_path):
    test = {"test.csv": [row[:1] for row in IDS], "sample_submission.csv": IDS, **by_id("test", 10)}
    root = lay_out(tmp_path / "kaggle", {"train.csv": IDS, **by_id("train"), "train/stray.jpg": 9, **test})
    run = train(tmp_path / "run", *image, f"data.root={root}", "data.image_column=id", "trainer.max_epochs=1").ok()
    assert "2 train, 2 val" in run.output and f"1 file in {root}/train (stray.jpg) is not used" in run.output
    assert f"input={root}/test.csv" in run.output and len(predictions(run, root / "test.csv")) == 4


def test_a_table_labels_a_flat_folder_beside_class_folders(image, tmp_path):
    root = lay_out(tmp_path / "flat", CLASSES | {"val/x.png": 4, "val/y.png": 5, "val.csv": VAL_ROWS})
    run = train(tmp_path / "run", *image, f"data.root={root}", "trainer.max_epochs=1").ok()
    assert "4 train, 2 val" in run.output and run.result["val/samples"] == 2 and "not used" not in run.output


@pytest.mark.parametrize(
    ("files", "is_refused"),
    [
        (CLASSES | {"val.csv": VAL_ROWS, "images/x.png": 4, "images/y.png": 5}, True),
        (CLASSES | {"val/cat/x.png": 4, "val/dog/y.png": 5}, False),
        (CLASSES, False),
        ({"train.csv": VAL_ROWS, "val.csv": VAL_ROWS, "images/x.png": 4, "images/y.png": 5}, False),
        ({"train.csv": VAL_ROWS, "val_set.csv": VAL_ROWS, "images/x.png": 4, "images/y.png": 5}, True),
    ],
)
def test_a_validation_split_that_the_first_release_overlooked_stops_its_resume(files, is_refused, task_at, tmp_path):
    task = task_at(lay_out(tmp_path, files))
    splits, fingerprint = read_splits(task)
    scored = "1 samples" if is_refused else f"{len(splits['val'])} samples"
    changes = with_reasons([], Earlier(task.config, {"train": fingerprint, "val_size": scored}), splits)
    assert [change.key for change in changes] == ["data.root"] * is_refused


def test_tiny_imagenet_trains_as_it_is(image, task_at, tmp_path):
    root = lay_out(tmp_path / "tiny", TINY)
    run = train(tmp_path / "run", *image, f"data.root={root}", "trainer.max_epochs=1").ok()
    assert "4 train, 2 val" in run.output and "(cat/cat_boxes.txt, dog/dog_boxes.txt) are not used" in run.output
    assert "are not used: wnids.txt\n" in run.output and f"input={root}/test/images" in run.output
    task = task_at(root)
    assert (seen(task, "train"), seen(task, "val")) == (TRAIN, VAL)
    assert task.read_inputs(f"{root}/test/images").content(0) == picture(6)


@pytest.mark.parametrize("how", ["parquet", "save_to_disk"])
def test_we_read_what_the_datasets_library_reads_back(how, task_at, tmp_path):
    import datasets

    features = datasets.Features({"path": datasets.Value("string"), "photo": datasets.Image()})
    features["label"] = datasets.ClassLabel(names=[*NAMES, "unseen"])
    splits = datasets.DatasetDict()
    for split, numbers in [("train", range(10)), ("validation", range(10, 14)), ("test", range(14, 17))]:
        images = [Image.open(io.BytesIO(picture(number, ["PNG", "JPEG"][number % 2]))) for number in numbers]
        columns = {"path": [f"gone/{n}.png" for n in numbers], "photo": images, "label": [n % 3 for n in numbers]}
        splits[split] = datasets.Dataset.from_dict(columns, features)
    root = tmp_path / "hub"
    if how == "parquet":
        for split, rows in splits.items():
            for part in range(3):
                rows.shard(3, part).to_parquet(root / f"data/{split}-{part:05}-of-00003.parquet", batch_size=2)
        files = {split: sorted(map(str, root.glob(f"data/{split}-*"))) for split in splits}
        theirs = datasets.DatasetDict.from_parquet(files, cache_dir=str(tmp_path / "theirs"))
    else:
        splits.save_to_disk(root, num_shards={"train": 3, "validation": 1, "test": 2})
        theirs = datasets.load_from_disk(root)
    task = task_at(root)
    for split, rows in zip(("train", "val", "test"), (theirs[split] for split in splits), strict=True):
        ours = task.read(split)
        assert ours.classes.tolist() == list(rows["label"]) and task.card["labels"] == rows.features["label"].names
        assert all(np.array_equal(ours.open(n), rows[n]["photo"]) for n in reversed(range(len(rows))))
    assert "uses photo, label; ignores path" in console(task) and "not used" not in console(task)


def test_bytes_may_be_plain_or_stand_beside_paths(task_at, tmp_path):
    labels = [0, 1, 0]
    write_parquet(tmp_path / "plain/train.parquet", {"img": [picture(n) for n in range(3)], "label": labels}, None)
    assert seen(task_at(tmp_path / "plain"), "train") == [(0, "0"), (1, "1"), (2, "0")]

    root = lay_out(tmp_path / "mixed", {"images/1.png": 1, "elsewhere/2.png": 2})
    cells = [{"bytes": picture(0), "path": "gone.png"}]
    cells += [{"bytes": None, "path": path} for path in ("images/1.png", str(root / "elsewhere/2.png"))]
    write_parquet(root / "data/train.parquet", {"image": cells, "label": labels})
    assert seen(task_at(root), "train") == [(0, "red"), (1, "blue"), (2, "red")]
    lay_out(root, {"images/1.png": 7})
    assert seen(task_at(root), "train")[1] == (7, "blue")


def test_a_wrong_column_or_a_bad_row_is_named(task_at, tmp_path):
    images = [{"bytes": picture(0)}, {"bytes": b"no image"}, None]
    table = write_parquet(tmp_path / "train.parquet", {"img": images, "fine_label": [0, 1, 0], "box": [{"x": 1}] * 3})
    with pytest.raises(UserError, match=r"no column 'label'\. It has: 'img', 'fine_label', 'box'.*data\.label_column"):
        task_at(tmp_path).read("train")
    with pytest.raises(UserError, match=r"row 0: the 'box' cell holds a dict, not one image"):
        task_at(tmp_path, label_column="fine_label", image_column="box").read("train")
    with pytest.raises(UserError, match=r"train\.parquet, row 2 has no image"):
        task_at(tmp_path, label_column="fine_label").read("train")
    samples = task_at(tmp_path, label_column="fine_label", skip_bad_images=True).read("train")
    assert [samples.load(n, False) is None for n in range(3)] == [False, True, True]
    assert samples.path(1) == f"{table}, row 1"


def test_the_copy_is_made_once_follows_its_table_and_mends_itself(task_at, monkeypatch, tmp_path):
    table, cache = write_parquet(tmp_path / "data/train.parquet", hub_rows(range(3))), tmp_path / "cache"

    def read():
        return [number for number, _ in seen(task_at(table, cache_dir=str(cache)), "train")]

    assert read() == [0, 1, 2]
    (copy,) = cache.glob("*/images/*/images")
    written, samples = copy.stat().st_mtime_ns, task_at(table, cache_dir=str(cache), skip_bad_images=True).read("train")
    assert read() == [0, 1, 2] and copy.stat().st_mtime_ns == written
    copy.write_bytes(b"")
    with pytest.raises(UserError, match="removed or damaged"):
        samples.load(1, False)
    (killed := copy.parent.with_name(f".{copy.parent.name}.0123456789ab.partial")).mkdir()
    (forgotten := copy.parent.with_name("0" * 24)).mkdir()
    os.utime(forgotten, (0, 0))
    assert read() == [0, 1, 2] and not killed.exists() and not forgotten.exists()
    before = table.stat()
    write_parquet(table, hub_rows([3, 4, 5]))
    os.utime(table, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read() == [3, 4, 5] and len([*cache.glob("*/images/*/images")]) == 1
    write_parquet(table, hub_rows(range(4)))
    monkeypatch.setattr(stored.shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(UserError, match=r"No space left on device\. Set data\.cache_dir"):
        read()


def test_images_in_a_table_keep_their_labels_when_another_split_takes_some_rows(task_at, tmp_path):
    lay_out(tmp_path, {"held/blue/1.png": 1, "held/red/0.png": 0})
    cells = [{"bytes": None, "path": path} for path in ("held/red/0.png", "held/blue/1.png")]
    cells += [{"bytes": picture(number), "path": None} for number in range(2, 6)]
    write_parquet(tmp_path / "train.parquet", {"image": cells, "label": [number % 3 for number in range(6)]})
    task = task_at(tmp_path, val_files="held/*/*")
    assert seen(task, "train") == [(number, NAMES[number % 3]) for number in range(2, 6)]
    assert {split: len(part) for split, part in read_splits(task)[0].items()} == {"train": 4, "val": 2}


def test_a_large_row_group_is_not_held_in_memory(tmp_path):
    noise = np.random.default_rng(0)
    columns = {"image": [noise.bytes(50_000) for _ in range(4000)], "label": [0, 1] * 2000}
    table = write_parquet(tmp_path / "train.parquet", columns, write_batch_size=64, compression="none")
    code = f"""
import pyarrow, tracemalloc
from samestep.data.images.listing import list_table
from samestep.data.settings import ImageSettings
import pyarrow.parquet
tracemalloc.start()
files = list_table([{str(table)!r}], ImageSettings(dict(cache_dir={str(tmp_path)!r})), None, None, labelled=True)
print(files.sizes.sum(), tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory())
"""
    size, peak = map(int, command(program=(sys.executable, "-c", code)).ok().last_line.split())
    assert pyarrow.parquet.read_metadata(table).num_row_groups == 1 and size == 200_000_000 and peak < size / 2


def test_tables_and_ids_are_read_at_a_url(task_at, tmp_path, url):
    write_parquet(tmp_path / "hub/data/train-00000-of-00001.parquet", hub_rows(range(3)))
    lay_out(tmp_path / "kaggle", {"labels.csv": IDS, **by_id("train_images")})
    lay_out(tmp_path / "tiny", TINY)
    assert seen(task_at(f"{url}/hub"), "train") == [*enumerate(NAMES)]
    assert seen(task_at(f"{url}/kaggle", image_column="id"), "train") == TRAIN
    assert (seen(task := task_at(f"{url}/tiny"), "train"), seen(task, "val")) == (TRAIN, VAL)


def test_shards_of_parquet_images_keep_bytes_and_the_order_of_names(task_at, tmp_path):
    root, output = tmp_path / "hub", tmp_path / "shards"
    write_parquet(root / "train.parquet", hub_rows(range(7), [0, 1, 2, -1, 1, 2, 0]))
    write_parquet(root / "val.parquet", hub_rows([7, 8]), names=None)
    write_parquet(root / "test.parquet", hub_rows([9], [-1]))
    run = forked("shard", f"input={root}", f"output={output}", "shard.workers=1").ok()
    assert "1 train rows are left out" in run.output and "test.parquet has no labels" in run.output
    packed, source = task_at(output), task_at(root)
    assert all(sorted(seen(packed, split)) == seen(source, split) for split in ("train", "val"))
    assert packed.card["labels"] == NAMES and b"000000000.png" in (output / "train/train-000000.tar").read_bytes()
    shutil.copy(output / "train/train-000000.tar", output / "train/late.tar")
    assert "(late.tar) is not used" in console(task_at(output)) and "look like data" not in console(task_at(output))


@pytest.mark.parametrize(
    ("table", "folder"),
    [
        ("train.csv", "train"),
        ("train.csv", "images"),
        ("train.csv", "train_images"),
        ("train.csv", "train/train"),
        ("train.csv", "jpeg/train"),
        ("train_labels.csv", "train"),
        ("train_labels.csv", "train-jpg"),
        ("trainLabels.csv", "train/train"),
        ("labels.csv", "train"),
        ("train/metadata.csv", "train"),
        ("data/train/metadata.csv", "data/train"),
    ],
)
def test_ids_are_found_in_the_folder_that_goes_with_the_table(table, folder, task_at, tmp_path):
    others = by_id(folder.replace("train", "test") if "train" in folder else "test", 10)
    lay_out(tmp_path, {table: IDS, "sample_submission.csv": IDS, "train.zip": "", **by_id(folder), **others})
    task = task_at(tmp_path, image_column="id")
    assert seen(task, "train") == TRAIN and task.read("val") is None
    assert task.read("train").account()[:2] == ([f"{tmp_path}/{table}", f"{tmp_path}/{folder}"], ["id", "label"])
    with pytest.raises(NoLabels) as unlabelled:
        task.read("test")
    assert task.read_inputs(unlabelled.value.path).content(0) == picture(10)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (by_id("train") | {"train/2.png": 9}, r"lists 2, which could be 2\.jpeg or 2\.png"),
        (by_id("train_small") | by_id("train_large"), "both train_large/ and train_small/"),
        (by_id("test"), "lists 000, but no such image is in"),
    ],
)
def test_an_id_is_never_guessed(files, words, task_at, tmp_path):
    with pytest.raises(UserError, match=words):
        task_at(lay_out(tmp_path, {"train.csv": IDS, **files}), image_column="id").read("train")


@pytest.mark.parametrize(
    ("table", "folder"),
    [
        ("val.csv", "val"),
        ("val.csv", "images"),
        ("val_labels.csv", "validation"),
        ("labels.csv", "val"),
        ("val/labels.csv", "val"),
        ("val/metadata.csv", "val/images"),
    ],
)
def test_a_flat_folder_is_labelled_by_a_table_beside_or_in_it(table, folder, task_at, tmp_path):
    task = task_at(lay_out(tmp_path, CLASSES | {f"{folder}/x.png": 4, f"{folder}/y.png": 5, table: VAL_ROWS}))
    assert (seen(task, "train"), seen(task, "val")) == (TRAIN, VAL) and "not used" not in console(task)
    assert task.read("val").account().files[0] == str(tmp_path / table)


def test_a_flat_validation_folder_without_a_table_is_refused_with_the_ways_out(task_at, tmp_path):
    lay_out(tmp_path, CLASSES | {"val/images/x.png": 4})
    with pytest.raises(UserError, match=r"val/images has no class folders.*val\.csv.*data\.val_files=\[\]"):
        console(task_at(tmp_path))
    assert "are not used: val/" in console(task_at(tmp_path, val_files=[]))


@pytest.mark.parametrize(
    "wrapped", [("train/train", "val/val"), ("data/train", "data/val"), ("seg_train/seg_train", "seg_val/seg_val")]
)
def test_class_folders_are_found_within_wrappings(wrapped, task_at, tmp_path):
    files = {name.replace("train", wrapped[0]): number for name, number in CLASSES.items()}
    task = task_at(lay_out(tmp_path, files | {f"{wrapped[1]}/dog/x.png": 4}))
    assert (seen(task, "train"), seen(task, "val")) == (TRAIN, VAL[:1]) and "not used" not in console(task)


def test_a_class_may_be_named_like_a_wrapping(task_at, tmp_path):
    task = task_at(lay_out(tmp_path, {"train/images/a.png": 0, "train/text/b.png": 1, "val/images/c.png": 2}))
    assert (seen(task, "train"), seen(task, "val")) == ([(0, "images"), (1, "text")], [(2, "images")])


def test_class_folders_come_before_a_table_unless_it_is_named_or_contradicts_them(task_at, tmp_path):
    rows = [("file_name", "label"), ("cat/a.png", "x"), ("cat/b.png", "x"), ("dog/c.png", "y")]
    lay_out(tmp_path, CLASSES | {"train/metadata.csv": rows, "test.csv": [("score",), (1,)]})
    task = task_at(tmp_path)
    assert seen(task, "train") == TRAIN
    assert "(metadata.csv) is not used" in console(task) and "are not used: test.csv" in console(task)
    named = task_at(tmp_path, train_files="train/metadata.csv")
    assert seen(named, "train") == [(0, "x"), (1, "x"), (2, "y")] and "(d.png) is not used" in console(named)
    lay_out(tmp_path, {"train/metadata.csv": [*rows, ("dog/d.png", "x")]})
    assert seen(task_at(tmp_path), "train")[3] == (3, "x")


def test_splits_share_a_folder_and_only_what_none_lists_is_named(task_at, tmp_path):
    tables = {"train.csv": IDS[:3], "train_2.csv": [IDS[0], IDS[3]], "val.csv": [IDS[0], IDS[4]]}
    task = task_at(lay_out(tmp_path, tables | by_id("train") | {"train/4.jpg": 4}), image_column="id")
    assert seen(task, "train") + seen(task, "val") == TRAIN
    assert f"1 file in {tmp_path}/train (4.jpg) is not used" in console(task)


def test_a_folder_that_the_training_table_draws_on_is_no_split(task_at, tmp_path):
    rows = [("image", "label"), ("images/train/a.png", "cat"), ("images/val/b.png", "dog")]
    files = {"list.csv": rows, "train_labels.txt": "cat\ndog\n", "images/train/a.png": 0, "images/val/b.png": 1}
    task = task_at(lay_out(tmp_path, files))
    assert seen(task, "train") == [(0, "cat"), (1, "dog")] and task.read("val") is None


def test_the_fingerprint_of_a_table_of_paths_is_made_as_the_first_release_made_it(task_at, tmp_path):
    rows = [("image", "label"), ("b.png", "dog"), ("a.png", "cat")]
    samples = task_at(lay_out(tmp_path, {"train.csv": rows, "train/a.png": 0, "train/b.png": 1})).read("train")
    hashes = [digest(np.frombuffer(picture(number), np.uint8)) for number in (1, 0)]
    assert samples.fingerprint() == digest(np.array([b"train/b.png", b"train/a.png"]), np.int32([1, 0]), *hashes)


def ids_for_test(folder):
    return {"test.csv": IDS, **by_id(folder, 10)}


TEST = [(number + 10, label) for number, label in TRAIN]


def test_a_table_takes_its_own_splits_images_where_ids_repeat(task_at, tmp_path):
    task = task_at(
        lay_out(tmp_path, {"train.csv": IDS, **by_id("images"), **ids_for_test("test_images")}), image_column="id"
    )
    assert (seen(task, "train"), seen(task, "test")) == (TRAIN, TEST)
    assert f"{tmp_path}/test_images" in task.read("test").account().files
    assert task.read_inputs(f"{tmp_path}/test.csv").content(0) == picture(10)


@pytest.mark.parametrize("other", [by_id("train_images"), by_id("train_masks", 10)])
def test_a_copy_or_a_mask_does_not_displace_the_images_folder(other, task_at, tmp_path):
    samples = task_at(lay_out(tmp_path, {"train.csv": IDS, **by_id("images"), **other}), image_column="id").read(
        "train"
    )
    assert samples.path(0) == f"{tmp_path}/images/000.jpg"


def test_a_test_table_that_is_chosen_for_validation_keeps_its_images(task_at, tmp_path):
    lay_out(tmp_path, {"train.csv": IDS, **by_id("train_images"), **ids_for_test("test_images")})
    task = task_at(tmp_path, image_column="id", val_files="test.csv")
    assert (seen(task, "train"), seen(task, "val"), task.read("test")) == (TRAIN, TEST, None)


SHARED = {"train/a.png": 0, "train/b.png": 1, "validation/c.png": 2, "test/d.png": 3}
SHARED_ROWS = [("file_name", "label"), *zip(SHARED, ["cat", "dog", "dog", "cat"], strict=True)]


@pytest.mark.parametrize("table", ["metadata.csv", "labels.csv"])
def test_one_table_for_all_splits_is_divided_by_its_paths(table, task_at, tmp_path):
    task = task_at(lay_out(tmp_path, SHARED | {table: SHARED_ROWS}))
    assert [seen(task, split) for split in ("train", "val", "test")] == [
        [(0, "cat"), (1, "dog")],
        [(2, "dog")],
        [(3, "cat")],
    ]
    assert "not used" not in console(task)
    for off, rows in [({"test_files": []}, 1), ({"val_files": []}, 1), ({"val_files": [], "test_files": []}, 2)]:
        task = task_at(tmp_path, **off)
        assert seen(task, "train") == [(0, "cat"), (1, "dog")] and all(task.read(key[:-6]) is None for key in off)
        assert sum(task.read("train").account().left_out.values()) == rows
    whole = task_at(tmp_path, val_files=[], test_files=[], train_on_all_rows=True).read("train")
    assert len(whole) == 4 and not whole.account().left_out


def test_a_split_that_is_turned_off_is_left_out_of_a_table_with_a_split_column(task_at, tmp_path):
    rows = [(f"{n}.png", "ab"[n % 2], split) for n, split in enumerate(["train", "train", "Validation", "test"])]
    lay_out(tmp_path, {f"{n}.png": n for n in range(4)} | {"metadata.csv": [("file_name", "label", "split"), *rows]})
    write_parquet(tmp_path / "hub/all.parquet", hub_rows(range(4)) | {"split": [row[2] for row in rows]})
    for root in (tmp_path / "metadata.csv", tmp_path / "hub"):
        for data, kept in [
            ({"test_files": []}, [0, 1, 2]),
            ({"test_files": [], "val_files": []}, [0, 1]),
            ({"test_files": [], "train_on_all_rows": True}, [0, 1, 2, 3]),
        ]:
            assert [number for number, _ in seen(task_at(root, **data), "train")] == kept
    table = Table.find({"root": str(tmp_path / "metadata.csv"), "val_files": []}, "train")
    assert [name for (name,) in table.rows("file_name")] == ["0.png", "1.png", "3.png"]
    assert table.account().left_out == {"their split is val, and data.val_files=[]": 1}


def test_the_rows_of_a_split_with_a_chosen_table_are_not_trained_on(task_at, tmp_path):
    lay_out(tmp_path, SHARED | {"metadata.csv": SHARED_ROWS, "lists/mine.csv": [SHARED_ROWS[0], SHARED_ROWS[3]]})
    task = task_at(tmp_path, val_files="lists/mine.csv")
    assert (seen(task, "train"), seen(task, "val")) == ([(0, "cat"), (1, "dog")], [(2, "dog")])
    assert "of train left out: in validation/, which data.val_files replaces" in console(task)


def test_a_test_folder_that_is_trained_on_is_not_scored(task_at, tmp_path):
    files = {"images/train/cat/a.png": 0, "images/train/dog/b.png": 1, "images/test/dog/c.png": 2}
    rows = [("image", "label"), *((name, name.split("/")[2]) for name in files)]
    task = task_at(lay_out(tmp_path, files | {"labels.csv": rows}))
    assert len(task.read("train")) == 3 and task.read("test") is None and "which are trained on" in console(task)


@pytest.mark.parametrize("split", ["val", "test"])
@pytest.mark.parametrize(
    "rows",
    [
        pytest.param([("image", "label"), ("x.png", "dog"), ("gone.png", "cat")], id="stale"),
        pytest.param([("image", "label"), ("x.png", "dog"), ("y.png", "bird")], id="other labels"),
        pytest.param([("image",), ("x.png",), ("y.png",)], id="unlabelled"),
        pytest.param([("image", "label"), ("x.png", 0), ("y.png", 0)], id="placeholder"),
    ],
)
def test_an_unfit_table_beside_class_folders_is_refused_unless_it_is_an_unlabelled_test(split, rows, task_at, tmp_path):
    lay_out(tmp_path, CLASSES | {"images/x.png": 4, "images/y.png": 5, f"{split}.csv": rows})
    task = task_at(tmp_path)
    if split == "val" or rows[1][-1] == "dog":
        with pytest.raises(UserError, match=rf"{split}\.csv.*data\.{split}_files=\[\]"):
            read_splits(task)
        task = task_at(tmp_path, **{f"{split}_files": []})
    splits, _ = read_splits(task)
    assert len(splits["train"]) + len(splits["val"]) == 4 and "test" not in splits and f"{split}.csv" in console(task)
    chosen = task_at(tmp_path, **{f"{split}_files": f"{split}.csv"})
    assert seen(chosen, "train") == TRAIN
    with pytest.raises(UserError, match=rf"{split}\.csv"):
        chosen.read(split)


@pytest.mark.parametrize("names", [("img001", "img002"), ("photos", "unknown")])
@pytest.mark.parametrize("table", ["notes.csv", "labels.csv"])
def test_classes_that_are_all_named_like_wrappings_stay_classes(names, table, task_at, tmp_path):
    first, second = names
    files = {f"train/{first}/a.png": 0, f"train/{second}/b.png": 1}
    rows = [("image", "label"), *zip(files, "xy", strict=True)] if table == "labels.csv" else [("note",), ("none",)]
    task = task_at(lay_out(tmp_path, files | {f"val/{second}/c.png": 2, table: rows}))
    assert (seen(task, "train"), seen(task, "val")) == ([(0, first), (1, second)], [(2, second)])


@pytest.mark.parametrize("others", [{}, {"bus_tickets/c.png": 2, "notes.csv": [("note",), ("none",)]}])
def test_classes_that_are_named_like_splits_stay_classes(others, task_at, tmp_path):
    task = task_at(lay_out(tmp_path, {"train_tickets/a.png": 0, "test_tickets/b.png": 1} | others))
    assert seen(task, "train")[-2:] == [(1, "test_tickets"), (0, "train_tickets")] and task.read("test") is None


def test_batches_of_test_images_are_no_classes(task_at, tmp_path):
    rows = [("image", "label"), ("train/a.png", "cat"), ("train/b.png", "dog")]
    images = {"train/a.png": 0, "train/b.png": 1, "test/part1/c.png": 2, "test/part2/d.png": 3}
    task = task_at(lay_out(tmp_path, {"labels.csv": rows} | {f"images/{name}": n for name, n in images.items()}))
    assert seen(task, "train") == [(0, "cat"), (1, "dog")]
    with pytest.raises(NoLabels, match="images/test has no labels"):
        task.read("test")


def test_paths_come_before_bytes_while_their_files_are_there(task_at, tmp_path):
    columns = {"path": ["a.png", "b.png"], "label": ["cat", "dog"]}
    lay_out(tmp_path, {"images/a.png": 0, "images/b.png": 1})
    write_parquet(tmp_path / "train.parquet", columns, None)
    before = task_at(tmp_path).read("train").fingerprint()
    write_parquet(tmp_path / "train.parquet", columns | {"img": [picture(2), picture(3)]}, None)
    assert task_at(tmp_path).read("train").fingerprint() == before
    (tmp_path / "images/b.png").unlink()
    assert seen(task_at(tmp_path), "train") == [(2, "cat"), (3, "dog")]


def test_the_work_of_finding_a_split_grows_in_step_with_the_folders(monkeypatch, tmp_path):
    words, calls = folders.words, []
    monkeypatch.setattr(folders, "words", lambda name: calls.append(name) or words(name))
    for number in range(200):
        (tmp_path / f"train_{number}").mkdir()
    assert folders.split_folder(str(tmp_path), "train") == str(tmp_path) and len(calls) < 20 * 200


@pytest.mark.parametrize("spellings", [["HAM10000"], ["HAM10000", "ham10000"]])
def test_ids_are_found_in_numbered_parts(spellings, task_at, tmp_path):
    """Kaggle's HAM10000 has each folder twice, in upper and in lower case."""
    rows = [("image_id", "dx"), *((f"ISIC_{number}", label) for number, label in TRAIN)]
    files = {f"{name}_images_part_{n % 2 + 1}/ISIC_{n}.jpg": n for name in spellings for n in range(4)}
    lay_out(tmp_path, files | {"HAM10000_metadata.csv": rows, "hmnist_8_8_L.csv": [("pixel0", "label"), (0, 1)]})
    task = task_at(tmp_path, image_column="image_id", label_column="dx")
    assert seen(task, "train") == TRAIN
    lay_out(tmp_path, {"HAM10000_images_part_1/ISIC_3.jpg": 9})
    with pytest.raises(UserError, match="lists ISIC_3, which both"):
        task.read("train")


def test_parts_beside_a_table_are_no_classes(task_at, tmp_path):
    files = {"train/images_part_1/x.png": 4, "train/images_part_2/y.png": 5, "train.csv": VAL_ROWS}
    task = task_at(lay_out(tmp_path, files))
    assert seen(task, "train") == VAL
    assert task.read("train").account().files[0] == f"{tmp_path}/train.csv"


def test_parts_need_only_a_number(task_at, tmp_path):
    """As in the NIH's chest X-rays."""
    files = {f"images_00{n % 3}/images/{n}.png": n for n in range(4)}
    lay_out(tmp_path, files | {"entries.csv": [("image", "label"), *((f"{n}.png", label) for n, label in TRAIN)]})
    assert seen(task_at(tmp_path, train_files="entries.csv"), "train") == TRAIN


def test_a_table_may_be_named_for_one_part(task_at, tmp_path):
    task = task_at(lay_out(tmp_path, {"images_part_1.csv": IDS, **by_id("images_part_1")}), image_column="id")
    assert seen(task, "train") == TRAIN


@pytest.mark.parametrize("meta", ["meta", "meta/meta"])
def test_food_101_is_refused_with_a_root_that_works(meta, task_at, tmp_path):
    lists = {f"{meta}/{split}.txt": "cat/a\ndog/c\n" for split in ("train", "test")}
    lists |= {f"{meta}/{split}.json": '{"cat": ["cat/a"], "dog": ["dog/c"]}' for split in ("train", "test")}
    images = {name.replace("train", "images"): number for name, number in CLASSES.items()}
    lay_out(tmp_path, images | lists | {f"{meta}/classes.txt": "cat\ndog\n", f"{meta}/labels.txt": "Cat\nDog\n"})
    with pytest.raises(UserError, match=f"data.root={tmp_path}/images$"):
        task_at(tmp_path).read("train")
    assert seen(task_at(tmp_path / "images"), "train") == TRAIN


@pytest.mark.slow
def test_ranks_share_one_copy_and_train_as_one_rank_does(image, tmp_path):
    table = write_parquet(tmp_path / "train.parquet", hub_rows(range(29)), row_group_size=5)
    job = [*image, f"data.root={table}", "trainer.precision=64-true", f"data.cache_dir={tmp_path / 'cache'}"]
    spread = train(tmp_path / "spread", *job, "data.num_workers=1", layout=(2, 1)).ok()
    assert_same_run(spread, train(tmp_path / "alone", *job, layout=(1, 2)).ok(), 1e-9)
    assert len([*tmp_path.glob("cache/*/images/*/images")]) == 1
