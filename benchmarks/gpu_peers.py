"""The jobs of gpu.py, and what samestep is compared with there.

Each contender runs on one rank for two epochs in bf16-mixed, and `Epochs` times both. All have the same model,
files, batch, loader workers and kind of optimizer. None validates, saves or clips.
"""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import transforms

from samestep.data.tables import Table

MEAN, STD = torch.tensor([0.485, 0.456, 0.406])[:, None, None], torch.tensor([0.229, 0.224, 0.225])[:, None, None]


@dataclass
class Images:
    root: Path
    model: str
    size: int
    batch: int  # for each GPU
    workers: int

    def settings(self) -> list[str]:
        data = [f"data.image_size={self.size}", "data.augment=basic"]
        return [f"model.name={self.model}", "model.pretrained=false", "optimizer=sgd", *data]

    def build(self, device: torch.device, tuned: bool) -> tuple[Any, Any]:
        model = torchvision.models.get_model(self.model, num_classes=2, zero_init_residual=True).to(device)
        model = model.to(memory_format=torch.channels_last) if tuned else model
        self.mean, self.std = 255 * MEAN.to(device), 255 * STD.to(device)
        return model, torch.optim.SGD(model.parameters(), 0.02, 0.9, 0, 1e-4, fused=tuned or None)

    def loader(self, rank: int, ranks: int, tuned: bool) -> DataLoader:
        """Tuned, it hands over bytes, which the GPU normalises."""
        last = [transforms.PILToTensor()] if tuned else [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
        steps = transforms.Compose([transforms.RandomResizedCrop(self.size), transforms.RandomHorizontalFlip(), *last])
        samples = torchvision.datasets.ImageFolder(self.root / "train", steps)
        workers = {"num_workers": self.workers, "persistent_workers": self.workers > 0}
        sampler = DistributedSampler(samples, ranks, rank)
        return DataLoader(samples, self.batch, sampler=sampler, pin_memory=True, **workers)

    def loss(self, model: Any, batch: Any, tuned: bool) -> torch.Tensor:
        pixels, classes = batch
        if tuned:
            pixels = ((pixels - self.mean) / self.std).to(memory_format=torch.channels_last)
        return F.cross_entropy(model(pixels).float(), classes)


@dataclass
class Texts:
    root: Path
    model: Path
    batch: int
    workers: int = 0

    builder = transformers.AutoModelForSequenceClassification

    def settings(self) -> list[str]:
        return ["task=text_classification", f"model.name={self.model}", "model.pretrained=false", "data.max_length=256"]

    def build(self, device: torch.device, tuned: bool) -> tuple[Any, Any]:
        config = transformers.AutoConfig.from_pretrained(self.model)
        model = self.builder.from_config(config).to(device).train()
        return model, torch.optim.AdamW(model.parameters(), 5e-5, fused=tuned or None)

    def loader(self, rank: int, ranks: int, tuned: bool) -> DataLoader:
        """Tuned, each step has rows of one length, which is the least padding that any sampler can give."""
        texts, labels = zip(*Table(str(self.root / "train.csv")).rows("text", "label"), strict=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        tokens = tokenizer(list(texts), truncation=True, max_length=256)["input_ids"]
        samples = [self.sample(ids, label) for ids, label in zip(tokens, labels, strict=True)]
        if tuned:
            samples.sort(key=lambda sample: len(sample["input_ids"]))
        sampler, pad = DistributedSampler(samples, ranks, rank, not tuned), self.padding(tokenizer)
        return DataLoader(
            samples, self.batch, sampler=sampler, collate_fn=lambda rows: dict(pad(rows)), pin_memory=True
        )

    def loss(self, model: Any, batch: Any, tuned: bool) -> torch.Tensor:
        return model(**batch).loss

    def sample(self, tokens: list[int], label: str) -> dict[str, Any]:
        return {"input_ids": tokens, "labels": int(label)}

    def padding(self, tokenizer: Any) -> Any:
        return transformers.DataCollatorWithPadding(tokenizer)


class Language(Texts):
    """Every token is a target."""

    builder = transformers.AutoModelForCausalLM

    def settings(self) -> list[str]:
        return ["task=causal_lm", "task.format=text", *super().settings()[1:]]

    def sample(self, tokens: list[int], label: str) -> dict[str, Any]:
        return {"input_ids": tokens}

    def padding(self, tokenizer: Any) -> Any:
        return transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)


class Epochs(lightning.Callback):
    """The moments at which training has begun, and at which the GPU has finished each epoch."""

    moments: list[float] = []  # noqa: RUF012  (of the process, because samestep builds its own instance)

    def on_train_epoch_end(self, *_: Any) -> None:
        torch.accelerator.synchronize()
        self.moments.append(time.perf_counter())

    on_train_start = on_train_epoch_end


def _this_rank() -> tuple[int, int, torch.device]:
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.accelerator.set_device_index(rank)
    return rank, ranks, torch.device(torch.accelerator.current_accelerator().type, rank)


def tuned_loop(job: Images | Texts) -> None:
    """It has channels-last, cuDNN's benchmark, a fused optimizer and bucket views, and never waits for the GPU."""
    rank, ranks, device = _this_rank()
    torch.backends.cudnn.benchmark = True
    model, optimizer = job.build(device, tuned=True)
    if ranks > 1:
        dist.init_process_group(dist.get_default_backend_for_device(device), device_id=device)
        model = DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    loader = job.loader(rank, ranks, tuned=True)
    Epochs().on_train_start()
    for _ in range(2):
        for batch in loader:
            batch = torch.utils._pytree.tree_map(lambda tensor: tensor.to(device, non_blocking=True), batch)
            with torch.autocast(device.type, torch.bfloat16):
                loss = job.loss(model, batch, tuned=True)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        Epochs().on_train_epoch_end()
    if ranks > 1:
        dist.destroy_process_group()


def stock_lightning(job: Images | Texts) -> None:
    rank, ranks, device = _this_rank()
    model, optimizer = job.build(device, tuned=False)

    class Module(lightning.LightningModule):
        def training_step(self, batch: Any) -> torch.Tensor:
            return job.loss(self.model, batch, tuned=False)

        def configure_optimizers(self) -> Any:
            return optimizer

    module = Module()
    module.model = model
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        precision="bf16-mixed",
        max_epochs=2,
        callbacks=[Epochs()],
        plugins=[LightningEnvironment()],  # In a SLURM job, it would take these ranks for SLURM's.
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, job.loader(rank, ranks, tuned=False))
