"""A job outlives a node, under run_on_hosts.py, torchrun and SLURM. Run with `make test-cluster`, as root."""

import contextlib
import os
import re
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

import clusters
import pytest
from clusters import PATH, run, wait_for
from launching import ROOT, Command, train
from lightning import Callback

from samestep.processes import INTERRUPTED

pytestmark = pytest.mark.cluster
WIRE = {"GLOO_SOCKET_IFNAME": "wire"}
LAST_CALL = 10  # seconds. Two nodes that start together must be no further apart, and each loss costs that long
LOST = "was started again after this failure: a node is lost: rank"


class Pace(Callback):
    """Lets the test follow the job: it tells the number of ranks, and goes ever slower until told to hurry."""

    pause = 0.0

    def on_train_batch_end(self, trainer, *_):
        folder = Path(trainer.default_root_dir)
        if trainer.is_global_zero:
            with (folder / "taken").open("a") as file:
                file.write(f"{trainer.world_size} {trainer.global_step}\n")
        if not (folder / "hurry").exists():
            self.pause = min(self.pause + 0.1, 3)
            time.sleep(self.pause)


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
    program += (f"--last-call={LAST_CALL}",)
    return Command(*arguments, path=path, program=program, cwd=path.parent, env=WIRE)


def assert_nothing_is_left(nodes):
    wait_for(lambda: not any(node.job_processes() for node in nodes), 90)


def test_over_ssh_the_first_host_is_cut_off_and_comes_back(network, job, unbroken, tmp_path):
    """Its rank lives on behind the cut, with the directory's lock, and nothing that it prints gets through."""
    path, nodes = tmp_path / "run", network[1]
    with on_hosts(network, path, *job, "watchdog.timeout=12") as script:
        until_it_trains(path, 2, script.text)
        nodes[0].cut_off()
        until_it_trains(path, 1, script.text)
        nodes[0].crash()
        nodes[0].boot()
        until_it_trains(path, 2, script.text, steps=1)
        (path / "hurry").touch()
        finished = script.finish().ok()
    assert "Check the network" in finished.output and f"{nodes[0].address} is back" in finished.output
    assert "Check the network" in (path / "report.html").read_text()
    assert layouts(finished) == [("2", "1"), ("1", "2")]
    assert_unharmed(finished, unbroken)
    assert_nothing_is_left(nodes)
    steps = taken(path)
    last_alone = max(place for place, (ranks, _) in enumerate(steps) if ranks == 1)
    assert steps[last_alone + 1][1] == steps[last_alone][1] + 1, "taking the host back repeated a step"


def test_over_ssh_a_real_error_ends_the_job_and_ctrl_c_saves(network, job, tmp_path):
    path, (_, nodes, ssh) = tmp_path / "run", network
    with on_hosts(network, path, f"--ssh={ssh.replace('/user', '/host')}", *job) as script:
        assert f"no passwordless login to {nodes[0].address}" in script.finish().last_line and not path.exists()

    with on_hosts(network, path, "--max-restarts=1", *job, "trainer.max_epoch=1") as script:
        failed = script.finish()
    assert failed.code == 1 and "Did you mean trainer.max_epochs?" in failed.output
    assert "(restart 1 of 1)" in failed.output and "(restart 2" not in failed.output
    assert "the job failed" in failed.last_line and "is lost" not in failed.output

    with on_hosts(network, path, *job, "checkpoint.every_n_steps=null") as script:
        until_it_trains(path, 2, script.text)
        os.killpg(script.process.pid, signal.SIGINT)
        stopped = script.finish()
    assert stopped.code == INTERRUPTED and stopped.checkpoint()["global_step"] == taken(path)[-1][1]
    assert_nothing_is_left(nodes)


def torchrun(node, path, job):
    """The manual's command, for two small nodes that have no names."""
    manual = (ROOT / "docs/guides/machines.md").read_text().replace("\\\n", "")
    line = re.search(r"(?m)^(.* torchrun --nnodes=2:4 .*) -m samestep train", manual)[1]
    ours = {
        "--nnodes=2:4 --nproc-per-node=4": f"--nnodes=1:2 --nproc-per-node=1 --local-addr={node.address}",
        "/shared/big": str(path),
        "store_type=file": f"store_type=file,last_call_timeout={LAST_CALL}",
    }
    for old, new in ours.items():
        line = line.replace(old, new)
    program = (*node.inside, "env", *shlex.split(line), ROOT / "train.py")
    return Command(*job, path=path, program=program, env=WIRE | PATH)


def test_under_torchrun_the_first_node_dies_and_comes_back_and_the_other_dies_silently(
    network, job, unbroken, tmp_path
):
    """The first loss comes before any save."""
    path, nodes = tmp_path / "run", network[1]
    job = [*job, "checkpoint.every_n_steps=null", "watchdog.timeout=100"]
    with torchrun(nodes[0], path, job), torchrun(nodes[1], path, job) as second:
        until_it_trains(path, 2, second.text)
        nodes[0].crash()
        until_it_trains(path, 1, second.text)
        with torchrun(nodes[0], path, job) as first:
            until_it_trains(path, 2, first.text)
            nodes[1].cut_off()
            nodes[1].crash()
            (path / "hurry").touch()
            finished = first.finish().ok()
    warnings = "\n".join(finished.result["warnings"])
    assert f"{LOST} 0 on" in warnings and f"{LOST} 1 on" in warnings and (1, 1) in taken(path)
    assert_unharmed(finished, unbroken)
    assert_nothing_is_left(nodes)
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
    with Command(*job, path=path, program=program, cwd=ROOT, env=PATH) as submission:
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
