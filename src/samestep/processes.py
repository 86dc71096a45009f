"""Stop signals, a quick start, and tying a process's life to the one that started it."""

import contextlib
import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
LAST_WRITE = 60  # seconds that a failed job waits for a checkpoint which it is still writing
INTERRUPTED = 75  # the exit code of a run that saved and stopped: EX_TEMPFAIL, "try again"
SIGNAL, TIME_LIMIT = "signal", "trainer.max_time"  # the reasons for which it does


class Interrupted(Exception):
    """Raised on every rank after the same batch."""

    def __init__(self, reason: str = SIGNAL) -> None:
        self.reason = reason


def follow_parent(parent: int, ignore_stop_signals: bool = False, first: Callable[[], None] = lambda: None) -> None:
    """Exit once `parent` is gone, however it ended, and `first` has returned.

    Loader workers ignore the stop signals: Ctrl-C and SLURM reach them too, and their rank needs them
    until it has finished its step.
    """
    if ignore_stop_signals:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        first()
        os._exit(1)

    threading.Thread(target=watch, name="follow parent", daemon=True).start()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """torch and its like make a million lasting objects. Scanning them slows the start, the exit and every fork."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class StopRequest:
    """Turns the stop signals into a flag. A handler that did more could interrupt a collective."""

    def __init__(self) -> None:
        self.signal = 0
        self.insisted = False  # Ctrl-C came twice
        self.on_insisting: Callable[[], object] = lambda: None
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _note(self, number: int, _frame: object) -> None:
        if number == self.signal == signal.SIGINT:
            self.insisted = True
            self.on_insisting()
        elif self.signal != signal.SIGINT:
            self.signal = number


def hold_stop_signals(hold: bool) -> None:
    """A process started meanwhile inherits the hold, so no signal ends it before its handlers are set."""
    signal.pthread_sigmask(signal.SIG_BLOCK if hold else signal.SIG_UNBLOCK, STOP_SIGNALS)
