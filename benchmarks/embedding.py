"""task=embedding against sentence-transformers' cached loss, on all-MiniLM-L6-v2 and pairs of uneven length.

    python benchmarks/embedding.py            # speed: the two take turns, a step at a time
    python benchmarks/embedding.py --scores   # the losses and the retrieval scores of the same training

A pair is a docstring's first sentence and the rest of it. Both sides have the same global batches, fused AdamW and
clipping, in float32 with one thread a rank. The peer is a bare loop over texts that are tokenised already.
"""

import argparse
import csv
import json
import os
import random
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback
from racing import WARM_UP, Turns, launch, side_by_side

from samestep import cli
from samestep.batching.plan import ShuffledPlan
from samestep.data.embedded import docstring_pairs
from samestep.report.console import table
from samestep.report.records import read_lines, step_lines

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, STEPS, RATE, SEED = 64, 6, 5e-5, 0
PEER_SETTINGS = [
    *(f"mini_batch_size={size}" for size in (1, 2, 4)),
    *(f"mini_batch_num_tokens={tokens}" for tokens in (64, 96, 128, 192, 256)),
]
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def splits() -> dict[str, list[list[str]]]:
    """No text occurs twice, because the peer would take the copy for a negative."""
    rows, seen = [], set()
    for pair in docstring_pairs():
        texts = {text.lower()[:200] for text in pair}
        if seen.isdisjoint(texts):
            rows.append(pair)
        seen |= texts
    random.Random(0).shuffle(rows)
    return {"train": rows[: BATCH * STEPS], "val": rows[BATCH * STEPS :]}


class Steps(Callback):
    """Each step is a turn. The first is not timed."""

    def __init__(self, folder: str, side: str = "ours") -> None:
        self.folder, self.side, self.rank = Path(folder), side, int(os.environ.get("RANK", 0))
        self.turns: Turns | None = None

    def on_train_batch_start(self, *_: Any) -> None:
        if not self.turns:
            self.turns = Turns(self.folder, self.side, self.rank)
            for _ in range(WARM_UP - 1):
                self.turns.wait()
        self.turns.wait()

    def on_train_end(self, *_: Any) -> None:
        self.turns.wait()
        self.turns.finish()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        (self.folder / f"peak_{self.side}{self.rank}").write_text(str(peak / 1e9))


def ours(folder: str, *settings: str) -> float:
    """With its defaults: monitor, watchdog and TensorBoard."""
    for split, rows in splits().items():
        with Path(f"{split}{os.getpid()}").open("w", newline="") as file:
            csv.writer(file).writerows([("anchor", "positive"), *rows])
        Path(file.name).replace(f"{split}.csv")
    job = ["task=embedding", f"model.name={MODEL}", "data.root=.", f"data.global_batch_size={BATCH}", f"seed={SEED}"]
    job += ["trainer.max_epochs=1", "scheduler=constant", f"optimizer.lr={RATE}", "optimizer.weight_decay=0"]
    if code := cli.run(["train", *job, "trainer.enable_checkpointing=false", f"run_dir={folder}/run", *settings]):
        sys.exit(code)
    return 1.0


class Peer:
    def __init__(self, options: dict[str, float] | None = None) -> None:
        from sentence_transformers import SentenceTransformer

        self.model = self.wrapped = SentenceTransformer(MODEL, device="cpu", config_kwargs=options).train()
        self.model[0].model.pooler.requires_grad_(False)  # or DDP would have to search for unused parameters
        self.rank, self.ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if self.ranks > 1:
            dist.init_process_group("gloo")
            self.wrapped = torch.nn.parallel.DistributedDataParallel(self.model, broadcast_buffers=False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), RATE, weight_decay=0, fused=True)
        rows = splits()["train"]
        plan = ShuffledPlan(len(rows), BATCH, seed=SEED, drop_last=False, lengths=None, pool=0, shuffle=True)
        shares = ([rows[index] for index in batch[self.rank :: self.ranks]] for batch in plan.batches(0))
        self.batches = [[self.model.preprocess(list(texts)) for texts in zip(*share, strict=True)] for share in shares]

    def step(self, batch: list[Any], setting: str) -> float:
        from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

        name, _, value = setting.partition("=")
        cached = CachedMultipleNegativesRankingLoss(
            self.model, gather_across_devices=self.ranks > 1, **{name: int(value)}
        )
        cached.model = self.wrapped
        loss = cached([dict(column) for column in batch], None)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def scores(self) -> list[float]:
        from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

        rows = splits()["val"]
        queries, corpus = ({f"{kind}{n}": row[side] for n, row in enumerate(rows)} for side, kind in enumerate("qd"))
        relevant = {f"q{n}": {f"d{n}"} for n in range(len(rows))}
        found = InformationRetrievalEvaluator(queries, corpus, relevant, mrr_at_k=[len(rows)])(self.model)
        return [found[f"cosine_{name}"] for name in ("recall@1", "recall@10", f"mrr@{len(rows)}")]


def try_settings(folder: str, settings: list[str]) -> float:
    """One step with each, on the same batch."""
    peer, seconds = Peer(), {}
    for setting in [settings[0], *settings]:
        began = time.perf_counter()
        peer.step(peer.batches[0], setting)
        seconds[setting] = time.perf_counter() - began
    Path(folder, f"tried{peer.rank}").write_text(json.dumps(seconds))
    return 1.0


def best_setting(ranks: int, settings: list[str]) -> str:
    if len(settings) == 1:
        return settings[0]
    with tempfile.TemporaryDirectory() as folder:
        launch(partial(try_settings, folder, settings), ranks=ranks)
        seconds = json.loads(Path(folder, "tried0").read_text())
    print(table([[f"ranks: {ranks}", "s a step"], *([name, f"{each:.2f}"] for name, each in seconds.items())]))
    return min(seconds, key=seconds.get)


def peer_in_turns(folder: str, setting: str) -> float:
    peer, steps = Peer(), Steps(folder, "stock")
    for batch in peer.batches:
        steps.on_train_batch_start()
        peer.step(batch, setting)
    steps.on_train_end()
    return 1.0


def race(ranks: int, tokens: str, setting: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        turns = f"+callbacks.turns={{_target_:embedding.Steps,folder:'{folder}'}}"
        own = partial(ours, folder, turns, f"data.micro_batch_tokens={tokens}", "trainer.limit_val_batches=0")
        sides = side_by_side(own, partial(peer_in_turns, folder, setting), Path(folder), ranks)
        peaks = [max(float(p.read_text()) for p in Path(folder).glob(f"peak_{side}*")) for side in ("ours", "stock")]
    speeds = [f"{BATCH * len(side) / sum(side):.1f} in {peak:.1f} GB" for side, peak in zip(sides, peaks, strict=True)]
    ratios = [theirs / mine for mine, theirs in zip(*sides, strict=True)]
    spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return [str(ranks), tokens, speeds[0], setting, speeds[1], spread]


def peer_scores(folder: str, options: dict[str, float]) -> float:
    torch.manual_seed(SEED)
    peer = Peer(options)
    before = peer.scores()
    peer.model.train()
    losses = [peer.step(batch, "mini_batch_num_tokens=128") for batch in peer.batches]
    Path(folder, "peer").write_text(json.dumps([before, losses, peer.scores()]))
    return 1.0


def compare_scores(options: dict[str, float]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"model.options.{name}={value}" for name, value in options.items()]
        launch(partial(ours, folder, "trainer.log_every_n_steps=1", *settings), ranks=2)
        launch(partial(peer_scores, folder, options), ranks=1)
        before, losses, after = json.loads(Path(folder, "peer").read_text())
        result = json.loads(Path(folder, "run/result.json").read_text())
        own_losses = [line["train/loss"] for line in step_lines(read_lines(Path(folder, "run/metrics.jsonl")))]
    names = ["recall_at_1", "recall_at_10", "mrr"]
    rows = {"untrained": before, "samestep": [result[f"val/{name}"] for name in names], "sentence-transformers": after}
    title = f"{'without' if options else 'with'} dropout, {result['val/candidates']} candidates"
    print(table([[title, *names], *([name, *(f"{each:.4f}" for each in row)] for name, row in rows.items())]))
    if options:
        gaps = [abs(mine - theirs) for mine, theirs in zip(own_losses, losses, strict=True)]
        print(f"the losses differ by {gaps[0]:.1e} in the first step, and by up to {max(gaps):.1e} in all\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scores", action="store_true")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--tokens", nargs="*", default=["8192", "512"], help="samestep's data.micro_batch_tokens")
    parser.add_argument("--peer", nargs="+", default=PEER_SETTINGS, help="the settings of which the fastest is taken")
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    if args.scores:
        compare_scores(NO_DROPOUT)
        compare_scores({})
        return
    rows = [["ranks", "token budget", "samestep, pairs/s", "the peer's setting", "the peer, pairs/s", "ratio by step"]]
    for ranks in args.ranks:
        setting = best_setting(ranks, args.peer)
        rows += [race(ranks, tokens, setting) for tokens in args.tokens]
    print(table(rows))


if __name__ == "__main__":
    main()
