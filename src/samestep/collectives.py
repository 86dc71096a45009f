"""The few collectives we add to DDP's. Each is a no-op on one rank."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist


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


@cache
def _side_stream(device: torch.device) -> torch.Stream:
    """torch deals its streams out of a pool of 32, in turn, so one of many new ones would be NCCL's own.

    The read would then wait for the gradient's all-reduce. Those of high priority are in another pool than NCCL's.
    """
    return torch.Stream(device, priority=-1)
