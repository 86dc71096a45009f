"""samestep against its peers, and against itself on one rank. Contenders take turns, a core for each rank.

python benchmarks/compare.py [text] [images] [photos] [scaling] [jpeg] [lm] [lora] [--table reviews.csv]

A ratio is taken within each round, and printed as the median of the rounds with their least and greatest.
"""

import argparse
import csv
import json
import os
import re
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import lm_peers
import peers
import torch
from photos import write_photos
from racing import SERVER, Contenders, launch, race
from torchvision import datasets, transforms

from samestep import cli
from samestep.batching.loader import Steps
from samestep.config.compose import compose
from samestep.data.embedded import docstrings
from samestep.data.tables import Table
from samestep.run.assembling import assemble
from samestep.run.tasks import build_task

MODELS = ["transformers.models.bert.modeling_bert", "transformers.models.llama.modeling_llama"]
SERVER.set_forkserver_preload(["peers", "lm_peers", "samestep.run.train", "transformers.trainer", *MODELS])
SAMPLINGS = ("random", "group_by_length", "batch_rebalance")
ALL_LM_PEERS = [f"{name}:{s}:{each}" for name in ("Trainer", "TRL") for s in SAMPLINGS for each in (1, 2, 4)]
BEST_LM_PEERS = ["Trainer:batch_rebalance:2", "Trainer:batch_rebalance:4", "TRL:batch_rebalance:2"]


def samestep(job: peers.Text | peers.Images | lm_peers.Chats, *settings: str) -> float:
    """With its defaults: monitor, watchdog and TensorBoard. The time is the one behind train/samples_per_second."""
    own = [f"data.root={job.root}", f"data.global_batch_size={job.batch}", "trainer.max_epochs=1", "run_dir=run"]
    if code := cli.run(
        ["train", *job.settings(), *own, "trainer.limit_val_batches=0", "trainer.enable_checkpointing=false", *settings]
    ):
        sys.exit(code)
    return 1 / json.loads(Path("run/result.json").read_text())["train/samples_per_second"]


def language_model(job: lm_peers.Chats, settings: list[str]) -> Contenders:
    """`settings` are those of the peers, such as Trainer:group_by_length:2, with the accumulation last."""
    peers_by_name = {"Trainer": lm_peers.transformers_trainer, "TRL": lm_peers.trl_trainer}
    contenders = {"samestep": partial(launch, partial(samestep, job))}
    for name, sampling, accumulation in (setting.split(":") for setting in settings):
        work = partial(peers_by_name[name], job, sampling, int(accumulation))
        contenders[f"{name}, {sampling}, accumulation {accumulation}"] = partial(launch, work, len(job.samples))
    return contenders | {"the bare model": partial(launch, partial(lm_peers.bare_model, job), len(job.samples))}


def scaling(job: peers.Text | peers.Images, accumulation: int, steps: int) -> Contenders:
    """The same steps on both layouts. The first ratio is the speed-up: halved, it is the efficiency."""
    two, one = (
        partial(samestep, job, f"trainer.accumulate_grad_batches={accumulation * n}", f"trainer.max_steps={steps}")
        for n in (1, 2)
    )
    return {
        "two ranks": partial(launch, two),
        "one rank": partial(launch, one, ranks=1),
        "two one-rank runs at once": partial(launch, one, ranks=1, copies=2),
    }


def jpeg(root: str, ours: bool) -> float:
    """Seconds for each image, from its file to a normalised 224 px batch with a random crop and flip."""
    if ours:
        task = build_task(compose([f"data.root={root}", "model.name=resnet18"]))
        samples = task.read("train")
        steps = Steps(samples, 0)
        assemble(task, torch.device("cpu"))
        task.model, load = (
            torch.nn.Identity(),
            lambda batch: task(samples.collate(steps._load(list(batch), 0))[0]),
        )
    else:
        usual = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        usual.append(transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
        samples = datasets.ImageFolder(f"{root}/train", transforms.Compose(usual))
        load = lambda batch: torch.utils.data.default_collate([samples[index] for index in batch])  # noqa: E731
    began = time.perf_counter()
    for first in range(0, len(samples), 64):
        load(range(first, first + 64))
    return (time.perf_counter() - began) / len(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=["text", "images", "photos", "scaling", "jpeg", "lm", "lora"])
    parser.add_argument("--table", help="with text and label columns; 2,048 rows are used (default: embedded texts)")
    parser.add_argument("--chats", help="a JSONL file of messages; 64 rows are used (default: embedded texts)")
    parser.add_argument(
        "--lm-peers",
        nargs="+",
        default=BEST_LM_PEERS,
        help="each as peer:sampling:accumulation, or `all` for every one (default: the fastest and leanest of those)",
    )
    parser.add_argument("--only", default="", help="only the peers whose name matches this pattern")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as scratch:
        rows = list(Table(args.table).rows("text", "label")) if args.table else docstrings()
        rows = list(islice(cycle(rows[:: max(len(rows) // 2048, 1)]), 2048))
        (texts := Path(scratch, "texts")).mkdir()
        for split, part in [("train", rows), ("val", rows[:8])]:
            with (texts / f"{split}.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("text", "label"), *part])
        for name, count, size in [
            ("small", 512, (32, 32)),
            ("many", 1024, (32, 32)),
            ("photos", 768, (500, 375)),
            ("few", 48, (256, 256)),
        ]:
            write_photos(Path(scratch, name, "train"), count, size)
            write_photos(Path(scratch, name, "val"), 2, size)
        text, images = peers.Text(str(texts)), peers.Images(f"{scratch}/small")
        photos = peers.Images(f"{scratch}/few", batch=16, size=224)
        races: dict[str, Contenders] = {
            "text": {
                "samestep": partial(launch, partial(samestep, text)),
                "samestep without its monitor": partial(launch, partial(samestep, text, "monitor.enabled=false")),
                "hand-written DDP loop": partial(launch, partial(peers.hand_loop, text, False), 2048),
                "stock Lightning": partial(launch, partial(peers.stock_lightning, text), 2048),
                **{
                    f"Trainer, {s}": partial(launch, partial(peers.transformers_trainer, text, s), 2048)
                    for s in SAMPLINGS
                },
            },
            "images": {
                "samestep": partial(launch, partial(samestep, images)),
                "hand-tuned DDP loop": partial(launch, partial(peers.hand_loop, images, True), 512),
                "stock Lightning": partial(launch, partial(peers.stock_lightning, images), 512),
            },
            "photos": {
                "samestep": partial(launch, partial(samestep, photos)),
                "hand-tuned DDP loop": partial(launch, partial(peers.hand_loop, photos, True), 48),
                "stock Lightning": partial(launch, partial(peers.stock_lightning, photos), 48),
            },
            "scaling, text": scaling(peers.Text(text.root, batch=256), accumulation=8, steps=6),
            "scaling, images": scaling(peers.Images(f"{scratch}/many", batch=1024), accumulation=16, steps=1),
            "jpeg": {
                name: partial(launch, partial(jpeg, f"{scratch}/photos", name == "samestep"), ranks=1)
                for name in ("samestep", "torchvision")
            },
        }
        if {"lm", "lora"} & set(args.suites):
            chats = lm_peers.chats(Path(scratch, "chats"), args.chats)
            settings = ALL_LM_PEERS if args.lm_peers == ["all"] else args.lm_peers
            races["lm"] = language_model(chats, settings)
            races["lora"] = language_model(replace(chats, lora=True), settings)
        for title, contenders in races.items():
            if title in args.suites or title.partition(",")[0] in args.suites:
                chosen = {
                    name: run for n, (name, run) in enumerate(contenders.items()) if not n or re.search(args.only, name)
                }
                race(title, chosen, args.rounds)


if __name__ == "__main__":
    main()
