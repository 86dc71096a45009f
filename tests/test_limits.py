"""A count that would hang a job or fill the memory before its first step is refused, with its limit."""

from types import SimpleNamespace

import psutil
import pytest
from launching import forked, train

from samestep.config.checks import LIMITS, check, check_sweep_size
from samestep.config.compose import expand
from samestep.config.schema import Config
from samestep.errors import UserError

BASE = Config({"task": {"_target_": "a.Task"}, "sweep": {"trials": 1}, "cluster": {"wait": True}})


def test_a_hundred_million_micro_batches_are_refused_before_anything_is_written(text, tmp_path):
    run = forked("train", *text, "trainer.accumulate_grad_batches=100000000", path=tmp_path / "run")
    assert run.code == 2 and "accumulate_grad_batches=100000000 is past its limit of 4,096" in run.last_line
    assert not run.path.exists()


def test_so_are_as_many_that_a_micro_batch_size_gives(text, tmp_path):
    run = train(tmp_path, *text, "data.global_batch_size=100000000", "data.micro_batch_size=1")
    assert run.code and "100,000,000 micro-batches for each rank, which is past the limit of 4,096" in run.last_line


def test_the_search_for_a_micro_batch_size_ends_for_any_global_batch(text, tmp_path):
    job = [*text, "data.global_batch_size=1000000000000", "data.micro_batch_size=auto", "trainer.max_epochs=1"]
    assert train(tmp_path, *job).ok().result["step"] == 1


@pytest.mark.parametrize("name", LIMITS)
def test_a_count_may_reach_its_limit_and_not_pass_it(name):
    most = LIMITS[name][0]
    assert check(BASE.replace({name: most})).flat()[name] == most
    with pytest.raises(UserError, match=f"{name}={most + 1} is past its limit of {most:,}"):
        check(BASE.replace({name: most + 1}))


def test_ranks_that_this_machine_cannot_hold_are_refused(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8e9))
    here = BASE.replace({"cluster": {}})
    check(here.replace({"trainer.devices": 8}))
    with pytest.raises(UserError, match="do not fit this machine's 8 GB"):
        check(here.replace({"trainer.devices": 100}))


def test_a_sweep_is_counted_before_its_jobs_are_listed():
    check_sweep_size(["-m", "seed=range(5000)", "optimizer.lr=1,2", "data.label_column=[a,b,c]", "--cfg", "job"])
    with pytest.raises(UserError, match=r"has 10,002 jobs, .* limit of 10,000\. .* than seed=range\(5001\)"):
        check_sweep_size(["-m", "seed=range(5001)", "optimizer.lr=1,2"])
    with pytest.raises(UserError, match="has 100,000,000 jobs"):
        expand(["-m", "seed=range(100000000)"])
