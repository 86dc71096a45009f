"""A thread on every rank that ends the job when a rank fails or none makes progress. It runs no collective."""

import contextlib
import faulthandler
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist

from samestep.distributed import diagnosis
from samestep.distributed.heartbeats import BATCH_PHASES, Activity, Heartbeat, Heartbeats
from samestep.distributed.stacks import dump_stacks, main_stack
from samestep.distributed.traffic import Traffic

BEAT = 0.5  # seconds. Waits are counted in beats, so a job that is suspended whole has not hung.
SILENCE = 3.0  # seconds without a beat, after a lost connection, that mark a rank as dead


class Watchdog:
    def __init__(
        self,
        heartbeats: Heartbeats,
        rank: int,
        ranks: int,
        timeout: float | None,
        leave: Callable[[str, bool], NoReturn],
        activity: Activity,
    ) -> None:
        """`leave(failure, first)` ends the process. `first` is true on the rank that found the cause."""
        self.heartbeats, self.rank, self.ranks, self.timeout, self.leave = heartbeats, rank, ranks, timeout, leave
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
        if self.ranks == 1 or not diagnosis.lost_contact(error):
            self._end(diagnosis.raised(self._beat(), error, self.ranks))
        with contextlib.suppress(OSError):
            traceback.print_exception(error)  # to the log, because the console gets only the culprit's
        before = self._everyone()
        time.sleep(SILENCE)  # Meanwhile the thread ends this rank if the culprit speaks for itself.
        beats = self._everyone()
        dead = [beat for beat, old in zip(beats, before, strict=True) if beat.number == old.number]
        if dead:
            self._end(diagnosis.died(self.heartbeats, dead[0].rank))
        symptom = f"rank {self.rank} lost contact with the others ({diagnosis.cause(error)[:200]})."
        self._end(diagnosis.stalled(self.heartbeats, beats, [], symptom))

    def _run(self) -> None:
        ticks, idle, quiet = -1, 0.0, 0.0  # seconds without progress: here, and on all ranks
        seen: list[Heartbeat] = []
        silence = [0.0] * self.ranks
        stack, traffic = "", Traffic(self.ranks)
        while not self.done.wait(BEAT):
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
            if quiet >= self.timeout:
                silent = [beat for beat in beats if silence[beat.rank] >= self.timeout / 2]
                symptom = f"no rank made progress for {self.timeout:g} s (watchdog.timeout)."
                self._end(diagnosis.stalled(self.heartbeats, beats, silent, symptom))

    def _beat(self) -> Heartbeat:
        group = dist.group.WORLD
        collectives = group._get_sequence_number_for_group() if group else 0  # type: ignore[attr-defined]
        return Heartbeat(
            rank=self.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            number=self.beats,
            ticks=self.activity.ticks,
            collectives=collectives,
            step=self.activity.step,
            phase=self.activity.phase,
            stack=main_stack(),
        )

    def _everyone(self) -> list[Heartbeat]:
        return [self.heartbeats.read(rank) for rank in range(self.ranks)]

    def _end(self, failure: str) -> NoReturn:
        self.leaving.acquire()  # Never released: the other thread waits here until the process is gone.
        first = self.heartbeats.report_failure(failure)
        failure = self.heartbeats.failure() or failure
        try:
            if threading.current_thread() is self.thread or not first:
                dump_stacks()
        finally:
            self.leave(failure, first)
