"""Putting a SLURM job back in the queue once it has saved."""

import contextlib
import logging
import os
import subprocess

log = logging.getLogger(__name__)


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
