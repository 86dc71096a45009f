"""What only the stand-in GPU can show: that it catches faults, how a broken machine is reported, and `bench-gpu`."""

import inspect
import os
import re
import sys
import textwrap
import warnings
from functools import partial
from pkgutil import resolve_name

import gpu_probes
import launching
import ordinary_modules
import pytest
import stand_in
import torch
import torch.distributed as dist
from launching import ROOT, command, forked, train
from probes import probe

import samestep
from samestep import cli
from samestep.collectives import Sum

pytestmark = pytest.mark.slow
SHARED_MEMORY = (  # as torch words it
    "NCCL error in: NCCLUtils.cpp:93, unhandled system error (run with NCCL_DEBUG=INFO for details)\n"
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error. \n"
    "Last error:\nError while creating shared memory segment /dev/shm/nccl-a1b2c3 (size 9637888)"
)
PLANTED = {  # a function, what is changed in its source, and the stand-in's complaint
    "step": ("parallel.batch_norm:RunningStatistics.__init__", ", device=device)", ")", "on the same device"),
    "evaluation": (
        "scores.evaluation:Evaluation.__init__",
        "everything.to(device)",
        "everything",
        "on the same device",
    ),
    "metric": ("metrics.classes:PresentAUROC.update_again", ".contiguous()", ".cpu()", "same device"),
    "votes": ("callbacks.stopping:Signals._vote", "task.device", "'cpu'", "No backend type"),
    "fsdp": ("parallel.fsdp:apply_fsdp", "weight.data.to(device)", "weight.data", "No backend type"),
    "rank": ("parallel.buckets:FlatBucket._make_buffer", "weights))", "weights), device='standin:0')", "on standin:0"),
}


def _with_fault(name, arguments):
    target, old, new, _ = PLANTED[name]
    function = resolve_name(f"samestep.{target}")
    source, found = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(old) == 1
    exec(source.replace(old, new), function.__globals__, found)
    function.__code__ = found[function.__name__].__code__
    cli.main(arguments)


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_placement_fault_is_caught(image, name, tmp_path):
    """CPU ranks notice none of the first five. The last puts a tensor on another rank's GPU."""
    job = [*image, "trainer.max_steps=1", "data.num_workers=0", "logger=none"]
    job += {"fsdp": ["strategy=fsdp"], "rank": ["trainer.deterministic=true"]}.get(name, [])
    launch = partial(forked, "train", *job, ranks=2, main=partial(_with_fault, name))
    caught = launch(path=tmp_path / "gpu", env=stand_in.environment(2))
    assert caught.code == 1 and PLANTED[name][3] in caught.last_line, caught.output
    if name != "rank":
        launch(path=tmp_path / "cpu").ok()


def _drains(read):
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.standin.set_sync_debug_mode("warn")
        read()
        torch.standin.set_sync_debug_mode("default")
    return ["drains" in str(each.message) for each in caught if "synchronizing" in str(each.message)]


def _use_streams_and_groups(store):
    rank = int(os.environ["RANK"])
    torch.set_num_threads(1)  # In a fork, two threads would otherwise race to make the pool.
    torch.accelerator.set_device_index(rank)
    dist.init_process_group("standin_ccl", store.as_uri(), rank=rank, world_size=2)
    second = dist.new_group()
    weight = torch.full([2], float(rank), device=stand_in.NAME, requires_grad=True)
    early = Sum(weight.detach().clone())
    weight.square().sum().backward()
    got = torch.empty_like(weight)
    both = [dist.P2POp(dist.isend, weight.grad, 1 - rank, second), dist.P2POp(dist.irecv, got, 1 - rank, second)]
    (work,) = dist.batch_isend_irecv(both)
    assert _drains(work.wait) == []
    assert got.tolist() == [2 - 2 * rank] * 2

    assert _drains(early.numbers) == [False]
    for read in (Sum(got).numbers, got.tolist, dist.barrier):
        assert _drains(read) == [True], read
    event = torch.accelerator.current_stream().record_event()
    assert not event.query() and _drains(event.synchronize) == [True]
    assert event.query() and _drains(event.synchronize) == []
    with torch.Stream(stand_in.NAME):
        assert _drains(got.tolist) == [False]
        work.wait()
        assert _drains(got.tolist) == [True]


def test_it_tells_a_wait_that_drains_the_backward_pass_from_one_that_does_not(tmp_path):
    launching._fork(partial(_use_streams_and_groups, tmp_path / "store"), None, 2, stand_in.environment(2)).ok()


def test_an_error_as_nccl_starts_is_named_and_kept(text, tmp_path):
    env = stand_in.environment(2, connect=SHARED_MEMORY)
    outside = train(tmp_path / "outside", *text, layout=(2, 1), env=env)
    own = command(*text, "trainer.devices=2", path=tmp_path / "own", env=env)
    for run in (outside, own):
        assert run.code == 1 and run.last_line.startswith("error: rank 1 on"), run.output
        assert "while connecting" in run.last_line and "/dev/shm/nccl-a1b2c3" in run.result["error"]
        assert "--shm-size" in run.last_line and "ncclSystemError" in (run.path / "logs/rank1.log").read_text()


def test_a_hang_as_nccl_starts_is_ended(text, tmp_path):
    run = train(tmp_path, *text, "watchdog.timeout=3", layout=(2, 1), env=stand_in.environment(2, connect="hang"))
    assert run.code == 1 and "while connecting. Check the network" in run.last_line, run.output


def test_gpus_that_torch_cannot_use_or_that_are_too_few_are_refused(text, tmp_path):
    old = stand_in.environment(4, driver="old")
    run = train(tmp_path / "old", *text, "trainer.devices=2", layout=(2, 1), env=old)
    assert run.code and "counts 4 GPUs and can use none" in run.last_line and not run.result["step"]
    assert "CPU rank" in train(tmp_path / "cpu", *text, "trainer.accelerator=cpu", env=old).ok().output
    few = train(tmp_path / "few", *text, layout=(2, 1), env=stand_in.environment(1))
    assert "needs 2 GPUs, but this machine shows 1. Start --nproc-per-node=1" in few.last_line


def test_a_list_of_gpus_and_two_side_streams(text, tmp_path):
    job = [*text, "trainer.devices=[3,1]", gpu_probes.probe("Placement"), gpu_probes.probe("Streams")]
    run = train(tmp_path, *job, layout=(2, 1), env=stand_in.environment(4)).ok()
    assert [gpu_probes.seen(run, "Placement", rank)["uuid"] for rank in range(2)] == ["here-3", "here-1"]
    assert gpu_probes.seen(run, "Streams") == 2  # one to read sums on, and the exchange's


def test_no_rank_touches_another_gpu_while_fsdp_saves_in_the_background(text, tmp_path):
    job = [*text, "strategy=fsdp", "trainer.max_steps=2", "checkpoint.every_n_steps=1", gpu_probes.probe("Contexts")]
    run = train(tmp_path, *job, layout=(2, 1), env=stand_in.environment(2)).ok()
    assert [gpu_probes.seen(run, "Contexts", rank) for rank in range(2)] == [[0], [1]]


def test_gpus_without_a_rank_draw_a_note(text, tmp_path):
    run = train(tmp_path, *text, "trainer.max_steps=1", layout=(2, 1), env=stand_in.environment(4)).ok()
    assert "rank 0 sees 4 GPUs, and its node has 2 ranks" in run.output


def _hoarding(folders, megabytes):
    job = ["model._target_=gpu_probes.hoarding", f"+model.options.megabytes={megabytes}", f"data.root={folders}"]
    job += ["data.image_size=8", "data.global_batch_size=24", "data.micro_batch_size=auto", "data.num_workers=0"]
    return [*job, "trainer.max_steps=3", "trainer.limit_val_batches=0"]


def test_the_size_that_auto_chooses_still_fits_after_a_resume_on_one_gpu(folders, tmp_path):
    """Three samples would fit beside one earlier gradient, but not beside the three partial sums of K = 8."""
    job, memory = _hoarding(folders, 32), 148 * 10**6
    stop = probe("Fault", action="SIGTERM", step=0)
    first = train(tmp_path, *job, stop, layout=(2, 1), env=stand_in.environment(2, memory=memory))
    resumed = train(tmp_path, *job, env=stand_in.environment(1, memory=memory)).ok()
    assert "auto chose 2," in first.output and "K = 12" in resumed.output and resumed.result["same_bits"]
    assert "kernels: 1" in first.output and "kernels: 0" not in first.output


def test_auto_takes_a_large_size_where_the_partial_sums_of_a_small_one_would_not_fit(folders, tmp_path):
    env = stand_in.environment(1, memory=50 * 10**6)
    run = train(tmp_path, *_hoarding(folders, 0), "trainer.deterministic=true", env=env).ok()
    assert "auto chose 24," in run.output and "on any, set data.micro_batch_size=24" in run.output


def test_no_model_asks_the_hub_for_kernels(gpt, lm, tmp_path):
    """Not ours, and not one that the user's own code has loaded."""
    env, watch = stand_in.environment(1), gpu_probes.probe("HubKernels")
    ours = train(tmp_path / "ours", *lm, "trainer.max_steps=1", watch, env=env).ok()
    own = train(tmp_path / "own", *lm, "trainer.max_steps=1", watch, "task._target_=gpu_probes.OwnLoading", env=env)
    assert gpu_probes.seen(ours, "HubKernels") == gpu_probes.seen(own.ok(), "HubKernels") == [False]
    assert "USE_HUB_KERNELS=YES" in own.output and "USE_HUB_KERNELS" not in ours.output


def _load_without_float64(path, items):
    there, here = (samestep.load(path, device).predict(items) for device in (stand_in.NAME, "cpu"))
    assert there == [{name: pytest.approx(value, abs=1e-5) for name, value in row.items()} for row in here]


def test_load_on_a_device_without_float64(text, tmp_path):
    """As Apple's MPS is. The module's metrics have sums that samestep keeps in float64."""
    env = stand_in.environment(1, float64=0)
    jobs = {"text": (text, ["w1 w2"]), "module": (ordinary_modules.job("classifier"), [[torch.ones(1, 8, 8), 0]])}
    for name, (job, items) in jobs.items():
        path = train(tmp_path / name, *job, "trainer.max_steps=1").ok().path
        launching._fork(partial(_load_without_float64, path, items), None, 1, env).ok()


def test_a_failure_on_one_gpu_is_named(text, tmp_path):
    run = train(
        tmp_path, *text, probe("Fault", action="SIGKILL", step=2, rank=1), layout=(2, 1), env=stand_in.environment(2)
    )
    assert run.last_line.startswith("error: rank 1 on") and "died" in run.last_line


def test_bench_gpu_writes_its_table(tmp_path):
    """Its 36 ranks share their imports. With a real vocabulary, a CPU would spend half a minute on bfloat16 logits."""
    shared = ["stand_in.for_stock_lightning", "samestep.testing.preloaded", "samestep.commands.train"]
    shared += ["transformers.models.llama.modeling_llama", "torch.utils.tensorboard"]
    start = f"import gpu; gpu.PRELOADED += {shared}; gpu.TINY['vocab_size'] = 64; gpu.main()"
    arguments = ["--small", "--rounds=1", "--steps=2", f"--output={tmp_path / 'table.md'}"]
    command(
        *arguments, program=(sys.executable, "-c", start), cwd=ROOT / "benchmarks", env=stand_in.environment(2)
    ).ok()
    table = (tmp_path / "table.md").read_text()
    assert table.startswith("2 x stand-in GPU; ") and torch.__version__ in table
    for name in ("samestep", "samestep, not deterministic", "stock Lightning", "tuned loop"):
        assert len(re.findall(rf"(?m)^\| 1 \| {name} \| \d", table)) == 3
        assert len(re.findall(rf"(?m)^\| 2 \| {name} \| \d.*%\) \|$", table)) == 3


def test_without_a_gpu_both_targets_say_so():
    for target in ("test-gpu", "bench-gpu"):
        run = command(target, f"BIN={sys.exec_prefix}/bin", "READY=", "ARGS=", program=("make",), cwd=ROOT)
        assert run.code and "torch finds no GPU here" in run.output, run.output
