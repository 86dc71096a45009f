"""A thread on every rank that ends the job when a rank fails or none makes progress. It runs no collective."""

import contextlib
import faulthandler
import gc
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NoReturn

import psutil
import torch
import torch.distributed as dist

from samestep import torch_private
from samestep.distributed.heartbeats import (
    BATCH_PHASES,
    Activity,
    Heartbeat,
    Heartbeats,
    cause,
    died,
    lost_contact,
    node_lost,
    raised,
    stalled,
)
from samestep.distributed.topology import Topology
from samestep.parallel.exchange import sums_started

FLIGHT_RECORD_SECONDS = 3
FILE_BYTES, SOCKET_BYTES = 64 * 1024, 4 * 1024  # between two looks. Heartbeats and keep-alives stay below these
SENT_AND_RECEIVED = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received, in Linux's struct tcp_info
BEAT = 0.5  # seconds. Waits are counted in beats, so a job that is suspended whole has not hung.
SILENCE = 3.0  # seconds without a beat, after a lost connection, that mark a rank as dead
NODE_SILENCE = 10.0  # the fewest seconds without a beat that mark a node as lost, if no connection has broken
STEADY_PHASES = (*BATCH_PHASES, "saving")  # In the others, a library may hold the GIL for long, which stops the beats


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
        log.with_suffix(".nccl").write_bytes(torch_private.nccl_flight_record())


class Traffic:
    def __init__(self, ranks: int) -> None:
        self.ranks, self.files = ranks, 0
        self.sockets: dict[str, int] = {}

    def moves(self) -> bool:
        """Since the last call. Linux counts `read` and `write` for each process, but not `recv` and `send`."""
        files, sockets = self.files, self.sockets
        self.files, self.sockets = _file_bytes(), _socket_bytes()
        exchanged = sum(count - sockets.get(name, 0) for name, count in self.sockets.items())
        return self.files - files > FILE_BYTES + 4096 * self.ranks or exchanged > SOCKET_BYTES + 256 * self.ranks


def _file_bytes() -> int:
    counters = getattr(psutil.Process(), "io_counters", lambda: None)()
    return getattr(counters, "read_chars", 0) + getattr(counters, "write_chars", 0)


def _socket_bytes() -> dict[str, int]:
    """For each open TCP connection. Other systems than Linux give none."""
    found = {}
    for entry in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError, struct.error):  # It has been closed meanwhile, or it is not TCP.
            name = str(entry.readlink())
            if name.startswith("socket:"):
                # With SOCK_NONBLOCK, Python leaves the descriptor's own mode alone.
                borrowed = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=int(entry.name))
                try:
                    info = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, SENT_AND_RECEIVED.size)
                finally:
                    borrowed.detach()
                found[name] = sum(SENT_AND_RECEIVED.unpack(info))
    return found


class Watchdog:
    def __init__(
        self,
        heartbeats: Heartbeats,
        topology: Topology,
        timeout: float | None,
        leave: Callable[[str, bool], NoReturn],
        activity: Activity,
    ) -> None:
        """`leave(failure, first)` ends the process. `first` is true on the rank that found the cause."""
        self.heartbeats, self.timeout, self.leave = heartbeats, timeout, leave
        self.rank, self.ranks, self.local_size = topology.rank, topology.size, topology.local_size
        self.activity, self.beats = activity, 0
        self.leaving, self.done = threading.Lock(), threading.Event()
        self.thread = threading.Thread(target=self._run, name="watchdog", daemon=True)

    def start(self) -> None:
        self.heartbeats.post(self._beat())
        self.thread.start()

    def stop(self) -> None:
        self.done.set()
        self.thread.join()
        faulthandler.cancel_dump_traceback_later()

    def fail(self, error: BaseException) -> NoReturn:
        if self.ranks == 1 or not lost_contact(error):
            self._end(raised(self._beat(), error, self.ranks))
        with contextlib.suppress(OSError):
            traceback.print_exception(error)  # to the log, because the console gets only the culprit's
        before = self._everyone()
        time.sleep(SILENCE)  # Meanwhile the thread ends this rank if the culprit speaks for itself.
        beats = self._everyone()
        dead = [beat for beat, old in zip(beats, before, strict=True) if beat.number == old.number]
        self._end_if_a_node_is_among(dead)
        if dead:
            self._end(died(self.heartbeats, dead[0].rank))
        symptom = f"rank {self.rank} lost contact with the others ({cause(error)[:200]})."
        self._end(stalled(self.heartbeats, beats, [], symptom))

    def _run(self) -> None:
        ticks, idle, quiet = -1, 0.0, 0.0  # seconds without progress: here, and on all ranks
        seen: list[Heartbeat] = []
        silence = [0.0] * self.ranks
        stack, traffic = "", Traffic(self.ranks)
        while not self.done.wait(BEAT):
            self._exit_if_superseded()
            failure = self.heartbeats.failure()
            if failure:
                self._end(failure)
            self.beats += 1
            beat = self._beat()
            self.heartbeats.post(beat)
            if not self.timeout:
                continue
            # If this thread is starved of the GIL, the interpreter itself leaves the stacks in the log.
            faulthandler.dump_traceback_later(max(self.timeout, 10 * BEAT), file=2)
            if beat.phase not in BATCH_PHASES:
                # There are no batches to count, so a stack that changes or bytes that move stand for progress.
                if traffic.moves() or beat.stack != stack:
                    self.activity.ticks += 1
                stack = beat.stack
            idle = idle + BEAT if beat.ticks == ticks else 0.0
            ticks = beat.ticks
            if idle < min(self.timeout / 4, 10):  # A healthy job reads no other rank's file.
                seen = []
                continue
            beats = self._everyone()
            quiet = quiet + BEAT if [b.ticks for b in beats] == [b.ticks for b in seen] else 0.0
            silence = [silence[b.rank] + BEAT if seen and b.number == seen[b.rank].number else 0.0 for b in beats]
            seen = beats
            long_silent = [beat for beat in beats if silence[beat.rank] >= max(self.timeout / 10, NODE_SILENCE)]
            self._end_if_a_node_is_among([beat for beat in long_silent if beat.phase in STEADY_PHASES])
            if quiet >= self.timeout:
                silent = [beat for beat in beats if silence[beat.rank] >= self.timeout / 2]
                self._end_if_a_node_is_among(silent)
                symptom = f"no rank made progress for {self.timeout:g} s (watchdog.timeout)."
                self._end(stalled(self.heartbeats, beats, silent, symptom))

    def _beat(self) -> Heartbeat:
        group = dist.group.WORLD
        collectives = torch_private.collectives_entered(group) if group else 0
        return Heartbeat(
            rank=self.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            number=self.beats,
            ticks=self.activity.ticks,
            collectives=collectives + sums_started(),
            step=self.activity.step,
            phase=self.activity.phase,
            stack=main_stack(),
        )

    def _everyone(self) -> list[Heartbeat]:
        return [self.heartbeats.read(rank) for rank in range(self.ranks)]

    def _end_if_a_node_is_among(self, silent: list[Heartbeat]) -> None:
        counts = Counter(beat.rank // self.local_size for beat in silent)
        del counts[self.rank // self.local_size]
        lost = [beat for beat in silent if counts[beat.rank // self.local_size] == self.local_size]
        if lost:
            self._end(node_lost(self.heartbeats, lost))

    def _exit_if_superseded(self) -> None:
        """Whatever this rank wrote now, even its failure, would disturb the job that has the directory."""
        if self.heartbeats.is_superseded():
            with contextlib.suppress(OSError):
                print(f"error: rank {self.rank} ends, because its run directory was taken over or removed.", flush=True)
            os._exit(1)

    def _end(self, failure: str) -> NoReturn:
        self.leaving.acquire()  # Never released: the other thread waits here until the process is gone.
        self._exit_if_superseded()
        first = self.heartbeats.report_failure(failure)
        failure = self.heartbeats.failure() or failure
        try:
            if threading.current_thread() is self.thread or not first:
                dump_stacks()
        finally:
            self.leave(failure, first)
