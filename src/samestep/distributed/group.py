"""Joining the other ranks: first in a store, in which they agree on a run directory and on GPUs, then in a group.

It all comes before Lightning. The store comes first so that a log and the watchdog are there when NCCL starts.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import SLURMEnvironment

from samestep.distributed.settings import WatchdogSettings
from samestep.distributed.topology import RENDEZVOUS, Topology
from samestep.errors import UserError
from samestep.parallel.exchange import connect as connect_exchange
from samestep.report.kept_warnings import warn_early

ADDRESS = "127.0.0.1"
INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LEAST_PATIENCE = 120  # seconds; ranks can be this far apart after importing from a cold shared disk
FOR_EVER = timedelta(days=20)
_store: dist.Store | None = None
_exchanges = count()


def is_on_one_node(topology: Topology) -> bool:
    """Another launcher than torchrun may set its variables, and not say how many ranks a node has."""
    is_known = topology.launcher != "torchrun" or "LOCAL_WORLD_SIZE" in os.environ or topology.size == 1
    return is_known and topology.nodes == 1


def keep_to_this_node(topology: Topology) -> None:
    """Before gloo or NCCL start. Clusters set these variables for every job, with those of several nodes in mind."""
    if not is_on_one_node(topology):
        return
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if os.environ.get(name, INTERFACE) != INTERFACE and topology.rank == 0:
            print(f"note     on one node the ranks talk over loopback, and not {name}={os.environ[name]}", flush=True)
        os.environ[name] = INTERFACE


def may_hold_the_store(topology: Topology) -> bool:
    """Our own launcher's ranks meet in a file, and torchrun's as a rule in a store of its own."""
    is_given = RENDEZVOUS in os.environ or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return is_on_one_node(topology) and not is_given


def loopback_store(topology: Topology, patience: timedelta) -> dist.Store:
    """torch's server listens on every interface, whatever address it is given, unless it is handed its socket."""
    port, listening = int(os.environ["MASTER_PORT"]), None
    if topology.rank == 0:
        try:
            listening = socket.create_server((ADDRESS, port)).detach()
        except OSError as error:
            raise UserError(f"cannot listen on port {port}: {error.strerror}. Set another MASTER_PORT.") from error
    return dist.TCPStore(ADDRESS, port, topology.size, topology.rank == 0, patience, master_listen_fd=listening)


def meet(topology: Topology, watchdog: WatchdogSettings) -> None:
    global _store
    if topology.launcher == "slurm":
        _name_the_first_node()
        if topology.nodes > 1:
            _find_its_address()
    patience = timedelta(seconds=max(watchdog.timeout or watchdog.collective_timeout, LEAST_PATIENCE))
    store: dist.Store = dist.HashStore()
    try:
        if topology.size > 1 and may_hold_the_store(topology):
            store = loopback_store(topology, patience)
        elif topology.size > 1:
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


def _name_the_first_node() -> None:
    """Of the step, which may have only some of the job's nodes, and may run beside other steps."""
    env = os.environ
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
    port = 15000 + (int(env.get("SLURM_JOB_ID", 0)) + 997 * int(env.get("SLURM_STEP_ID", 0))) % 10000
    env.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
    env.setdefault("MASTER_PORT", str(port))


def _find_its_address() -> None:
    """SLURM's name for a node need not be a host name. torch would keep trying it until the job's patience ends."""
    name = os.environ["MASTER_ADDR"]
    if _resolves(name):
        return
    address = ""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        question = ["sinfo", "--noheader", "--all", f"--nodes={name}", "--format=%o"]
        address = subprocess.check_output(question, text=True, timeout=30).partition("\n")[0].strip()
    if address and _resolves(address):
        os.environ["MASTER_ADDR"] = address
    else:  # The name server may only be busy, so torch still tries.
        warn_early(f"warning: cannot resolve {name}. If the job waits, export MASTER_ADDR=<the first node's address>.")


def _resolves(host: str) -> bool:
    try:
        return bool(socket.getaddrinfo(host, None))
    except OSError:
        return False


def exchange(topology: Topology, value: Any) -> list[Any]:
    """Every rank's `value`, which JSON can hold, without a collective."""
    if _store is None:
        return [value]
    number = next(_exchanges)
    keys = [f"exchange{number}/{rank}" for rank in range(topology.size)]
    _store.set(keys[topology.rank], json.dumps(value))
    values = [json.loads(found) for found in _store.multi_get(keys)]
    _store.set(f"{keys[topology.rank]}/read", "")
    if topology.rank == 0:  # The store may be in this process, and what was read may make it exit.
        _store.wait([f"{key}/read" for key in keys])
    return values


def connect(topology: Topology, device: torch.device, watchdog: WatchdogSettings) -> None:
    """Make the process group. Given its device, NCCL connects at once."""
    if device.type != "cpu":
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # NCCL's flight recorder
    with _patient_threads(device):
        dist.init_process_group(
            dist.get_default_backend_for_device(device),
            store=_store,
            rank=topology.rank,
            world_size=topology.size,
            timeout=timedelta(seconds=watchdog.collective_timeout),
            device_id=None if device.type == "cpu" else device,
        )


def connect_neighbours(topology: Topology, device: torch.device, watchdog: WatchdogSettings) -> None:
    """For the sums of the fixed order."""
    with _patient_threads(device):
        connect_exchange(device, topology.local_size, timedelta(seconds=watchdog.collective_timeout))


@contextlib.contextmanager
def _patient_threads(device: torch.device) -> Iterator[None]:
    """The threads that gloo starts in this block do not take the core from another thread when they wake.

    Its socket thread spins on the lock of a sender that it has interrupted. Where all cores are busy, that lasts for a
    time slice, which is ten times the cost of a small sum.
    """
    is_changed = False
    if sys.platform == "linux" and device.type == "cpu" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_changed = True
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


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
