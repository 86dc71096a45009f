"""A thread on every rank that ends the job when a rank fails or none makes progress. It runs no collective."""

import faulthandler
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import psutil
import torch.distributed as dist
from lightning import Callback, Trainer

from samestep.callbacks import diagnosis
from samestep.callbacks.board import Beat, Board
from samestep.callbacks.pulse import BATCH_PHASES, Pulse
from samestep.callbacks.signals import Interrupted
from samestep.callbacks.stacks import dump_stacks, main_stack

BEAT = 0.5  # seconds. Waits are counted in beats, so a job that is suspended whole has not hung.
SILENCE = 3.0  # seconds without a beat, after a lost connection, that mark a rank as dead
BUSY_BYTES = 64 * 1024  # read or written within a beat


class Watchdog(Callback):
    def __init__(
        self, board: Board, rank: int, ranks: int, timeout: float | None, leave: Callable[[str, bool], NoReturn]
    ) -> None:
        """`leave(verdict, first)` ends the process. `first` is true on the rank that found the cause."""
        self.board, self.rank, self.ranks, self.timeout, self.leave = board, rank, ranks, timeout, leave
        self.pulse, self.beats = Pulse(), 0
        self.leaving, self.done = threading.Lock(), threading.Event()
        self.thread = threading.Thread(target=self._run, name="watchdog", daemon=True)

    def start(self) -> None:
        self.board.post(self._beat())
        self.thread.start()

    def stop(self) -> None:
        self.done.set()
        self.thread.join()
        faulthandler.cancel_dump_traceback_later()

    def on_exception(self, trainer: Trainer, task: Any, exception: BaseException) -> None:
        if not isinstance(exception, Interrupted):  # Lightning's teardown comes next, and can block.
            self.pulse.step = trainer.global_step
            self.fail(exception)

    def fail(self, error: BaseException) -> NoReturn:
        if self.ranks == 1 or not diagnosis.lost_contact(error):
            self._end(diagnosis.raised(self._beat(), error, self.ranks))
        before = self._everyone()
        time.sleep(SILENCE)  # Meanwhile the thread ends this rank if the culprit speaks for itself.
        beats = self._everyone()
        if dead := [beat for beat, old in zip(beats, before, strict=True) if beat.number == old.number]:
            self._end(diagnosis.died(self.board, dead[0].rank))
        symptom = f"rank {self.rank} lost contact with the others ({str(error).splitlines()[0][:200]})."
        self._end(diagnosis.stalled(self.board, beats, [], symptom))

    def _run(self) -> None:
        ticks, idle, quiet = -1, 0.0, 0.0  # seconds without progress: here, and on all ranks
        seen: list[Beat] = []
        silence = [0.0] * self.ranks
        stack, traffic = "", 0
        while not self.done.wait(BEAT):
            if verdict := self.board.verdict():
                self._end(verdict)
            self.beats += 1
            beat = self._beat()
            self.board.post(beat)
            if not self.timeout:
                continue
            # If this thread is starved of the GIL, the interpreter itself leaves the stacks in the log.
            faulthandler.dump_traceback_later(max(self.timeout, 10 * BEAT), file=2)
            if beat.phase not in BATCH_PHASES:  # No batches to count: code or bytes that move are progress.
                earlier, (stack, traffic) = (stack, traffic), (beat.stack, _traffic())
                self.pulse.ticks += stack != earlier[0] or traffic - earlier[1] > BUSY_BYTES + 4096 * self.ranks
            ticks, idle = beat.ticks, idle + BEAT if beat.ticks == ticks else 0.0
            if idle < min(self.timeout / 4, 10):  # A healthy job reads no other rank's file.
                seen = []
                continue
            beats = self._everyone()
            quiet = quiet + BEAT if [b.ticks for b in beats] == [b.ticks for b in seen] else 0.0
            silence = [silence[b.rank] + BEAT if seen and b.number == seen[b.rank].number else 0.0 for b in beats]
            seen = beats
            if quiet >= self.timeout:
                silent = [beat for beat in beats if silence[beat.rank] >= self.timeout / 2]
                symptom = f"no rank made progress for {self.timeout:g} s (watchdog.timeout)."
                self._end(diagnosis.stalled(self.board, beats, silent, symptom))

    def _beat(self) -> Beat:
        group = dist.group.WORLD
        collectives = group._get_sequence_number_for_group() if group else 0  # type: ignore[attr-defined]
        progress = (self.pulse.ticks, collectives, self.pulse.step, self.pulse.phase)
        return Beat(self.rank, socket.gethostname(), os.getpid(), self.beats, *progress, main_stack())

    def _everyone(self) -> list[Beat]:
        return [self.board.read(rank) for rank in range(self.ranks)]

    def _end(self, verdict: str) -> NoReturn:
        self.leaving.acquire()  # Never released: the other thread waits here until the process is gone.
        first = self.board.publish(verdict)
        verdict = self.board.verdict() or verdict
        try:
            if threading.current_thread() is self.thread or not first:
                dump_stacks(self.board.log(self.rank))
        finally:
            self.leave(verdict, first)


def _traffic() -> int:
    """Bytes this process has read and written, where the system tells."""
    counters = getattr(psutil.Process(), "io_counters", lambda: None)()
    return getattr(counters, "read_chars", 0) + getattr(counters, "write_chars", 0)
