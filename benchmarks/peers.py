"""What samestep is compared with. Each function runs on one rank, and returns the seconds that its epoch took.

All have the same model, samples, global batch and kind of optimizer. None validates, saves or logs.
"""

import tempfile
import time
from dataclasses import dataclass
from typing import Any

import lightning
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
import transformers
from PIL import Image
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import transforms

from samestep.data.tables import Table

BERT = "google/bert_uncased_L-2_H-128_A-2"


@dataclass
class Text:
    root: str
    batch: int = 32

    def settings(self) -> list[str]:
        return ["task=text_classification", f"model.name={BERT}", "data.max_length=256", "optimizer.lr=3e-4"]

    def build(self, tuned: bool) -> tuple[Any, Any, Any, Any]:
        """The model, its optimizer, the samples and their collation."""
        texts, labels = zip(*Table(f"{self.root}/train.csv").rows("text", "label"), strict=True)
        names, tokenizer = sorted(set(labels)), transformers.AutoTokenizer.from_pretrained(BERT)
        tokens = tokenizer(list(texts), truncation=True, max_length=256)["input_ids"]
        samples = [{"input_ids": ids, "labels": names.index(label)} for ids, label in zip(tokens, labels, strict=True)]
        model = transformers.AutoModelForSequenceClassification.from_pretrained(BERT, num_labels=len(names)).train()
        optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=tuned or None)
        return model, optimizer, samples, transformers.DataCollatorWithPadding(tokenizer)

    def loss(self, model: Any, batch: Any, tuned: bool) -> torch.Tensor:
        return model(**batch).loss


@dataclass
class Images:
    root: str
    batch: int = 64
    size: int = 32

    def settings(self) -> list[str]:
        return ["model.pretrained=false", f"data.image_size={self.size}", "data.augment=none"]

    def build(self, tuned: bool) -> tuple[Any, Any, Any, Any]:
        steps = [transforms.Resize(self.size), transforms.CenterCrop(self.size), transforms.ToTensor()]
        steps.append(transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
        samples = torchvision.datasets.ImageFolder(f"{self.root}/train", transforms.Compose(steps), loader=self.open)
        model = torchvision.models.resnet152(num_classes=len(samples.classes), zero_init_residual=True)
        model = model.to(memory_format=torch.channels_last) if tuned else model
        return model, torch.optim.SGD(model.parameters(), 0.02, 0.9, 0, 1e-4, fused=tuned or None), samples, None

    def open(self, path: str) -> Image.Image:
        return Image.open(path).convert("RGB")

    def loss(self, model: Any, batch: Any, tuned: bool) -> torch.Tensor:
        pixels, classes = batch
        return F.cross_entropy(model(pixels.to(memory_format=torch.channels_last) if tuned else pixels), classes)


def hand_loop(job: Text | Images, tuned: bool) -> float:
    """Tuned, it has channels-last, a fused optimizer and gradient bucket views."""
    dist.init_process_group("gloo")
    model, optimizer, samples, collate = job.build(tuned)
    model = DistributedDataParallel(model, gradient_as_bucket_view=tuned)
    each = job.batch // dist.get_world_size()
    loader = DataLoader(samples, each, sampler=DistributedSampler(samples), collate_fn=collate)
    began = time.perf_counter()
    for batch in loader:
        job.loss(model, batch, tuned).backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - began


def stock_lightning(job: Text | Images) -> float:
    model, optimizer, samples, collate = job.build(tuned=False)

    class Module(lightning.LightningModule):
        def training_step(self, batch: Any) -> torch.Tensor:
            return job.loss(self.model, batch, tuned=False)

        def configure_optimizers(self) -> Any:
            return optimizer

        def on_train_start(self) -> None:
            self.began = time.perf_counter()

        def on_train_end(self) -> None:
            self.seconds = time.perf_counter() - self.began

    module = Module()
    module.model = model
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(module, DataLoader(samples, job.batch // 2, shuffle=True, collate_fn=collate))
    return module.seconds


def transformers_trainer(job: Text, sampling: str) -> float:
    model, _, samples, collate = job.build(tuned=False)
    each = job.batch // 2
    return run_trainer(model, samples, collate, per_device_train_batch_size=each, train_sampling_strategy=sampling)


def run_trainer(model: Any, samples: Any, collate: Any, **settings: Any) -> float:
    """`settings` are TrainingArguments. It returns the seconds of the first epoch."""
    moments = []

    class Timer(transformers.TrainerCallback):
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            moments.append(time.perf_counter())

        on_epoch_end = on_epoch_begin

    usual = {"num_train_epochs": 1, "learning_rate": 3e-4, "ddp_backend": "gloo"}
    usual["max_grad_norm"] = 0  # No contender clips.
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, use_cpu=True, **quiet, **usual | settings)
        transformers.Trainer(model, arguments, collate, samples, callbacks=[Timer()]).train()
    return moments[1] - moments[0]
