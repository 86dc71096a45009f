"""Images keep their content: their depth, their orientation and their bands."""

import csv
import io
import json
import logging
import sys
from functools import partial

import imagecodecs
import numpy as np
import onnxruntime
import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
import torch
from launching import forked, train
from PIL import ExifTags, Image

import samestep
from samestep.config.compose import compose
from samestep.errors import UserError
from samestep.migrations import upgrade_card
from samestep.run.data.splits import read_split, read_splits
from samestep.run.tasks import build_task

SIZE = 32
MODEL = ["model.name=timm/test_resnet", "model.pretrained=false", f"data.image_size={SIZE}"]
RAMP = np.linspace(0, 1, SIZE * SIZE).reshape(SIZE, SIZE)
# How a file with each orientation stores an upright picture, from the EXIF standard.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.fixture(scope="module")
def task_at():
    """Composing takes a second, so it is done once."""
    config = compose([*MODEL, "data.root=."])

    def task(root, card=None, **data):
        keys = {f"data.{name}": value for name, value in data.items()}
        return build_task(config.replace({"data.root": str(root), **keys}), card)

    return task


@pytest.fixture
def warnings():
    """The texts that samestep logs."""
    said, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("samestep").addHandler(handler)
    yield said
    logging.getLogger("samestep").removeHandler(handler)


def encoded(values, suffix, **options):
    if suffix == "png":
        return imagecodecs.png_encode(np.ascontiguousarray(values))
    if suffix == "ppm":
        return b"P6 %d %d 65535\n" % values.shape[1::-1] + values.astype(">u2").tobytes()
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def write(root, arrays, suffix="png", split="train", **options):
    """The first half is one class, so that the samples are in the order of `arrays`."""
    paths = []
    for number, values in enumerate(arrays):
        paths.append(root / split / "ab"[2 * number >= len(arrays)] / f"{number:03}.{suffix}")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        paths[-1].write_bytes(encoded(values, suffix, **options))
    return paths


def scenes(low, high, dtype, colour=False, count=6):
    """Each is dimmer than the one before, which a scale for each image would hide."""
    ramp = np.dstack([RAMP, RAMP.T, RAMP[::-1]]) if colour else RAMP
    return [(low + (high - low) * ramp * (1 - number / (2 * count))).astype(dtype) for number in range(count)]


def loaded(samples):
    return np.array([samples.load(index, False)[0] for index in range(len(samples))], float)


def shown(arrays, low, high):
    values = np.round(255 * (np.clip(np.array(arrays, float), low, high) - low) / (high - low))
    return values if values.ndim == 4 else values[..., None].repeat(3, 3)


@pytest.mark.parametrize(
    ("ends", "dtype", "colour", "suffix", "options"),
    [
        *(((0, 2**bits - 1), "u2", False, "png", {}) for bits in (8, 10, 12, 14, 16)),
        ((0, 1023), "u2", True, "png", {}),
        ((0, 1023), "u2", True, "ppm", {}),
        ((0, 4095), "u2", False, "tif", {"byteorder": ">"}),
        ((0, 4095), "u2", True, "tif", {"compression": "lzw", "tile": (16, 16)}),
        ((0, 4095), "u2", True, "tif", {"photometric": "minisblack", "planarconfig": "contig"}),
        ((0, 2**20 - 1), "i4", False, "tif", {}),
        ((0, 2**32 - 1), "u4", False, "tif", {"bigtiff": True}),
        ((-1024, 3072), "i2", False, "tif", {}),
        ((29_184, 30_720), "u2", False, "png", {}),
        ((0, 1), "f4", True, "tif", {"photometric": "rgb"}),
        ((0, 255), "f4", False, "tif", {}),
        ((-1, 1), "f8", False, "tif", {}),
        ((0, 2**-6), "f2", False, "tif", {}),
    ],
)
def test_one_range_scales_all_images(task_at, warnings, tmp_path, ends, dtype, colour, suffix, options):
    arrays = scenes(*ends, dtype, colour)
    write(tmp_path, arrays, suffix, **options)
    write(tmp_path, arrays[4:], suffix, "val", **options)
    task = task_at(tmp_path)
    assert np.abs(loaded(read_split(task, "train")) - shown(arrays, *ends)).max() <= 1
    assert np.abs(loaded(read_split(task, "val")) - shown(arrays[4:], *ends)).max() <= 1
    assert task.card["pixel_range"] == [*ends] and not warnings


def test_hot_pixels_and_one_bright_image_are_clipped_with_a_warning(task_at, warnings, tmp_path):
    arrays = scenes(0, 1000, "u2", count=9)
    for values in arrays:
        values[3, 4] = 65535
    arrays[5] = (RAMP * 60_000).astype("u2")
    write(tmp_path, arrays)
    assert np.abs(loaded(read_split(task_at(tmp_path), "train")) - shown(arrays, 0, 1023)).max() <= 1
    assert len(warnings) == 1 and "000.png has 1 of 1,024 values outside data.pixel_range=[0,1023]" in warnings[0]


def test_the_key_wins_and_8_bits_stay_as_they_are(task_at, warnings, tmp_path):
    deep, plain = scenes(0, 4000, "u2", count=3), scenes(0, 200, "u1", count=3)
    write(tmp_path / "mixed", deep + plain)
    for key, ends in [(None, (0, 4095)), ([500, 1500], (500, 1500))]:
        expected = np.concatenate([shown(deep, *ends), shown(plain, 0, 255)])
        assert np.abs(loaded(read_split(task_at(tmp_path / "mixed", pixel_range=key), "train")) - expected).max() <= 1
    write(tmp_path / "plain", plain)
    read_split(task_at(tmp_path / "plain", pixel_range=[0, 100]), "train")
    assert "none was found" in warnings[-1]


def test_what_no_one_range_shows_is_refused(task_at, tmp_path):
    write(tmp_path / "kinds", scenes(0, 4000, "u2") + scenes(0, 1, "f4"), "tif")
    with pytest.raises(UserError, match="whole numbers beside floats"):
        read_split(task_at(tmp_path / "kinds"), "train")
    write(tmp_path / "map", [np.where(RAMP.T < 0.2, -9999, values) for values in scenes(0, 50, "f4")], "tif")
    with pytest.raises(UserError, match=r"hold the value -9999.*data\.pixel_range"):
        read_split(task_at(tmp_path / "map"), "train")


def test_deep_images_that_training_did_not_show_are_read_rightly_or_refused(task_at, tmp_path):
    plain, dim, full = scenes(0, 255, "u1"), scenes(0, 4000, "u2"), scenes(0, 65535, "u2")
    for name, arrays in [("dim", dim), ("full", full)]:
        write(tmp_path / name, plain)
        write(tmp_path / name, arrays, split="val")
    task = task_at(tmp_path / "full")
    assert read_split(task, "train") and np.array_equal(loaded(read_split(task, "val"))[..., 0], np.array(full) >> 8)
    with pytest.raises(UserError, match=r"005\.png has more than 8 bits.*data\.pixel_range"):
        read_splits(task_at(tmp_path / "dim"))
    with pytest.raises(UserError, match="has more than 8 bits"):
        task.read_inputs(str(tmp_path / "dim/val"))
    splits, _ = read_splits(task_at(tmp_path / "dim", pixel_range=[0, 4095]))
    assert np.abs(loaded(splits["val"]) - shown(dim, 0, 4095)).max() <= 1

    write(tmp_path / "rare", [plain[0], dim[0], *[plain[0]] * 600])  # The survey does not look at the second.
    with pytest.raises(UserError, match=r"001\.png has more than 8 bits"):
        read_split(task_at(tmp_path / "rare", skip_bad_images=True), "train").load(1, False)


@pytest.mark.parametrize(("trained", "other"), [(4095, 65535), (65535, 1023)])
def test_images_of_another_depth_are_refused_until_the_key_decides(task_at, tmp_path, trained, other):
    write(tmp_path, scenes(0, trained, "u2"))
    paths = write(tmp_path, arrays := scenes(0, other, "u2"), split="test")
    task = task_at(tmp_path)
    read_split(task, "train")
    restored = partial(read_split, task_at(tmp_path, task.card))
    for read, what in [(restored, "test"), (task.read_inputs, str(tmp_path / "test"))]:
        with pytest.raises(UserError, match=rf"trained with data.pixel_range=\[0,{trained}\].*\[0,{other}\]"):
            read(what)
    assert np.abs(loaded(task.read_inputs(str(paths[0]))) - shown(arrays[:1], 0, trained)).max() <= 1
    given = task_at(tmp_path, task.card, pixel_range=[0, other])
    assert np.abs(loaded(read_split(given, "test")) - shown(arrays, 0, other)).max() <= 1


def test_a_table_of_bytes_and_an_own_transform_get_the_range(task_at, tmp_path):
    arrays = scenes(0, 1000, "u2", colour=True)
    rows = {"image": [encoded(values, "png") for values in arrays], "label": [*"aaabbb"]}
    pq.write_table(pa.table(rows), tmp_path / "train.parquet")
    own = {"_target_": "torchvision.transforms.CenterCrop", "size": SIZE}
    samples = read_split(task_at(tmp_path, eval_transform=own), "train")
    assert np.abs(loaded(samples) - shown(arrays, 0, 1023)).max() <= 1


def test_a_model_without_a_range_reads_as_before_and_says_what_is_lost(task_at, warnings, tmp_path):
    arrays = scenes(0, 1000, "u2")
    write(tmp_path, arrays)
    new = task_at(tmp_path)
    read_split(new, "train")
    card = {name: value for name, value in new.card.items() if name != "pixel_range"}
    upgrade_card(card)
    resumed = task_at(tmp_path)
    resumed.continue_from(card)
    for old in (task_at(tmp_path, card), resumed):
        assert np.array_equal(loaded(read_split(old, "train"))[..., 0], np.array(arrays) >> 8)
        assert old.card["pixel_range"] is None and "(0 to 1000) is nearly constant" in warnings.pop()
    pages = np.array(scenes(0, 255, "u1"))
    (tmp_path / "pages.tif").write_bytes(encoded(pages, "tif"))
    assert np.array_equal(loaded(task_at(tmp_path, card).read_inputs(str(tmp_path / "pages.tif")))[0, ..., 0], pages[0])
    assert "loses bands: it has 6 pages" in warnings[0]


@pytest.mark.parametrize("kind", ["tif", "lzw.tif", "deep.tif", "jpg", "png", "deep.png", "webp", "avif", "heic"])
def test_every_orientation_gives_the_upright_twin(task_at, tmp_path, kind):
    rows, columns = np.mgrid[:48, :96]
    picture = np.dstack([5 * rows, 2.5 * columns, 200 - 2 * rows - columns]).astype(np.uint8)
    pillow_heif.register_heif_opener()
    for orientation, store in STORED.items():
        path, values, exif = tmp_path / f"{orientation}.{kind}", np.ascontiguousarray(store(picture)), Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        if kind == "deep.tif":
            tifffile.imwrite(path, values * np.uint16(257), extratags=[(274, "H", 1, orientation)])
        elif kind == "deep.png":
            Image.fromarray(values[..., 1] * np.uint16(257)).save(path, exif=exif)
        else:
            options = {"tif": {}, "lzw.tif": {"compression": "tiff_lzw"}}.get(kind, {"quality": 95})
            Image.fromarray(values).save(path, exif=exif.tobytes(), **options)
    twin = Image.fromarray(picture[..., 1] if kind == "deep.png" else picture).convert("RGB")
    task, paths = task_at(tmp_path), sorted(tmp_path.iterdir())
    twin = task.batch_of([twin])[0].numpy()
    from_files, from_pillow = loaded(task.read_inputs(str(tmp_path))), task.batch_of([*map(Image.open, paths)])[0]
    assert len(from_files) == 8 and np.array_equal(from_files, from_pillow)
    assert np.abs(from_files - twin).mean((1, 2, 3)).max() <= (0 if kind.endswith(("tif", "png")) else 3)


def write_heic(root):
    for number, values in enumerate(scenes(0, 255, "u1", colour=True)):
        (root / "train" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        pillow_heif.from_pillow(Image.fromarray(values)).save(root / "train" / "ab"[number % 2] / f"{number}.HEIC")


def test_heic_without_its_extra_is_refused_and_never_skipped(task_at, monkeypatch, tmp_path):
    write_heic(tmp_path)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UserError, match=r"\[heic\]"):
        read_split(task_at(tmp_path, skip_bad_images=True), "train")
    unnamed = (tmp_path / "train/a/0.HEIC").rename(tmp_path / "photo.jpg")
    with pytest.raises(UserError, match=r"\[heic\]"):
        task_at(tmp_path, skip_bad_images=True).read_inputs(str(unnamed)).load(0, False)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize(
    ("count", "options"),
    [
        *((count, {"photometric": "minisblack", "planarconfig": "contig"}) for count in (2, 4, 13)),
        (5, {"photometric": "rgb", "planarconfig": "separate"}),
        (4, {"photometric": "rgb", "planarconfig": "contig", "extrasamples": ["unspecified"]}),
        (4, {"photometric": "rgb", "planarconfig": "contig", "extrasamples": ["unassalpha"]}),
        (3, {"photometric": "minisblack"}),  # pages
        (7, {"planarconfig": None}),  # a page for each row
    ],
)
def test_bands_are_refused_by_their_number_until_they_are_chosen(task_at, tmp_path, count, options, dtype):
    arrays = np.random.default_rng(0).integers(256 if dtype == "u1" else 4096, size=(4, SIZE, SIZE, count), dtype=dtype)
    write(
        tmp_path,
        arrays if options.get("planarconfig", "separate") != "separate" else arrays.transpose(0, 3, 1, 2),
        "tif",
        **options,
    )
    for skip in (False, True):
        with pytest.raises(UserError, match=rf"000\.tif.* {count} bands.*data\.bands"):
            read_split(task_at(tmp_path, skip_bad_images=skip), "train")
    for bands in ([count - 1, 1, 0], [1]):
        expected = shown(arrays[..., bands], 0, 255 if dtype == "u1" else 4095)
        assert np.abs(loaded(read_split(task_at(tmp_path, bands=bands), "train")) - expected).max() <= 1


def test_transparency_previews_and_negatives_are_no_bands(task_at, tmp_path):
    values = scenes(0, 65535, "u2", colour=True)[0]
    clear = np.dstack([values, 65535 * (RAMP > 0.5)]).astype("u2")
    for name, content in [("0.png", encoded(clear, "png")), ("1.tif", encoded(clear, "tif", photometric="rgb"))]:
        (tmp_path / name).write_bytes(content)
    Image.fromarray(np.uint8(clear >> 8)).save(tmp_path / "2.tif")
    with tifffile.TiffWriter(tmp_path / "3.tif") as file:
        file.write(values)
        file.write(values[::2, ::2], subfiletype=1)
    tifffile.imwrite(tmp_path / "4.tif", 65535 - values[..., 0], photometric="miniswhite")
    over_white = np.where(RAMP[..., None] > 0.5, values >> 8, 255)
    expected = [*[over_white] * 3, values >> 8, (values[..., :1] >> 8).repeat(3, 2)]
    assert np.array_equal(loaded(task_at(tmp_path).read_inputs(str(tmp_path))), expected)


@pytest.mark.parametrize("kind", ["png", "tif", "heic"])
def test_a_file_that_is_cut_short_is_an_unreadable_image(task_at, tmp_path, kind):
    write_heic(tmp_path)
    noise = np.random.default_rng(0).integers(4096, size=(SIZE, SIZE, 3), dtype="u2")
    whole = (tmp_path / "train/a/0.HEIC").read_bytes() if kind == "heic" else encoded(noise, kind, compression="zlib")
    (tmp_path / "cut").mkdir()
    for length in (6, 30, 100, len(whole) // 2, len(whole) - 40):
        (tmp_path / "cut" / f"{length}.{kind}").write_bytes(whole[:length])
    inputs = task_at(tmp_path, skip_bad_images=True).read_inputs(str(tmp_path / "cut"))
    assert [inputs.load(index, False) for index in range(5)] == [None] * 5


@pytest.mark.slow
def test_loader_workers_read_heic(tmp_path):
    write_heic(tmp_path)
    run = train(tmp_path / "run", *MODEL, f"data.root={tmp_path}", "data.num_workers=1", "trainer.max_epochs=1").ok()
    assert "4 train, 2 val" in run.output and run.result["val/samples"] == 2


@pytest.mark.slow
def test_the_console_has_the_warning_of_any_rank(tmp_path):
    write(tmp_path, scenes(0, 1000, "u2"))
    paths = write(tmp_path, scenes(0, 3000, "u2", count=2), split="val")
    job = [*MODEL, f"data.root={tmp_path}", "trainer.max_epochs=1", "data.eval_batch_size=1"]
    run = train(tmp_path / "run", *job, "data.global_batch_size=4", layout=(2, 1)).ok()
    assert [run.output.count(f"warning: {path} has") for path in paths] == [1, 1] and len(run.result["warnings"]) == 2


@pytest.mark.slow
def test_the_range_stays_with_the_model(tmp_path):
    arrays = scenes(0, 4000, "u2", colour=True, count=12)
    write(tmp_path / "data", arrays)
    dim = [values // 4 for values in arrays[:4]]  # By themselves, these would be taken for 10 bits.
    paths = write(tmp_path / "dim", dim)
    forked("shard", f"input={tmp_path / 'data'}", f"output={tmp_path / 'shards'}", "shard.workers=1").ok()
    job = [*MODEL, "data.global_batch_size=4", "trainer.max_epochs=1", f"data.cache_dir={tmp_path / 'cache'}"]
    run = train(tmp_path / "run", *job, f"data.root={tmp_path / 'shards'}", layout=(2, 1)).ok()
    assert "data.pixel_range=[0,4095]" in run.output

    forked("export", f"ckpt_path={run.path}", f"output={tmp_path / 'out'}").ok()
    how = json.loads((tmp_path / "out/config.json").read_text())["preprocessing"]
    pixels = ((shown(dim, *how["pixel_range"]) / 255 - how["mean"]) / how["std"]).transpose(0, 3, 1, 2)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "out/model.onnx").run(None, {"pixels": np.float32(pixels)})
    expected = pytest.approx(torch.tensor(logits).softmax(1).amax(1).tolist(), abs=1e-5)
    forked("predict", f"ckpt_path={run.path}", f"input={tmp_path / 'dim'}", f"output={tmp_path / 'p.csv'}").ok()
    assert [float(row["confidence"]) for row in csv.DictReader((tmp_path / "p.csv").open())] == expected
    model, decoded = samestep.load(run.path), Image.open(paths[2])
    decoded.load()
    items = [paths[0], Image.open(io.BytesIO(paths[1].read_bytes())), decoded, str(paths[3])]
    assert np.array_equal(model.task.batch_of(items)[0], shown(dim, 0, 4095))
    assert [row["confidence"] for row in model.predict(items)] == expected

    write(tmp_path / "bright", scenes(0, 65535, "u2"))
    for start in (f"init_from={run.path}", f"model.weights={tmp_path / 'out/model.safetensors'}"):
        config = compose([*MODEL, start, f"data.root={tmp_path / 'dim'}"])
        assert np.array_equal(loaded(read_split(build_task(config), "train")), shown(dim, 0, 4095))
        with pytest.raises(UserError, match=r"trained with data.pixel_range=\[0,4095\].*\[0,65535\]"):
            read_split(build_task(config.replace({"data.root": str(tmp_path / "bright")})), "train")
