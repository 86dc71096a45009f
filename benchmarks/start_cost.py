"""The CPU time of a two-step job on four ranks, and of a sweep of four such jobs, against that of one on one rank.

Such jobs are nearly all start, so the ratios show whether libraries are imported once. The three take turns, and each
figure is the median of three rounds.

    python benchmarks/start_cost.py [image text tags lm lightning]
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]
BERT = "model.name=google/bert_uncased_L-2_H-128_A-2"
JOBS = {
    "image": ["model.name=timm/test_resnet"],
    "text": ["task=text_classification", BERT, "data.root=text"],
    "tags": ["task=token_classification", BERT, "data.root=tags"],
    "lm": [
        "task=causal_lm",
        "model.name=distilbert/distilgpt2",
        "model.pretrained=false",
        "+model.options.n_layer=1",
        "+model.options.n_embd=24",
        "data.root=lm",
    ],
    "lightning": ["task=lightning", "model._target_=digits.Classifier", "data._target_=digits.Digits"],
}
ROWS = {
    "text": lambda number: {"text": f"this is text {number}", "label": "ab"[number % 2]},
    "tags": lambda number: {"tokens": ["Paris", "is", str(number)], "ner_tags": ["B-LOC", "O", "O"]},
    "lm": lambda number: {"prompt": f"What follows {number}?", "completion": f" {number + 1}"},
}
ROUNDS = 3
LAYOUTS = {"1 rank": ["trainer.devices=1"], "4 ranks": ["trainer.devices=4"], "4 jobs": ["-m", "seed=0,1,2,3"]}


def write_data(folder: Path) -> None:
    for kind, row in ROWS.items():
        (folder / kind).mkdir()
        for split, numbers in [("train", range(64)), ("val", range(64, 80))]:
            (folder / kind / f"{split}.jsonl").write_text("".join(json.dumps(row(number)) + "\n" for number in numbers))


def cpu_seconds(arguments: list[str], folder: Path) -> float:
    """User and system time of the command and of all processes below it."""
    path = os.pathsep.join([*sys.path, str(ROOT / "docs" / "example")])
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    run_dir = tempfile.mkdtemp(dir=folder)
    command = [sys.executable, "-m", "samestep", "train", *arguments, "trainer.max_steps=2", f"run_dir={run_dir}"]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_data(folder)
        for kind in sys.argv[1:] or JOBS:
            cpu_seconds(JOBS[kind], folder)  # It downloads the model, and compiles what is imported.
            rounds = [
                {name: cpu_seconds([*JOBS[kind], *layout], folder) for name, layout in LAYOUTS.items()}
                for _ in range(ROUNDS)
            ]
            seconds = {name: median(each[name] for each in rounds) for name in LAYOUTS}
            cells = [f"{name} {each:5.1f} s, {each / seconds['1 rank']:.2f} x" for name, each in seconds.items()]
            print(f"{kind:<10}", "   ".join(cells), flush=True)


if __name__ == "__main__":
    main()
