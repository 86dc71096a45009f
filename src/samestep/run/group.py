"""Joining the process group. It comes before Lightning, so that ranks first agree on one run directory."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import environments

from samestep.errors import UserError
from samestep.run.place import RENDEZVOUS, Place
from samestep.settings import Settings

LEAST_PATIENCE = 120  # seconds; ranks can be this far apart after importing from a cold shared disk
FOR_EVER = timedelta(days=20)
_store: dist.Store | None = None


def environment(place: Place) -> environments.ClusterEnvironment:
    if place.launcher == "slurm":
        return environments.SLURMEnvironment(auto_requeue=False)
    if place.launcher == "torchrun" and environments.TorchElasticEnvironment.detect():
        return environments.TorchElasticEnvironment()
    return environments.LightningEnvironment()


def join(config: Settings, place: Place, device: torch.device) -> None:
    global _store
    if device.type == "cuda":
        torch.cuda.set_device(device)
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # NCCL's flight recorder
    if place.size == 1 and config.strategy.name == "auto":
        return
    if place.launcher == "slurm":
        cluster = environment(place)
        os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
    patience = timedelta(seconds=max(config.watchdog.timeout or config.watchdog.collective_timeout, LEAST_PATIENCE))
    store: dist.Store = dist.HashStore()
    try:
        if place.size > 1:
            url = os.environ.get(RENDEZVOUS, "env://")
            store = next(dist.rendezvous(url, place.rank, place.size, timeout=patience))[0]
        if place.nodes == 1:  # torchrun may hand a restarted job the old store, with the dead ranks' addresses.
            store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        store.set(f"joined/{place.rank}", "")
        store.wait([f"joined/{rank}" for rank in range(place.size)], patience)
    except RuntimeError as error:
        missing = [str(rank) for rank in range(place.size) if not store.check([f"joined/{rank}"])]
        who = f"rank {', '.join(missing)}" if str(place.rank) not in missing else "some ranks"
        raise UserError(
            f"{who} did not join within {patience.seconds} s ({str(error).splitlines()[0][:200]}). "
            "Check that every node started the job and can reach the first one."
        ) from error
    _store = store
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=place.rank,
        world_size=place.size,
        timeout=timedelta(seconds=config.watchdog.collective_timeout),
        device_id=device if device.type == "cuda" else None,
    )


@contextlib.contextmanager
def in_turn(place: Place, despite: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """Run the block on each node's first rank, then on the others, and leave it together. For one use in a job.

    Preparing data can take hours, so this waits in the store, where no collective's timeout applies.
    The watchdog still ends a job in which no rank gets anywhere.
    """
    if _store is None:
        yield
        return
    if place.local_rank:
        _store.wait([f"prepared/{place.rank - place.local_rank}"], FOR_EVER)
    failure = None
    try:
        yield
    except despite as error:
        failure = error
    _store.set(f"prepared/{place.rank}", "")
    _store.wait([f"prepared/{rank}" for rank in range(place.size)], FOR_EVER)
    if failure:
        raise failure
