"""The bytes on the link between two nodes of four ranks, in real runs. It needs root, and `-s` shows the figures."""

import contextlib
import ctypes
import json
import os
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from clusters import Host
from launching import forked
from lightning import Callback

from samestep import cli

pytestmark = pytest.mark.cluster
PER_NODE, STEPS = 4, 4


class Meter(Callback):
    """Keeps the most that either node has sent in a step, headers included, as the mean of all steps but the first."""

    def on_train_batch_end(self, trainer, task, *_):
        dist.barrier()
        wire = psutil.net_io_counters(pernic=True)["wire"]
        if trainer.global_step == 1:
            self.first = wire
        elif trainer.global_step == STEPS and trainer.global_rank == 0:
            most = max(wire.bytes_sent - self.first.bytes_sent, wire.bytes_recv - self.first.bytes_recv)
            gradient = sum(weight.nbytes for weight in task.parameters() if weight.requires_grad)
            Path(trainer.default_root_dir, "sent.json").write_text(json.dumps(most / (STEPS - 1) / gradient))
        dist.barrier()


@pytest.fixture(scope="module")
def nodes():
    with contextlib.ExitStack() as stack:
        hosts = [Host(f"traffic{number}", stack) for number in (1, 2)]
        hosts[0].ip("link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", hosts[1].name)
        for number, host in enumerate(hosts, start=1):
            host.ip("address", "add", f"10.98.0.{number}/24", "dev", "wire")
            host.ip("link", "set", "wire", "up")
        yield [host.name for host in hosts]


def _on_its_node(names, arguments):
    node, local_rank = divmod(int(os.environ["RANK"]), PER_NODE)
    with Path("/run/netns", names[node]).open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ |= {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(PER_NODE), "GLOO_SOCKET_IFNAME": "wire"}
    cli.main(arguments)


def gradients_sent(nodes, path, *settings):
    job = [*settings, "+callbacks.meter={_target_:test_traffic.Meter}", f"trainer.max_steps={STEPS}", "logger=none"]
    job += ["data.global_batch_size=24", "trainer.limit_val_batches=0", "trainer.enable_checkpointing=false"]
    run = forked("train", *job, path=path, ranks=2 * PER_NODE, main=partial(_on_its_node, nodes)).ok()
    assert "8 CPU ranks" in run.output and "over 2 nodes" in run.output
    return json.loads((path / "sent.json").read_text())


def test_a_node_sends_no_more_than_under_a_ring(nodes, image, tmp_path):
    ring = gradients_sent(nodes, tmp_path / "ring", *image, "trainer.deterministic=false")
    assert ring == pytest.approx(2 * 7 / 8, rel=0.1)
    for k, settings in {8: [], 11: ["trainer.micro_batches=11"]}.items():
        ours = gradients_sent(nodes, tmp_path / str(k), *image, *settings)
        print(f"\nK = {k}: a node sends {ours:.2f} gradients in a step, {ours / ring:.2f} times a ring's {ring:.2f}")
        assert 1 <= ours <= 1.1 * ring
