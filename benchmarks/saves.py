"""How long a save of SmolLM2-135M holds up training on two ranks, with storage that takes 100 MB a second.

python benchmarks/saves.py [--rounds 3] [settings, as for train.py]

The storage is simulated: syncing a file takes as long as its bytes would at that rate. The stall is the time from the
end of the saved step to the start of the next.
"""

import argparse
import os
import stat
import sys
import time
from functools import partial
from statistics import median
from typing import Any

from lightning import Callback
from racing import SERVER, launch

from samestep import cli
from samestep.report.console import table

RATE = 100e6  # bytes a second, for all ranks together
JOB = ["task=causal_lm", "data.global_batch_size=2", "data.max_length=64", "trainer.max_steps=3"]
JOB += ["checkpoint.every_n_steps=2", "trainer.limit_val_batches=0", "+callbacks.stall._target_=saves.Stall"]
SERVER.set_forkserver_preload(["samestep.run.train", "transformers.models.llama.modeling_llama"])


class Stall(Callback):
    seconds = 0.0  # of the process, because samestep builds its own instance

    def on_train_start(self, trainer: Any, task: Any) -> None:
        sync, synced = os.fsync, set()
        writers = trainer.world_size if task.config.strategy.name == "fsdp" else 1

        def slow_sync(descriptor: int) -> None:
            about = os.fstat(descriptor)
            if stat.S_ISREG(about.st_mode) and about.st_ino not in synced:
                synced.add(about.st_ino)
                time.sleep(about.st_size / RATE * writers)
            sync(descriptor)

        os.fsync = slow_sync

    def on_train_batch_end(self, *_: Any) -> None:
        self.ended = time.perf_counter()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step == 2:
            Stall.seconds = time.perf_counter() - self.ended


def stall(settings: list[str]) -> float:
    import saves  # as samestep imports it

    code = cli.run(["train", *JOB, "run_dir=run", *settings])
    if code:
        sys.exit(code)
    return saves.Stall.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    results: dict[str, list] = {"checkpoint.background=false": [], "checkpoint.background=true": []}
    for _ in range(args.rounds):
        for setting, found in results.items():
            found.append(launch(partial(stall, [*args.settings, setting])))
    rows: list[list] = [["", "stall, s", "peak GB"]]
    for setting, found in results.items():
        seconds = [1 / result.speed for result in found]
        spread = f"{median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
        rows.append([setting, spread, f"{median(result.peak for result in found):.2f}"])
    print(table(rows))


if __name__ == "__main__":
    main()
