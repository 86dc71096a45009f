"""Stopping in good order under torchrun, which a signal can end before its ranks."""

import os
import signal
import time
from collections.abc import Iterator

from samestep.distributed.heartbeats import Activity
from samestep.distributed.requeue import may_be_requeued
from samestep.processes import StopRequest

LONGEST_STOP = 600  # seconds that a rank outlives torchrun, to finish its step and save
SLOW_TO_SAVE = 200e6  # parameters. With Adam's state, they take 24 s at 100 MB/s
FLAG = "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2"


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
