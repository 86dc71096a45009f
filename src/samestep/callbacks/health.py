"""Noticing non-finite state, and ranks whose weights differ."""

import math
import socket
from collections import Counter
from collections.abc import Iterator
from typing import cast

import torch
from lightning import LightningModule, Trainer
from torchmetrics import Metric

from samestep.collectives import gather, ranks
from samestep.engine.protocols import named_model
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.parallel.digest import checksums
from samestep.parallel.fsdp import is_sharded, local

NAMED = 3  # tensors in the message
STATISTICS = ("running_mean", "running_var")

Finding = tuple[str, str]  # a tensor's name, and nan, inf or -inf


class FiniteState:
    """A buffer or a frozen weight may keep what it starts with, such as the -inf of a mask."""

    def __init__(self) -> None:
        self.known: set[str] = set()
        self.meant: set[Finding] = set()

    def note_start(self, task: Task) -> None:
        """Before a resume has loaded its weights, and again after."""
        tensors = _weights_and_buffers(task)
        trained = {_address(weight) for weight in task.parameters() if weight.requires_grad}
        fixed = {name: each for name, each in tensors.items() if _address(each) not in trained}
        # An empty buffer is yet to be made, like one that is None.
        self.known |= {name for name, each in tensors.items() if torch.nn.parameter.is_lazy(each) or each.numel()}
        self.meant |= {finding for finding in _non_finite(fixed) if not finding[0].endswith(STATISTICS)}

    def check(self, trainer: Trainer) -> None:
        """On every rank at once."""
        task = cast(Task, trainer.lightning_module)
        tensors = _weights_and_buffers(task)
        new_masks = {(name, "-inf") for name in tensors.keys() - self.known}
        found = [each for each in _non_finite(tensors) if each not in self.meant and each not in new_masks]
        found += _non_finite(dict(_optimizer_state(trainer, tensors)))
        kinds = dict(finding for theirs in gather(found) for finding in theirs)
        if not kinds:
            return
        named = ", ".join(f"{kind} in {name}" for name, kind in list(kinds.items())[:NAMED])
        more = f" and {len(kinds) - NAMED:,} more" if len(kinds) > NAMED else ""
        raise UserError(
            f"the run's state is non-finite at step {trainer.global_step}: {named}{more}. It is not saved, and earlier "
            "checkpoints are kept. Look for huge values in the data, set trainer.gradient_clip_val, lower "
            "optimizer.lr and add 'resume.allow=[optimizer.lr]', or find the cause with debug=anomaly."
        )


def _weights_and_buffers(task: Task) -> dict[str, torch.Tensor]:
    """Those that are saved, under their names there. A metric's state is left out: a minimum starts at infinity."""
    parts = [*task.named_modules(), *named_model(task).named_modules()]
    metrics = tuple(f"{path}." for path, part in parts if isinstance(part, Metric))
    return {
        name: each for name, each in task.state_dict().items() if torch.is_tensor(each) and not name.startswith(metrics)
    }


def _optimizer_state(trainer: Trainer, saved: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    names = {_address(tensor): name for name, tensor in saved.items()}
    for optimizer in trainer.optimizers:
        for number, (weight, state) in enumerate(optimizer.state.items()):
            owner = names.get(_address(weight), f"parameter {number}")
            if not isinstance(state, dict):
                continue
            for key, value in state.items():
                if torch.is_tensor(value):
                    yield f"{type(optimizer).__name__}'s {key} of {owner}", value


def _non_finite(tensors: dict[str, torch.Tensor]) -> list[Finding]:
    """Each tensor's extremes tell, with no copy of it, and the host waits for each device once."""
    extremes: dict[tuple[torch.device, torch.dtype], dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        values = _real_values(tensor)
        if values is not None:
            extremes.setdefault((values.device, values.dtype), {})[name] = torch.stack([values.amin(), values.amax()])
    found = []
    for pairs in extremes.values():
        for name, pair in zip(pairs, torch.stack([*pairs.values()]).tolist(), strict=True):
            found += [(name, str(value)) for value in pair if not math.isfinite(value)]
    return found


def _address(tensor: torch.Tensor) -> int | None:
    """A state dict's tensor is another object than its parameter, with the same memory."""
    values = _real_values(tensor)
    return None if values is None else values.data_ptr()


def _real_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's part as real numbers, or None if it has none that could be non-finite."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    values = local(tensor).detach()
    if values.layout != torch.strided:
        values = values.to_sparse().coalesce().values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not values.is_floating_point() or values.element_size() == 1 or not values.numel():
        return None
    return values


def check_replicas(task: LightningModule, only_trained: bool) -> None:
    """On every rank at once."""
    tensors = {name: tensor for name, tensor in task.state_dict().items() if not is_sharded(tensor)}
    if only_trained:
        trained = {_address(weight) for weight in task.parameters() if weight.requires_grad} - {None}
        tensors = {name: tensor for name, tensor in tensors.items() if _address(tensor) in trained}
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
