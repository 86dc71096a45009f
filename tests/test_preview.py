"""`samestep preview` shows what a real run is given."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from conftest import write_images
from launching import ROOT, forked, train
from lightning import Callback
from PIL import Image
from probes import probe, recorded

from samestep.commands import preview
from samestep.errors import UserError
from samestep.tools.preview.printing import brackets, contents, indented, marked
from samestep.tools.preview.sheet import COLUMNS, GAP, as_bytes, can_draw

ROW = re.compile(r"(?m)^sample (\d+)(?: \((.*)\))?: (\d+) tokens?, (.*)\n    (.*)(?:\n  cut off.*\n    (.*))?")


class Seen(Callback):
    """Keeps the pixels that each micro-batch has once it is mixed, and its classes."""

    def on_train_start(self, trainer, task):
        mixed = task.mixed

        def keep(batch):
            batch = mixed(batch)
            if task.training:
                torch.save(batch, Path(trainer.default_root_dir, f"seen{trainer.global_step}_{trainer.global_rank}"))
            return batch

        task.mixed = keep


def tiles(path, count, size, factor):
    """The images of a sheet, as they were before they were enlarged."""
    sheet, side = np.asarray(Image.open(path)), size * factor
    down = (len(sheet) - GAP) // -(-count // COLUMNS)
    corners = [(GAP + n // COLUMNS * down, GAP + n % COLUMNS * (side + GAP)) for n in range(count)]
    return np.stack([sheet[top : top + side : factor, left : left + side : factor] for top, left in corners])


def listed(output):
    return [re.split(r"  +", line) for line in output.splitlines() if re.match(r"\d+  ", line)]


def test_the_sheet_has_the_very_pixels_of_a_run_on_two_ranks(image, tmp_path):
    job = [*image, "task.mixup=1.0", "task.cutmix=1.0", "trainer.max_steps=2", "trainer.limit_val_batches=0"]
    run = train(tmp_path / "run", *job, "+callbacks.seen._target_=test_preview.Seen", layout=(2, 1)).ok()
    pixels, shares = map(torch.cat, zip(*map(torch.load, sorted(run.path.glob("seen*"))), strict=True))
    before = {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}

    cluster = ["cluster=slurm", "trainer.devices=2", "trainer.accelerator=gpu", "strategy=fsdp"]
    shown = forked("preview", *job, *cluster, "preview.rows=20", f"output={tmp_path}/a.png", path=run.path).ok()
    assert np.array_equal(tiles(tmp_path / "a.png", 20, 48, 3), pixels[:20].round().numpy())
    for (_, _, _, label), share in zip(listed(shown.output), shares[:20], strict=True):
        best = ["cat", "dog", "owl"][share.argmax()]
        assert label == best if share.count_nonzero() == 1 else label.startswith(f"{share.max():.0%} {best}, ")
    assert "20 of 29 train samples, from steps 1 to 2\nbatch    a global batch of 12 samples = 2 ranks" in shown.output
    assert "preview does not use run_dir, cluster" in shown.output and shown.last_line == f"sheet    {tmp_path}/a.png"
    assert before == {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}
    account = run.output[run.output.index("data  ") : run.output.index("model  ")]
    assert "classes" in account and account in shown.output


def test_validation_images_are_not_augmented_and_bad_ones_are_skipped(image, tmp_path):
    for split in ("train", "val"):
        write_images(tmp_path / "photos" / split, 4, len(split), labels=("cat", "\U00013000"))
    (tmp_path / "photos/val/cat/01.jpg").write_bytes(b"no image")
    settings = [f"data.root={tmp_path}/photos", "data.skip_bad_images=true", "task.mixup=1.0", "split=val"]
    shown = forked("preview", *image, *settings, env={"WORK_IN": str(tmp_path)}).ok()
    assert [label for _, _, label in listed(shown.output)] == ["cat", "cat", "\U00013000", "\U00013000"]
    assert "01.jpg: it is empty, or no image. It is skipped" in shown.output and "font lacks" in shown.output
    assert shown.last_line == f"sheet    {tmp_path}/runs/preview_val.png"
    with Image.open(tmp_path / "photos/val/cat/00.jpg") as first:
        side = min(first.size)
        box = [(length + sign * side) / 2 for sign in (-1, 1) for length in first.size]
        expected = first.resize((48, 48), Image.Resampling.BILINEAR, box)
    assert np.array_equal(tiles(tmp_path / "runs/preview_val.png", 4, 48, 3)[0], expected)


def test_floats_from_a_transform_get_their_colours_back():
    pixels = torch.randint(256, (2, 3, 5, 6), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    pixels[0, :, 0, 0], pixels[1, :, 0, 0] = 0, 255
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    for floats, words in [(pixels / 255, "from 0 to 1"), ((pixels / 255 - mean) / std, "from -2.12 to 2.64")]:
        images, how = as_bytes(list(floats))
        assert torch.equal(torch.stack(images), pixels.permute(0, 2, 3, 1)) and words in how
    assert torch.equal(as_bytes([pixels[0, :1] / 255])[0][0][..., 2], pixels[0, 0])
    assert can_draw("red fox") and not can_draw("fox \U00013000")


def test_texts_are_those_of_a_runs_first_steps(text, tables, tmp_path):
    job = [*text, "data.max_length=30", "trainer.max_steps=3", "trainer.limit_val_batches=0"]
    steps = recorded(train(tmp_path, *job, probe("Record")).ok())
    found = ROW.findall(forked("preview", *job, "preview.rows=6").ok().output)
    expected = [(str(index), f"step {step['step'] + 1}") for step in steps for index in step["samples"][:2]]
    assert [row[:2] for row in found[:6]] == expected and any(row[5] for row in found)
    rows = [line.split(",") for line in (tables / "train.csv").read_text().splitlines()[1:]]
    for index, _, count, label, kept, rest in found:
        words = rows[int(index)][0].split()
        assert kept.split() == ["[CLS]", *words[:28], "[SEP]"] and rest.split() == words[28:]
        assert (int(count), label) == (len(words[:28]) + 2, f"label {rows[int(index)][1]}")


def test_a_chat_has_its_targets_marked_and_rare_trouble_is_shown(gpt, tmp_path):
    chats = [["w1 w2", "w3", "w4", "w5 w6"]] * 20 + [["w7", "w8 " * 20 + "w9"], ["w10 " * 20, "w11"]]
    with (tmp_path / "train.jsonl").open("w") as file:
        for chat in chats:
            messages = [{"role": ("user", "assistant")[n % 2], "content": said} for n, said in enumerate(chat)]
            print(json.dumps({"messages": messages}), file=file)
    (tmp_path / "val.jsonl").write_text('{"text": "w12 w13"}')  # or a rare row may be held out
    job = ["task=causal_lm", f"model.name={gpt}", f"data.root={tmp_path}", "data.max_length=16", "sampler=random"]
    usual, idle = ROW.findall(forked("preview", *job, "preview.rows=1").ok().output)
    assert usual[2:4] == ("14", "5 targets")
    assert usual[4] == "<user> w1 w2 <end> <assistant>⟦ w3 <end>⟧ <user> w4 <end> <assistant>⟦ w5 w6 <end>⟧"
    assert idle[0] == "21" and "added to show a row without a target" in idle[1] and "no target" in idle[3]
    assert idle[4:] == ("<user>" + " w10" * 15, " w10" * 5 + " <end> <assistant> w11 <end>")
    _, cut = ROW.findall(forked("preview", *job, "preview.rows=1", "data.max_length=24").ok().output)
    assert cut[:4] == ("20", "added to show a cut", "24", "20 targets")
    assert cut[4:] == ("<user> w7 <end> <assistant>⟦" + " w8" * 20 + "⟧", " w9 <end>")


@pytest.mark.parametrize("kind", ["byte level", "byte fallback"])
def test_a_character_of_several_tokens_is_shown_whole(kind):
    if kind == "byte level":
        pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    else:
        pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=kind == "byte fallback"))
    if kind == "byte level":
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel() if kind == "byte level" else tokenizers.decoders.ByteFallback()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    tokens = tokenizer("日本語é🙂です")["input_ids"]
    assert len(tokens) == 21

    def shown(first, last, kept, end=21):
        return marked(tokenizer, tokens[:kept], [first <= n < last for n in range(kept)], tokens[kept:end], "<>")

    assert shown(3, 11, 21) == ("日<本語é>🙂です", "")
    assert shown(4, 10, 21) == ("日<本語é>🙂です", "")
    assert shown(9, 13, 13, end=20) == ("日本語<é🙂>", "で")


def test_what_cannot_be_seen_is_spelt_out():
    assert indented("a\x1b[2J\tb\r\n\n⟦c\n⟧", "⟧") == "    a\\x1b[2J\\tb\\r\\n\n    \\n\n    ⟦c\\n⟧"
    assert brackets("cp1252") == ("[[", "]]")


def test_a_lightning_module_gets_a_table_of_its_batch():
    job = ["task=lightning", "model._target_=digits.Classifier", "data._target_=digits.Digits", "trainer.devices=4"]
    output = forked("preview", *job, env={"WORK_IN": str(ROOT / "docs/example")}).ok().output
    assert "data     digits.Digits: 1,618 train, 179 val" in output and "4 ranks x 1 micro-batch x 16" in output
    assert re.search(r"batch\[0\] +16 x 64 +float32 +0 to 1, mean 0\.\d+\nbatch\[1\] +16 +int64 +\d to 9", output)


def test_any_batch_is_described():
    class Pair(NamedTuple):
        mask: np.ndarray
        words: list

    batch = {"x": torch.tensor([[1, 3, torch.nan]]).bfloat16(), "y": Pair(np.array([True, False]), ["a", "b"]), "z": 2}
    assert [re.split(r"  +", line) for line in contents(batch).splitlines()[2:]] == [
        ["batch['x']", "1 x 3", "bfloat16", "1 to 3, mean 2, 1 NaN or infinite"],
        ["batch['y'].mask", "2", "bool", "False to True"],
        ["batch['y'].words", "2", "list", "['a', 'b']"],
        ["batch['z']", "int", "2"],
    ]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["-m", "seed=1,2"], "Leave out --multirun"),
        (["ckpt_path=best.ckpt"], "Leave ckpt_path out"),
        (["input=photos"], "Set data.root instead"),
        (["output=sheet.csv"], "Name a .png file"),
        (["data.root=.", "output=train/cat/0.png"], "is inside data.root"),
        (["preview.rows=0"], "a whole number from 1 up"),
    ],
)
def test_what_it_cannot_honour_is_refused(settings, words):
    with pytest.raises(UserError, match=words):
        preview._config(settings)


def test_a_missing_split_and_a_sheet_of_texts_are_refused(text):
    assert "Choose split=train or split=val." in forked("preview", *text, "split=test").last_line
    assert "this task has none" in forked("preview", *text, "output=a.png").last_line
