"""Where this process is in its code."""

import contextlib
import faulthandler
import gc
import os
import shutil
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch

FLIGHT_RECORD_SECONDS = 3


def main_stack(depth: int = 12) -> str:
    """The main thread's innermost frames. It reads no source file, so it is cheap enough for every beat."""
    with _no_garbage_collection():
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        frames = list(islice(traceback.walk_stack(frame), depth)) if frame else []
    return "\n".join(f'  File "{f.f_code.co_filename}", line {n}, in {f.f_code.co_name}' for f, n in frames[::-1])


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Python 3.11 may collect while it makes a frame object. A finalizer then lets the frame's own thread free it."""
    enabled = gc.isenabled()
    if enabled:
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def dump_stacks() -> None:
    """Write every thread's stack to this rank's stderr, which is its log."""
    spied = False
    spy = shutil.which("py-spy", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    if spy:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            # Non-blocking, so that a py-spy which is killed cannot leave the rank paused.
            command = [spy, "dump", "--nonblocking", "--pid", str(os.getpid())]
            spied = subprocess.run(command, stdout=2, timeout=3).returncode == 0
    if not spied:
        faulthandler.dump_traceback(2)


def dump_flight_record(log: Path) -> None:
    """Write NCCL's recent collectives beside `log`. This must be a failed rank's last act.

    It asks the GPU which of them have finished, and can block on one that hangs while it holds the GIL. No Python
    thread could then step in, so the interpreter's own timer ends the process.
    """
    if torch.distributed.is_initialized() and torch.distributed.get_backend() == "nccl":
        faulthandler.dump_traceback_later(FLIGHT_RECORD_SECONDS, exit=True, file=2)
        log.with_suffix(".nccl").write_bytes(torch._C._distributed_c10d._dump_nccl_trace())  # type: ignore[attr-defined]
