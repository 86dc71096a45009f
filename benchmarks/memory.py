"""What each rank holds under DDP and under FSDP.

python benchmarks/memory.py [settings, as for train.py]
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from lightning import Callback

from samestep.parallel.fsdp import local
from samestep.report.console import table

JOB = ["task=text_classification", "data.max_length=64", "data.global_batch_size=8", "trainer.max_steps=3"]


class Held(Callback):
    def on_before_optimizer_step(self, trainer: Any, task: Any, optimizer: Any) -> None:
        weights = list(task.parameters())
        states = [value for state in optimizer.state.values() for value in state.values()]
        groups = (weights, [weight.grad for weight in weights if weight.grad is not None], states)
        peak = torch.cuda.max_memory_allocated() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        sizes = [*(sum(local(tensor).nbytes for tensor in group) for group in groups), peak]
        Path(trainer.default_root_dir, f"held{trainer.global_rank}").write_text(json.dumps(sizes))


if __name__ == "__main__":
    rows: list[list] = [["strategy", "ranks", "parameters", "gradients", "optimizer", "peak, rank 0", "peak, others"]]
    for strategy, ranks in [("ddp", 2), ("fsdp", 2), ("fsdp", 4)]:
        with tempfile.TemporaryDirectory() as folder:
            own = [f"strategy={strategy}", f"trainer.devices={ranks}", "+callbacks.held._target_=memory.Held"]
            short = ["trainer.limit_val_batches=0", "trainer.enable_checkpointing=false", f"run_dir={folder}"]
            command = [sys.executable, "-m", "samestep", "train", *JOB, *sys.argv[1:], *own, *short]
            subprocess.run(command, check=True, cwd=Path(__file__).parent, stdout=subprocess.DEVNULL)
            first, *others = (json.loads(Path(folder, f"held{rank}").read_text()) for rank in range(ranks))
        rows.append([strategy, ranks, *(round(size / 1e6) for size in (*first, max(other[-1] for other in others)))])
    print(f"MB on each rank\n{table(rows)}")
