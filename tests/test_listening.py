"""On one node, no rank listens beyond loopback."""

import ipaddress
import json
import os
import socket
from pathlib import Path

import psutil
import pytest
from launching import forked
from lightning import Callback

from samestep import cli
from samestep.distributed import group
from samestep.distributed.topology import RENDEZVOUS, find_topology


class Sockets(Callback):
    def on_train_start(self, trainer, _):
        found = [each.laddr for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        about = {"listening": found, "nccl": os.environ.get("NCCL_SOCKET_IFNAME")}
        Path(trainer.default_root_dir, f"sockets{trainer.global_rank}").write_text(json.dumps(about))


def as_under_srun(arguments):
    env = os.environ
    env["SLURM_PROCID"] = env["SLURM_LOCALID"] = env["RANK"]
    env |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_STEP_NODELIST": "127.0.0.1"}
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", RENDEZVOUS):
        del env[name]
    cli.main(arguments)


def test_two_ranks_under_srun(text, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = [*text, "logger=none", "trainer.max_steps=1", "+callbacks.sockets._target_=test_listening.Sockets"]
    env = {"MASTER_PORT": str(port), "NCCL_SOCKET_IFNAME": "ib0"}
    run = forked("train", *job, path=tmp_path, ranks=2, env=env, main=as_under_srun).ok()
    first, second = (json.loads((tmp_path / f"sockets{rank}").read_text()) for rank in range(2))
    assert ["127.0.0.1", port] in first["listening"] and second["listening"]
    assert all(ipaddress.ip_address(address).is_loopback for address, _ in first["listening"] + second["listening"])
    assert first["nccl"] == second["nccl"] == group.INTERFACE and "not NCCL_SOCKET_IFNAME=ib0" in run.output


@pytest.mark.parametrize("per_node", [{"LOCAL_WORLD_SIZE": "2"}, {}])
def test_ranks_that_may_be_on_several_nodes_keep_their_interface(per_node, monkeypatch):
    env = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "4", "GLOO_SOCKET_IFNAME": "wire", **per_node}
    monkeypatch.setattr(os, "environ", dict(env))
    group.keep_to_this_node(find_topology())
    assert os.environ == env and not group.may_hold_the_store(find_topology())
