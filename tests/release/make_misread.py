"""Writes stopped runs of a release on files and models that it misread, with that release's own code.

    .venv/bin/python tests/release/make_misread.py e5e2943

As with make_samples.py, they are written once and never again. test_old_readings.py holds later code to them.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import make_samples
from make_samples import HERE, LORA, OUT, PYTHON, RESNET, STOP, TEXT, WORK, joined, samestep

WORDS = f"{TEXT} task=token_classification data.max_length=48"
CHAT = "task=causal_lm optimizer.lr=0.01 task.max_new_tokens=6"
VIT = "model.name=timm/test_vit model.pretrained=false data.image_size=32 model.options.img_size=32"
VIT += " model.options.embed_dim=8 model.options.depth=1 optimizer=adamw optimizer.weight_decay=0.5"
TEXTS = "data/plain/val.csv"
JOBS = {  # for each run, its settings and what it predicts on
    "pad_id": (f"{TEXT} model.name=models/other_pad data.root=data/plain", TEXTS),
    "left_padding": (f"{TEXT} model.name=models/left data.root=data/plain", TEXTS),
    "spare_tokens": (f"{TEXT} model.name=models/spare data.root=data/plain", TEXTS),
    "letter_case": (f"{TEXT} data.root=data/letter_case", TEXTS),
    "thousands": (f"{TEXT} data.root=data/thousands task.problem=regression", TEXTS),
    "braces": (f"{TEXT} data.root=data/braces task.problem=multilabel data.label_separator=','", TEXTS),
    "zero_tag": (f"{WORDS} data.root=data/zero_tag", "data/zero_tag/dev.conll"),
    "word_rows": (f"{WORDS} data.root=data/word_rows data.text_column=word data.label_column=tag", None),
    "alpaca": (f"{CHAT} model.name=models/gpt data.root=data/alpaca", "data/alpaca/val.jsonl"),
    "frozen_stop": (f"{CHAT} model.name=models/base data.root=data/chats {LORA}", "data/chats/val.jsonl"),
    "ten_bits": (f"{RESNET} data.root=data/ten_bits data.val_fraction=0.2", "data/ten_bits/train"),
    "turned": (f"{RESNET} data.root=data/turned data.val_fraction=0.2", "data/turned/train"),
    "vit": (f"{VIT} data.root=data/photos data.val_fraction=0.2", "data/photos/train"),
}


def write_lines(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{row}\n" for row in rows))


def write_data():
    import numpy as np
    from conftest import random_pairs, random_rows, write_images, write_table
    from PIL import Image
    from tagged_words import conll, random_sentences

    for split, count in [("train", 29), ("val", 9)]:
        write_table(Path(f"data/plain/{split}.csv"), random_rows(count, count, "abc"))
        write_table(Path(f"data/letter_case/{split}.csv"), random_rows(count, count, ["Good", "good", "bad"]))
        write_table(Path(f"data/braces/{split}.csv"), random_rows(count, count, ["{joy,love}", "{fear}", "{love}"]))
        prices = random_rows(count, count, ["950", "1.200", "12.500"])
        write_lines(f"data/thousands/{split}.csv", ["text;label", *map(";".join, prices)])

        sentences = [(words[:9], tags[:9]) for words, tags in random_sentences(count, count)]
        text = conll(sentences).replace("\tO\n", "\t0\n").replace("B-", "").replace("I-", "")
        write_lines(f"data/zero_tag/{split.replace('val', 'dev')}.conll", [text])
        rows = [(n, *pair) for n, row in enumerate(sentences[: count // 4]) for pair in zip(*row, strict=True)]
        write_table(Path(f"data/word_rows/{split}.csv"), rows, ("sentence_id", "word", "tag"))

        pairs = [(prompt, answer[:40].rpartition(" ")[0] or answer) for prompt, answer in random_pairs(count, count)]
        rows = [{"instruction": a, "input": "", "output": b, "text": f"{a} {b}"} for a, b in pairs]
        write_lines(f"data/alpaca/{split}.jsonl", map(json.dumps, rows))
        chats = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in pairs]
        write_lines(f"data/chats/{split}.jsonl", (json.dumps({"messages": chat}) for chat in chats))

    for path in sorted(write_images(Path("data/photos/train"), 33, 1).glob("*/*")):
        small = Image.open(path).resize((16, 10))
        small.save(path)
        deep, turned = (Path("data", name, *path.parts[2:]) for name in ("ten_bits", "turned"))
        for folder in (deep.parent, turned.parent):
            folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(small)[..., 0].astype(np.uint16) * 4).save(deep.with_suffix(".png"))
        small.save(turned.with_suffix(".tif"), tiffinfo={274: 6})


def write_models():
    import torch
    import transformers

    make_samples.write_models()
    load = transformers.AutoTokenizer.from_pretrained
    for name, source in [("other_pad", "gpt"), ("left", "bert"), ("spare", "bert"), ("base", "gpt")]:
        shutil.copytree(f"models/{source}", f"models/{name}")
    transformers.AutoConfig.from_pretrained("models/gpt", pad_token_id=1).save_pretrained("models/other_pad")
    load("models/bert", padding_side="left").save_pretrained("models/left")
    spare = load("models/bert")
    spare.add_tokens(["<never>"])
    spare.save_pretrained("models/spare")
    base = transformers.AutoModelForCausalLM.from_pretrained("models/gpt")
    with torch.no_grad():  # Its special tokens were never trained, and so have all but the same row.
        base.lm_head.weight[:4] = base.lm_head.weight[0] + 1e-5 * torch.randn(4, 8)
    base.save_pretrained("models/base")
    for unused in ("long_bert", "no_pooler"):
        shutil.rmtree(f"models/{unused}")


def write_run(name):
    """The stopped run, its predictions, and the weights with which the release's unbroken run ends."""
    from launching import Run
    from safetensors.torch import save_file

    settings, inputs = joined(JOBS[name][0]), JOBS[name][1]
    expected, unbroken = Path("expected", name), Run(0, "", WORK / "unbroken" / name)
    samestep(f"train {settings} {STOP} run_dir=stopped/{name}", code=75)
    samestep(f"train {settings} run_dir={unbroken.path}")
    expected.mkdir(parents=True)
    weights = {key: tensor.contiguous().clone() for key, tensor in unbroken.weights.items()}
    save_file(weights, expected / "weights.safetensors")
    if inputs:
        samestep(f"predict ckpt_path=stopped/{name} input={inputs} output={expected}/predictions.csv")
    return {"settings": settings, "input": inputs}


def main(commit):
    os.chdir(OUT)
    write_data()
    write_models()
    Path("samples.json").write_text(json.dumps({name: write_run(name) for name in JOBS}, indent=1) + "\n")
    unread = shutil.ignore_patterns(".ranks", "logs", "runs", "report.html", "__pycache__")
    shutil.copytree(OUT, HERE / f"{commit}_misread", ignore=unread)


if __name__ == "__main__":
    if Path(sys.executable) == PYTHON:
        main(sys.argv[1])
    else:
        make_samples.start(sys.argv[1], __file__)
