"""`debug=profile`: a PyTorch trace of a few steps, for each rank."""

import logging
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from torch import profiler

log = logging.getLogger(__name__)


class Profile(Callback):
    def __init__(self, skip: int, steps: int) -> None:
        self.schedule = profiler.schedule(wait=max(skip - 1, 0), warmup=1, active=steps, repeat=1)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        path = Path(trainer.default_root_dir, "profile", f"rank{trainer.global_rank}.json")
        path.parent.mkdir(exist_ok=True)

        def write(trace: profiler.profile) -> None:
            trace.export_chrome_trace(str(path))
            log.info(f"profile  {path.parent}: open a trace in Perfetto or chrome://tracing")

        self.trace = profiler.profile(schedule=self.schedule, on_trace_ready=write, record_shapes=True)
        self.trace.start()

    def on_train_batch_end(self, *_: Any) -> None:
        self.trace.step()

    def on_train_end(self, *_: Any) -> None:
        self.trace.stop()
