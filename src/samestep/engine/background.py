"""Writing a checkpoint while training goes on, from a copy of the state in host memory."""

import copy
import threading
from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities import apply_to_collection

THREAD = "checkpoint writer"


class Write:
    """One save. It reaches the strategy as Lightning's `storage_options`, and the strategy hands it the work."""

    def __init__(self, publish: Callable[[], None], in_background: bool) -> None:
        """`publish` gives the checkpoint its names, once it is on the disk."""
        self.publish, self.in_background = publish, in_background
        self.thread: threading.Thread | None = None
        self.error: BaseException | None = None

    def start(self, work: Callable[[], None]) -> None:
        if self.in_background:
            self.thread = threading.Thread(target=self._run, args=(work,), name=THREAD, daemon=True)
            self.thread.start()
        else:
            self._run(work)

    def wait(self) -> None:
        """`error` is final afterwards."""
        if self.thread:
            self.thread.join()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
            self.publish()
        except BaseException as error:
            self.error = error


def wait_for_writes(seconds: float) -> None:
    """For a process that is about to exit after a failure. What it is writing is still a good checkpoint."""
    for thread in threading.enumerate():
        if thread.name == THREAD:
            thread.join(seconds)


def host_copy(state: dict[str, Any]) -> dict[str, Any]:
    """A copy that later steps cannot change. Tied weights stay one tensor."""
    by_place: dict[tuple, torch.Tensor] = {}
    by_id: dict[int, Any] = {}  # `deepcopy` takes these as they are

    def add(value: torch.Tensor | bytes) -> torch.Tensor | bytes:
        if isinstance(value, bytes):  # As a sequence, a tokenizer's file would be walked byte by byte, for seconds.
            return value
        if value.layout != torch.strided:
            by_id[id(value)] = value.detach().to("cpu", copy=True)
        elif not value.is_meta:
            place = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
            if place not in by_place:
                by_place[place] = value.detach().to("cpu", copy=True)
            by_id[id(value)] = by_place[place]
        return value

    apply_to_collection(state, (torch.Tensor, bytes), add, allow_frozen=True)
    return copy.deepcopy(state, by_id)
