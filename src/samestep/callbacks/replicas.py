"""Checking that every rank holds the same weights."""

import socket
from collections import Counter
from typing import Any

from lightning import Callback, LightningModule, Trainer

from samestep.engine.collectives import gather, ranks
from samestep.engine.digest import checksums
from samestep.engine.fsdp import is_sharded
from samestep.errors import UserError


class Replicas(Callback):
    def __init__(self, every_n_steps: int | None) -> None:
        self.every = every_n_steps

    def on_train_batch_end(self, trainer: Trainer, task: LightningModule, *_: Any) -> None:
        if self.every and trainer.global_step % self.every == 0:
            check_replicas(task)


def check_replicas(task: LightningModule) -> None:
    step = task.trainer.global_step
    tensors = {name: tensor for name, tensor in task.state_dict().items() if not is_sharded(tensor)}
    if ranks() > 1 and tensors:
        mine = tuple(checksums(tensors).values())
        hosts, sums = zip(*gather((socket.gethostname(), mine)), strict=True)
        usual = Counter(sums).most_common(1)[0][0]  # rank 0's, where there is no majority
        for rank, own in enumerate(sums):
            if own != usual:
                name = next(name for name, a, b in zip(tensors, own, usual, strict=True) if a != b)
                raise UserError(
                    f"rank {rank} on {hosts[rank]} holds other weights than rank {sums.index(usual)} at step {step}, "
                    f"first in {name}. Look for code that changes weights on one rank, then for a faulty device."
                )
