"""Multi-label texts and entities: samestep against transformers' Trainer, with one small encoder and the same settings.

python benchmarks/kinds.py [scores] [speed] [--goemotions FOLDER] [--wnut17 FOLDER]

The folders hold the data as it is published: train.tsv, dev.tsv and labels.txt, or train.conll and dev.conll.
`scores` gives the F1 on the dev split after the last step, for each seed. Those runs have one rank, and two go at once.
With --paired, chance plays no part: both start from one head, have no dropout, and train on samestep's batches.
`speed` gives the samples a second of one epoch on two ranks, where the contenders take turns.
"""

import argparse
import csv
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import compare
import peers
import seqeval.metrics
import sklearn.metrics
import torch
import transformers
from racing import SERVER, launch, race

from samestep import BucketedDistributedSampler, cli
from samestep.report.console import table

TASKS = ["samestep.tasks.text_classification", "samestep.tasks.token_classification"]
SERVER.set_forkserver_preload(["kinds", "samestep.run.train", "transformers.trainer", *TASKS, *compare.MODELS])
MAX_LENGTH, WEIGHT_DECAY, CLIP = 256, 0.01, 1.0


@dataclass
class Job:
    """Trainer's side reads the files and scores the model without any code of samestep's."""

    root: str
    lr: float
    epochs: int
    batch: int = 32
    paired: bool = False

    @property
    def warmup(self) -> float:
        """Trainer's warm-up begins with a step at rate 0 and samestep's does not, so paired runs have none."""
        return 0 if self.paired else 0.1

    def settings(self) -> list[str]:
        name = "start" if self.paired else peers.BERT
        return [f"model.name={name}", f"data.max_length={MAX_LENGTH}", f"optimizer.lr={self.lr}"]


class GoEmotions(Job):
    score = "val/f1_micro"

    def settings(self) -> list[str]:
        columns = ["data.header=false", "data.text_column=0", "data.label_column=1", "data.label_separator=,"]
        return ["task=text_classification", "task.problem=multilabel", *columns, *super().settings()]

    def read(self, split: str) -> list[list[str]]:
        with Path(self.root, f"{split}.tsv").open(encoding="utf-8", newline="") as file:
            return list(csv.reader(file, delimiter="\t"))

    def build(self) -> tuple[Any, Callable[[str], list[dict[str, Any]]], Any]:
        """The model, a function that gives a split's samples, and their collation."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(peers.BERT)
        count = len(Path(self.root, "labels.txt").read_text().split())

        def samples(split: str) -> list[dict[str, Any]]:
            texts, cells, _ = zip(*self.read(split), strict=True)
            tokens = tokenizer(list(texts), truncation=True, max_length=MAX_LENGTH)["input_ids"]
            labels = [[float(str(number) in cell.split(",")) for number in range(count)] for cell in cells]
            return [{"input_ids": ids, "labels": row} for ids, row in zip(tokens, labels, strict=True)]

        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            peers.BERT, num_labels=count, problem_type="multi_label_classification"
        )
        return model, samples, transformers.DataCollatorWithPadding(tokenizer)

    def f1(self, model: Any, outputs: Iterator[tuple[torch.Tensor, torch.Tensor]]) -> float:
        logits, labels = map(torch.stack, zip(*outputs, strict=True))
        return sklearn.metrics.f1_score(labels.numpy(), (logits.sigmoid() > 0.5).numpy(), average="micro")


class Wnut17(Job):
    score = "val/entity_f1"

    def settings(self) -> list[str]:
        return ["task=token_classification", *super().settings()]

    def read(self, split: str) -> list[list[list[str]]]:
        lines = Path(self.root, f"{split}.conll").read_text(encoding="utf-8").split("\n")
        groups = groupby(lines, lambda line: bool(line.strip()))
        return [[line.split("\t") for line in group] for is_sentence, group in groups if is_sentence]

    def build(self) -> tuple[Any, Callable[[str], list[dict[str, Any]]], Any]:
        """As in transformers' run_ner.py, a word's tag is at its first token."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(peers.BERT)
        names = sorted({tag for sentence in self.read("train") for _, tag in sentence})

        def sample(sentence: list[list[str]]) -> dict[str, Any]:
            words, tags = zip(*sentence, strict=True)
            found = tokenizer(list(words), is_split_into_words=True, truncation=True, max_length=MAX_LENGTH)
            owners = found.word_ids()
            pairs = zip(owners, [None, *owners], strict=False)
            labels = [-100 if word in (None, before) else names.index(tags[word]) for word, before in pairs]
            return {"input_ids": found["input_ids"], "labels": labels}

        model = transformers.AutoModelForTokenClassification.from_pretrained(
            peers.BERT, id2label=dict(enumerate(names))
        )
        collate = transformers.DataCollatorForTokenClassification(tokenizer)
        return model, lambda split: list(map(sample, self.read(split))), collate

    def f1(self, model: Any, outputs: Iterator[tuple[torch.Tensor, torch.Tensor]]) -> float:
        names, true, said = model.config.id2label, [], []
        for logits, labels in outputs:
            true.append([names[tag] for tag in labels[labels >= 0].tolist()])
            said.append([names[tag] for tag in logits[labels >= 0].argmax(1).tolist()])
        return seqeval.metrics.f1_score(true, said)


def paired_start(job: GoEmotions | Wnut17, seed: int) -> Any:
    """Saves the encoder with this seed's head and without dropout as `start`, and loads it from there."""
    transformers.set_seed(seed)
    model, _, collate = job.build()
    model.config.update({"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})
    model.save_pretrained("start")
    collate.tokenizer.save_pretrained("start")
    return type(model).from_pretrained("start")


def paired_batches(job: Job, seed: int, samples: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    lengths = [len(sample["input_ids"]) for sample in samples]
    sampler = BucketedDistributedSampler(samples, lengths, job.batch, num_replicas=1, rank=0, seed=seed)
    for epoch in range(job.epochs):
        sampler.set_epoch(epoch)
        yield from ([samples[index] for index in batch] for batch in sampler)


def samestep_score(job: GoEmotions | Wnut17, seed: int, more: list[str]) -> float:
    if job.paired:
        paired_start(job, seed)
    own = [f"data.root={job.root}", f"data.global_batch_size={job.batch}", f"trainer.max_epochs={job.epochs}"]
    own += [f"optimizer.weight_decay={WEIGHT_DECAY}", f"trainer.gradient_clip_val={CLIP}"]
    own += [f"scheduler.warmup={job.warmup}", f"seed={seed}", "trainer.enable_checkpointing=false", "run_dir=run"]
    if code := cli.run(["train", *job.settings(), *own, *more]):
        sys.exit(code)
    lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    return [line[job.score] for line in lines if job.score in line][-1]


def trainer_score(job: GoEmotions | Wnut17, seed: int) -> float:
    transformers.set_seed(seed)
    model, samples, collate = job.build()
    same = {"learning_rate": job.lr, "warmup_steps": job.warmup, "weight_decay": WEIGHT_DECAY, "max_grad_norm": CLIP}
    same |= {"num_train_epochs": job.epochs, "per_device_train_batch_size": job.batch, "seed": seed}
    if job.paired:  # Each of Trainer's samples is a whole batch, and its one epoch holds all of them.
        model, batches = paired_start(job, seed), list(paired_batches(job, seed, samples("train")))
        same |= {"num_train_epochs": 1, "per_device_train_batch_size": 1, "train_sampling_strategy": "sequential"}
        peers.run_trainer(model, batches, lambda batch: collate(batch[0]), ddp_backend=None, **same)
    else:
        peers.run_trainer(model, samples("train"), collate, ddp_backend=None, **same)

    def outputs() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for batch in torch.utils.data.DataLoader(samples("dev"), 64, collate_fn=collate):
            yield from zip(model(**batch).logits, batch["labels"], strict=True)

    model.eval()
    with torch.no_grad():
        return job.f1(model, outputs())


def trainer_seconds(job: GoEmotions | Wnut17, sampling: str) -> float:
    """Every weight gets a gradient, so DDP is spared its search for unused ones."""
    model, samples, collate = job.build()
    settings = {"train_sampling_strategy": sampling, "ddp_find_unused_parameters": False, "learning_rate": job.lr}
    return peers.run_trainer(model, samples("train"), collate, per_device_train_batch_size=job.batch // 2, **settings)


def _keep(work: Callable[[], float], path: Path) -> float:
    path.write_text(str(work()))
    return 1.0


def on_one_rank(work: Callable[[], float]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        launch(partial(_keep, work, Path(scratch, "score")), ranks=1)
        return float(Path(scratch, "score").read_text())


def scores(job: GoEmotions | Wnut17, seeds: list[int], more: list[str], at_once: int) -> None:
    contenders = {"samestep": partial(samestep_score, job, more=more), "Trainer": partial(trainer_score, job)}
    found: dict[str, list[float]] = {name: [] for name in contenders}
    with ThreadPoolExecutor(at_once) as pool:
        runs = [
            (name, s, pool.submit(on_one_rank, partial(work, s))) for s in seeds for name, work in contenders.items()
        ]
        for name, seed, run in runs:
            found[name].append(run.result())
            print(f"{type(job).__name__}, seed {seed}, {name}: {run.result():.4f}", flush=True)
    title = f"{type(job).__name__}, {job.epochs} epochs at {job.lr}"
    rows = [[title, *(f"seed {seed}" for seed in seeds), "mean", "deviation"]]
    for name, values in found.items():
        spread = stdev(values) if values[1:] else 0
        rows.append([name, *(f"{value:.4f}" for value in (*values, mean(values), spread))])
    print(f"\n{table(rows)}\nsamestep - Trainer: {mean(found['samestep']) - mean(found['Trainer']):+.4f}", flush=True)


def speed(job: GoEmotions | Wnut17, rounds: int, more: list[str], samplings: list[str]) -> None:
    contenders = {"samestep": partial(launch, partial(compare.samestep, job, *more))}
    for sampling in samplings:
        work = partial(trainer_seconds, job, sampling)
        contenders[f"Trainer, {sampling}"] = partial(launch, work, len(job.read("train")))
    race(type(job).__name__, contenders, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=["scores", "speed"])
    parser.add_argument("--goemotions", type=os.path.abspath)
    parser.add_argument("--wnut17", type=os.path.abspath)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--samplings", nargs="+", default=compare.SAMPLINGS, help="Trainer's, for `speed`")
    parser.add_argument("--at-once", type=int, default=2, help="the runs of `scores` that go at once")
    parser.add_argument("--lr", type=float, help="in the place of each data set's own")
    parser.add_argument("--epochs", type=int, help="the same, for `scores`")
    parser.add_argument("--paired", action="store_true", help="for `scores`")
    parser.add_argument("--set", nargs="+", default=[], help="further settings for samestep, such as sampler=random")
    args = parser.parse_args()
    jobs = [job for job in (GoEmotions(args.goemotions, 4e-4, 12), Wnut17(args.wnut17, 5e-4, 5)) if job.root]
    if not jobs or not set(args.suites) <= {"scores", "speed"}:
        parser.error("choose scores or speed, and give --goemotions or --wnut17")
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    for job in jobs:
        job = replace(job, lr=args.lr or job.lr, epochs=args.epochs or job.epochs)
        if "scores" in args.suites:
            scores(replace(job, paired=args.paired), args.seeds, args.set, args.at_once)
        if "speed" in args.suites:
            speed(job, args.rounds, args.set, args.samplings)


if __name__ == "__main__":
    main()
