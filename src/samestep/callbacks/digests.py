"""For `samestep verify`: the digest of every weight and buffer after every step."""

import json
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from samestep.engine.digest import tensor_digests

FILE = "digests.jsonl"


class Digests(Callback):
    """Writes the digest of every weight and buffer after every step."""

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        line = {"step": trainer.global_step, "tensors": dict(tensor_digests(module, module.device))}
        if trainer.is_global_zero:
            with Path(trainer.default_root_dir, FILE).open("a") as file:
                file.write(json.dumps(line) + "\n")
