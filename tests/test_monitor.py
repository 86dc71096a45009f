"""Verdicts on planted troubles. The planted sleeps dwarf the real work, so a busy machine changes none of them."""

import json

import pytest
from conftest import write_table
from launching import forked, start_forked, train
from probes import probe

from samestep.commands import scale
from samestep.processes import StopRequest

STEADY = probe("Drag", seconds=0.2)


def monitored(path, *settings):
    job = [*settings, "trainer.max_steps=10", "trainer.limit_val_batches=0", "monitor.grad_norm_every_n_steps=1"]
    run = train(path, *job, "trainer.enable_checkpointing=false", layout=(2, 1)).ok()
    return run, json.loads((path / "monitor.json").read_text())


@pytest.fixture(scope="module")
def even(text, tmp_path_factory):
    path = write_table(tmp_path_factory.mktemp("even") / "train.csv", [(f"w{n % 40} w2 w3", n % 2) for n in range(133)])
    return [*text, f"data.root={path}"]


def test_a_healthy_run_gets_no_alarm(even, tmp_path):
    run, found = monitored(tmp_path, *even, STEADY)
    assert found["alarms"] == [] and "speed    no bottleneck was found in data loading" in run.output
    for rank in found["ranks"]:
        assert rank["seconds"]["compute"] >= 0.2 and rank["padding"] == 0 and rank["peak_memory"] > 1e7
        assert rank["tokens_per_second"] == pytest.approx(5 * rank["samples_per_second"])
    assert found["ranks"][0]["grad_norm"] != found["ranks"][1]["grad_norm"]
    assert "Time per rank" in (tmp_path / "report.html").read_text()


def test_a_slow_rank_is_named(even, tmp_path):
    run, found = monitored(tmp_path, *even, probe("Drag", seconds=0.15, slow_rank=1))
    assert found["alarms"] == ["rank"] and "rank 1 on" in found["verdict"][1] and found["verdict"][1] in run.output
    assert found["ranks"][0]["seconds"]["waiting"] > found["ranks"][1]["seconds"]["waiting"]


def test_a_slow_loader_is_named(even, tmp_path):
    run, found = monitored(tmp_path, *even, probe("Drag", seconds=0.04, at="load"))
    assert found["alarms"] == ["data"]
    assert "raise data.num_workers or, for image files and shards, set data.cache_dir" in run.output


def test_heavy_padding_is_named(text, tmp_path):
    rows = [(f"w{n % 40} w{n // 40} " * (30 if n % 4 == 0 else 1), n % 2) for n in range(200)]
    path = write_table(tmp_path / "train.csv", rows)
    job = [*text, f"data.root={path}", "sampler=random", "data.global_batch_size=60", probe("Drag", seconds=0.05)]
    run = train(tmp_path / "run", *job, "trainer.max_steps=10").ok()
    assert json.loads((run.path / "monitor.json").read_text())["alarms"] == ["padding"]
    assert "of the tokens are padding: set sampler=bucketed" in run.output


@pytest.mark.slow
def test_the_monitor_changes_no_result_and_a_profile_has_its_ranges(text, tmp_path):
    watched = train(tmp_path / "on", *text, "debug=profile", "monitor.grad_norm_every_n_steps=1", layout=(2, 2)).ok()
    plain = train(tmp_path / "off", *text, "trainer.max_steps=8", "monitor.enabled=false", layout=(2, 2)).ok()
    assert watched.series() == plain.series()
    for rank in (0, 1):
        events = json.loads((watched.path / "profile" / f"rank{rank}.json").read_text())["traceEvents"]
        assert [event["name"] for event in events].count("backward") == 3 * 2


@pytest.mark.slow
def test_compile_does_not_recompile_for_each_length(text, tmp_path):
    run = train(tmp_path, *text, "strategy.compile=eager", "trainer.limit_val_batches=0", probe("Graphs")).ok()
    graphs = [int(line) for line in (tmp_path / "graphs0").read_text().split()]
    assert 0 < graphs[0] == graphs[-1] and not any("_orig_mod" in name for name in run.weights)


def test_scale_keeps_the_step_and_plots_it(even, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(scale, "start", start_forked)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    settings = [*even, "trainer.devices=2", "trainer.max_steps=4", f"run_dir={tmp_path}"]
    assert scale.main(settings, StopRequest.__new__(StopRequest)) == 0
    assert "on 1 x 2" in (printed := capsys.readouterr().out) and "on 2 x 1" in printed and "efficiency" in printed
    assert (tmp_path / "scale.html").read_text().count("<svg") == 3
    assert "is not empty" in forked("scale", *even, path=tmp_path).last_line
