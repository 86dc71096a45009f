"""One rank's life: join the others, run the command, and leave in good order however it went."""

import contextlib
import importlib
import logging
import multiprocessing
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from typing import NoReturn, TextIO

import torch
import torch.distributed as dist

from samestep import redact
from samestep.checkpoint.saving import wait_for_writes
from samestep.collectives import gather
from samestep.config.schema import Config
from samestep.data.digests import digest
from samestep.data.storage.shared import share_in, stop_sharing
from samestep.distributed import cores, group, hardware, launchers
from samestep.distributed.for_lightning import set_rank_zero_only
from samestep.distributed.heartbeats import NODE_LOST, Activity
from samestep.distributed.topology import Topology
from samestep.distributed.watchdog import Watchdog, dump_flight_record
from samestep.engine.attention import attention_for
from samestep.errors import UserError
from samestep.processes import (
    INTERRUPTED,
    LAST_WRITE,
    SIGNAL,
    Interrupted,
    StopRequest,
    follow_parent,
    hold_stop_signals,
)
from samestep.report import console
from samestep.report.kept_warnings import collect_warnings
from samestep.run.directory import RunDirectory, fresh_run_dir
from samestep.run.job import Job, resolve_arithmetic
from samestep.run.trainer import set_tf32

log = logging.getLogger(__name__)
TRAIN = "samestep.run.train"


def run_rank(module: str, config: Config, topology: Topology, stop: StopRequest) -> int:
    set_rank_zero_only(topology)
    redact.learn(config)
    redact.learn_environment()
    activity = Activity()
    if topology.launcher == "torchrun":
        follow_parent(os.getppid(), first=partial(launchers.stop_without_it, stop, activity))
    os.register_at_fork(before=partial(hold_stop_signals, True), after_in_parent=partial(hold_stop_signals, False))
    mark = None
    if not topology.is_supervised:
        if topology.size == 1:  # Its refusal then leaves no run directory behind.
            hardware.pick_device(config.trainer, topology)
        _meet(config, topology)
        path, mark = _agree_on_directory(module.rpartition(".")[2], config, topology)
        config = config.replace({"run_dir": path})
    directory = RunDirectory(config.run_dir)
    directory.heartbeats.mark = mark
    share_in(directory.heartbeats.folder)
    errors = console.redirect(directory.heartbeats.log(topology.rank), topology.rank)
    collect_warnings(directory.path, topology.rank)
    leave = partial(_leave, directory, topology, stop, errors)
    timeout = config.watchdog.timeout
    fail = partial(leave, patience=min(LAST_WRITE, timeout or LAST_WRITE))
    watchdog = Watchdog(directory.heartbeats, topology, timeout, fail, activity)
    try:
        if topology.is_supervised:
            _meet(config, topology)
        else:
            stop.on_insisting = partial(leave, "error: stopped by a second Ctrl-C, without saving.", True)
        watchdog.start()
        with activity.during("connecting"):
            device = _connect(config, topology)
        arithmetic = resolve_arithmetic(config, topology, device)
        if module == TRAIN and arithmetic.fixed_order and topology.size > 1:
            with activity.during("connecting"):
                group.connect_neighbours(topology, device, config.watchdog)
        cores.use_threads(arithmetic.threads, topology)
        set_tf32(config.trainer)
        with attention_for(config):
            code = _run(module, Job(config, topology, device, arithmetic, directory, watchdog, stop))
        _end_workers()
        gather(None)  # A launcher may end all ranks when one exits, so none does before the result is written.
        stop_sharing(directory.heartbeats.folder)
        watchdog.stop()
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException as error:
        watchdog.fail(error)
    if code == INTERRUPTED:
        launchers.wait_for_torchrun(stop)
    return code


def _needs_group(config: Config, topology: Topology) -> bool:
    return topology.size > 1 or config.strategy.name != "auto"


def _meet(config: Config, topology: Topology) -> None:
    if _needs_group(config, topology):
        group.keep_to_this_node(topology)
        group.meet(topology, config.watchdog)


def _connect(config: Config, topology: Topology) -> torch.device:
    device = hardware.pick_device(config.trainer, topology, partial(group.exchange, topology))
    hardware.use_device(device)
    if _needs_group(config, topology):
        group.connect(topology, device, config.watchdog)
    real = len(gather(None))
    if real != topology.size:
        raise UserError(f"the process group has {real} ranks, not the {topology.size} that were asked for.")
    return device


def _run(module: str, job: Job) -> int:
    try:
        importlib.import_module(module).run(job)
    except Interrupted as interruption:
        _say_interrupted(job, interruption.reason, training=module == TRAIN)
        if interruption.reason == SIGNAL and module == TRAIN and _is_for_requeueing(job) and job.topology.rank == 0:
            launchers.requeue()
        return INTERRUPTED
    return 0


def _say_interrupted(job: Job, reason: str, training: bool) -> None:
    step = job.watchdog.activity.step
    if job.topology.rank == 0:
        job.directory.write_interruption(reason, step, job.topology.size)
    text = f"interrupted at step {step}."
    if reason != SIGNAL:
        text = f"interrupted at step {step} by {reason}."
    if reason == SIGNAL and launchers.is_elastic():
        text += " If a node is joining or leaving, torchrun goes on by itself."
    if training and job.config.trainer.enable_checkpointing:
        text += f" To continue, run the same command with run_dir={job.directory.path}"
    elif training:
        text += " Nothing is saved, because of trainer.enable_checkpointing=false."
    log.info(text)
    if reason != SIGNAL and job.topology.rank == 0:
        launchers.announce_restart(sys.stdout)


def _is_for_requeueing(job: Job) -> bool:
    """On every rank at once. torchrun sends SIGTERM for reasons of its own, so there only SLURM's warning counts."""
    if job.topology.launcher == "torchrun":
        return any(gather(job.stop.signal in (signal.SIGUSR1, signal.SIGUSR2))) and "SLURM_JOB_ID" in os.environ
    return job.topology.launcher == "slurm"


def _name_in_slurm(command: str, config: Config, topology: Topology) -> str | None:
    """The run directory of a job that may be requeued. The steps that follow `salloc` are runs of their own."""
    if topology.launcher == "slurm" and (os.environ.get("SLURM_STEP_ID", "0") == "0" or launchers.may_be_requeued()):
        return f"slurm_{os.environ['SLURM_JOB_ID']}_{command}"
    if topology.launcher == "torchrun" and launchers.may_be_requeued():  # A script may call it with several settings.
        return f"slurm_{os.environ['SLURM_JOB_ID']}_{command}_{digest(repr(config))[:4]}"
    return None


def _agree_on_directory(command: str, config: Config, topology: Topology) -> tuple[str, Path]:
    """Rank 0 chooses and locks it. A name must survive a restart, so a restartable job gets no timestamp.

    Returns it with the file that marks this start.
    """
    path, refusal = config.run_dir, None
    if not path and launchers.may_be_restarted():
        raise UserError("a job that torchrun may restart must know where to resume. Set run_dir.")
    token = os.urandom(8).hex()
    if topology.rank == 0:
        if not path:
            name = _name_in_slurm(command, config, topology)
            path = str(Path("runs", name).absolute()) if name else fresh_run_dir(command)
        try:
            RunDirectory(path).claim(after_restart=launchers.may_be_restarted() or launchers.was_requeued())
            (RunDirectory(path).heartbeats.folder / token).touch()
        except UserError as error:
            refusal = str(error)
    path, token, refusal = group.exchange(topology, (path, token, refusal))[0]
    if refusal:
        raise UserError(refusal)
    mark = RunDirectory(path).heartbeats.folder / token
    deadline = time.monotonic() + 65  # NFS caches for up to 60 s
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = group.exchange(topology, mark.exists())
    if not all(seen):
        raise UserError(f"rank {seen.index(False)} cannot see {path}. Put run_dir on storage that all nodes share.")
    return path, mark


def _leave(
    directory: RunDirectory,
    topology: Topology,
    stop: StopRequest,
    errors: TextIO,
    failure: str,
    first: bool,
    patience: float = 0,
) -> NoReturn:
    """End this rank after a failure. Python's own exit could wait for a collective that never completes.

    A checkpoint that is being written gets `patience` seconds.
    """
    try:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            print(failure, file=sys.stderr, flush=True)
        supervisor_reports = topology.is_supervised and directory.heartbeats.failure()
        if first and not supervisor_reports:
            print(failure, file=errors, flush=True)
            if not stop.signal:
                launchers.announce_restart(errors)
            directory.write_failure(failure, topology.size)
        elif not topology.is_supervised:
            time.sleep(1)  # The launcher may kill the rank that is printing as soon as this one exits.
        launchers.tell_torchrun(failure)
        _end_workers()
        stop_sharing(directory.heartbeats.folder)
        wait_for_writes(patience)
        if failure.startswith(NODE_LOST):
            launchers.wait_for_slurm(stop)
        dump_flight_record(directory.heartbeats.log(topology.rank))
    finally:
        os._exit(1)


def _end_workers() -> None:
    """Loader workers ignore SIGTERM, which is all that Python's exit would send them."""
    with contextlib.suppress(ValueError):  # Only the main thread may, and only there would the loader complain.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for child in multiprocessing.active_children():
        child.kill()
