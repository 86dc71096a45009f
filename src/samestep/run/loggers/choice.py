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
    logger = build_logger(settings, run_dir, rank, step)
    try:
        yield logger
    except Interrupted:
        _close(logger, rank, finished=False)
        raise
    _close(logger, rank, finished=True)


def build_logger(settings: LoggerSettings, run_dir: Path, rank: int, step: int) -> loggers.Logger | bool:
    """`step` is where the run starts."""
    options = settings.plain()
    name = options.pop("name")
    if name == "none":
        return False
    if name == "tensorboard":  # purge_step hides what a killed run logged after its checkpoint
        return TensorBoardLogger(run_dir, name, "", default_hp_metric=False, purge_step=step + 1, **options)
    if name == "csv":
        return CSVLogger(run_dir, name, "", **options)
    require(name, name)
    kept = run_dir / f".{name}_id"
    known = kept.read_text() if step and rank == 0 and kept.exists() else None
    if name == "wandb":
        wandb = ResumingWandbLogger(name=run_dir.name, save_dir=run_dir, id=known, resume="allow", **options)
        if rank == 0:
            atomic.write_text(kept, wandb.open())
        return wandb
    from samestep.run.loggers.mlflow import ResumingMLFlowLogger

    mlflow = ResumingMLFlowLogger(step, known, run_name=run_dir.name, **options)
    if rank == 0:
        atomic.write_text(kept, str(mlflow.run_id))
    return mlflow


def _close(logger: loggers.Logger | bool, rank: int, finished: bool) -> None:
    """Lightning would call an interrupted run failed, and leaves W&B's last records to Python's exit."""
    if rank == 0 and isinstance(logger, loggers.MLFlowLogger):
        logger.finalize("FINISHED" if finished else "KILLED")
    if rank == 0 and isinstance(logger, ResumingWandbLogger):
        logger.close()
