"""Inputs near the stated limits take memory that fits the job, and give what small ones would."""

import os
import shutil
import zlib

import numpy as np
import pytest
import tokenizers
import transformers
from conftest import WORDS, random_rows, write_table
from launching import train
from PIL import Image, PngImagePlugin
from probes import probe

from samestep.config.compose import compose
from samestep.data.images import transforms
from samestep.errors import UserError
from samestep.run.tasks import build_task


def words(count, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS, count))


def write_png(path, width, height):
    """One bit for each pixel, white in the upper half. Pillow would need a byte for each to write it."""
    rows = b"".join((b"\0" + shade * (width // 8)) * (height // 2) for shade in (b"\xff", b"\0"))
    with path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        PngImagePlugin.putchunk(file, b"IHDR", width.to_bytes(4) + height.to_bytes(4) + bytes([1, 0, 0, 0, 0]))
        PngImagePlugin.putchunk(file, b"IDAT", zlib.compress(rows))
        PngImagePlugin.putchunk(file, b"IEND", b"")


def extra_memory(job, large, tmp_path):
    """In MB, over the same job on small data."""
    job = [*job, probe("PeakMemory"), "trainer.max_steps=1", "trainer.limit_val_batches=1"]
    runs = train(tmp_path / "small", *job).ok(), train(tmp_path / "large", *job, *large).ok()
    small, large = (int((run.path / "peak").read_text()) / 1e6 for run in runs)
    print(f"{large - small:.0f} MB more")
    return large - small


@pytest.mark.slow
def test_a_png_of_22000_by_22000(image, folders, tmp_path):
    root = shutil.copytree(folders, tmp_path / "data")
    write_png(root / "train" / "cat" / "vast.png", 22_000, 22_000)
    assert extra_memory([*image, "data.global_batch_size=30"], [f"data.root={root}"], tmp_path) < 700  # 484 decoded
    write_png(root / "tall.png", 8, 2_000_000)
    with pytest.raises(UserError, match=r"tall\.png.*limit of 1,000,000 a side"):
        build_task(compose(image)).read_inputs(str(root / "tall.png")).load(0, False)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "1", "I;16", "F"])
@pytest.mark.parametrize("method", ["bilinear", "bicubic", "nearest"])
def test_strips_give_the_pixels_of_the_whole(mode, method, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (211, 307, 4), np.uint8)
    deep = {"I;16": noise[..., 0] * np.uint16(257), "F": np.float32(noise[..., 0] / 255)}
    deep["F"][-1, -1] = 200  # in the last strip alone
    picture = Image.fromarray(deep[mode]) if mode in deep else Image.fromarray(noise).convert(mode)
    how = transforms.Preprocessing(48, 0.875, method, [0.5] * 3, [0.5] * 3)
    whole = transforms.prepare(picture, how, "none")
    monkeypatch.setattr(transforms, "STRIP", 5000)
    assert np.array_equal(transforms.prepare(picture, how, "none"), whole)


def test_a_cell_of_15_mb(text, tmp_path):
    write_table(tmp_path / "data" / "train.csv", [*random_rows(29, 0), (words(4_000_000), "a")])
    assert extra_memory(text, [f"data.root={tmp_path / 'data'}"], tmp_path) < 300


@pytest.mark.slow
def test_16_mb_of_running_text_on_one_line(lm, tmp_path):
    (tmp_path / "train.txt").write_text(words(4_300_000))
    assert extra_memory(lm, [f"data.root={tmp_path / 'train.txt'}"], tmp_path) < 400


def test_pairs_of_long_documents(text, tmp_path):
    rows = [(words(4000, row), words(4000), "ab"[row % 2]) for row in range(12)]
    table = write_table(tmp_path / "pairs.csv", rows, ("text", "reply", "label"))
    assert extra_memory(text, [f"data.root={table}", "data.text_pair_column=reply"], tmp_path) < 100


def test_long_texts_keep_the_tokens_that_the_tokenizer_gives(text, bert, tmp_path):
    lengths = [(20_000, 5), (5, 20_000), (10_000, 200), (200, 10_000), (900, 901), (901, 900)]
    rows = [(words(first, 1), words(second, 2), "ab"[first % 2]) for first, second in lengths]
    table = write_table(tmp_path / "pairs.csv", rows, ("text", "reply", "label"))
    task = build_task(compose([*text, f"data.root={table}", "data.text_pair_column=reply"]))
    samples, tokenizer = task.read("train"), transformers.AutoTokenizer.from_pretrained(bert)
    expected = [tokenizer(first, second, truncation=True, max_length=64).input_ids for first, second, _ in rows]
    assert samples.arrays["tokens"].reshape(6, 64).tolist() == expected
    assert task.batch_of([row[:2] for row in rows])[0]["input_ids"].tolist() == expected
    assert samples.notes()[0].startswith("6 of 6 texts")


def test_a_language_models_long_rows_keep_their_beginning_and_prompts_their_end(lm, gpt):
    encoder, long = build_task(compose(lm)).encoder, words(20_000)
    ids = transformers.AutoTokenizer.from_pretrained(gpt)(long).input_ids
    chat = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": long}]
    text = encoder.text([[long]])
    assert text.tokens == [ids[:160]] and text.cut == [True]
    assert encoder.pairs([["w1", long]]).tokens == [[5, *ids[:159]]]
    assert encoder.chat([[chat]]).tokens == [[2, 5, 0, 3, *ids[:156]]]
    prompt = encoder.prompts([[long]], trained_on="pairs")
    assert prompt.tokens == [ids[-154:]] and prompt.cut == [True]


@pytest.mark.parametrize("kind", ["ByteLevelBPETokenizer", "SentencePieceBPETokenizer"])
@pytest.mark.parametrize("joint", [" ", "。"])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(kind, joint, monkeypatch):
    from samestep.data.text import tokens

    text = words(6000).replace("w1", "w1  \n").replace(" ", joint)
    trained = getattr(tokenizers, kind)()
    trained.train_from_iterator([text[:3000]], vocab_size=320, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer)
    monkeypatch.setattr(tokens, "PIECE", 1000)
    assert tokens.all_token_ids(tokenizer, text) == tokenizer(text, add_special_tokens=False).input_ids


def test_files_that_cannot_be_read_are_skipped_and_counted(image, folders, tmp_path):
    root = shutil.copytree(folders, tmp_path / "data")
    cats = root / "train" / "cat"
    (cats / "itself.jpg").symlink_to("itself.jpg")
    (cats / "nowhere.jpg").symlink_to("gone.jpg")
    (cats / "locked.jpg").symlink_to("/proc/sys/vm/drop_caches")  # Not even root may read it.
    os.mkfifo(cats / "pipe.jpg")
    job = [*image, f"data.root={root}", "trainer.max_epochs=1"]
    stopped = train(tmp_path / "stopped", *job)
    assert f"cannot read the image {cats}" in stopped.last_line and "data.skip_bad_images" in stopped.last_line
    (cats / "loop").symlink_to(cats)
    run = train(tmp_path / "run", *job, "data.skip_bad_images=true").ok()
    assert run.result["train/skipped"] == 4 and f"{cats / 'loop'} links back" in run.output

    (cats / "loop").unlink()
    rows = [(f"train/{path.parent.name}/{path.name}", path.parent.name) for path in sorted(root.glob("train/*/*"))]
    table = write_table(root / "listed.csv", [*rows, ("train/absent.jpg", "cat")], ("image", "label"))
    result = train(tmp_path / "listed", *job, f"data.root={table}", "data.skip_bad_images=true").ok().result
    assert result["train/skipped"] + result.get("val/skipped", 0) == 5
