"""Dividing a step's time into parts, without making the host wait for a GPU."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch

from samestep import torch_private


class Clock:
    """On a GPU a mark is an event in its queue, so the parts are those of the GPU's own time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_gpu = device.type != "cpu"
        self.skip_next = True  # The time up to the next mark belongs to no part.
        self.running = False  # The speed monitor, which collects the marks, starts it.
        self.marks: deque[tuple[str | None, Any]] = deque()
        self.seconds: dict[str, float] = defaultdict(float)

    def mark(self, part: str) -> None:
        """The time since the last mark belongs to `part`."""
        if not self.running:
            return
        if self.on_gpu:
            moment: Any = torch.Event(self.device, enable_timing=True)
            moment.record()
        else:
            moment = time.perf_counter()
        self.marks.append((None if self.skip_next else part, moment))
        self.skip_next = False

    def mark_backward(self, loss: torch.Tensor, part: str) -> None:
        """Mark when the gradients of `loss` are computed, which is before DDP waits for their all-reduce."""
        loss.register_hook(lambda _: torch_private.after_this_backward_pass(lambda: self.mark(part)))

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait for the other ranks, in the midst of computing."""
        self.mark("compute")
        yield
        self.mark("waiting")

    def settle(self, wait: bool = False) -> None:
        """Add up the marks that the device has passed."""
        if wait and self.on_gpu:
            torch.accelerator.synchronize(self.device)
        while len(self.marks) > 1 and (not self.on_gpu or self.marks[1][1].query()):
            (_, start), (part, end) = self.marks.popleft(), self.marks[0]
            if part:
                self.seconds[part] += start.elapsed_time(end) / 1000 if self.on_gpu else end - start

    def labelled(self, name: str) -> contextlib.AbstractContextManager[Any]:
        """A range in PyTorch's profiler and, through NVTX, in Nsight Systems."""
        if torch_private.is_profiling():  # A range costs as much as a small layer even when it is off.
            return self._profiled(name)
        return self._nvtx_range(name)

    @contextlib.contextmanager
    def _profiled(self, name: str) -> Iterator[None]:
        with torch.profiler.record_function(name), self._nvtx_range(name):
            yield

    def _nvtx_range(self, name: str) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.nvtx.range(name) if self.on_gpu and self.device.type == "cuda" else contextlib.nullcontext()
