"""Opening and closing the logger that the config chooses."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning.pytorch import loggers

from samestep import atomic
from samestep.config.schema import LoggerSettings
from samestep.errors import require
from samestep.processes import Interrupted
from samestep.run.loggers.redacted import CSVLogger, TensorBoardLogger
from samestep.run.loggers.wandb import ResumingWandbLogger


@contextmanager
def open_logger(settings: LoggerSettings, run_dir: Path, rank: int, step: int) -> Iterator[loggers.Logger | bool]:
    """`step` is where the run starts."""
    logger = build_logger(settings, run_dir, rank, step)
    try:
        yield logger
    except Interrupted:  # Lightning would call such a run failed.
        _close(logger, rank, "KILLED")
        raise
    _close(logger, rank, "FINISHED")


def build_logger(settings: LoggerSettings, run_dir: Path, rank: int, step: int) -> loggers.Logger | bool:
    options = settings.plain()
    name = options.pop("name")
    if name == "none":
        return False
    if name == "tensorboard":  # purge_step hides what a killed run logged after its checkpoint
        return TensorBoardLogger(run_dir, name, "", default_hp_metric=False, purge_step=step + 1, **options)
    if name == "csv":
        return CSVLogger(run_dir, name, "", **options)

    require(name, name)
    id_file, known_id = run_dir / f".{name}_id", None
    if step and rank == 0 and id_file.exists():
        known_id = id_file.read_text()
    if name == "wandb":
        wandb = ResumingWandbLogger(name=run_dir.name, save_dir=run_dir, id=known_id, resume="allow", **options)
        if rank == 0:
            atomic.write_text(id_file, wandb.open())
        return wandb
    from samestep.run.loggers.mlflow import ResumingMLFlowLogger

    mlflow = ResumingMLFlowLogger(step, known_id, run_name=run_dir.name, **options)
    if rank == 0:
        atomic.write_text(id_file, str(mlflow.run_id))
    return mlflow


def _close(logger: loggers.Logger | bool, rank: int, status: str) -> None:
    if rank == 0 and isinstance(logger, loggers.MLFlowLogger):
        logger.finalize(status)
    if rank == 0 and isinstance(logger, ResumingWandbLogger):  # Lightning leaves its last records to Python's exit.
        logger.close()
