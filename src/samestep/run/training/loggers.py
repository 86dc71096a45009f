"""The logger that the config chooses: one of Lightning's, set up so that a resumed run continues the same record."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import loggers

from samestep import atomic, redact
from samestep.config.schema import LoggerSettings
from samestep.errors import require
from samestep.processes import Interrupted
from samestep.report.records import read_lines

CLOSED = "lines_logged"  # in W&B's folder of a start that ended in good order: the lines of metrics.jsonl by then


class WithoutSecrets(loggers.Logger):
    """It takes no secret among its hyperparameters, whether we log those or a task does."""

    def log_hyperparams(self, params: Any = None, *args: Any, **kwargs: Any) -> None:
        super().log_hyperparams(redact.stored(params), *args, **kwargs)  # type: ignore[safe-super]


class TensorBoardLogger(WithoutSecrets, loggers.TensorBoardLogger):
    pass


class CSVLogger(WithoutSecrets, loggers.CSVLogger):
    pass


class ResumingWandbLogger(WithoutSecrets, loggers.WandbLogger):
    """Offline, each start writes a folder of its own.

    That of a killed start lacks what was still buffered, and holds steps that will be taken again. So it is set aside,
    and the next start logs those steps anew from metrics.jsonl.
    """

    lines_logged: int | None = None  # those of metrics.jsonl that need not be logged again. None: all

    def open(self) -> str:
        """On rank 0. Returns the run's id."""
        sys.argv[1:] = map(redact.override, sys.argv[1:])  # W&B records the command line,
        run = self.experiment
        redact.mask(sys.stdout, sys.stderr)  # and the console, which it now sees before the earlier mask does.
        if run.offline:
            own, self.lines_logged = Path(run.dir).parent, 0
            for folder in sorted(own.parent.glob(f"offline-run-*-{run.id}*")):
                if (folder / CLOSED).exists():
                    self.lines_logged = int((folder / CLOSED).read_text())
                elif folder != own:
                    (own.parent / "killed").mkdir(exist_ok=True)  # `wandb sync` looks no deeper than one folder.
                    folder.rename(own.parent / "killed" / folder.name)
        return run.id

    def close(self) -> None:
        run = self.experiment
        own, offline = Path(run.dir).parent, run.offline
        run.finish()
        if offline:
            atomic.write_text(own / CLOSED, str(len(read_lines(Path(str(self.save_dir), "metrics.jsonl")))))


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
    from samestep.run.training.mlflow_logger import ResumingMLFlowLogger

    mlflow = ResumingMLFlowLogger(step, known_id, run_name=run_dir.name, **options)
    if rank == 0:
        atomic.write_text(id_file, str(mlflow.run_id))
    return mlflow


def _close(logger: loggers.Logger | bool, rank: int, status: str) -> None:
    if rank == 0 and isinstance(logger, loggers.MLFlowLogger):
        logger.finalize(status)
    if rank == 0 and isinstance(logger, ResumingWandbLogger):  # Lightning leaves its last records to Python's exit.
        logger.close()
