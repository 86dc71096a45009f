"""The time of a step under `task=lightning`, against stock Lightning on the same module.

python benchmarks/modules.py [resnet] [transformer] [autoencoder] [--ranks 1 2]

Both runs are alive at once and take turns, a few steps each, so that the machine's drift hits both alike. A ratio is
taken for each pair of turns, and printed as the median with the quartiles. A turn includes loading and logging.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
import torchvision
from racing import Turns, side_by_side
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Accuracy, MeanMetric

from samestep import cli
from samestep.report.console import table

TURNS = 104
JOBS = {"resnet": (32, 1), "transformer": (32, 1), "autoencoder": (32, 10)}  # the global batch, and a turn's steps


class Random(Dataset):
    def __init__(self, name: str, count: int) -> None:
        shapes = {"resnet": (3, 32, 32), "autoencoder": (784,)}
        self.inputs = torch.rand(256, *shapes[name]) if name in shapes else torch.randint(1000, (256, 64))
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.inputs[index % 256], index % 10


class Timed(L.LightningModule):
    def __init__(self, name: str, side: str, folder: str) -> None:
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.accuracy, self.mean_loss = Accuracy("multiclass", num_classes=10), MeanMetric()
        if name == "resnet":
            self.net = torchvision.models.resnet18(num_classes=10)
        elif name == "transformer":
            layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 2, 512, batch_first=True), 2)
            self.net = nn.Sequential(nn.Embedding(1000, 128), layers, nn.Flatten(), nn.Linear(64 * 128, 10))
        else:  # That of Lightning's first tutorial.
            encoder = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 3))
            self.net = nn.Sequential(encoder, nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 784))

    def train_dataloader(self) -> DataLoader:
        size, steps = JOBS[self.hparams.name]
        return DataLoader(
            Random(self.hparams.name, size * steps * TURNS), size // self.trainer.world_size, shuffle=True
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-4)

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        if batch_idx % JOBS[self.hparams.name][1] == 0:
            self.turns.wait()
        inputs, classes = batch
        if self.hparams.name == "autoencoder":
            loss = F.mse_loss(self.net(inputs), inputs)
            self.log("train_loss", loss)
            return loss
        logits = self.net(inputs)
        loss = F.cross_entropy(logits, classes)
        self.mean_loss(loss)
        self.accuracy(logits, classes)
        self.log_dict({"train/loss": self.mean_loss, "train/acc": self.accuracy}, on_step=False, on_epoch=True)
        return loss

    def on_train_start(self) -> None:
        self.turns = Turns(Path(self.hparams.folder), self.hparams.side, self.global_rank)

    def on_train_end(self) -> None:
        self.turns.finish()


def ours(name: str, folder: str) -> float:
    """With its defaults: monitor, watchdog and TensorBoard."""
    options = [f"model.options={{name:{name},side:ours,folder:'{folder}'}}", "trainer.max_epochs=1", "run_dir=run"]
    if code := cli.run(["train", "task=lightning", "model._target_=modules.Timed", *options]):
        sys.exit(code)
    return 1.0


def stock(name: str, folder: str) -> float:
    """With TensorBoard at the same interval, and without its progress bar."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    options = {"enable_progress_bar": False, "enable_checkpointing": False, "log_every_n_steps": 10}
    L.Trainer(accelerator="cpu", devices=ranks, max_epochs=1, **options).fit(Timed(name, "stock", folder))
    return 1.0


def race(name: str, ranks: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        first, second = side_by_side(partial(ours, name, folder), partial(stock, name, folder), Path(folder), ranks)
    low, middle, high = quantiles([a / b for a, b in zip(first, second, strict=True)])
    times = [f"{1000 * median(seconds) / JOBS[name][1]:.2f}" for seconds in (first, second)]
    return [name, str(ranks), *times, f"{middle:.3f} ({low:.3f} to {high:.3f})"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("modules", nargs="*", default=list(JOBS))
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    rows = [race(name, ranks) for name in args.modules for ranks in args.ranks]
    print(table([["module", "ranks", "samestep, ms", "stock, ms", "samestep / stock"], *rows]))


if __name__ == "__main__":
    main()
