"""A real SLURM cluster and a real S3 server. Run with `make test-cluster`, as root."""

import csv
import os
import pty
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import clusters
import gpu_probes
import ordinary_modules
import pytest
import stand_in
from clusters import PATH, run, wait_for
from launching import ROOT, Command, Run, assert_same_run, command, forked, train
from probes import probe

from samestep.distributed.heartbeats import Heartbeats

pytestmark = pytest.mark.cluster
ON_CPUS = ["cluster=slurm", "trainer.accelerator=cpu"]  # With GPUs, a rank would ask for more cores than a node has.
TWO_NODES = [*ON_CPUS, "trainer.num_nodes=2", "trainer.devices=1"]


@pytest.fixture(scope="module")
def job(text):
    """Four epochs of 15 steps."""
    return [*text, "data.global_batch_size=2", "trainer.max_epochs=4", "trainer.log_every_n_steps=1", "logger=none"]


@pytest.fixture(scope="module")
def reference(job, tmp_path_factory):
    return train(tmp_path_factory.mktemp("reference"), *job, layout=(2, 1)).ok()


@pytest.fixture(scope="module")
def slurm():
    with tempfile.TemporaryDirectory() as folder, clusters.slurm(Path(folder)) as prefix:
        yield prefix


def sbatch(slurm, path, *settings):
    shape = ["--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=1", "--gres=none", f"--output={path}.out"]
    program = (*slurm, "sbatch", "--parsable", *shape, "scripts/train.sbatch")
    with Command(*settings, path=path, program=program, cwd=ROOT, env=PATH) as submission:
        assert submission.process.wait() == 0, submission.text()
        return submission.text().strip()


def final_state(slurm, number):
    wait_for(lambda: not run(*slurm, "squeue", "-h", "-j", number))
    return run(*slurm, "scontrol", "show", "job", number).split()


def pause(step):
    """Holds rank 0 in mid-epoch until the test has stepped in."""
    return probe("Fault", action="sleep", step=step, seconds=4, once=True)


def until_paused(path):
    wait_for((path / "fired0").exists)


def test_an_sbatch_job_is_signalled_then_preempted_and_ends_as_if_left_alone(slurm, job, reference, tmp_path):
    path = tmp_path / "run"
    number = sbatch(slurm, path, *job, pause(5), probe("Dawdle", seconds=0.2))
    until_paused(path)
    run(*slurm, "scancel", "--signal=USR1", number)
    wait_for(lambda: Heartbeats(path).read(0).step > 16)
    run(*slurm, "sbatch", "-purgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert {"JobState=COMPLETED", "Restarts=2"} <= set(final_state(slurm, number))
    console = Path(f"{path}.out").read_text()
    assert "over 2 nodes" in console and re.search("resumed at step [67] ", console)
    assert console.count("interrupted at step") == 2, console
    assert_same_run(Run(0, "", path), reference)


def test_a_submitted_job_is_signalled_and_ends_as_if_left_alone(slurm, job, reference, tmp_path):
    with Command(*job, *TWO_NODES, pause(5), path=tmp_path, program=(*slurm, sys.executable, ROOT / "train.py")) as c:
        c.until((tmp_path / "fired0").exists)
        number = run(*slurm, "squeue", "-h", "-o%i")
        run(*slurm, "scancel", "--signal=USR2", number)
        finished = c.finish().ok()
    assert {"JobState=COMPLETED", "Restarts=1", "NumNodes=2", "NumTasks=2"} <= set(final_state(slurm, number))
    assert re.search("resumed at step [67] ", (tmp_path / "logs" / "rank0.log").read_text())
    assert_same_run(finished, reference)


def test_two_nodes_give_the_bits_of_one_process(slurm, image, tmp_path):
    job = [
        *image,
        "trainer.deterministic=true",
        "data.micro_batch_size=4",
        "trainer.log_every_n_steps=1",
        "logger=none",
    ]
    number = sbatch(slurm, tmp_path / "nodes", *job)
    alone, spread = train(tmp_path / "alone", *job).ok(), Run(0, "", tmp_path / "nodes")
    assert "JobState=COMPLETED" in final_state(slurm, number)
    assert "over 2 nodes" in (tmp_path / "nodes.out").read_text()
    assert (spread.result["digest"], spread.lines) == (alone.result["digest"], alone.lines)


def test_a_sweep_over_layouts_finishes(slurm, tmp_path, tmp_path_factory):
    """Its task is an ordinary LightningModule."""
    job = [*ordinary_modules.job("classifier", noisy=True), "trainer.log_every_n_steps=1", "logger=none"]
    reference = train(tmp_path_factory.mktemp("reference"), *job, layout=(2, 1)).ok()
    settings = [*ON_CPUS, "trainer.devices=1,2", "hydra.launcher.timeout_min=9", f"hydra.sweep.dir={tmp_path}"]
    command("-m", *job, *settings, program=(*slurm, sys.executable, ROOT / "train.py")).ok()
    assert [row["status"] for row in csv.DictReader((tmp_path / "summary.csv").open())] == ["finished"] * 2
    assert [Run(0, "", tmp_path / name).result["world_size"] for name in "01"] == [1, 2]
    assert_same_run(Run(0, "", tmp_path / "1"), reference)


def test_a_misspelt_argument_of_lightning_is_refused_before_the_queue(slurm, job, tmp_path):
    program = (*slurm, sys.executable, ROOT / "train.py")
    refused = command(*job, "cluster=slurm", "trainer.max_epoch=2", path=tmp_path, program=program)
    assert refused.code == 2 and "Did you mean trainer.max_epochs?" in refused.last_line
    assert not (tmp_path / ".submitit").exists()


def test_a_rank_that_raises_fails_its_job_and_no_other(slurm, job, tmp_path):
    fault = [probe("Fault", action="raise", step=3, rank=1), "callbacks.Fault.step=3,999"]
    sweep = command("-m", *job, *TWO_NODES, *fault, path=tmp_path, program=(*slurm, sys.executable, ROOT / "train.py"))
    assert sweep.code == 1 and "job 0 callbacks.Fault.step=3 FAILED: rank 1 on" in sweep.output
    assert [Run(0, "", tmp_path / name).result["status"] for name in "01"] == ["failed", "finished"]
    number = sweep.output.partition("is SLURM job ")[2].partition(".")[0]
    assert "JobState=FAILED" in final_state(slurm, number)


def test_an_sbatch_job_fails_with_its_rank_or_its_task_count_and_stays_cancelled(slurm, job, tmp_path):
    raising = sbatch(slurm, tmp_path / "raising", *job, probe("Fault", action="raise", step=3, rank=1))
    wrong = sbatch(slurm, tmp_path / "wrong", *job, "trainer.devices=4")
    assert all("JobState=FAILED" in final_state(slurm, number) for number in (raising, wrong))
    assert "error: rank 1 on" in (tmp_path / "raising.out").read_text()
    assert "SLURM started 2 ranks" in (tmp_path / "wrong.out").read_text()
    cancelled = sbatch(slurm, tmp_path / "cancelled", *job, pause(5))
    until_paused(tmp_path / "cancelled")
    run(*slurm, "scancel", cancelled)
    assert {"JobState=CANCELLED", "Restarts=0"} <= set(final_state(slurm, cancelled))


def on_gpus():
    """SLURM chooses the value of CUDA_VISIBLE_DEVICES."""
    return PATH | stand_in.environment(0)


def test_salloc_then_srun_with_bound_gpus(slurm, job, tmp_path):
    """Every step is named "interactive" here, none has --ntasks-per-node, and each task sees one GPU as number 0."""
    job = [*job, "trainer.max_steps=3", "trainer.deterministic=true", "data.num_workers=0", "data.micro_batch_size=1"]
    line = shlex.join(["python", str(ROOT / "train.py"), *job, gpu_probes.probe("Placement")])
    steps = ["-n4 --gpus-per-task=1 --distribution=cyclic", "-N1 -n2 -w node2 --gpu-bind=map_gpu:1,0"]
    script = "".join(f"srun {options} {line} && " for options in steps) + f"! srun -N1 -n2 --gpu-bind=map_gpu:0 {line}"
    program = (*slurm, "salloc", "-N2", "-n4", "--gres=gpu:2", "bash", "-c", script)
    output = command(program=program, cwd=tmp_path, env=on_gpus()).ok().output
    assert "needs 2 GPUs, but this machine shows 1. Add --gpus-per-task=1" in output
    runs = [Run(0, "", folder) for folder in (tmp_path / "runs").iterdir()]
    finished = {run.result["world_size"]: run for run in runs if run.result["status"] == "finished"}
    assert len(runs) == 3 and finished[4].result["digest"] == finished[2].result["digest"]
    taken = {
        size: [gpu_probes.seen(run, "Placement", n)["uuid"] for n in range(size)] for size, run in finished.items()
    }
    assert taken == {4: ["node1-0", "node1-1", "node2-0", "node2-1"], 2: ["node2-1", "node2-0"]}


def test_a_shell_from_srun_is_no_rank_but_the_steps_that_it_starts_are(slurm):
    code = "from samestep.distributed.topology import find_topology as f; print('found', f().launcher, f().size)"
    ask = shlex.join([sys.executable, "-c", code])
    script = f"[ $SLURM_PROCID = 0 ] || exit 0; {ask}; srun --overlap -n2 {ask}; true"
    terminal, ours = pty.openpty()
    shell = subprocess.Popen(
        [*slurm, "srun", "-Jmine", "-N1", "-n2", "--pty", "sh", "-c", script], stdin=ours, stdout=ours
    )
    assert shell.wait(60) == 0
    assert re.findall(r"found (\w+ \d)", os.read(terminal, 2**16).decode()) == ["None 1", "slurm 2", "slurm 2"]


@pytest.mark.parametrize("told", [True, False], ids=["told of SIGUSR1", "killed by it"])
def test_srun_torchrun_saves_and_is_requeued(slurm, job, told, tmp_path):
    """It has no run_dir. Where SLURM tracks processes by cgroup, it would also end the ranks of a killed torchrun."""
    script = (ROOT / "scripts/torchrun.sbatch").read_text().replace("=gpu ", f"={stand_in.NAME} ")
    script = script if told else re.sub(r"--signals-to-handle=\S+", "", script)
    (tmp_path / "job.sbatch").write_text(script.replace(" train.py", f" {ROOT / 'train.py'}"))
    job = [*job, "trainer.max_steps=12", "data.num_workers=0"]
    shape = ["--nodes=2", "--gres=gpu:1", "--cpus-per-task=1", "--output=console"]
    program = (*slurm, "sbatch", "--parsable", *shape, "job.sbatch")
    with Command(*job, pause(5), program=program, cwd=tmp_path, env=on_gpus()) as submission:
        assert submission.process.wait() == 0, submission.text()
        number = submission.text().strip()
        (fired,) = wait_for(lambda: list(tmp_path.glob("runs/*/fired0")), explain=(tmp_path / "console").read_text)
        run(*slurm, "scancel", "--signal=USR1", number)
        wait_for(
            lambda: "Restarts=1" in run(*slurm, "scontrol", "show", "job", number), 60, (tmp_path / "console").read_text
        )
        assert {"JobState=COMPLETED", "Restarts=1"} <= set(final_state(slurm, number))
    console = (tmp_path / "console").read_text()
    assert re.search("resumed at step [67] ", console) and ("would kill torchrun" not in console) == told
    unbroken = train(tmp_path / "unbroken", *job, layout=(2, 1), env=stand_in.environment(2)).ok()
    assert_same_run(Run(0, "", fired.parent), unbroken)


def test_training_from_s3(image, text, folders, tables, tmp_path):
    forked("shard", f"input={folders}", f"output={tmp_path / 'shards'}", "shard.size=30kB", "shard.workers=1").ok()
    (tmp_path / "server").mkdir()
    with clusters.s3(tmp_path / "server") as prefix:
        copies = {"shards": tmp_path / "shards", "folders": folders, "tables": tables}
        puts = "".join(f"; s3.put('{path}', 'data/{name}', recursive=True)" for name, path in copies.items())
        run(*prefix, sys.executable, "-c", f"import s3fs; s3 = s3fs.S3FileSystem(); s3.mkdir('data'){puts}")
        jobs = {
            "shards": [*image, "data.num_workers=1", "data.cache_limit=90kB", f"data.cache_dir={tmp_path / 'cache'}"],
            "folders": [*image, "data.num_workers=1"],
            "tables": text,
        }
        program = (*prefix, sys.executable, ROOT / "train.py")
        for name, job in jobs.items():
            remote = [f"data.root=s3://data/{name}", "trainer.devices=2", "trainer.log_every_n_steps=1"]
            run_here = train(tmp_path / f"{name}-here", *job, f"data.root={copies[name]}", layout=(2, 1)).ok()
            assert_same_run(command(*job, *remote, path=tmp_path / f"{name}-s3", program=program).ok(), run_here)
