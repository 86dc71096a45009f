"""`samestep train`: one job, or a sweep of them."""

from pathlib import Path

from samestep.config.compose import Composed, check_swept, checked, expand
from samestep.config.overrides import is_multirun
from samestep.distributed.topology import find_topology
from samestep.errors import UserError
from samestep.processes import StopRequest
from samestep.run.launch.start import TRAIN, start
from samestep.sweep.jobs import Sweep, run_here
from samestep.sweep.out_of_fold import check_carried
from samestep.sweep.search import ONE_FOLD, search
from samestep.sweep.slurm import run_on_slurm


def main(arguments: list[str], stop: StopRequest) -> int:
    jobs = _jobs(arguments)
    config = jobs[0].config
    if not (is_multirun(arguments) or len(jobs) > 1 or config.sweep or config.cluster):
        return start(TRAIN, config, stop)
    launcher = find_topology().launcher
    if launcher:
        raise UserError(f"a sweep or cluster= starts its own ranks. Run it as one plain process, without {launcher}.")
    return _sweep(arguments, jobs, stop)


def _jobs(arguments: list[str]) -> list[Composed]:
    return [checked("train", job, *_needed_paths(job)) for job in expand(arguments)]


def _needed_paths(job: Composed) -> tuple[str, ...]:
    """A run that has checkpoints of its own is resumed without those of `init_from`."""
    run_dir = job.config.run_dir
    if run_dir and any(Path(str(run_dir), "checkpoints").expanduser().glob("*.ckpt")):
        return "data.root", "ckpt_path"
    return "data.root", "ckpt_path", "init_from"


def _sweep(arguments: list[str], jobs: list[Composed], stop: StopRequest) -> int:
    check_swept(jobs)
    check_carried([job.config for job in jobs])
    first = jobs[0]
    folders = {job.config.run_dir for job in jobs}
    own_dirs = all(folders) and len(folders) == len(jobs) and not first.config.sweep
    # One run_dir for several jobs is the sweep's directory. So is that of a lone job, for SLURM's files.
    path = first.sweep_dir
    if first.config.run_dir and len(folders) == 1:
        path = Path(first.config.run_dir)
    sweep = Sweep(path, run_on_slurm if first.config.cluster else run_here, stop)
    if len(jobs) == 1 and any(job.folder.isdigit() for job in sweep.jobs):
        own_dirs = False  # It is one more job of the sweep that is there.
    if first.config.sweep:
        if len({job.config.data.fold for job in jobs}) > 1:
            raise UserError(f"sweep=optuna scores each trial by one job, so it takes one data.fold. {ONE_FOLD}")
        if len(jobs) > 1:
            raise UserError("sweep=optuna searches the space in its YAML. Give every other key one value.")
        search(sweep, first, lambda more: _jobs([*arguments, *more, f"hydra.sweep.dir={first.sweep_dir}"])[0])
    else:
        shared = set.intersection(*(set(job.overrides) for job in jobs))
        sweep.run([sweep.add(job, [text for text in job.overrides if text not in shared], own_dirs) for job in jobs])
    sweep.check_others(first.config.data.root)
    return sweep.conclude(first.config.checkpoint)
