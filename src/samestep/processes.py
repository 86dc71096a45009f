"""Stop signals, forked processes, and tying a process's life to the one that started it."""

import atexit
import contextlib
import ctypes
import gc
import io
import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

from samestep.errors import UserError

T = TypeVar("T")

OMP_PAUSE_HARD = 2  # from omp.h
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


class Child:
    """A fork of this process that exits with the code of `main`, or when this process is gone.

    It has all that this process has imported. CUDA does not survive a fork, so it must not have been started here.
    """

    def __init__(self, main: Callable[[], int]) -> None:
        self.code: int | None = None  # negative after a death by signal
        parent = os.getpid()
        sys.stdout.flush()
        sys.stderr.flush()
        _end_openmp_threads()
        hold_stop_signals(True)
        try:
            self.pid = os.fork()
        finally:
            hold_stop_signals(False)
        if self.pid == 0:
            _run_as_child(main, parent)

    def poll(self) -> int | None:
        if self.code is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.code = os.waitstatus_to_exitcode(status)
        return self.code

    def wait(self) -> int:
        if self.code is None:
            self.code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.code

    def send(self, number: int) -> None:
        if self.code is None:
            os.kill(self.pid, number)


def in_child(function: Callable[[], T]) -> T:
    """The result of `function`, from a fork. It is for what may start CUDA or run a user's code before the ranks do."""
    with tempfile.TemporaryFile() as file:

        def answer() -> int:
            try:
                pickle.dump(function(), file)
            except UserError as error:
                pickle.dump(UserError(str(error)), file)
            file.flush()
            return 0

        code = Child(answer).wait()
        if code:
            raise SystemExit(f"error: a check before the start ended with code {code}.")
        file.seek(0)
        result = pickle.load(file)
    if isinstance(result, UserError):
        raise result
    return result


def _end_openmp_threads() -> None:
    """After a fork, GNU OpenMP would wait for ever for the threads that the parent had. It starts new ones at need."""
    with contextlib.suppress(AttributeError):  # torch has not loaded it.
        ctypes.CDLL(None).omp_pause_resource_all(OMP_PAUSE_HARD)


def _run_as_child(main: Callable[[], int], parent: int) -> NoReturn:
    code = 1
    try:
        gc.freeze()  # Scanning the parent's objects would copy their memory.
        atexit._clear()
        follow_parent(parent)
        code = main()
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            _tidy_up()
        finally:
            os._exit(code)


def _tidy_up() -> None:
    """What Python's exit would do for the objects made since the fork. The real one would tidy the parent's too."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    logging.shutdown()
    gc.collect()
    files = [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]
    for file in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            file.flush()
