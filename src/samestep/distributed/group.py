"""Joining the process group. It comes before Lightning, so that ranks first agree on one run directory."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import environments

from samestep.distributed.settings import WatchdogSettings
from samestep.distributed.topology import RENDEZVOUS, Topology
from samestep.errors import UserError

LEAST_PATIENCE = 120  # seconds; ranks can be this far apart after importing from a cold shared disk
FOR_EVER = timedelta(days=20)
_store: dist.Store | None = None


def environment(topology: Topology) -> environments.ClusterEnvironment:
    if topology.launcher == "slurm":
        return environments.SLURMEnvironment(auto_requeue=False)
    if topology.launcher == "torchrun" and environments.TorchElasticEnvironment.detect():
        return environments.TorchElasticEnvironment()
    return environments.LightningEnvironment()


def join(topology: Topology, device: torch.device, watchdog: WatchdogSettings, needs_group: bool) -> None:
    global _store
    if device.type == "cuda":
        torch.cuda.set_device(device)
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # NCCL's flight recorder
    if not needs_group:
        return
    if topology.launcher == "slurm":
        cluster = environment(topology)
        os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
    patience = timedelta(seconds=max(watchdog.timeout or watchdog.collective_timeout, LEAST_PATIENCE))
    store: dist.Store = dist.HashStore()
    try:
        if topology.size > 1:
            url = os.environ.get(RENDEZVOUS, "env://")
            store = next(dist.rendezvous(url, topology.rank, topology.size, timeout=patience))[0]
        if topology.nodes == 1:  # torchrun may hand a restarted job the old store, with the dead ranks' addresses.
            store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        store.set(f"joined/{topology.rank}", "")
        store.wait([f"joined/{rank}" for rank in range(topology.size)], patience)
    except RuntimeError as error:
        missing = [str(rank) for rank in range(topology.size) if not store.check([f"joined/{rank}"])]
        who = f"rank {', '.join(missing)}" if str(topology.rank) not in missing else "some ranks"
        raise UserError(
            f"{who} did not join within {patience.seconds} s ({str(error).splitlines()[0][:200]}). "
            "Check that every node started the job and can reach the first one."
        ) from error
    _store = store
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=topology.rank,
        world_size=topology.size,
        timeout=timedelta(seconds=watchdog.collective_timeout),
        device_id=device if device.type == "cuda" else None,
    )


@contextlib.contextmanager
def in_turn(topology: Topology, despite: type[Exception] | tuple[()] = (), name: str = "prepared") -> Iterator[None]:
    """Run the block on each node's first rank, then on the others, and leave it together. A job uses each `name` once.

    Preparing data can take hours, so this waits in the store, where no collective's timeout applies.
    The watchdog still ends a job in which no rank gets anywhere.
    """
    if _store is None:
        yield
        return
    if topology.local_rank:
        _store.wait([f"{name}/{topology.rank - topology.local_rank}"], FOR_EVER)
    failure = None
    try:
        yield
    except despite as error:
        failure = error
    _store.set(f"{name}/{topology.rank}", "")
    _store.wait([f"{name}/{rank}" for rank in range(topology.size)], FOR_EVER)
    if failure:
        raise failure
