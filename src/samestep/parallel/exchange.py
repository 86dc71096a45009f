"""Adding up the ranks' branches of the tree, by the stages of `batching/butterfly.py`, behind the backward pass.

A collective's own order of addition depends on the rank count and on the size of the message. So the ranks only move
data, from one to another, and do the adding themselves.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

from samestep.batching.butterfly import Stage, groups, stages
from samestep.batching.tree import push
from samestep.collectives import gather, rank, ranks

ALIGNMENT = 64  # elements. NCCL is slow with a slice that starts at an odd address

Message = tuple[torch.Tensor, int]  # with the rank at the other end
_links: "Links | None" = None


def connect(device: torch.device, per_node: int, timeout: timedelta) -> None:
    """On all ranks at once, before any `Exchange` starts, and before the model takes the memory that NCCL needs."""
    global _links
    _links = Links(device, math.gcd(ranks(), *gather(per_node)), timeout)


def sums_started() -> int:
    """They count as collectives when the watchdog looks for the rank that is behind."""
    return _links.started if _links else 0


class Exchange:
    """Sums that are under way. On one rank, it does nothing."""

    def __init__(self, waiting: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext) -> None:
        """`waiting` is entered whenever this rank must wait for the others."""
        self.waiting = waiting
        # A GPU's allocator would give the memory of a tensor that is dropped to the backward pass at once.
        self.in_use: list[Sequence[torch.Tensor]] = []
        self.waits: list[Callable[[], Any]] = []

    def start(self, leaves: int, nodes: Sequence[torch.Tensor]) -> None:
        """On all ranks in one order, with a flat tensor for each of this rank's nodes of the tree, and at least one.

        All have one length and dtype. The total lands in the first, and the others are overwritten.
        """
        if ranks() == 1 or not len(nodes[0]):
            return
        assert _links, "the ranks have not connected"
        self.in_use.append(nodes)
        self.waits.append(_links.start(leaves, nodes))

    def wait(self) -> None:
        """For all that was started. On a GPU the current stream waits, and not the host."""
        if self.waits:
            with self.waiting():
                for wait in self.waits:
                    wait()
        self.in_use, self.waits = [], []


class Lane(Protocol):
    """Where jobs run one after another, without holding up their caller."""

    def run(self, job: Callable[[], None]) -> Callable[[], Any]:
        """Returns what waits for the job."""


class ThreadLane:
    """For gloo, whose waits block the thread."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "exchange")
        self.last: Future[None] | None = None

    def run(self, job: Callable[[], None]) -> Callable[[], Any]:
        self.last = self.thread.submit(self._after, self.last, job)
        return self.last.result

    @staticmethod
    def _after(earlier: Future[None] | None, job: Callable[[], None]) -> None:
        if earlier:  # If it has failed, this job's messages would be taken for those that it still owes.
            earlier.result()
        job()


class StreamLane:
    """For a GPU, where a job only queues its kernels. The host launches them in the same order on every rank."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.Stream(device, priority=-1)  # from another pool than NCCL's own stream

    def run(self, job: Callable[[], None]) -> Callable[[], Any]:
        self.stream.wait_stream(torch.accelerator.current_stream())
        with self.stream:
            job()
        done = self.stream.record_event()
        return lambda: torch.accelerator.current_stream().wait_event(done)


class Links:
    """A rank's connections. Their process group is their own, so no other collective queues behind the gradient."""

    def __init__(self, device: torch.device, per_node: int, timeout: timedelta) -> None:
        self.rank, self.ranks, self.per_node = rank(), ranks(), per_node
        self.group: Any = dist.new_group(timeout=timeout)
        self.lane: Lane = ThreadLane() if device.type == "cpu" else StreamLane(device)
        self.inboxes: dict[range, torch.Tensor] = {}  # by a stage's members. Only the lane touches them
        self.started = 0
        # NCCL connects a pair when it first sends, and holds up the host until then.
        for members in groups(self.rank, self.ranks, per_node):
            others = [member for member in members if member != self.rank]
            self._swap(
                going=[(torch.zeros(1, device=device), other) for other in others],
                coming=[(torch.zeros(1, device=device), other) for other in others],
            )

    def start(self, leaves: int, nodes: Sequence[torch.Tensor]) -> Callable[[], Any]:
        self.started += 1
        if self.ranks == 2 and leaves > 1 and nodes[0].is_cpu and nodes[0].is_floating_point():
            # Each holds half of the tree, and two operands have only one sum. gloo's own threads need no Python.
            work: Any = dist.all_reduce(nodes[0], group=self.group, async_op=True)
            return work.wait
        return self.lane.run(partial(self._sum, leaves, nodes))

    def _sum(self, leaves: int, nodes: Sequence[torch.Tensor]) -> None:
        total, branches = nodes[0], list(nodes)  # Both narrow to this rank's slice.
        way_back = []
        for stage in stages(leaves, self.rank, self.ranks, self.per_node):
            parts = _cut(total, stage.members)
            way_back.append(parts)
            total = parts[self.rank]
            branches = self._add_up(stage, branches, total)
        total.copy_(branches[0])
        for parts in reversed(way_back):
            own = parts.pop(self.rank)
            self._swap(going=[(own, other) for other in parts], coming=[(part, other) for other, part in parts.items()])

    def _add_up(self, stage: Stage, branches: list[torch.Tensor], like: torch.Tensor) -> list[torch.Tensor]:
        """Hand the other members their parts of `branches`. Returns this rank's part of the whole group's branches."""
        counts = dict(zip(stage.members, stage.branches, strict=True))
        own = [_cut(branch, stage.members) for branch in branches[: counts[self.rank]]]
        places = iter(self._inbox(stage.members, sum(stage.branches) - len(own), like))
        going, coming, operands = [], [], []
        for member, count in counts.items():
            if member == self.rank:
                operands += [parts[member] for parts in own]
            else:
                theirs = [next(places) for _ in range(count)]
                going += [(parts[member], member) for parts in own]
                coming += [(place, member) for place in theirs]
                operands += theirs
        self._swap(going, coming)
        stack: list[torch.Tensor] = []
        for operand, merges in zip(operands, stage.merges, strict=True):
            push(stack, operand, merges)
        return stack

    def _inbox(self, members: range, count: int, like: torch.Tensor) -> list[torch.Tensor]:
        """Places for `count` tensors, in memory that every sum uses again."""
        length = _round_up(len(like))
        size = count * length * like.element_size()
        if members not in self.inboxes or len(self.inboxes[members]) < size:
            self.inboxes[members] = like.new_empty(size, dtype=torch.uint8)
        return list(self.inboxes[members][:size].view(like.dtype).view(count, length)[:, : len(like)])

    def _swap(self, going: list[Message], coming: list[Message]) -> None:
        """As one batch, without which NCCL would have two ranks that both send wait for each other."""
        operations = [dist.P2POp(dist.irecv, part, other, self.group) for part, other in coming if len(part)]
        operations += [dist.P2POp(dist.isend, part, other, self.group) for part, other in going if len(part)]
        if operations:
            for work in dist.batch_isend_irecv(operations):
                work.wait()


def _cut(flat: torch.Tensor, members: range) -> dict[int, torch.Tensor]:
    """A part for each. The last ones may be shorter, or empty."""
    length = _round_up(math.ceil(len(flat) / len(members)))
    return {member: flat[place * length : (place + 1) * length] for place, member in enumerate(members)}


def _round_up(length: int) -> int:
    return math.ceil(length / ALIGNMENT) * ALIGNMENT
