"""A job outlives a node, under run_on_hosts.py, torchrun and SLURM. Run with `make test-cluster`, as root."""

import contextlib
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import clusters
import pytest
from clusters import run, wait_for
from launching import ROOT, Command, train
from lightning import Callback

from samestep.processes import INTERRUPTED

pytestmark = pytest.mark.cluster
WIRE = {"GLOO_SOCKET_IFNAME": "wire"}


class Pace(Callback):
    """Lets the test follow the job: it tells the number of ranks, and crawls until it is told to hurry."""

    def on_train_batch_end(self, trainer, *_):
        folder = Path(trainer.default_root_dir)
        if trainer.is_global_zero:
            with (folder / "taken").open("a") as file:
                file.write(f"{trainer.world_size} {trainer.global_step}\n")
        if not (folder / "hurry").exists():
            time.sleep(1)


def taken(path):
    """The ranks and the number of each step so far, repeated steps included."""
    with contextlib.suppress(FileNotFoundError):
        return [tuple(map(int, line.split())) for line in (path / "taken").read_text().splitlines()]
    return []


def until_it_trains(path, ranks, explain, steps=3):
    before = len(taken(path))
    wait_for(lambda: [size for size, _ in taken(path)[before:]].count(ranks) >= steps, explain=explain)


def layouts(finished):
    """The rank counts between which the result says that the run has moved."""
    return [(change["was"][0], change["now"][0]) for change in finished.result["changes"]]


@pytest.fixture(scope="module")
def plain_job(text):
    """Eight epochs of 15 steps."""
    settings = ["data.global_batch_size=2", "trainer.max_epochs=8", "checkpoint.every_n_steps=2", "data.num_workers=0"]
    return [*text, *settings, "trainer.log_every_n_steps=1", "logger=none"]


@pytest.fixture(scope="module")
def job(plain_job):
    return [*plain_job, "+callbacks.pace._target_=test_lost_nodes.Pace", "trainer.num_nodes=2", "trainer.devices=1"]


@pytest.fixture(scope="module")
def unbroken(plain_job, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), *plain_job, layout=(2, 1)).ok()


def assert_unharmed(finished, unbroken):
    assert (finished.result["digest"], finished.lines) == (unbroken.result["digest"], unbroken.lines)


@pytest.fixture
def network(tmp_path):
    with clusters.ssh_hosts(tmp_path) as found:
        yield found


def on_hosts(network, path, *arguments):
    login, nodes, ssh = network
    script = (*login.inside, sys.executable, ROOT / "scripts/run_on_hosts.py")
    program = (*script, "--hosts", ",".join(node.address for node in nodes), "--devices=1", f"--ssh={ssh}")
    return Command(*arguments, path=path, program=program, cwd=path.parent, env=WIRE)


def assert_nothing_is_left(nodes):
    wait_for(lambda: not any(node.job_processes() for node in nodes), 90)


def test_over_ssh_the_first_host_dies_silently_and_comes_back(network, job, unbroken, tmp_path):
    path, nodes = tmp_path / "run", network[1]
    with on_hosts(network, path, *job, "watchdog.timeout=100") as script:
        until_it_trains(path, 2, script.text)
        nodes[0].cut_off()
        nodes[0].crash()
        until_it_trains(path, 1, script.text)
        nodes[0].boot()
        until_it_trains(path, 2, script.text, steps=1)
        (path / "hurry").touch()
        finished = script.finish().ok()
    assert "a node is lost: rank 0 on" in finished.output and f"{nodes[0].address} is back" in finished.output
    assert layouts(finished) == [("2", "1"), ("1", "2")]
    assert "it lost a node: rank 0 on" in (path / "report.html").read_text()
    assert_unharmed(finished, unbroken)
    assert_nothing_is_left(nodes)
    steps = taken(path)
    last_alone = max(place for place, (ranks, _) in enumerate(steps) if ranks == 1)
    assert steps[last_alone + 1][1] == steps[last_alone][1] + 1, "taking the host back repeated a step"


def test_over_ssh_a_real_error_ends_the_job(network, job, tmp_path):
    path, (_, nodes, ssh) = tmp_path / "run", network
    with on_hosts(network, path, f"--ssh={ssh.replace('/user', '/host')}", *job) as script:
        assert f"no passwordless login to {nodes[0].address}" in script.finish().last_line and not path.exists()
    with on_hosts(network, path, "--max-restarts=1", *job, "trainer.max_epoch=1") as script:
        failed = script.finish()
    assert failed.code == 1 and "Did you mean trainer.max_epochs?" in failed.output
    assert "the job failed" in failed.last_line and "is lost" not in failed.output
    assert_nothing_is_left(nodes)


def test_over_ssh_the_first_host_lives_on_behind_a_cut_link_and_ctrl_c_saves(network, job, unbroken, tmp_path):
    path, nodes = tmp_path / "run", network[1]
    with on_hosts(network, path, *job, "watchdog.timeout=8") as script:
        until_it_trains(path, 2, script.text)
        nodes[0].cut_off()
        until_it_trains(path, 1, script.text, steps=1)
        os.killpg(script.process.pid, signal.SIGINT)
        stopped = script.finish()
    assert "Check the network" in stopped.output
    assert stopped.code == INTERRUPTED and stopped.checkpoint()["global_step"] == taken(path)[-1][1]
    (path / "hurry").touch()
    assert_unharmed(train(path, *job, "trainer.num_nodes=1").ok(), unbroken)
    assert_nothing_is_left(nodes)


def torchrun(node, path, job):
    """The manual's command, with shorter waits."""
    store = [f"--rdzv-endpoint={path}.store", "--rdzv-conf=store_type=file,last_call_timeout=15", "--rdzv-id=1"]
    options = ["--nnodes=1:2", "--max-restarts=1", "--rdzv-backend=c10d", *store, f"--local-addr={node.address}"]
    program = (*node.inside, sys.executable, "-m", "torch.distributed.run", *options, ROOT / "train.py")
    return Command(*job, path=path, program=program, env=WIRE | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})


def test_under_torchrun_a_node_is_killed_for_good_before_the_first_save(network, job, unbroken, tmp_path):
    path, nodes = tmp_path / "run", network[1]
    job = [*job, "checkpoint.every_n_steps=null"]
    with torchrun(nodes[0], path, job) as survivor, torchrun(nodes[1], path, job):
        until_it_trains(path, 2, survivor.text)
        nodes[1].crash()
        (path / "hurry").touch()
        finished = survivor.finish().ok()
    assert "it lost a node: rank 1 on" in finished.result["warnings"][0] and (1, 1) in taken(path)
    assert_unharmed(finished, unbroken)
    steps = taken(path)
    with torchrun(nodes[1], path, job) as late:
        assert "RendezvousClosedError" in late.finish().output and taken(path) == steps


@pytest.fixture
def slurm():
    settings = {"SlurmdTimeout": 25, "KillWait": 3, "ReturnToService": 1}
    with tempfile.TemporaryDirectory() as folder, clusters.slurm(Path(folder), **settings) as prefix:
        yield prefix


def test_slurm_requeues_onto_the_node_that_is_left_and_then_onto_both(slurm, job, unbroken, tmp_path):
    """srun would give up on the lost node's task, and fail the job, before SLURM misses the node."""
    path, console = tmp_path / "run", tmp_path / "console"
    console.touch()
    shape = ["--nodes=1-2", "--cpus-per-task=1", "--gres=none", f"--output={console}"]
    program = (*slurm, "sbatch", "--wait", *shape, "scripts/train.sbatch")
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with Command(*job, path=path, program=program, cwd=ROOT, env=env) as submission:
        until_it_trains(path, 2, console.read_text)
        slurm.crash("node2")
        until_it_trains(path, 1, console.read_text)
        slurm.boot("node2")
        wait_for(lambda: run(*slurm, "sinfo", "-h", "-pnormal", "-nnode2", "-o%t") == "idle")
        run(*slurm, "scancel", "--signal=USR1", "--user=root")
        until_it_trains(path, 2, console.read_text, steps=1)
        (path / "hurry").touch()
        finished = submission.finish().ok()
    assert "a node is lost: rank 1 on" in console.read_text() and layouts(finished) == [("2", "1"), ("1", "2")]
    assert_unharmed(finished, unbroken)


def test_a_submitted_job_goes_on_without_the_node_of_its_batch_script(slurm, job, unbroken, tmp_path):
    settings = ["cluster=slurm", "cluster.min_nodes=1", "trainer.accelerator=cpu"]
    with Command(*job, *settings, path=tmp_path, program=(*slurm, sys.executable, ROOT / "train.py")) as submission:
        until_it_trains(tmp_path, 2, submission.text)
        slurm.crash("node1")
        until_it_trains(tmp_path, 1, submission.text, steps=1)
        (tmp_path / "hurry").touch()
        finished = submission.finish().ok()
    assert layouts(finished) == [("2", "1")]
    assert_unharmed(finished, unbroken)


@pytest.mark.parametrize(
    ("options", "ranks_and_cores"),
    [
        (["--nodes=1-2", "--gres=gpu:2", "--cpus-per-task=2"], ["2(x2) 1"] * 4),
        (["--nodes=2", "--gres=gpu:2", "--ntasks-per-node=1", "--cpus-per-task=2"], ["1(x2) 2"] * 2),
    ],
)
def test_the_batch_script_starts_a_rank_for_each_gpu_unless_it_is_given_tasks(
    slurm, options, ranks_and_cores, tmp_path
):
    (tmp_path / "python").write_text('#!/bin/sh\necho "$SLURM_STEP_TASKS_PER_NODE $SLURM_CPUS_PER_TASK"\n')
    (tmp_path / "python").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    run(
        *slurm, "sbatch", "--wait", *options, f"--output={tmp_path / 'console'}", ROOT / "scripts/train.sbatch", env=env
    )
    assert (tmp_path / "console").read_text().splitlines() == ranks_and_cores
