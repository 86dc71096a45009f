"""The watchdog reads the main thread's stack while that thread runs."""

import gc
import threading
import time
from functools import partial
from pathlib import Path

from launching import fork

from samestep.distributed.watchdog import main_stack


class Garbage:
    """Its collection lets another thread run, as that of a tensor or a file does."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.0001)


def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0.00002)


def read_while_frames_come_and_go(count):
    stacks = []

    def read():
        for number in range(count):
            Garbage()
            gc.set_threshold(gc.get_count()[0] + 1 + number % 12)
            stacks.append(main_stack())

    reader = threading.Thread(target=read)
    reader.start()
    while reader.is_alive():
        for depth in range(30):
            descend(depth)
    assert len(stacks) == count and any("in descend" in stack for stack in stacks) and gc.isenabled()


def test_a_garbage_collection_while_the_stack_is_read_does_no_harm():
    fork(partial(read_while_frames_come_and_go, 3000), Path(), 1).ok()
