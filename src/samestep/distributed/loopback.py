"""Ranks on one node talk over loopback. Neither the store, gloo nor NCCL asks who is calling."""

import os
import socket
import sys
from datetime import timedelta

import torch.distributed as dist

from samestep.distributed.topology import RENDEZVOUS, Topology
from samestep.errors import UserError

ADDRESS = "127.0.0.1"
INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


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


def store(topology: Topology, patience: timedelta) -> dist.Store:
    """torch's server listens on every interface, whatever address it is given, unless it is handed its socket."""
    port, listening = int(os.environ["MASTER_PORT"]), None
    if topology.rank == 0:
        try:
            listening = socket.create_server((ADDRESS, port)).detach()
        except OSError as error:
            raise UserError(f"cannot listen on port {port}: {error.strerror}. Set another MASTER_PORT.") from error
    return dist.TCPStore(ADDRESS, port, topology.size, topology.rank == 0, patience, master_listen_fd=listening)
