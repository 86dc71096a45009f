"""Threads that fill the cache while earlier steps train."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from functools import cache

from samestep.errors import UserError

THREADS = 16


def in_background(work: Callable[[], object]) -> None:
    _waiting(os.getpid()).put(work)


@cache
def _waiting(_pid: int) -> queue.SimpleQueue:
    """Daemon threads: unlike an executor's, they do not hold up the exit of a job that was told to stop."""
    waiting: queue.SimpleQueue = queue.SimpleQueue()

    def serve() -> None:
        while True:
            with contextlib.suppress(UserError):  # The step that needs the file reports it.
                waiting.get()()

    for _ in range(THREADS):
        threading.Thread(target=serve, name="fill cache", daemon=True).start()
    return waiting
