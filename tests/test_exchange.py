"""The sum between real ranks."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import stand_in
import torch
import torch.distributed as dist
from launching import forked, train
from probes import probe
from test_stand_in import _drains
from test_tree import by_halves, folded

from samestep import cli
from samestep.batching.tree import tree_of
from samestep.distributed import group
from samestep.distributed.settings import WatchdogSettings
from samestep.distributed.topology import find_topology
from samestep.parallel.exchange import Exchange, ThreadLane

slow = pytest.mark.slow
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64)


def on_ranks(check, sizes, env=None):
    """`sizes` has the ranks of each node."""
    forked("", ranks=sum(sizes), main=partial(_join_and, check, sizes), env=env).ok()


def _join_and(check, sizes, _):
    topology, device, watchdog = find_topology(), torch.device("cpu"), WatchdogSettings({"collective_timeout": 60})
    if "STAND_IN" in os.environ:
        device = torch.device(stand_in.NAME, topology.rank)
        torch.accelerator.set_device_index(device)
    torch.set_num_threads(1)
    group.keep_to_this_node(topology)
    group.meet(topology, watchdog)
    group.connect(topology, device, watchdog)
    own = [size for size in sizes for _ in range(size)][topology.rank]
    group.connect_neighbours(topology._replace(local_size=own), device, watchdog)
    check()
    dist.barrier()


def some_leaves(leaves, length, dtype):
    """They span many orders of magnitude, so that another order would show, down to float16's subnormal numbers."""
    rng = torch.Generator().manual_seed(leaves * length)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    values = torch.randn(leaves, length, generator=rng, dtype=wide)
    values *= 10.0 ** torch.randint(-7, 3, (leaves, length), generator=rng)
    values[:, 5::7] = -0.0
    return list(values.to(dtype))


def added(branch):
    if isinstance(branch, tuple):
        return added(branch[0]) + added(branch[1])
    return branch.clone()


def own_nodes(values):
    share = tree_of(len(values), dist.get_world_size()).shares[dist.get_rank()]
    branches = folded(values[share.first : share.first + len(share.merges)], share.merges)
    return [added(branch) for branch in branches] or [torch.full_like(values[0], torch.nan)]


def _many_sums_at_once():
    exchange, started = Exchange(), []
    for leaves in (1, 2, 3, 5, 6, 11, 24):
        for number, length in enumerate((1000, 1, 65, 0, 2049)):
            values = some_leaves(leaves, length, DTYPES[(leaves + number) % len(DTYPES)])
            nodes = own_nodes(values)
            exchange.start(leaves, nodes)
            started.append((nodes[0], values))
    exchange.wait()
    for total, values in started:
        expected = by_halves(values, torch.add)
        assert total.view(torch.uint8).equal(expected.view(torch.uint8)), (len(values), total.shape, total.dtype)


@pytest.mark.parametrize(
    "sizes", [(2,), (3, 3), *(pytest.param(each, marks=slow) for each in [(5,), (4, 2), (4, 4)])], ids=str
)
def test_real_ranks_get_the_bits_of_one_process(sizes):
    on_ranks(_many_sums_at_once, sizes)


def _one_rank_is_late():
    """The last rank starts only once the others have got past all their starts, and past another collective."""
    exchange, values = Exchange(), some_leaves(4, 300, torch.float32)
    buckets = [own_nodes(values) for _ in range(4)]
    is_late = dist.get_rank() == 2
    if is_late:
        dist.barrier()
    for nodes in buckets:
        exchange.start(4, nodes)
    if not is_late:
        dist.barrier()
    exchange.wait()
    assert all(nodes[0].equal(by_halves(values, torch.add)) for nodes in buckets)


def test_starting_waits_for_no_rank_and_holds_up_no_other_collective():
    on_ranks(_one_rank_is_late, (3,))


def _streams():
    """A read drains the stand-in if its stream has been made to wait for the backward pass."""
    exchange, values = Exchange(), some_leaves(5, 300, torch.float32)
    first, second = ([node.to(stand_in.NAME) for node in own_nodes(values)] for _ in range(2))
    torch.ones(2, device=stand_in.NAME, requires_grad=True).square().sum().backward()
    assert _drains(partial(exchange.start, 5, first)) == []
    with torch.Stream(stand_in.NAME):
        exchange.start(5, second)
        assert _drains(second[0].tolist) == [False]
        assert _drains(exchange.wait) == []
        assert _drains(second[0].tolist) == [True]
    assert second[0].cpu().equal(by_halves(values, torch.add))


@slow
def test_on_a_gpu_a_sum_follows_its_stream_which_follows_it_only_in_the_end():
    on_ranks(_streams, (3,), stand_in.environment(3))


@slow
def test_a_rank_that_dies_among_many_sums_is_named(text, tmp_path):
    fault = probe("Fault", action="SIGKILL", step=1, rank=2, at="backward")
    run = train(tmp_path, *text, fault, "strategy.bucket_cap_mb=0.002", layout=(4, 1))
    assert "rank 2 on " in run.last_line and "died" in run.last_line, run.output
    assert run.code == -signal.SIGKILL


def test_no_sum_runs_after_one_that_failed():
    lane, ran = ThreadLane(), []
    lane.run(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        lane.run(lambda: ran.append(1))()
    assert not ran


def _policies():
    names = {}
    for task in Path("/proc/self/task").iterdir():
        names.setdefault((task / "comm").read_text().strip(), set()).add(os.sched_getscheduler(int(task.name)))
    assert names["gloo_tcp_loop"] == {os.SCHED_BATCH}
    assert os.sched_getscheduler(0) == os.SCHED_OTHER


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="Linux's scheduler")
def test_only_gloos_threads_wait_for_their_turn_on_a_core():
    on_ranks(_policies, (2,))


def _on_nodes_of(per_node, arguments):
    os.environ |= {"LOCAL_RANK": str(int(os.environ["RANK"]) % per_node), "LOCAL_WORLD_SIZE": str(per_node)}
    cli.main(arguments)


@slow
@pytest.mark.parametrize(
    ("per_node", "settings", "words"),
    [
        (3, ["trainer.micro_batches=3"], None),
        (
            3,
            ["trainer.micro_batches=12"],
            "a rank sends 2.0 times the bytes of a ring all-reduce. With trainer.micro_batches=3,",
        ),
        (1, ["data.micro_batch_tokens=1"], "so 2 or 4 nodes suit it better than 3"),
    ],
)
def test_a_layout_that_sends_much_more_than_a_ring_says_so(text, per_node, settings, words, tmp_path):
    job = [*text, *settings, "data.global_batch_size=12", "trainer.max_steps=1", "logger=none"]
    main, loopback = partial(_on_nodes_of, per_node), {"GLOO_SOCKET_IFNAME": "lo"}
    run = forked("train", *job, path=tmp_path, ranks=3, main=main, env=loopback).ok()
    lines = [line for line in run.output.splitlines() if "ring all-reduce" in line]
    assert [words in line for line in lines] == [True] * bool(words), run.output
