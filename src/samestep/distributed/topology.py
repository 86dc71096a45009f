"""Which rank this process is, who started it, and whether that is what the config asked for."""

import contextlib
import os
import re
from typing import NamedTuple

import psutil

from samestep.distributed.settings import DeviceSettings
from samestep.errors import UserError

RENDEZVOUS = "SAMESTEP_RENDEZVOUS"  # the URL at which the ranks of our own launcher meet


class Topology(NamedTuple):
    launcher: str | None = None  # samestep, torchrun, slurm, or None for a lone process
    rank: int = 0
    local_rank: int = 0
    local_size: int = 1
    size: int = 1

    @property
    def is_supervised(self) -> bool:
        """Whether the command's own process holds the run directory, and reports a failure."""
        return self.launcher == "samestep"

    @property
    def nodes(self) -> int:
        return self.size // self.local_size


def find_topology() -> Topology:
    env = os.environ
    if "LOCAL_RANK" in env and "WORLD_SIZE" in env:
        size, local_rank = int(env["WORLD_SIZE"]), int(env["LOCAL_RANK"])
        return Topology(
            launcher="torchrun",
            rank=int(env.get("RANK", local_rank)),
            local_rank=local_rank,
            local_size=int(env.get("LOCAL_WORLD_SIZE", size)),
            size=size,
        )
    if "SLURM_STEP_NUM_TASKS" in env and not _typed_into_a_shell():  # A batch script is in no step.
        per_node = [int(count) for count in re.findall(r"(?:^|,)(\d+)", env["SLURM_STEP_TASKS_PER_NODE"])]
        if len(set(per_node)) > 1:
            raise UserError(
                f"SLURM spread the tasks unevenly ({env['SLURM_STEP_TASKS_PER_NODE']}). Set --ntasks-per-node."
            )
        rank, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
        if "SLURM_NODEID" in env:  # A node's ranks must be neighbours, and --distribution=cyclic deals them out.
            rank = int(env["SLURM_NODEID"]) * per_node[0] + local_rank
        size = int(env["SLURM_STEP_NUM_TASKS"])
        return Topology(launcher="slurm", rank=rank, local_rank=local_rank, local_size=per_node[0], size=size)
    return Topology()


def _typed_into_a_shell() -> bool:
    """`srun --pty bash` is a step too, in which a command starts its own ranks.

    The job's name tells nothing of a step with several tasks: after `salloc`, every step is named "interactive".
    """
    env = os.environ
    if env["SLURM_STEP_NUM_TASKS"] == "1" and env.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        return True
    task = int(env.get("SLURM_TASK_PID", os.getpid()))
    # An `srun` that is typed into such a shell inherits SLURM_PTY_PORT, but its tasks have no terminal.
    with contextlib.suppress(psutil.Error):
        return "SLURM_PTY_PORT" in env and task != os.getpid() and psutil.Process(task).terminal() is not None
    return False


def asked_devices(trainer: DeviceSettings) -> int | None:
    """Ranks per node, or None for "auto"."""
    devices = trainer.devices
    if isinstance(devices, list):
        return len(devices)
    return None if devices == "auto" or devices == -1 else devices


def check_topology(topology: Topology, trainer: DeviceSettings, any_nodes: bool = False) -> None:
    devices = asked_devices(trainer) or topology.local_size
    nodes = trainer.num_nodes
    if nodes == "auto" or any_nodes:
        nodes = topology.nodes
    if (nodes, devices) == (topology.nodes, topology.local_size) and nodes * devices == topology.size:
        return
    if topology.launcher == "slurm":
        launcher, fix = "SLURM", f"--nodes={nodes} --ntasks-per-node={devices}"
    else:
        launcher, fix = "torchrun", f"--nnodes={nodes} --nproc-per-node={devices}"
    raise UserError(
        f"{launcher} started {topology.size} ranks ({topology.nodes} nodes x {topology.local_size}), but "
        f"trainer.num_nodes x trainer.devices is {nodes} x {devices} = {nodes * devices}. "
        f"Launch with {fix}, or leave both keys at auto."
    )
