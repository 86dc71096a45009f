"""`cluster=slurm`: submitting jobs through hydra-submitit-launcher, and following them to their end."""

import getpass
import json
import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from itertools import groupby
from pathlib import Path
from typing import Any
from unittest import mock

import yaml
from omegaconf import DictConfig

from samestep import redact
from samestep.config.compose import run_hydra
from samestep.config.schema import KEYS, Config
from samestep.distributed.topology import asked_devices
from samestep.errors import UserError, require
from samestep.processes import StopRequest
from samestep.report import kept_warnings
from samestep.run.launch.start import TRAIN, start
from samestep.run.rerun.changes import setting_changes
from samestep.sweep.jobs import Sweep, SweepJob

SECRETS = "SAMESTEP_SECRETS"
DERIVED = ("nodes", "tasks_per_node", "gpus_per_node", "gpus_per_task")
CORES_PER_GPU = 8


def take_secrets_out(values: Any) -> tuple[Any, dict[str, str]]:
    """What may be written, and the environment in which `put_secrets_back` makes it whole again."""
    secrets: list[Any] = []

    def numbered(name: str, value: Any) -> Any:
        if not isinstance(value, str | int) or redact.stored_value(name, value) == value:
            return value
        if value not in secrets:
            secrets.append(value)
        return f"<{SECRETS} {secrets.index(value)}>"

    values = redact.map_leaves(values, numbered)
    return values, {SECRETS: json.dumps({"values": secrets, "learnt": redact.learnt})} if secrets else {}


def put_secrets_back(values: Any) -> Any:
    handed = json.loads(os.environ.pop(SECRETS, "{}"))
    redact.learnt.update(handed.get("learnt", {}))

    def secret(name: str, value: Any) -> Any:
        number = re.fullmatch(rf"<{SECRETS} (\d+)>", value) if isinstance(value, str) else None
        if number and not handed:
            raise UserError(f"the secret {name} travels in the environment, which SLURM must export to the job.")
        return handed["values"][int(number[1])] if number else value

    return redact.map_leaves(values, secret)


def run_on_slurm(sweep: Sweep, jobs: list[SweepJob]) -> None:
    submitit = require("submitit", "slurm")
    require("hydra_plugins.hydra_submitit_launcher", "slurm")
    if not shutil.which("sbatch"):
        raise UserError("cluster=slurm needs sbatch. Run this on the cluster's login node.")
    for job in jobs:
        _check_trainer_names(sweep.configs[job])
    queued = _queue()
    if queued is None:
        raise UserError("squeue does not answer, so jobs that are still queued could be submitted twice. Try again.")
    launchers = {job: _launcher(sweep.configs[job]) for job in jobs if job.slurm_id not in queued}
    new = sorted(launchers, key=lambda job: str(launchers[job]))
    for launcher, same in groupby(new, key=launchers.__getitem__):  # One array has one shape.
        array = list(same)
        numbers = _submit(submitit, sweep.path, launcher, [sweep.configs[job] for job in array])
        for job, number in zip(array, numbers, strict=True):
            job.slurm_id = number
        sweep.save()
    for job in jobs:
        sweep.settle(job, "submitted")
        print(f"{job} is SLURM job {job.slurm_id}. Its console: {_console(sweep, job)}", flush=True)
    first = sweep.configs[jobs[0]]
    if first.cluster.wait or first.sweep:
        _follow(sweep, jobs)


def _check_trainer_names(config: Config) -> None:
    """Importing Lightning to check the keys that go to it is quicker than a wait in the queue."""
    if any(f"trainer.{name}" not in KEYS for name in config.trainer):
        from samestep.run.trainer import trainer_options

        trainer_options(config.trainer)


def _launcher(config: Config) -> dict[str, Any]:
    """The launcher's settings. The job's shape comes from `trainer` alone."""
    options = config.cluster.plain()
    del options["wait"]
    fewest = options.pop("min_nodes", None)
    derived = options.keys() & DERIVED
    if derived:
        raise UserError(f"{min(derived)} follows from trainer.num_nodes and trainer.devices. Set those instead.")
    nodes = 1 if config.trainer.num_nodes == "auto" else config.trainer.num_nodes
    devices = asked_devices(config.trainer) or 1
    gpus = config.trainer.accelerator != "cpu"
    if config.trainer.accelerator == "auto":
        partition = ["-p", options["partition"]] if options["partition"] else []
        gpus = "gpu" in (_ask("sinfo", "-h", "-o%G", *partition) or "")
    cores = options["cpus_per_task"] or (CORES_PER_GPU if gpus else 1)
    setup = ["export SLURM_KILL_BAD_EXIT=1", f"export SRUN_CPUS_PER_TASK={cores}"]
    shape = {"nodes": nodes, "gpus_per_node": devices if gpus else None}
    extra: dict[str, Any] = {"requeue": True}
    if fewest is None or fewest == nodes:
        shape |= {"tasks_per_node": devices, "cpus_per_task": cores}
    elif fewest < nodes:  # A job that has a number of tasks is never requeued onto fewer nodes, so only srun gets it.
        shape |= {"cpus_per_task": devices * cores}
        extra |= {"nodes": f"{fewest}-{nodes}"}
        setup.append(f"export SLURM_NTASKS_PER_NODE={devices} SLURM_CPUS_PER_TASK={cores}")
    else:
        raise UserError(f"cluster.min_nodes={fewest} is more than the job's {nodes}. Raise trainer.num_nodes.")
    extra |= options["additional_parameters"]
    return options | shape | {"setup": setup + options["setup"], "additional_parameters": extra}


def _submit(submitit: Any, folder: Path, launcher: dict[str, Any], configs: list[Config]) -> list[str]:
    """Returns SLURM's job ids. The configs travel resolved, so editing conf/ cannot change a queued job."""
    plain, secrets = take_secrets_out([config.plain() for config in configs])
    path, warnings, ids = list(sys.path), list(kept_warnings.early), []

    def on_each_rank(job: DictConfig) -> None:
        sys.path[:], kept_warnings.early[:] = path, warnings
        redact.mask(sys.stdout, sys.stderr)
        try:
            code = start(TRAIN, Config(put_secrets_back(plain[job.number])), StopRequest())
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
            code = 2
        if code:  # The launcher would take a return for success.
            sys.exit(code)

    def note_id(job: Any) -> list[Any]:
        ids.append(job.job_id)
        return [mock.Mock()]

    update_parameters = submitit.AutoExecutor.update_parameters

    def without_default_tasks(executor: Any, **parameters: Any) -> None:
        if "tasks_per_node" not in launcher:
            del parameters["tasks_per_node"]
        update_parameters(executor, **parameters)

    # The launcher reads its config again on the cluster, so the file stays.
    source = folder / ".submitit" / f"{uuid.uuid4().hex}.yaml"
    source.parent.mkdir(parents=True, exist_ok=True)
    groups = {"launcher": "submitit_slurm", "job_logging": "none", "hydra_logging": "none"}
    launcher = launcher | {"submitit_folder": str(source.parent), "stderr_to_stdout": True}
    hydra = {"launcher": launcher, "sweep": {"dir": str(source.parent), "subdir": "."}, "output_subdir": None}
    defaults = [{f"override hydra/{group}": name} for group, name in groups.items()]
    source.write_text(yaml.safe_dump({"defaults": ["_self_", *defaults], "number": 0, "hydra": hydra}))
    # Left alone, the launcher waits for results: for ever without sacct if a rank is killed, and only
    # until the first failure with it.
    with (
        mock.patch.object(submitit.Job, "results", note_id),
        mock.patch.object(submitit.AutoExecutor, "update_parameters", without_default_tasks),
        mock.patch.dict(os.environ, secrets),
    ):
        try:
            run_hydra(["-m", f"number=range({len(configs)})"], on_each_rank, source)
        except submitit.core.utils.FailedJobError as error:
            raise UserError(f"SLURM refused the job: {str(error).strip()}") from error
    return ids


def _follow(sweep: Sweep, jobs: list[SweepJob]) -> None:
    began = time.monotonic()
    while any(job.status == "submitted" for job in jobs):
        ready = time.monotonic() + min(2 + (time.monotonic() - began) / 50, 30)
        while time.monotonic() < ready:
            if sweep.stop.signal:
                print("The jobs stay with SLURM. The same command follows them again, and scancel ends them.")
                return
            time.sleep(0.2)
        queued = _queue()
        for job in jobs:
            if job.status == "submitted" and queued is not None and job.slurm_id not in queued:
                _settle(sweep, job)


def _settle(sweep: Sweep, job: SweepJob) -> None:
    """For a job that has left the queue."""
    directory = sweep.directory(job)
    earlier = directory.finished_run()  # It can be from before, if this job was refused or never began.
    if directory.heartbeats.failure():
        sweep.settle(job, "failed")
    elif earlier and not setting_changes(earlier, sweep.configs[job]):
        sweep.settle(job, "finished")
        print(f"{job} finished.", flush=True)
    elif directory.result().get("status") == "interrupted":
        sweep.settle(job, "interrupted")
    else:
        sweep.settle(job, "failed", f"see {_console(sweep, job)}")


def _console(sweep: Sweep, job: SweepJob) -> Path:
    return sweep.path / ".submitit" / f"{job.slurm_id}_0_log.out"


def _queue() -> list[str] | None:
    listing = _ask("squeue", "--noheader", "--array", "--all", "--format=%i", f"--user={getpass.getuser()}")
    return None if listing is None else listing.split()


def _ask(*command: str) -> str | None:
    done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode else done.stdout
