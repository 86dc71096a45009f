"""Which rank this process is, who started it, and whether that is what the config asked for."""

import os
import re
from typing import NamedTuple

from samestep.errors import UserError
from samestep.settings import Settings

SUPERVISOR = "SAMESTEP_SUPERVISOR"  # the pid of the process that started the ranks
RENDEZVOUS = "SAMESTEP_RENDEZVOUS"  # the URL at which they meet


class Place(NamedTuple):
    launcher: str | None = None  # samestep, torchrun, slurm, or None for a lone process
    rank: int = 0
    local_rank: int = 0
    local_size: int = 1
    size: int = 1

    @property
    def nodes(self) -> int:
        return self.size // self.local_size


def find_place() -> Place:
    env = os.environ
    if "LOCAL_RANK" in env and "WORLD_SIZE" in env:
        size, local_rank = int(env["WORLD_SIZE"]), int(env["LOCAL_RANK"])
        launcher = "samestep" if SUPERVISOR in env else "torchrun"
        return Place(
            launcher, int(env.get("RANK", local_rank)), local_rank, int(env.get("LOCAL_WORLD_SIZE", size)), size
        )
    # A batch script or an interactive shell has SLURM's variables too, but is no task of a job step.
    if "SLURM_STEP_NUM_TASKS" in env and env.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        per_node = [int(count) for count in re.findall(r"(?:^|,)(\d+)", env["SLURM_STEP_TASKS_PER_NODE"])]
        if len(set(per_node)) > 1:
            raise UserError(
                f"SLURM spread the tasks unevenly ({env['SLURM_STEP_TASKS_PER_NODE']}). Set --ntasks-per-node."
            )
        ids = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
        return Place("slurm", *ids, per_node[0], int(env["SLURM_STEP_NUM_TASKS"]))
    return Place()


def asked_devices(config: Settings) -> int | None:
    """Ranks per node, or None for "auto"."""
    devices = config.trainer.devices
    return len(devices) if isinstance(devices, list) else None if devices in ("auto", -1) else devices


def check_place(place: Place, config: Settings) -> None:
    devices = asked_devices(config) or place.local_size
    nodes = place.nodes if config.trainer.num_nodes == "auto" else config.trainer.num_nodes
    if (nodes, devices) == (place.nodes, place.local_size) and nodes * devices == place.size:
        return
    fix = (
        f"--nodes={nodes} --ntasks-per-node={devices}"
        if place.launcher == "slurm"
        else f"--nnodes={nodes} --nproc-per-node={devices}"
    )
    raise UserError(
        f"{'SLURM' if place.launcher == 'slurm' else place.launcher} started {place.size} ranks ({place.nodes} nodes x "
        f"{place.local_size}), but trainer.num_nodes x trainer.devices is {nodes} x {devices} = {nodes * devices}. "
        f"Launch with {fix}, or leave both keys at auto."
    )
