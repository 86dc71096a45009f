"""Where each rank's time goes. Ranks compare notes only when they meet anyway: at a save, and at the end."""

import json
import logging
import resource
import socket
import sys
from collections import Counter, deque
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.hooks import RemovableHandle

from samestep import atomic
from samestep.batching.loader import Step, training_data
from samestep.collectives import gather
from samestep.engine.step import loss_scale
from samestep.engine.task import Task
from samestep.parallel.clock import Clock
from samestep.report.advice import PARTS, alarms, summary

log = logging.getLogger(__name__)
FORMAT = 1
WARM_UP = 2  # steps of each start that are left out, if more follow


class SpeedMonitor(Callback):
    def __init__(self, run_dir: Path, clock: Clock, norm_every: int | None, bucketed: bool, crowded: bool) -> None:
        """`bucketed` says that batches are sorted by length, and `crowded` that there are more CPU ranks than cores."""
        self.path, self.clock, self.norm_every = run_dir / "monitor.json", clock, norm_every
        self.bucketed, self.crowded = bucketed, crowded
        self.steps = self.tokens = self.padded = 0  # since this start, the warm-up included
        self.counts: Counter[str] = Counter()  # since the warm-up
        self.norms = deque[torch.Tensor](maxlen=100)  # of this rank's own gradient, in the latest measured steps
        self.pieces: dict[int, torch.Tensor] = {}  # of this step's norm, by weight
        self.hooks: list[RemovableHandle] = []
        self.told: set[str] = set()  # the kinds of alarm
        self.advice: list[str] = []

    def on_train_start(self, trainer: Trainer, task: Task) -> None:
        self.clock.running = True

    def on_train_batch_start(self, trainer: Trainer, task: Task, step: Step, *_: Any) -> None:
        replicated = trainer.world_size > 1 and isinstance(trainer.strategy, DDPStrategy)
        self.passes = len(step.micro_batches)
        self.sampled = replicated and self.norm_every and (self.steps - WARM_UP) % self.norm_every == 0

    def on_before_backward(self, trainer: Trainer, task: Task, loss: torch.Tensor) -> None:
        self.passes -= 1
        if self.sampled and not self.passes:  # These hooks run before DDP's, and so see this rank's own gradient.
            self.scale = loss_scale(task)
            trained = [weight for weight in task.parameters() if weight.requires_grad]
            self.hooks = [weight.register_post_accumulate_grad_hook(self._measure) for weight in trained]

    def _measure(self, weight: torch.Tensor) -> None:
        gradient = weight.grad
        if gradient is None:  # A custom autograd function gave it none.
            return
        if gradient.is_sparse:
            gradient = gradient.coalesce().values()
        self.pieces[id(weight)] = gradient.norm()

    def on_train_batch_end(self, trainer: Trainer, task: Task, outputs: Any, step: Step, *_: Any) -> None:
        if not outputs:
            return
        while self.hooks:
            self.hooks.pop().remove()
        if self.pieces:
            self.norms.append(torch.stack([*self.pieces.values()]).norm() / self.scale)
            self.pieces = {}
        self.steps += 1
        self.counts.update(steps=1, samples=sum(len(micro.samples) for micro in step.micro_batches if micro.real))
        self.counts.update(tokens=step.tokens, padded=step.padded)
        self.tokens, self.padded = self.tokens + step.tokens, self.padded + step.padded
        self.clock.mark("other")
        self.clock.settle(wait=self.steps == WARM_UP)
        if self.steps == WARM_UP and trainer.global_step < task.total_steps:
            self.clock.seconds.clear()
            self.counts.clear()

    def on_validation_end(self, trainer: Trainer, task: Task) -> None:
        self.clock.skip_next = True

    def on_save_checkpoint(self, trainer: Trainer, task: Task, *_: Any) -> None:
        self.clock.skip_next = True
        for kind, text in self._compare(trainer, task).items():
            if kind not in self.told and trainer.global_step < task.total_steps:
                log.warning(f"speed    {text}")
                self.told.add(kind)

    def on_train_end(self, trainer: Trainer, task: Task) -> None:
        self._compare(trainer, task)

    def _compare(self, trainer: Trainer, task: Task) -> dict[str, str]:
        if not self.counts["steps"]:
            return {}
        self.clock.settle(wait=True)
        ranks = gather(self._figures(task))
        found = alarms(ranks, self.bucketed, self.crowded)
        self.advice = summary(ranks, found)
        if trainer.is_global_zero:
            run = {"format": FORMAT, "verdict": self.advice, "alarms": list(found), "ranks": ranks}
            run["steps_per_epoch"] = len(training_data(trainer).plan)
            atomic.write_text(self.path, json.dumps(run, indent=1))
        return found

    def _figures(self, task: Task) -> dict[str, Any]:
        counts, seconds = self.counts, sum(self.clock.seconds.values())
        norms = torch.tensor([norm.item() for norm in self.norms])
        norms = norms[norms.isfinite()]
        padding: dict[str, float | None] = dict.fromkeys(("real_tokens", "padded_tokens", "padding"))
        if counts["padded"]:
            padding = {
                "real_tokens": self.tokens,
                "padded_tokens": self.padded,
                "padding": 1 - self.tokens / self.padded,
            }
        return {
            "host": socket.gethostname(),
            "steps": counts["steps"],
            "seconds": {part: self.clock.seconds[part] / counts["steps"] for part in PARTS},
            "samples_per_second": counts["samples"] / seconds,
            "tokens_per_second": counts["tokens"] / seconds or None,
            **padding,
            "work": (counts["padded"] or counts["samples"]) / counts["steps"],
            "peak_memory": _peak_memory(task.device),
            "grad_norm": norms.median().item() if len(norms) else None,
            "grad_norm_samples": len(norms),
        }


def _peak_memory(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
