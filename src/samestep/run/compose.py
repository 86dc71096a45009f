"""From a command line and conf/ to resolved settings."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from samestep.errors import UserError, did_you_mean
from samestep.run import overrides
from samestep.settings import Settings

PACKAGE = Path(__file__).resolve().parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"  # installed, or a checkout


def _required(key: str) -> None:
    """For an experiment, whose `???` would not replace a default."""
    raise UserError(f"this experiment needs {key}=... on the command line.")


OmegaConf.register_new_resolver("required", _required, replace=True)
OmegaConf.register_new_resolver("if", lambda condition, yes, no: yes if condition else no, replace=True)


class Composed(NamedTuple):
    config: Settings
    overrides: list[str]  # this job's own, with one value for each swept key
    sweep_dir: Path


def run_hydra(arguments: list[str], job: Callable[[DictConfig], Any], source: Path = CONF / "config.yaml") -> None:
    """Have Hydra call `job` with each config that the command line stands for."""
    argv, full = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    flags = [argument for argument in arguments if overrides.is_multirun([argument])]  # Hydra wants it first.
    rest = [argument for argument in overrides.prepare(arguments) if argument not in flags]
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = ["samestep", *flags, *rest], "1"
    try:
        hydra.main(config_path=str(source.parent), config_name=source.stem, version_base="1.3")(job)()
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error, arguments)) from error
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = argv, full or ""


def expand(arguments: list[str]) -> list[Composed]:
    """Every job of a command line. None starts before all have been composed."""
    jobs = []

    def note(config: DictConfig) -> None:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        about = HydraConfig.get()
        own = [
            text.lstrip("+") if text.lstrip("+").startswith(overrides.OPEN) else text for text in about.overrides.task
        ]
        jobs.append(Composed(Settings(values), own, Path(about.sweep.dir).expanduser().absolute()))

    run_hydra(arguments, note)
    if not jobs:  # Hydra has answered a flag of its own, such as --cfg job.
        raise SystemExit(0)
    return jobs


def compose(arguments: list[str]) -> Settings:
    """The settings of a command that runs one job, here."""
    config = None if overrides.is_multirun(arguments) else expand(arguments)[0].config
    if config is None or config.sweep or config.cluster:
        raise UserError("--multirun, sweep= and cluster= are for `samestep train`. On SLURM, run this under srun.")
    return config


def _explain(error: Exception, arguments: list[str]) -> str:
    message = str(error).strip()
    if found := re.search("UserError raised while resolving interpolation: (.*)", message):
        return found[1]
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        return f"there is no {group}={name}. Choose from: {', '.join(error.options)}."
    if found := re.match(r"(?:In '.*': )?Could not override '([^']*)'", message):
        groups = [path.name for path in CONF.iterdir() if path.is_dir()]
        chosen = [choice.split(",")[0] for choice in arguments if overrides.key_of(choice) in groups]
        known = [*expand(chosen)[0].config.flat(), *groups]
        return f"there is no key {found[1]}.{did_you_mean(found[1], known)} `samestep train --cfg job` lists them."
    if re.search(r"missing EQUAL|LexerNoViableAlt|Error parsing override", message):
        return f"{message.splitlines()[0]}. Settings are written key=value."
    return message
