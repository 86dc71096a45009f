"""Starting one job: in this process if it is a rank or the only one, and otherwise in forks of it."""

import os
import sys
import time

from samestep.config.schema import Config
from samestep.data.storage.shared import stop_sharing
from samestep.distributed import launchers
from samestep.distributed.settings import DeviceSettings
from samestep.distributed.supervisor import supervise
from samestep.distributed.topology import Topology, asked_devices, check_topology, find_topology
from samestep.engine.reasons import refuse, setting_reasons
from samestep.errors import UserError
from samestep.libraries import import_lightning
from samestep.processes import INTERRUPTED, StopRequest, importing
from samestep.run.directory import RunDirectory, check_run_dir, fresh_run_dir
from samestep.run.launch.finished import has_finished
from samestep.run.launch.preload import preload
from samestep.settings import keys_read

TRAIN = "samestep.run.train"


def start(module: str, config: Config, stop: StopRequest, fresh: bool = False, quiet: bool = False) -> int:
    """Call the `run` of `module` on each rank, and return the exit code.

    Under torchrun or srun this process is one of the ranks. A job of one rank runs here too, unless `fresh`.
    """
    topology = find_topology()
    if topology.launcher:
        check_topology(topology, config.trainer, any_nodes=_nodes_may_change(config))
    elif config.trainer.num_nodes not in ("auto", 1):
        raise UserError("trainer.num_nodes above 1 needs cluster=slurm, srun or torchrun. See docs/guides/slurm.md.")
    if config.run_dir:
        directory = RunDirectory(config.run_dir)
        check_run_dir(directory.path)
        if module != TRAIN and directory.holds_training():
            raise UserError(
                f"run_dir={config.run_dir} holds a training run, whose result would be lost. Choose another."
            )
        if module == TRAIN and has_finished(config):
            if topology.rank == 0 and not quiet:
                how = _how_it_may_differ(directory)
                print(f"{config.run_dir} has already finished, {how}. Raise its length, or choose another run_dir.")
            return 0
    if module == TRAIN:
        _refuse_unequal_bits(config)
    if topology.launcher:
        return _run_rank(module, config, topology, stop)
    ranks = asked_devices(config.trainer) or _count_gpus(config.trainer) or 1
    if ranks == 1 and not fresh:
        return _run_rank(module, config, topology, stop)
    config = config.replace({"run_dir": config.run_dir or fresh_run_dir(module.rpartition(".")[2])})
    return _start_ranks(module, config, ranks, stop, quiet)


def _nodes_may_change(config: Config) -> bool:
    """Whether `trainer.num_nodes` is one of several counts that the job may get. SLURM does not tell a job's range."""
    if config.cluster and config.cluster.min_nodes:
        return True
    return launchers.was_requeued() or config.trainer.num_nodes in launchers.torchrun_nodes()


def _how_it_may_differ(directory: RunDirectory) -> str:
    """From the command, for a finished run."""
    earlier = directory.finished_run()
    if earlier and earlier.inputs:
        return f"with the layout {earlier.inputs['layout']}"
    return "and has no fingerprint by which to check its validation data"


def _refuse_unequal_bits(config: Config) -> None:
    """A resume is left to the ranks, because its checkpoint tells whether the run began with such a setting."""
    may_resume = config.ckpt_path or (config.run_dir and RunDirectory(config.run_dir).holds_training())
    if config.trainer.deterministic is True and not may_resume:
        on_gpu = bool(config.trainer.get("benchmark")) and _count_gpus(config.trainer) > 0
        for reason in setting_reasons(config, on_gpu):
            refuse(reason)


def _count_gpus(trainer: DeviceSettings) -> int:
    with importing():
        from samestep.distributed.hardware import count_gpus
    return count_gpus(trainer)


def _run_rank(module: str, config: Config, topology: Topology, stop: StopRequest) -> int:
    with importing():
        import_lightning()
        from samestep.run.launch.rank import run_rank
    return run_rank(module, config, topology, stop)


def _start_ranks(module: str, config: Config, ranks: int, stop: StopRequest, quiet: bool) -> int:
    directory = RunDirectory(config.run_dir)

    def rank(topology: Topology) -> int:
        keys_read.clear()  # What a sweep has read, the task has not.
        return _run_rank(module, config, topology, stop)

    lock = directory.claim()  # The ranks inherit it.
    try:
        preload(config, module)
        from samestep.distributed.hardware import check_forks_can_use_gpus

        check_forks_can_use_gpus(config.trainer)
        codes = supervise(rank, ranks, directory.heartbeats, stop, quiet)
    finally:
        os.close(lock)
    if codes == {0}:
        return 0
    if codes == {INTERRUPTED}:
        return INTERRUPTED
    time.sleep(0.3)  # Loader workers notice that their rank is gone.
    stop_sharing(directory.heartbeats.folder)  # Ranks that were killed have not.
    failure = directory.heartbeats.failure() or f"error: the ranks ended with codes {sorted(codes)}."
    directory.write_failure(failure, ranks)
    print(failure, file=sys.stderr, flush=True)
    return 1
