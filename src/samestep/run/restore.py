"""The settings and the task of a checkpoint, for the commands that use a trained model."""

from os import PathLike
from pathlib import Path

from samestep.engine import checkpoint
from samestep.errors import UserError, did_you_mean
from samestep.run import overrides
from samestep.run.compose import compose
from samestep.run.trust import check_named_code
from samestep.settings import Settings

KEPT = ("seed", "task.", "model.", "data.", "sampler.", "checkpoint.", "trainer.precision")
OF_THE_MACHINE = ("data.num_workers", "data.micro_batch_size", "data.cache_dir", "data.cache_limit")
OF_THE_FILES = ("data.encoding", "data.separator", "data.quoted")
OF_THE_MODEL = ("model.", "data.image_size")


def restored_config(arguments: list[str]) -> Settings:
    """Today's defaults, then what the checkpoint says of model and data, then the command line."""
    dotted = [argument for argument in arguments if "." in overrides.key_of(argument) and "=" in argument]
    asked = compose([f"++{argument.lstrip('+')}" if argument in dotted else argument for argument in arguments])
    if not asked.ckpt_path:
        raise UserError("ckpt_path is missing. Give a checkpoint file or a run directory.")
    path = checkpoint.locate(Path(asked.ckpt_path).expanduser(), checkpoint.BEST)
    trust = asked.get("trust_checkpoint") is True  # Any other value is refused later, and must not count until then.
    stored = checkpoint.load_verified(path, trust)["samestep"]
    saved = Settings(stored["config"]).flat()
    dropped = OF_THE_MACHINE + OF_THE_FILES * bool(asked.input or asked.data.root)
    kept = {key: value for key, value in saved.items() if key.startswith(KEPT) and key not in dropped}
    known = kept | compose([argument for argument in arguments if argument not in dotted]).flat()
    for key in map(overrides.key_of, dotted):
        if key not in known and not key.startswith((*overrides.OPEN, "hydra.")):
            raise UserError(f"there is no key {key}.{did_you_mean(key, known)}")
        if key.startswith(OF_THE_MODEL) and asked.flat().get(key) != saved.get(key):
            raise UserError(f"{key} is {saved.get(key)} in {path}, and cannot change. Leave it out.")
        kept.pop(key, None)
    if not trust:
        own = asked.flat()  # What the command line names too is the user's own choice.
        check_named_code(path, {key: value for key, value in kept.items() if value != own.get(key)}, stored["card"])
    return asked.replace(kept | {"ckpt_path": str(path)})


def saved_config(place: str | PathLike[str], trust: bool = False) -> Settings:
    """For a program that loads a model. It may have a Hydra of its own running, so none is started."""
    path = checkpoint.locate(Path(place).expanduser(), checkpoint.BEST)
    stored = checkpoint.load_verified(path, trust)["samestep"]
    plain = {"strategy.compile": False, "strategy.activation_checkpointing": False, "trainer.sync_batchnorm": False}
    config = Settings(stored["config"]).replace(plain | {"ckpt_path": str(path), "trust_checkpoint": trust})
    if not trust:  # Callbacks are for training, and are not built.
        check_named_code(path, config.replace({"callbacks": {}}), stored["card"])
    return config
