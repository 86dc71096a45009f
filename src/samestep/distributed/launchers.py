"""Stopping in good order under SLURM and torchrun, and being started again by them, perhaps on other nodes."""

import contextlib
import json
import logging
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import psutil

from samestep import redact
from samestep.distributed.heartbeats import Activity
from samestep.processes import StopRequest

log = logging.getLogger(__name__)
LONGEST_STOP = 600  # seconds that a rank outlives torchrun, to finish its step and save
AGENT_LAG = 5  # seconds in which each node's torchrun learns that a node wants to join
SLOW_TO_SAVE = 200e6  # parameters. With Adam's state, they take 24 s at 100 MB/s
FLAG = "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2"


def torchrun_nodes() -> range:
    """The node counts that `--nnodes` allows, or none without it. torchrun tells its ranks only the present one."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return range(0)
    words = []
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            words += parent.cmdline()
    words += ["--nnodes", os.environ.get("PET_NNODES", "")]
    found = re.search(r"--nn\w*[= ](\d+):?(\d*)", " ".join(words))
    if not found:
        return range(0)
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def is_elastic() -> bool:
    return len(torchrun_nodes()) > 1


def may_be_restarted() -> bool:
    """By torchrun: after a failure, or when a node joins."""
    return _max_restarts() > 0 or is_elastic()


def _max_restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))


def announce_restart(file: TextIO) -> None:
    """Before a rank exits with any code but 0. torchrun cannot be told that a restart is useless, and reports none."""
    number, most = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) + 1, _max_restarts()
    if number <= most:
        note = f"note     torchrun will start the job again (restart {number} of {most}). Ctrl-C stops it"
        print(note, file=file, flush=True)


def tell_torchrun(failure: str) -> None:
    """It ends its own summary with this."""
    path, text = os.environ.get("TORCHELASTIC_ERROR_FILE"), redact.text(failure)
    if path:
        extra = {"py_callstack": text, "timestamp": str(int(time.time()))}
        Path(path).write_text(json.dumps({"message": {"message": text, "extraInfo": extra}}))


def was_requeued() -> bool:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0


def wait_for_torchrun(stop: StopRequest) -> None:
    """After a stop that another node's torchrun asked for. Ours would count an exit before its signal as a failure."""
    if is_elastic():
        _wait_for_signal(stop, AGENT_LAG)


def wait_for_slurm(stop: StopRequest) -> None:
    """After the loss of a node. SLURM requeues the job once it misses the node too, but not if a rank fails before."""
    if "SLURM_STEP_ID" not in os.environ or is_elastic() or "Requeue=1" not in (_describe_job() or ()):
        return
    config = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True).stdout
    found = re.search(r"SlurmdTimeout\s*= (\d+)", config)
    if found:
        _wait_for_signal(stop, 2 * int(found[1]) + 60)  # It asks the nodes only now and then.


def _wait_for_signal(stop: StopRequest, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not stop.signal and time.monotonic() < deadline:
        time.sleep(0.1)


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
    """On what would keep the job from outliving a node, or a model of this size from being saved at a signal."""
    env = os.environ
    if is_elastic() and not _max_restarts():
        yield "warning: torchrun goes on without a lost node only if it may restart the job. Give it --max-restarts=3"
    if is_elastic() and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        yield "warning: torchrun will fail if a node joins. Start it with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
    # SLURM kills what is left of a task once its first process has ended, so there the ranks cannot outlive torchrun.
    if "SLURM_STEP_ID" in env and "SIGUSR1" not in env.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "") and may_be_requeued():
        yield f"warning: SIGUSR1 would kill torchrun, and SLURM may then end the ranks before they save. Give it {FLAG}"
    if parameters > SLOW_TO_SAVE and not {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "PET_SHUTDOWN_TIMEOUT"} & env.keys():
        yield (
            "note     by default torchrun kills its ranks 30 s after a signal, which may cut a save short. "
            f"Start it with TORCH_ELASTIC_SHUTDOWN_TIMEOUT={LONGEST_STOP}"
        )
