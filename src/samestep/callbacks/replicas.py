"""Checking that every rank holds the same weights."""

import socket
from collections import Counter

from lightning import LightningModule

from samestep.engine.collectives import gather, ranks
from samestep.engine.digest import checksums
from samestep.engine.fsdp import is_sharded
from samestep.errors import UserError


def check_replicas(task: LightningModule) -> None:
    """On every rank at once."""
    tensors = {name: tensor for name, tensor in task.state_dict().items() if not is_sharded(tensor)}
    if ranks() == 1 or not tensors:
        return
    hosts, sums = zip(*gather((socket.gethostname(), tuple(checksums(tensors).values()))), strict=True)
    usual = Counter(sums).most_common(1)[0][0]  # rank 0's, where there is no majority
    for rank, own in enumerate(sums):
        if own != usual:
            name = next(name for name, a, b in zip(tensors, own, usual, strict=True) if a != b)
            raise UserError(
                f"rank {rank} on {hosts[rank]} holds other weights than rank {sums.index(usual)} at step "
                f"{task.global_step}, first in {name}. Look for code that changes weights on one rank, then for a "
                "faulty device."
            )
