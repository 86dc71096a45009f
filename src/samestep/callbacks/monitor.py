"""Where each rank's time goes. Ranks compare notes only when they meet anyway: at a save, and at the end."""

import json
import logging
import resource
import socket
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy

from samestep import atomic
from samestep.batching.loader import Step
from samestep.engine.collectives import gather
from samestep.engine.step import loss_scale
from samestep.report.advice import PARTS, alarms, summary

log = logging.getLogger(__name__)
FORMAT = 1
WARM_UP = 2  # steps of each start that are left out, if more follow


class SpeedMonitor(Callback):
    def __init__(self, run_dir: Path, norm_every: int | None, bucketed: bool, crowded: bool) -> None:
        """`bucketed` says that batches are sorted by length, and `crowded` that there are more CPU ranks than cores."""
        self.path, self.norm_every = run_dir / "monitor.json", norm_every
        self.bucketed, self.crowded = bucketed, crowded
        self.steps = 0
        self.counts: Counter[str] = Counter()
        self.tokens = self.padded = 0  # of all steps since this start, the warm-up included
        self.norms: list[torch.Tensor] = []
        self.pieces: dict[int, torch.Tensor] = {}
        self.hooks: list[Any] = []
        self.told: set[str] = set()
        self.advice: list[str] = []

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        task.stepper.clock.running = True

    def on_train_batch_start(self, trainer: Trainer, task: Any, step: Step, *_: Any) -> None:
        replicated = trainer.world_size > 1 and isinstance(trainer.strategy, DDPStrategy)
        self.passes = len(step.micro_batches)
        self.sampled = replicated and self.norm_every and (self.steps - WARM_UP) % self.norm_every == 0

    def on_before_backward(self, trainer: Trainer, task: Any, loss: torch.Tensor) -> None:
        self.passes -= 1
        if self.sampled and not self.passes:  # These hooks run before DDP's, and so see this rank's own gradient.
            self.scale = loss_scale(task)
            trained = [weight for weight in task.parameters() if weight.requires_grad]
            self.hooks = [weight.register_post_accumulate_grad_hook(self._measure) for weight in trained]

    def _measure(self, weight: Any) -> None:
        if weight.grad is None:  # A custom autograd function gave it none.
            return
        self.pieces[id(weight)] = (weight.grad.coalesce().values() if weight.grad.is_sparse else weight.grad).norm()

    def on_train_batch_end(self, trainer: Trainer, task: Any, outputs: Any, step: Step, *_: Any) -> None:
        if not outputs:
            return
        while self.hooks:
            self.hooks.pop().remove()
        if self.pieces:
            self.norms = [*self.norms[-99:], torch.stack([*self.pieces.values()]).norm() / self.scale]
            self.pieces = {}
        self.steps += 1
        self.counts.update(steps=1, samples=sum(len(micro.samples) for micro in step.micro_batches if micro.real))
        self.counts.update(tokens=step.tokens, padded=step.padded)
        self.tokens, self.padded = self.tokens + step.tokens, self.padded + step.padded
        task.stepper.clock.mark("other")
        task.stepper.clock.settle(wait=self.steps == WARM_UP)
        if self.steps == WARM_UP and trainer.global_step < task.trainer.datamodule.total_steps:
            task.stepper.clock.seconds.clear()
            self.counts.clear()

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        task.stepper.clock.skip_next = True

    def on_save_checkpoint(self, trainer: Trainer, task: Any, *_: Any) -> None:
        task.stepper.clock.skip_next = True
        for kind, text in self._compare(trainer, task).items():
            if kind not in self.told and trainer.global_step < task.trainer.datamodule.total_steps:
                log.warning(f"speed    {text}")
                self.told.add(kind)

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        self._compare(trainer, task)

    def _compare(self, trainer: Any, task: Any) -> dict[str, str]:
        if not self.counts["steps"]:
            return {}
        task.stepper.clock.settle(wait=True)
        ranks = gather(self._figures(task))
        found = alarms(ranks, self.bucketed, self.crowded)
        self.advice = summary(ranks, found)
        if trainer.is_global_zero:
            run = {"format": FORMAT, "verdict": self.advice, "alarms": list(found), "ranks": ranks}
            atomic.write_text(self.path, json.dumps(run | {"steps_per_epoch": len(trainer.datamodule.plan)}, indent=1))
        return found

    def _figures(self, task: Any) -> dict[str, Any]:
        counts, seconds = self.counts, sum(task.stepper.clock.seconds.values())
        norms = torch.tensor([norm.item() for norm in self.norms])
        norms = norms[norms.isfinite()]
        on_gpu = task.stepper.clock.on_gpu
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return {
            "host": socket.gethostname(),
            "steps": counts["steps"],
            "seconds": {part: task.stepper.clock.seconds[part] / counts["steps"] for part in PARTS},
            "samples_per_second": counts["samples"] / seconds,
            "tokens_per_second": counts["tokens"] / seconds or None,
            "real_tokens": self.tokens if counts["padded"] else None,
            "padded_tokens": self.padded if counts["padded"] else None,
            "padding": 1 - self.tokens / self.padded if counts["padded"] else None,
            "work": (counts["padded"] or counts["samples"]) / counts["steps"],
            "peak_memory": torch.accelerator.max_memory_allocated(task.device) if on_gpu else resident,
            "grad_norm": norms.median().item() if len(norms) else None,
            "grad_norm_samples": len(norms),
        }
