"""Putting a SLURM job back in the queue once it has saved."""

import contextlib
import logging
import os
import subprocess

log = logging.getLogger(__name__)


def requeue() -> None:
    """Only a batch job that still runs: one that was cancelled must stay so, and SLURM requeues a preempted one."""
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # An array's last task has the id of the whole array.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    with contextlib.suppress(FileNotFoundError):
        state = subprocess.run(["scontrol", "show", "job", job], capture_output=True, text=True).stdout.split()
        if "JobState=RUNNING" not in state or "BatchFlag=0" in state:
            return
        log.info(f"requeueing SLURM job {job}")
        if not subprocess.run(["scontrol", "requeue", job]).returncode:
            return
    log.warning(f"warning: scontrol could not requeue job {job}. Submit it again with the same run_dir.")
