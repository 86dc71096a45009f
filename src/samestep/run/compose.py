"""From a command line and conf/ to resolved settings."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from samestep.errors import UserError, did_you_mean
from samestep.run import overrides
from samestep.settings import Settings

PACKAGE = Path(__file__).resolve().parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parents[1] / "conf"  # installed, or a checkout

OmegaConf.register_new_resolver("if", lambda condition, yes, no: yes if condition else no, replace=True)


def run_hydra(arguments: list[str], job: Callable[[DictConfig], Any]) -> None:
    """Have Hydra call `job` with each config that the command line stands for."""
    argv, full = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = ["samestep", *overrides.prepare(arguments)], "1"
    try:
        hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")(job)()
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error, arguments)) from error
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = argv, full or ""


def resolve(config: DictConfig) -> Settings:
    return Settings(cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True)))


def compose(arguments: list[str]) -> Settings:
    """The settings of a command line that stands for one run."""
    if {"-m", "--multirun"} & set(arguments):
        raise UserError("only `samestep train` takes --multirun.")
    found: list[Settings] = []
    run_hydra(arguments, lambda config: found.append(resolve(config)))
    if not found:  # Hydra has answered a flag of its own, such as --cfg job.
        raise SystemExit(0)
    return found[0]


def _explain(error: Exception, arguments: list[str]) -> str:
    message = str(error).strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        return f"there is no {group}={name}. Choose from: {', '.join(error.options)}."
    if found := re.match(r"(?:In '.*': )?Could not override '([^']*)'", message):
        groups = [path.name for path in CONF.iterdir() if path.is_dir()]
        known = [
            *compose([choice for choice in arguments if overrides.key_of(choice) in groups]).flat(),
            *groups,
        ]
        return f"there is no key {found[1]}.{did_you_mean(found[1], known)} `samestep train --cfg job` lists them."
    if re.search(r"missing EQUAL|LexerNoViableAlt|Error parsing override", message):
        return f"{message.splitlines()[0]}. Settings are written key=value."
    return message
