"""Promise 5: signals end in a checkpoint, and a failure ends the job with the right rank named."""

import ctypes
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from launching import ROOT, Command, assert_same_run, command, distance, forked, train
from probes import probe

from samestep import cli
from samestep.distributed.heartbeats import Heartbeats
from samestep.processes import INTERRUPTED, STOP_SIGNALS

ENDLESS = ["trainer.max_steps=100000", "scheduler=constant"]
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.mark.slow
def test_twenty_signals_at_random_moments(text, tmp_path):
    """To one rank, or to every rank and loader worker. Steps take milliseconds, and every third is validated."""
    job, heartbeats, rng, step = (
        [*text, *ENDLESS, "data.num_workers=1"],
        Heartbeats(tmp_path / "run"),
        random.Random(0),
        0,
    )
    for number in range(20):
        earlier = heartbeats.read(1).pid
        with ThreadPoolExecutor() as pool:
            running = pool.submit(train, heartbeats.run_dir, *job, layout=(2, 1))
            while not running.done() and (heartbeats.read(1).pid in (0, earlier) or heartbeats.read(1).step <= step):
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.1))
            ranks = [psutil.Process(heartbeats.read(rank).pid) for rank in range(2)]
            everyone = [*ranks, *(worker for rank in ranks for worker in rank.children())]
            for process in [ranks[:1], ranks[1:], everyone][number % 3]:
                process.send_signal(STOP_SIGNALS[number % 4])
            run = running.result()
        assert run.code == INTERRUPTED, run.output
        assert run.result["status"] == "interrupted"
        assert run.result["step"] == run.checkpoint()["global_step"] > step
        step = run.result["step"]
    end = [*text, "scheduler=constant", f"trainer.max_steps={step + 1}"]
    assert_same_run(*(train(tmp_path / name, *end, layout=(2, 1)).ok() for name in ("run", "reference")))


def test_a_signal_during_validation_does_not_lose_it(text, tmp_path):
    job = [*text, "data.eval_batch_size=2"]
    stop = probe("Fault", action="SIGUSR1", step=6, at="validation", rank=1)
    run = train(tmp_path / "run", *job, stop, layout=(2, 1))
    assert (run.code, run.result["step"], len(run.series("val/loss"))) == (INTERRUPTED, 6, 1)
    assert_same_run(*(train(tmp_path / name, *job, layout=(2, 1)).ok() for name in ("run", "reference")))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"action": "raise", "rank": 2}, "failed after step 4, while training: ValueError: planted"),
        ({"action": "raise", "rank": 1, "step": 3, "at": "validation"}, "while evaluating"),
        ({"action": "SIGKILL", "rank": 0}, "died"),
        ({"action": "worker", "rank": 1}, "DataLoader worker"),
        ({"action": "sleep", "rank": 1}, "is behind after step 4"),
        ({"action": "sleep", "rank": 2, "at": "backward"}, "is behind"),
        ({"action": "sleep", "rank": 0, "step": 3, "at": "save"}, "while saving"),
        ({"action": "drift", "rank": 0}, "holds other weights than rank 1 at step 5"),
    ],
)
def test_the_culprit_is_named_under_an_outside_launcher(text, fault, words, tmp_path):
    settings = ["watchdog.timeout=4", "watchdog.replica_check_every_n_steps=5", "data.num_workers=1"]
    run = train(tmp_path, *text, *settings, probe("Fault", **{"step": 4} | fault), layout=(3, 1))
    assert run.code != 0 and run.result["status"] == "failed"
    assert run.last_line.startswith("error:") and f"rank {fault['rank']} on " in run.last_line.partition("(Found")[0]
    assert words in run.last_line and "Connection" not in run.output, run.output
    if fault["action"] in ("raise", "sleep"):
        assert "in fire" in run.output
    if fault["action"] == "sleep":
        assert all("run_rank" in Heartbeats(tmp_path).log(rank).read_text() for rank in range(3))


def test_a_lone_rank_that_hangs_is_ended(text, tmp_path):
    run = train(tmp_path, *text, "watchdog.timeout=3", probe("Fault", action="sleep", step=1))
    assert run.code == 1 and "is stuck after step 1" in run.last_line


@pytest.mark.slow
def test_the_collective_timeout_names_the_rank_too(text, tmp_path):
    settings = ["watchdog.timeout=null", "watchdog.collective_timeout=8"]
    run = train(tmp_path, *text, *settings, probe("Fault", action="sleep", step=1, rank=1), layout=(2, 1))
    assert "rank 1 on " in run.last_line and "is behind" in run.last_line


@pytest.mark.slow
def test_slow_work_that_moves_is_no_hang(text, tmp_path):
    job = [*text, "trainer.max_epochs=1", "data.eval_batch_size=1", "watchdog.timeout=3"]
    assert train(tmp_path, *job, probe("Slow", seconds=5), layout=(2, 1)).ok().result["status"] == "finished"


@pytest.mark.slow
def test_a_download_that_moves_is_no_hang(text, tmp_path):
    train(tmp_path, *text, "trainer.max_steps=1", "watchdog.timeout=3", probe("Listing", seconds=6)).ok()


def _with_a_flight_record_that_blocks(arguments):
    torch.distributed.get_backend = lambda *_: "nccl"
    torch._C._distributed_c10d._dump_nccl_trace = lambda: ctypes.PyDLL(None).sleep(3600)  # It keeps the GIL.
    cli.main(arguments)


@pytest.mark.slow
def test_a_flight_record_that_blocks_does_not_keep_a_failed_rank(text, tmp_path):
    job = [*text, probe("Fault", action="sleep", step=1), "watchdog.timeout=3", "strategy=ddp"]
    run = forked("train", *job, path=tmp_path, main=_with_a_flight_record_that_blocks)
    assert run.code == 1 and "is stuck after step 1" in run.result["error"]
    assert "in dump_flight_record" in Heartbeats(tmp_path).log(0).read_text()


def test_a_late_rank_finds_the_same_directory(text, tmp_path):
    run = train(None, *text, layout=(2, 1), env={"DELAY_1": "2", "WORK_IN": str(tmp_path)}).ok()
    (folder,) = (tmp_path / "runs").iterdir()
    assert str(folder) in run.output and len(list((folder / "logs").iterdir())) == 2


@pytest.mark.parametrize(("rank", "number", "words"), [(0, "SIGKILL", "killed by SIGKILL"), (1, "SIGSTOP", "silent")])
@pytest.mark.slow
def test_the_command_ends_a_job_whose_rank_is_gone(text, rank, number, words, tmp_path):
    settings = ["trainer.devices=2", "data.num_workers=1", "watchdog.timeout=5"]
    with Command(*text, *ENDLESS, *settings, path=tmp_path) as job:
        job.until_step(4)
        os.kill(job.pid(rank), signal.Signals[number])
        run = job.finish()
    assert run.code == 1 and run.result["status"] == "failed"
    assert f"rank {rank} on " in run.last_line and words in run.last_line, run.output


@pytest.mark.slow
def test_ctrl_c_a_second_run_and_a_killed_command(text, tmp_path):
    settings = [*text, *ENDLESS, "trainer.devices=2", "data.num_workers=1"]
    with Command(*settings, path=tmp_path) as job:
        job.until_step(4)
        second = command(*settings, path=tmp_path)
        assert second.code == 2 and f"another run is live in {tmp_path} (pid {job.pid(0)}" in second.last_line
        os.killpg(job.process.pid, signal.SIGINT)
        run = job.finish()
    assert (run.code, run.result["status"]) == (INTERRUPTED, "interrupted")
    step = run.result["step"]
    with Command(*settings, path=tmp_path) as job:
        job.until_step(step + 1)
        job.process.kill()
        job.finish()


@pytest.mark.slow
def test_torchrun_restarts_a_failed_job(text, tmp_path):
    job = [*text, "trainer.log_every_n_steps=1", "checkpoint.every_n_steps=1"]
    program = (*TORCHRUN, "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1", ROOT / "train.py")
    fault = probe("Fault", action="raise", step=4, rank=1, once=True)
    run = command(*job, fault, path=tmp_path / "run", program=program, env=LOOPBACK).ok()
    assert "resumed at step 4" in run.output
    assert distance(run.weights, train(tmp_path / "reference", *job, layout=(2, 1)).ok().weights) == 0


@pytest.mark.slow
def test_the_ranks_save_when_sigusr1_kills_torchrun(text, tmp_path):
    program = (*TORCHRUN, "--local-addr=127.0.0.1", "--nproc-per-node=2", ROOT / "train.py")
    settings = [*text, *ENDLESS, "trainer.limit_val_batches=0", probe("Dawdle", seconds=0.5)]
    with Command(*settings, path=tmp_path, program=program, env=LOOPBACK) as job:
        job.until_step(2)
        job.process.send_signal(signal.SIGUSR1)
        assert not psutil.wait_procs(job.processes(), timeout=60)[1]
        run = job.finish()
    assert run.result["status"] == "interrupted" and run.result["step"] == run.checkpoint()["global_step"] >= 2


def test_a_launcher_that_disagrees_with_the_config_is_refused(text, tmp_path):
    run = train(tmp_path, *text, "trainer.devices=4", layout=(2, 1))
    assert run.code == 2 and "started 2 ranks" in run.last_line and "1 x 4 = 4" in run.last_line
