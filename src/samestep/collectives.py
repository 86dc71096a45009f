"""The few collectives we add to DDP's. Each is a no-op on one rank."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection


def ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def gather(value: Any, group: Any = None) -> list[Any]:
    """Every rank's `value`, in rank order, on every rank."""
    if ranks() == 1:
        return [value]
    values = [None] * ranks()
    with torch.inference_mode(False):
        dist.all_gather_object(values, value, group)
    return values


def gather_tensors(value: Any, device: torch.device) -> list[Any]:
    """`gather` for what holds tensors. They travel on the CPU, and one that was there before stays there."""
    if ranks() == 1:
        return [value]

    def to_cpu(tensor: torch.Tensor) -> torch.Tensor:
        copy: Any = tensor.detach().to("cpu", copy=True)  # A view would be pickled with all that it is a view of.
        copy.was_on_device = not tensor.is_cpu
        return copy

    def back(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device) if getattr(tensor, "was_on_device", False) else tensor

    everyone = gather(apply_to_collection(value, torch.Tensor, to_cpu, allow_frozen=True))
    return apply_to_collection(everyone, torch.Tensor, back, allow_frozen=True)


def broadcast(value: Any) -> Any:
    """Rank 0's `value`, on every rank."""
    values = [value]
    if ranks() > 1:
        dist.broadcast_object_list(values)
    return values[0]


class Sum:
    """An all-reduce that runs behind other work."""

    def __init__(self, values: torch.Tensor, fetch: bool = False) -> None:
        """With `fetch`, the sums are copied to the host as they arrive. Reading a later Sum then waits for them too."""
        self.values = values
        self.written = None if values.is_cpu else torch.accelerator.current_stream().record_event()
        self.work = dist.all_reduce(values, async_op=True) if ranks() > 1 else None
        self.fetched = None
        if fetch and self.written is not None:
            with _side_stream(values.device) as stream:
                stream.wait_event(self.written)
                self.fetched = self.tensor().to("cpu", non_blocking=True), stream.record_event()

    def tensor(self) -> torch.Tensor:
        if self.work:
            self.work.wait()
        return self.values

    def numbers(self, count: int | None = None) -> list[float]:
        return self.on_host(count).tolist()

    def on_host(self, count: int | None = None) -> torch.Tensor:
        """The first sums. A side stream reads them, so that a GPU's queue is not drained."""
        if self.written is None:
            return self.tensor()[:count]
        if self.fetched:
            sums, arrival = self.fetched
            arrival.synchronize()
            return sums[:count]
        with _side_stream(self.values.device) as stream:
            stream.wait_event(self.written)
            return self.tensor()[:count].cpu()


class Numbers:
    """A `Sum` of a few numbers, each of which a step adds to. Those that the host has cost no tensor operation."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.device = device
        self.own = [0.0] * count
        self.on_device: list[tuple[int, torch.Tensor]] = []
        self.sum: Sum | None = None

    def add(self, place: int, value: float | torch.Tensor) -> None:
        if not torch.is_tensor(value):
            self.own[place] += value
        elif value.is_cpu:
            self.own[place] += value.item()
        else:
            self.on_device.append((place, value.detach()))

    def send(self, fetch: bool = False) -> None:
        """On every rank at once."""
        if ranks() == 1 and not self.on_device:
            return
        vector = torch.tensor(self.own, dtype=torch.float64, device="cpu").to(self.device, non_blocking=True)
        for place, value in self.on_device:
            vector[place : place + 1].add_(value)
        self.sum = Sum(vector, fetch)

    def totals(self) -> list[float]:
        return self.sum.numbers() if self.sum else self.own


@cache
def _side_stream(device: torch.device) -> torch.Stream:
    """torch deals its streams out of a pool of 32, in turn, so one of many new ones would be NCCL's own.

    The read would then wait for the gradient's all-reduce. Those of high priority are in another pool than NCCL's.
    """
    return torch.Stream(device, priority=-1)
