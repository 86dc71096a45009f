"""Stopping in good order under SLURM and torchrun, and getting back into the queue."""

import contextlib
import logging
import os
import signal
import subprocess
import time
from collections.abc import Iterator

from samestep.distributed.heartbeats import Activity
from samestep.processes import StopRequest

log = logging.getLogger(__name__)
LONGEST_STOP = 600  # seconds that a rank outlives torchrun, to finish its step and save
SLOW_TO_SAVE = 200e6  # parameters. With Adam's state, they take 24 s at 100 MB/s
FLAG = "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2"


def may_be_requeued() -> bool:
    """Whether this is a batch job. A container may lack scontrol, and then any SLURM job counts as one."""
    return "SLURM_JOB_ID" in os.environ and "BatchFlag=0" not in (_describe_job() or ())


def requeue() -> None:
    """Only a batch job that still runs: one that was cancelled must stay so, and SLURM requeues a preempted one."""
    job, state = _job(), _describe_job()
    if state is not None:
        if "JobState=RUNNING" not in state or "BatchFlag=0" in state:
            return
        log.info(f"requeueing SLURM job {job}")
        if not subprocess.run(["scontrol", "requeue", job]).returncode:
            return
    log.warning(f"warning: scontrol could not requeue job {job}. Submit it again with the same run_dir.")


def _job() -> str:
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # An array's last task has the id of the whole array.
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _describe_job() -> list[str] | None:
    with contextlib.suppress(FileNotFoundError):
        return subprocess.run(["scontrol", "show", "job", _job()], capture_output=True, text=True).stdout.split()
    return None


def stop_without_it(stop: StopRequest, activity: Activity) -> None:
    """Once torchrun is gone. Unless it is told otherwise, SIGUSR1 kills it. Returns when the rank has to go too."""
    stop.signal = stop.signal or signal.SIGHUP
    if activity.phase not in ("starting", "connecting"):  # Until then there is nothing to save.
        time.sleep(LONGEST_STOP)


def remarks(parameters: int) -> Iterator[str]:
    """On what would keep a model of this size from being saved when the job is told to stop."""
    env = os.environ
    # SLURM kills what is left of a task once its first process has ended, so there the ranks cannot outlive torchrun.
    if "SLURM_STEP_ID" in env and "SIGUSR1" not in env.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "") and may_be_requeued():
        yield f"warning: SIGUSR1 would kill torchrun, and SLURM may then end the ranks before they save. Give it {FLAG}"
    if parameters > SLOW_TO_SAVE and not {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "PET_SHUTDOWN_TIMEOUT"} & env.keys():
        yield (
            "note     by default torchrun kills its ranks 30 s after a signal, which may cut a save short. "
            f"Start it with TORCH_ELASTIC_SHUTDOWN_TIMEOUT={LONGEST_STOP}"
        )
