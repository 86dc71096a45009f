"""Image folders and token caches as a run meets them."""

import csv
import shutil

import numpy as np
import pytest
import torch
import transformers
from conftest import random_rows, write_images, write_table
from launching import assert_same_run, forked, train
from PIL import ExifTags, Image, PngImagePlugin

from samestep.config.compose import compose
from samestep.data.images.listing import list_folder
from samestep.errors import UserError
from samestep.run.tasks import build_task


def task_for(*settings):
    return build_task(compose(list(settings)))


def test_clutter_is_ignored_and_a_missing_class_keeps_its_index(image, tmp_path):
    root = tmp_path / "照片 (a=b)"
    write_images(root / "Train", 6, 0)
    write_images(root / "dev", 2, 0, labels=["owl"])
    for name in (".git/a.png", "__MACOSX/cat/a.png", "cat/._00.jpg", "cat/.thumbs/a.png", "cat/notes.txt", "x.psd"):
        (root / "Train" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "Train" / name).write_text("no image")
    (root / "Train/cat/00.jpg").rename(root / "Train/cat/00.JPG")
    task = task_for(*image, f"data.root={root}")
    assert len(samples := task.read("train")) == 6 and task.card["labels"] == ["cat", "dog", "owl"]
    assert "1 .psd files" in samples.notes()[0] and task.read("val").classes.tolist() == [2, 2]
    (root / "Train/cat/loop").symlink_to(root / "Train")
    with pytest.raises(UserError, match="links back"):
        list_folder(str(root / "Train"))


def test_every_kind_of_image_is_the_picture_a_viewer_shows(image, tmp_path):
    shown = np.full((48, 48, 3), 255, np.uint8)
    shown[:24, :16] = 100
    picture, exif = Image.fromarray(shown), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    clear = np.dstack([shown * (shown < 255), 255 * (shown[..., 0] < 255)]).astype(np.uint8)
    picture.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=95)
    picture.convert("L").save(tmp_path / "grey.bmp")
    picture.quantize(2).save(tmp_path / "palette.gif")
    picture.rotate(90).save(tmp_path / "turned.jpg", exif=exif, quality=95)
    picture.rotate(90).save(tmp_path / "turned.tif", exif=exif)
    Image.fromarray(clear).save(tmp_path / "rgba.png")
    Image.fromarray(clear).convert("LA").save(tmp_path / "la.png")
    Image.fromarray(shown[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(shown[..., 0].astype(np.float32) / 255).save(tmp_path / "float.tif")
    inputs = task_for(*image).read_inputs(str(tmp_path))
    errors = {inputs.name(n): np.abs(inputs.load(n, False)[0] - shown.astype(int)).mean() for n in range(len(inputs))}
    assert len(errors) == 9 and max(errors.values()) < 2, errors


def test_an_image_beyond_the_pixel_limit_is_refused_from_its_header(image, tmp_path):
    with (tmp_path / "vast.png").open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        PngImagePlugin.putchunk(file, b"IHDR", (30_000).to_bytes(4) * 2 + bytes([8, 2, 0, 0, 0]))
        PngImagePlugin.putchunk(file, b"IDAT", b"")
    with pytest.raises(UserError, match=r"vast\.png.*limit of 500000000 pixels"):
        task_for(*image).read_inputs(str(tmp_path / "vast.png")).load(0, False)


def test_a_bad_image_stops_all_ranks_or_is_skipped_and_counted(image, folders, tmp_path):
    root = shutil.copytree(folders, tmp_path / "data")
    (root / "train/cat/00.jpg").write_bytes((root / "train/cat/00.jpg").read_bytes()[:-200])
    (root / "val/dog/01.png").write_bytes(b"")
    shutil.copy(root / "train/owl/02.jpg", root / "val/cat/copy.jpg")
    job = [*image, f"data.root={root}", "trainer.precision=64-true", "data.eval_batch_size=1"]
    run = train(tmp_path / "run", *job, "data.num_workers=1", layout=(2, 1))
    assert run.code == 1 and f"{root}/train/cat/00.jpg" in run.last_line and "data.skip_bad_images" in run.last_line
    assert "classes  cat 10, dog 10, owl 9" in run.output
    assert "1 of 12 val samples are also in train" in run.output and "cat/copy.jpg" in run.output
    run = train(tmp_path / "run", *job, "data.skip_bad_images=true", layout=(2, 1)).ok()
    assert run.result.items() >= {"train/skipped": 2, "val/skipped": 1, "val/samples": 11}.items()
    assert_same_run(train(tmp_path / "alone", *job, "data.skip_bad_images=true", layout=(1, 2)).ok(), run, 1e-9)
    forked("predict", f"ckpt_path={run.path}", f"input={root / 'val'}", f"output={tmp_path / 'out.csv'}").ok()
    rows = list(csv.DictReader((tmp_path / "out.csv").open()))
    assert len(rows) == 12 and [row["id"] for row in rows if not row["prediction"]] == ["dog/01.png"]


def test_a_table_of_paths_equals_class_folders(image, folders, tmp_path):
    paths = sorted(shutil.copytree(folders / "train", tmp_path / "images").glob("*/*"))
    write_table(
        tmp_path / "train.csv", [(f"{p.parent.name}\\{p.name}", p.parent.name) for p in paths], ("File", "Label")
    )
    listed, walked = (task_for(*image, f"data.root={root}").read("train") for root in (tmp_path, folders))
    assert listed.classes.tolist() == walked.classes.tolist()
    assert [listed.content(n) for n in range(29)] == [walked.content(n) for n in range(29)]
    assert task_for(*image).read_inputs(str(tmp_path / "train.csv")).name(3) == "3"
    paths[5].unlink()
    with pytest.raises(UserError, match=f"there is no {paths[5]}"):
        task_for(*image, f"data.root={tmp_path}").read("train")


def test_sentence_pairs_are_what_the_tokenizer_makes(text, bert, tmp_path):
    rows = [
        (first, second, label) for (first, label), (second, _) in zip(random_rows(9, 0), random_rows(9, 1), strict=True)
    ]
    table = write_table(tmp_path / "pairs.csv", rows, ("text", "reply", "label"))
    texts = task_for(*text, f"data.root={table}", "data.text_pair_column=reply", "data.max_length=40").read("train")
    inputs, _ = texts.collate([texts.load(index, False) for index in range(9)])
    tokenizer, columns = (
        transformers.AutoTokenizer.from_pretrained(bert),
        [list(c) for c in zip(*rows, strict=True)][:2],
    )
    expected = tokenizer(*columns, truncation=True, max_length=40, padding=True, return_tensors="pt")
    assert inputs.keys() == expected.keys() and all(torch.equal(inputs[key], expected[key]) for key in inputs)
    assert texts.notes()[0].startswith(f"{sum(len(ids) > 40 for ids in tokenizer(*columns)['input_ids'])} of 9 texts")


def test_the_token_cache_follows_content_and_settings_and_mends_itself(text, tmp_path):
    def read(*settings):
        job = [*text, f"data.root={tmp_path / 't.csv'}", f"data.cache_dir={tmp_path}", *settings]
        return task_for(*job).read("train").arrays["tokens"].tolist()

    write_table(tmp_path / "t.csv", [("w1 w2 w3", "a"), ("w4", "b")])
    first = read()
    (tokens,) = tmp_path.glob("*/tokens/*/tokens")
    written = tokens.stat().st_mtime_ns
    assert read() == first and tokens.stat().st_mtime_ns == written
    tokens.write_bytes(b"")
    (left := tokens.parent.with_name(f".{tokens.parent.name}.0123456789ab.partial")).mkdir()
    assert read() == first and not left.exists()
    assert len(read("data.max_length=3")) == 6
    write_table(tmp_path / "t.csv", [("w1 w2 w5", "a"), ("w4", "b")])
    assert read() != first


@pytest.mark.slow
def test_slow_preparation_happens_once_and_trips_no_timeout(text, tmp_path):
    table = write_table(tmp_path / "t.csv", random_rows(20, 0, "aAb") * 2)
    limits = ["watchdog.timeout=3", "watchdog.collective_timeout=5", "trainer.max_steps=1", "data.val_fraction=0.3"]
    limits.append("data.exact_labels=true")
    job = [*text, f"data.root={table}", "task._target_=odd_tasks.Laborious", f"data.cache_dir={tmp_path}", *limits]
    run = train(tmp_path / "run", *job, layout=(2, 1)).ok()
    assert (
        "rows of" in run.output and "slowly" in run.output and "slowly" not in (run.path / "logs/rank1.log").read_text()
    )
    assert "'A' and 'a' count as different" in run.output and "20 of 40 samples are copies" in run.output
