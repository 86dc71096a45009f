"""One rank's life: join the others, run the command, and leave in good order however it went."""

import contextlib
import importlib
import json
import logging
import multiprocessing
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn, TextIO

import torch
import torch.distributed as dist

from samestep.callbacks.signals import Interrupted
from samestep.callbacks.watchdog import Watchdog
from samestep.data import once
from samestep.engine.collectives import gather
from samestep.errors import UserError
from samestep.outputs import console
from samestep.processes import INTERRUPTED, SIGNAL, StopRequest, follow_parent, hold_stop_signals
from samestep.run import group, hardware
from samestep.run.directory import RunDirectory, fresh_run_dir
from samestep.run.place import Place
from samestep.run.requeue import requeue
from samestep.settings import Settings

log = logging.getLogger(__name__)


class Job(NamedTuple):
    """What a command is given on each rank."""

    config: Settings
    place: Place
    device: torch.device
    directory: RunDirectory
    watchdog: Watchdog
    stop: StopRequest


def run_rank(command: str, config: Settings, place: Place, stop: StopRequest) -> int:
    if place.launcher == "torchrun":
        follow_parent(os.getppid())
    os.register_at_fork(before=partial(hold_stop_signals, True), after_in_parent=partial(hold_stop_signals, False))
    if place.launcher != "samestep":
        group.join(config, place, hardware.pick_device(config, place))
        config = config.replace({"run_dir": _agree_on_directory(command, config, place)})
    directory = RunDirectory(config.run_dir)
    once.share_in(directory.board.folder)
    errors = console.redirect(directory.board.log(place.rank), place.rank)
    leave = partial(_leave, directory, place, errors)
    watchdog = Watchdog(directory.board, place.rank, place.size, config.watchdog.timeout, leave)
    try:
        device = hardware.pick_device(config, place)
        if place.launcher == "samestep":
            group.join(config, place, device)
        else:
            stop.on_insisting = partial(leave, "error: stopped by a second Ctrl-C, without saving.", True)
        if (real := len(gather(None))) != place.size:
            raise UserError(f"the process group has {real} ranks, not the {place.size} that were asked for.")
        watchdog.start()
        torch.set_num_threads(min(gather(hardware.threads(place))))
        code = _run(command, Job(config, place, device, directory, watchdog, stop))
        gather(None)  # A launcher may end all ranks when one exits, so none does before the result is written.
        _end_workers()
        watchdog.stop()
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException as error:
        watchdog.fail(error)
    return code


def _run(command: str, job: Job) -> int:
    try:
        importlib.import_module(f"samestep.run.{command}").run(job)
    except Interrupted as interruption:
        step = job.watchdog.pulse.step
        if job.place.rank == 0:
            job.directory.write_interruption(interruption.reason, step, job.place.size)
        again = f" To continue, run the same command with run_dir={job.directory.path}" if command == "train" else ""
        if again and not job.config.trainer.enable_checkpointing:
            again = " Nothing is saved, because of trainer.enable_checkpointing=false."
        signalled = interruption.reason == SIGNAL
        log.info(f"interrupted at step {step}{'' if signalled else f' by {interruption.reason}'}.{again}")
        if signalled and command == "train" and job.place.launcher == "slurm" and job.place.rank == 0:
            requeue()
        return INTERRUPTED
    return 0


def _agree_on_directory(command: str, config: Settings, place: Place) -> str:
    """Rank 0 chooses and locks it. A name must survive a restart, so a restartable job gets no timestamp."""
    path, refusal = config.run_dir, None
    if not path and place.launcher == "slurm":
        path = str(Path("runs", f"slurm_{os.environ['SLURM_JOB_ID']}_{command}").absolute())
    if not path and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        raise UserError("a job that torchrun may restart must know where to resume. Set run_dir.")
    path, token = path or fresh_run_dir(command), os.urandom(8).hex()
    if place.rank == 0:
        try:
            RunDirectory(path).claim()
            (RunDirectory(path).board.folder / token).touch()
        except UserError as error:
            refusal = str(error)
    path, token, refusal = gather((path, token, refusal))[0]
    if refusal:
        raise UserError(refusal)
    mark = RunDirectory(path).board.folder / token
    deadline = time.monotonic() + 65  # NFS caches for up to 60 s
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    if not all(seen := gather(mark.exists())):
        raise UserError(f"rank {seen.index(False)} cannot see {path}. Put run_dir on storage that all nodes share.")
    return path


def _leave(directory: RunDirectory, place: Place, errors: TextIO, verdict: str, first: bool) -> NoReturn:
    """End this rank after a failure. Python's own exit could wait for a collective that never completes."""
    try:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            print(verdict, file=sys.stderr, flush=True)
        if first and (place.launcher != "samestep" or not directory.board.verdict()):  # else the supervisor does
            print(verdict, file=errors, flush=True)
            directory.write_failure(verdict, place.size)
        elif place.launcher != "samestep":
            time.sleep(1)  # The launcher may kill the rank that is printing as soon as this one exits.
        if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun ends its own summary with this.
            extra = {"py_callstack": verdict, "timestamp": str(int(time.time()))}
            Path(path).write_text(json.dumps({"message": {"message": verdict, "extraInfo": extra}}))
        _end_workers()
    finally:
        os._exit(1)


def _end_workers() -> None:
    """Loader workers ignore SIGTERM, which is all that Python's exit would send them."""
    with contextlib.suppress(ValueError):  # Only the main thread may, and only there would the loader complain.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for child in multiprocessing.active_children():
        child.kill()
