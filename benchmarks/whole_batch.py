"""The peak memory of a loss over the whole batch, as the global batch grows and the micro-batch stays.

python benchmarks/whole_batch.py [--batches 64 1024] [--micro 64]
"""

import argparse
import os
import sys
from functools import partial
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from racing import launch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from samestep import Outcome, Task, cli
from samestep.report.console import table

SAMPLES, TOKENS, WIDTH = 2048, 64, 128


def pairs(count: int) -> TensorDataset:
    return TensorDataset(*torch.randint(1000, (2, count, TOKENS), generator=torch.Generator().manual_seed(count)))


class Towers(nn.Module):
    """Two transformers of two layers, with dropout and a learned temperature."""

    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, batch_first=True)
        towers = [nn.Sequential(nn.Embedding(1000, WIDTH), nn.TransformerEncoder(layer, 2)) for _ in range(2)]
        self.towers = nn.ModuleList(towers)
        self.log_scale = nn.Parameter(torch.ones(1))

    def forward(self, batch: Any) -> list[torch.Tensor]:
        return [F.normalize(tower(tokens).mean(1)) for tower, tokens in zip(self.towers, batch, strict=True)]

    def loss(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.log_scale.exp() * left @ right.T, torch.arange(len(left)))


class AsTask(Task):
    def read(self, split: str) -> TensorDataset | None:
        return {"train": pairs(SAMPLES), "val": pairs(2)}.get(split)

    def build_model(self, pretrained: bool) -> nn.Module:
        return Towers()

    def encode(self, batch: Any) -> Any:
        return self.model(batch)

    def batch_loss(self, encoded: Any) -> Outcome:
        return Outcome(len(encoded[0]) * self.model.loss(*encoded), len(encoded[0]))


class AsModule(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.towers = Towers()

    def training_step(self, batch: Any) -> torch.Tensor:
        both = self.all_gather(self.towers(batch), sync_grads=True)
        return self.towers.loss(*(rows.view(-1, WIDTH) for rows in both))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(pairs(SAMPLES), shuffle=True)


KINDS = {
    "a task": ["task._target_=whole_batch.AsTask", "checkpoint.monitor=val/loss"],
    "a module": ["task=lightning", "model._target_=whole_batch.AsModule"],
}


def train(settings: list[str]) -> float:
    short = ["trainer.max_steps=2", "trainer.enable_checkpointing=false", "run_dir=run"]
    if code := cli.run(["train", *settings, *short]):
        sys.exit(code)
    return 1.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batches", type=int, nargs="+", default=[64, 1024])
    parser.add_argument("--micro", type=int, default=64)
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    rows = [["written as", *(f"GB at {size}" for size in args.batches), "last / first"]]
    for name, settings in KINDS.items():
        sizes = [[f"data.global_batch_size={size}", f"data.micro_batch_size={args.micro}"] for size in args.batches]
        peaks = [launch(partial(train, [*settings, *each]), ranks=1).peak for each in sizes]
        rows.append([name, *(f"{peak:.2f}" for peak in peaks), f"{peaks[-1] / peaks[0]:.2f}"])
    print(table(rows))


if __name__ == "__main__":
    main()
