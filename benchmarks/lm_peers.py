"""The language-model job of compare.py, and what samestep is compared with there.

Each function runs on one rank, and returns the seconds that its epoch took. All have the same model, tokens, targets,
global batch and optimizer, in float32. None clips, validates, saves or recomputes activations.
"""

import json
import os
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers

from samestep.config.compose import compose
from samestep.data.embedded import docstrings
from samestep.distributed.cores import keep_freed_memory
from samestep.run.tasks import build_task

MODEL, CHATS, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 512
LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": "all-linear"}  # samestep's defaults


@dataclass
class Chats:
    root: str
    samples: list[dict[str, list[int]]]  # input_ids and labels, as transformers takes them
    lora: bool = False
    batch: int = 8

    def settings(self) -> list[str]:
        model = ["task=causal_lm", f"model.name={MODEL}", f"model.lora={self.lora}"]
        return [*model, f"data.max_length={LENGTH}", "optimizer.lr=5e-5", "trainer.gradient_clip_val=null"]

    def model(self) -> Any:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False).train()
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **LORA)) if self.lora else model


def chats(root: Path, source: str | None) -> Chats:
    """The first chats of a JSONL file. Without one, the first line of a docstring asks for the rest."""
    if source:
        lines = Path(source).read_text(encoding="utf-8").splitlines()[:CHATS]
    else:
        texts = [text for text, _ in docstrings() if len(text) > 100]
        turns = [[("user", text[:50]), ("assistant", text[50:])] for text in texts[:: len(texts) // CHATS][:CHATS]]
        lines = [json.dumps({"messages": [{"role": r, "content": c} for r, c in chat]}) for chat in turns]
    root.mkdir()
    (root / "train.jsonl").write_text("\n".join(lines), encoding="utf-8")
    (root / "val.jsonl").write_text(lines[0], encoding="utf-8")
    job, samples = Chats(str(root), []), []
    train = build_task(compose([*job.settings(), f"data.root={root}"])).read("train")
    for index in range(len(train)):
        inputs, targets = train.collate([train.load(index, augment=False)])
        samples.append({"input_ids": inputs["input_ids"][0].tolist(), "labels": [-100, *targets[0, :-1].tolist()]})
    return replace(job, samples=samples)


class Timer(transformers.TrainerCallback):
    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.began


def _arguments(job: Chats, sampling: str, accumulation: int) -> dict[str, Any]:
    return {
        "per_device_train_batch_size": job.batch // 2 // accumulation,
        "gradient_accumulation_steps": accumulation,
        "train_sampling_strategy": sampling,
        "num_train_epochs": 1,
        "learning_rate": 5e-5,
        "max_grad_norm": 0,
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "ddp_backend": "gloo",
        "ddp_find_unused_parameters": False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
    }


def transformers_trainer(job: Chats, sampling: str, accumulation: int) -> float:
    pad, timer = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(MODEL)), Timer()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, **_arguments(job, sampling, accumulation))
        transformers.Trainer(job.model(), arguments, pad, job.samples, callbacks=[timer]).train()
    return timer.seconds


def trl_trainer(job: Chats, sampling: str, accumulation: int) -> float:
    import datasets
    import trl

    samples, timer = datasets.Dataset.from_list(job.samples), Timer()
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(folder, max_length=LENGTH, **_arguments(job, sampling, accumulation))
        trl.SFTTrainer(job.model(), arguments, train_dataset=samples, callbacks=[timer]).train()
    return timer.seconds


def bare_model(job: Chats) -> float:
    """The limit: forward and backward passes over this rank's half of the real tokens, laid end to end.

    It has no padding, no optimizer and no exchange. Like samestep, it has logits only where there is a target, keeps
    freed memory, and makes no dense gradient for looking up the embedding.
    """
    model = job.model()
    model = model.get_base_model() if job.lora else model
    model.get_input_embeddings().sparse = True
    tokens = torch.tensor([token for sample in job.samples for token in sample["input_ids"]])
    targets = torch.tensor([token for sample in job.samples for token in (*sample["labels"][1:], -100)])
    count = 2 * round(len(tokens) / LENGTH / 2)
    windows = list(zip(tokens.tensor_split(count), targets.tensor_split(count), strict=True))
    keep_freed_memory()
    began = time.perf_counter()
    for window, wanted in windows[int(os.environ["RANK"]) :: 2]:
        hidden = model.base_model(input_ids=window[None]).last_hidden_state[0]
        F.cross_entropy(model.lm_head(hidden[wanted >= 0]), wanted[wanted >= 0], reduction="sum").backward()
    return time.perf_counter() - began
