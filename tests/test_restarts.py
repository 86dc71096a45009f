"""What the ranks do for a launcher that starts them again, perhaps on other nodes. test_lost_nodes.py has real ones."""

import faulthandler
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from clusters import wait_for
from launching import train
from probes import probe

from samestep.distributed import launchers, watchdog
from samestep.distributed.heartbeats import Activity, Heartbeat, Heartbeats
from samestep.distributed.topology import Topology
from samestep.errors import UserError
from samestep.processes import INTERRUPTED
from samestep.run import directory
from samestep.run.directory import RunDirectory

ELASTIC = {"TORCHELASTIC_RUN_ID": "job", "PET_NNODES": "1:2"}


@pytest.mark.parametrize(
    ("options", "nodes"),
    [(["--nnodes=2:4"], [2, 3, 4]), (["--nnodes", "1:2"], [1, 2]), (["--nnode=3"], [3]), ([], [])],
)
def test_the_range_of_nodes_is_found_on_the_launchers_command_line(options, nodes):
    code = "from samestep.distributed.launchers import torchrun_nodes; print(list(torchrun_nodes()))"
    launcher = ["sh", "-c", f'"$0" -c "{code}"; true', sys.executable, *options]
    env = os.environ | {"TORCHELASTIC_RUN_ID": "job"}
    assert subprocess.run(launcher, env=env, capture_output=True, text=True).stdout.strip() == str(nodes)


@pytest.mark.parametrize(
    ("env", "setting"),
    [({}, "trainer.num_nodes=2"), (ELASTIC, "trainer.num_nodes=3"), (ELASTIC, "trainer.devices=4")],
)
def test_a_plain_mismatch_is_refused(text, env, setting, tmp_path):
    run = train(tmp_path, *text, setting, layout=(2, 1), env=env)
    assert run.code == 2 and "torchrun started 2 ranks" in run.last_line


def test_an_elastic_job_needs_a_run_dir(text):
    run = train(None, *text, layout=(2, 1), env=ELASTIC)
    assert run.code == 2 and "Set run_dir" in run.last_line


def test_settings_with_which_torchrun_cannot_outlive_a_node_are_named(monkeypatch):
    monkeypatch.setattr(os, "environ", ELASTIC | {"TORCHELASTIC_USE_AGENT_STORE": "True"})
    restarts, store = launchers.remarks(1)
    assert "--max-restarts" in restarts and "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in store
    monkeypatch.setattr(os, "environ", ELASTIC | {"TORCHELASTIC_MAX_RESTARTS": "3"})
    assert not list(launchers.remarks(1))


def test_a_restart_waits_for_the_lock_of_a_silent_rank_and_not_of_a_live_one(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "LOCK_PATIENCE", 0)
    run, live = RunDirectory(tmp_path), RunDirectory(tmp_path)
    lock = run.claim()
    numbers = iter(range(9))
    monkeypatch.setattr(live.heartbeats, "read", lambda rank: Heartbeat(rank, number=next(numbers)))
    with pytest.raises(UserError, match="another run is live"):
        live.claim(after_restart=True)
    threading.Timer(0.5, os.close, [lock]).start()
    os.close(run.claim(after_restart=True))


@pytest.mark.parametrize(("phase", "is_early"), [("training", True), ("saving", True), ("starting", False)])
def test_a_silent_node_is_missed_early_unless_a_library_may_hold_it_up(phase, is_early, tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "BEAT", 0.002)
    monkeypatch.setattr(watchdog, "NODE_SILENCE", 0)
    monkeypatch.setattr(faulthandler, "dump_traceback_later", lambda *_, **__: None)
    heartbeats, activity = Heartbeats(tmp_path), Activity()
    heartbeats.clear()
    heartbeats.post(Heartbeat(rank=1, phase=phase))
    activity.enter("training")
    watcher = watchdog.Watchdog(heartbeats, Topology(size=2), 0.2, lambda failure, _: sys.exit(failure), activity)
    with pytest.raises(SystemExit, match="a node is lost: rank 1 on"):
        watcher._run()
    assert (watcher.beats < 100) == is_early


@pytest.mark.parametrize("fault", ["trainer.max_epoch=1", probe("Fault", action="raise", step=1)])
def test_a_failure_says_that_torchrun_will_try_again_and_reaches_its_summary(text, fault, tmp_path):
    summary = tmp_path / "error.json"
    env = {"TORCHELASTIC_MAX_RESTARTS": "3", "TORCHELASTIC_RESTART_COUNT": "2", "TORCHELASTIC_ERROR_FILE": str(summary)}
    run = train(tmp_path / "run", *text, fault, layout=(2, 1), env=env)
    assert run.code in (1, 2) and "(restart 3 of 3)" in run.output and "error: " in summary.read_text()


def ranks_at_step(path, step):
    heartbeats = Heartbeats(path)
    wait_for(lambda: heartbeats.read(1).step >= step)
    return [psutil.Process(heartbeats.read(rank).pid) for rank in range(2)]


@pytest.mark.slow
def test_a_rank_outlasts_a_stop_until_its_own_torchrun_signals_it(text, tmp_path):
    """That torchrun would otherwise spend a restart on a node that joins. The job has one of its two nodes."""
    job = [*text, "trainer.num_nodes=2", "trainer.max_steps=1000", probe("Dawdle", seconds=0.2)]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(train, tmp_path, *job, layout=(2, 1), env=ELASTIC)
        first, second = ranks_at_step(tmp_path, 1)
        first.terminate()
        first.wait(60)
        with pytest.raises(psutil.TimeoutExpired):
            second.wait(1)
        second.terminate()
    assert running.result().code == INTERRUPTED


@pytest.mark.slow
def test_a_frozen_rank_that_wakes_after_a_restart_writes_nothing(text, tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".log"}

    job = [*text, probe("Fault", action="sleep", step=4, rank=1, once=True)]
    with ThreadPoolExecutor() as pool:
        earlier = pool.submit(train, tmp_path, *job, layout=(2, 1))
        frozen, other = ranks_at_step(tmp_path, 4)
        frozen.suspend()
        try:
            other.kill()
            (tmp_path / ".lock").unlink()  # as when its lease has run out
            train(tmp_path, *job).ok()
            before = files()
        finally:
            frozen.resume()
    assert files() == before and "taken over" in earlier.result().output
