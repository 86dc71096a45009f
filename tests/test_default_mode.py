"""With no key, a run keeps its bits on any number of ranks, and its result tells how to repeat it."""

import os
import resource
import shutil

import ordinary_modules
import pytest
import torch
from conftest import write_table
from launching import forked, train
from probes import probe
from tagged_words import entity_job

from samestep import cli
from samestep.distributed import cores
from samestep.distributed.topology import Topology
from samestep.processes import INTERRUPTED

slow = pytest.mark.slow
STOP = probe("Fault", action="SIGTERM", step=1)


def kill(step):
    return probe("Fault", action="SIGKILL", step=step, rank=-1)


def typed(path, *arguments, ranks=1):
    """Through Hydra, to which a key can be given twice."""
    return forked("train", *arguments, "logger=none", path=path, ranks=ranks)


def bits(run):
    return {name: run.ok().result[name] for name in ("digest", "same_bits", "repeat")}


@slow
@pytest.mark.parametrize("task", ["image", "text", "lm", "entities", "module"])
def test_a_run_is_moved_and_repeated_with_no_key(task, request, tmp_path):
    """The first kill comes before the first save."""
    if task == "entities":
        job = entity_job(request.getfixturevalue("bert"), tmp_path)
    elif task == "module":
        job = [*ordinary_modules.job("classifier", noisy=True), "trainer.max_epochs=2"]
    else:
        job = request.getfixturevalue(task)
    unbroken = bits(train(tmp_path / "unbroken", *job, layout=(2, 1)))
    assert unbroken["same_bits"]

    assert train(tmp_path / "moved", *job, kill(1), layout=(2, 1)).code < 0
    assert train(tmp_path / "moved", *job, kill(5)).code < 0
    moved = train(tmp_path / "moved", *job, layout=(3, 1))
    assert "resumed at step" in moved.output and bits(moved) == unbroken
    for ranks in (1, 3, 4):
        assert bits(train(tmp_path / str(ranks), *job, *unbroken["repeat"], layout=(ranks, 1))) == unbroken


def test_one_rank_does_not_accumulate_and_its_two_threads_are_kept(image, tmp_path):
    job, two = [*image, "trainer.max_steps=3"], {"OMP_NUM_THREADS": "2"}
    unbroken = bits(train(tmp_path / "unbroken", *job, env=two))
    assert unbroken["repeat"] == ["trainer.micro_batches=1", "trainer.threads=2"]
    assert train(tmp_path / "moved", *job, STOP, env=two).code == INTERRUPTED
    moved = train(tmp_path / "moved", *job, layout=(2, 1))
    assert bits(moved) == unbroken and "2 threads each" in moved.output
    assert "50% of the hardware idles. Use 1 rank, or set trainer.micro_batches=2" in moved.output
    assert "already finished" in train(moved.path, *job, *unbroken["repeat"]).ok().output


def report_threads_without_the_variable(arguments):
    del os.environ["OMP_NUM_THREADS"]
    assert cli.run(arguments) == 0
    print("ended with threads:", torch.get_num_threads(), flush=True)


@pytest.mark.parametrize("mode", ["trainer.deterministic=auto", "trainer.deterministic=false", "strategy=fsdp"])
def test_several_ranks_train_with_the_recorded_threads_in_a_plain_shell(mode, image, tmp_path):
    """Lightning gives each rank its share of the cores, unless that variable is set, as it is in all other tests."""
    threads = cores.cores_per_rank(Topology(local_size=2, size=2)) % 2 + 1
    job = [*image, mode, "trainer.max_steps=1", "trainer.limit_val_batches=0", f"trainer.threads={threads}"]
    run = forked("train", *job, path=tmp_path, ranks=2, main=report_threads_without_the_variable).ok()
    assert f"ended with threads: {threads}" in run.output


def test_one_process_uses_all_cores(image, tmp_path):
    run = train(tmp_path, *image, "trainer.max_steps=1", env={"OMP_NUM_THREADS": ""})
    assert f"trainer.threads={cores.cores_per_rank(Topology())}" in bits(run)["repeat"]


def test_threads_that_outnumber_the_cores_sleep_between_operations():
    operations = 300
    output = forked(operations, main=count_sleeps).ok().output
    assert int(output) >= operations // 2


def count_sleeps(arguments):
    cores.use_threads(2, Topology(size=1024, local_size=1024))
    values = torch.ones(2**17)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(int(arguments[0])):
        values.add_(1)
        sum(range(5000))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before)


@slow
@pytest.mark.parametrize(
    "cut",
    [
        "trainer.accumulate_grad_batches=2 data.micro_batch_tokens=150 data.eval_batch_size=5 strategy=ddp",
        "data.micro_batch_size=auto",
    ],
)
def test_repeat_wins_over_the_commands_own_cut_which_a_resume_may_leave_out(lm, cut, tmp_path):
    job = [*lm, "trainer.max_steps=3"]
    unbroken = bits(typed(tmp_path / "unbroken", *job, *cut.split(), ranks=2))
    repeated = typed(tmp_path / "repeated", *job, *cut.split(), *unbroken["repeat"], ranks=3)
    assert bits(repeated) == unbroken and "is used instead of" in repeated.output
    assert typed(tmp_path / "moved", *job, *cut.split(), STOP, ranks=2).code == INTERRUPTED
    assert bits(train(tmp_path / "moved", *job)) == unbroken


@slow
def test_a_resume_takes_no_budget_that_the_task_would_now_choose(text, tmp_path):
    """Long texts get one, unless the command cuts the batch itself."""
    rows = [("w1 " * 300, "a"), ("w2 " * 600, "b")]
    for split in ("train", "val"):
        write_table(
            tmp_path / "data" / f"{split}.csv", [(f"{words} {split} w{n}", y) for n in range(3) for words, y in rows]
        )
    job = [*text, f"data.root={tmp_path / 'data'}", "model.pretrained=false", "trainer.max_steps=3"]
    job += ["model.options.max_position_embeddings=1024"]
    assert "data.micro_batch_tokens=null" not in bits(train(tmp_path / "uncut", *job))["repeat"]
    assert train(tmp_path / "cut", *job, STOP, layout=(1, 2)).code == INTERRUPTED
    resumed = bits(train(tmp_path / "cut", *job))
    assert resumed["same_bits"] and "data.micro_batch_tokens=null" in resumed["repeat"]


@pytest.fixture(scope="module")
def stopped(lm, tmp_path_factory):
    run = train(tmp_path_factory.mktemp("stopped"), *lm, STOP)
    assert run.code == INTERRUPTED
    return run.path


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("trainer.micro_batches=2 trainer.threads=2", "K (from 1 to 2), the threads (from 1 to 2)"),
        ("data.micro_batch_tokens=null", "the token budget (from 512 to none)"),
        pytest.param("trainer.max_epochs=3", "trainer.max_epochs", marks=slow),
        pytest.param("optimizer.lr=0.1 resume.allow=[optimizer.lr]", "optimizer.lr", marks=slow),
        pytest.param("trainer.max_epochs=3 trainer.deterministic=true", "trainer.max_epochs", marks=slow),
        pytest.param("checkpoint.every_n_steps=1 data.eval_batch_size=2 trainer.limit_val_batches=1", None, marks=slow),
    ],
)
def test_a_resume_that_changes_the_bits_leaves_no_repeat(lm, stopped, change, named, tmp_path):
    run = typed(shutil.copytree(stopped, tmp_path / "run"), *lm, *change.split()).ok()
    assert run.result["same_bits"] == bool(run.result["repeat"]) == (named is None)
    assert (f"no single command repeats this run: {named} changed after step 2" in run.output) == bool(named)


@slow
def test_a_resume_on_another_kind_of_device_leaves_none(lm, stopped, tmp_path):
    last = shutil.copytree(stopped, tmp_path / "run") / "checkpoints/last.ckpt"
    saved = torch.load(last)
    assert saved["samestep"]["inputs"]["platform"].endswith(f"with torch {torch.__version__}")
    saved["samestep"]["inputs"]["platform"] = "NVIDIA H100 with torch 2.11.0"
    torch.save(saved, last)
    run = train(tmp_path / "run", *lm).ok()
    assert not run.result["same_bits"] and "was on NVIDIA H100 with torch 2.11.0 until step 2" in run.output


def test_without_the_fixed_order_the_ranks_must_divide_k(text, tmp_path):
    run = train(tmp_path, *text, "trainer.deterministic=false", "trainer.micro_batches=3", layout=(2, 1))
    assert run.code == 1 and "2 ranks do not divide trainer.micro_batches=3" in run.last_line
