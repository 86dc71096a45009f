"""Lightning's loggers, set up so that a resumed run continues the same record."""

from pathlib import Path

from lightning.pytorch import loggers

from samestep.errors import UserError, require
from samestep.settings import Settings


def build_logger(config: Settings, rank: int, step: int) -> loggers.Logger | bool:
    """`step` is where the run starts."""
    options, run_dir = config.logger.plain(), Path(config.run_dir)
    name = options.pop("name")
    if name == "none":
        return False
    if name == "tensorboard":  # purge_step hides what a killed run logged after its checkpoint
        return loggers.TensorBoardLogger(run_dir, name, "", default_hp_metric=False, purge_step=step + 1, **options)
    if name == "csv":
        return loggers.CSVLogger(run_dir, name, "", **options)
    if name not in ("wandb", "mlflow"):
        raise UserError(f"logger.name={name} is unknown. Add it to run/loggers.py.")
    require(name, name)
    kept = run_dir / f".{name}_id"
    known = kept.read_text() if step and kept.exists() else None
    logger: loggers.Logger
    if name == "wandb":
        logger = loggers.WandbLogger(name=run_dir.name, save_dir=run_dir, id=known, resume="allow", **options)
    else:
        logger = loggers.MLFlowLogger(run_name=run_dir.name, run_id=known, **options)
    if rank == 0:
        kept.write_text(logger.experiment.id if name == "wandb" else logger.version)  # type: ignore[arg-type]
    return logger
