"""Checking that every rank holds the same, finite weights."""

import socket
from collections import Counter
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from samestep.engine.collectives import gather, ranks
from samestep.engine.fsdp import is_sharded, total_norm
from samestep.errors import UserError

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
        mine = tuple(torch.stack([_checksum(tensor) for tensor in tensors.values()]).tolist())
        hosts, sums = zip(*gather((socket.gethostname(), mine)), strict=True)
        usual = Counter(sums).most_common(1)[0][0]  # rank 0's, where there is no majority
        for rank, own in enumerate(sums):
            if own != usual:
                name = next(name for name, a, b in zip(tensors, own, usual, strict=True) if a != b)
                raise UserError(
                    f"rank {rank} on {hosts[rank]} holds other weights than rank {sums.index(usual)} at step {step}, "
                    f"first in {name}. Look for code that changes weights on one rank, then for a faulty device."
                )
    if not total_norm(list(task.parameters())).isfinite():
        raise UserError(
            f"the weights are non-finite at step {step}. Lower optimizer.lr and add 'resume.allow=[optimizer.lr]', "
            "or find the cause with debug=anomaly."
        )


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of the bit patterns. Unlike a float sum, it does not depend on the order of additions."""
    integer = INTEGERS[tensor.element_size()]
    return tensor.view(integer).sum(dtype=integer).long()
