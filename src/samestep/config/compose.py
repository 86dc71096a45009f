"""From a command line and conf/ to resolved settings."""

import contextlib
import os
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import hydra
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.plugins.sweeper import Sweeper
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from samestep import redact
from samestep.config import project
from samestep.config.checks import check, check_sweep_size
from samestep.config.overrides import OPEN, OWN_PARTS, SWITCH_WORDS, is_multirun, key_of, prepare
from samestep.config.project import CONF
from samestep.config.schema import Config, is_passed_on
from samestep.config.unread import Origins, unread_keys
from samestep.distributed.topology import find_topology
from samestep.engine.settings import names_weights
from samestep.errors import UserError, did_you_mean
from samestep.report.kept_warnings import warn_early

COLUMN_KEYS = ("data.messages_column", "data.prompt_column", "data.completion_column", "data.text_column")
YIELDING_DEFAULTS = {"trainer.deterministic": "auto", "trainer.benchmark": False, "data.micro_batch_tokens": None}
NO_SECRET_SWEEP = "Start a run for each value, or rename the key if it is no secret."


def _required(key: str) -> None:
    """For an experiment, whose `???` would not replace a default."""
    raise UserError(f"this experiment needs {key}=... on the command line.")


def _any_is_set(*keys: str, _root_: DictConfig) -> bool:
    values = {key: OmegaConf.select(_root_, key) for key in keys}
    return any(names_weights(value) if key == "model.weights" else value for key, value in values.items())


class ProjectFirst(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in project.folders:
            search_path.prepend("project", f"file://{folder}", SearchPathQuery(provider="main"))


Plugins.instance().register(ProjectFirst)
ConfigStore.instance().store("declared_defaults", Config({}).plain())  # conf/samestep.yaml starts from these.
OmegaConf.register_new_resolver("required", _required, replace=True)
OmegaConf.register_new_resolver("if", lambda condition, yes, no: yes if condition else no, replace=True)
OmegaConf.register_new_resolver("choose", lambda key, choices, other: choices.get(str(key), other), replace=True)
OmegaConf.register_new_resolver("any", _any_is_set, replace=True)


class Composed(NamedTuple):
    config: Config
    overrides: list[str]  # this job's own, with one value for each swept key
    sweep_dir: Path
    origins: Origins


def run_hydra(arguments: list[str], job: Callable[[DictConfig], Any], source: Path = CONF / "config.yaml") -> None:
    """Have Hydra call `job` with each config that the command line stands for."""
    argv, full = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    flags = [argument for argument in arguments if is_multirun([argument])]  # Hydra wants it first.
    rest = [argument for argument in prepare(arguments) if argument not in flags]
    if flags:
        check_sweep_size(rest)
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = ["samestep", *flags, *rest], "1"
    try:
        # Hydra would write the command line into multirun.yaml, and compose each job of a sweep twice.
        with mock.patch.object(OmegaConf, "save"), mock.patch.object(Sweeper, "validate_batch_is_legal"):
            hydra.main(config_path=str(source.parent), config_name=source.stem, version_base="1.3")(job)()
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error, arguments)) from error
    finally:
        sys.argv, os.environ["HYDRA_FULL_ERROR"] = argv, full or ""


def expand(arguments: list[str]) -> list[Composed]:
    """Every job of a command line. None starts before all have been composed."""
    jobs = []

    def note(config: DictConfig) -> None:
        redact.learn(OmegaConf.to_container(config))  # Only here does it show what comes from the environment.
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        redact.learn(values)
        about = HydraConfig.get()
        own = [
            text.lstrip("+") if text.lstrip("+").startswith((*OPEN, *OWN_PARTS)) else text
            for text in about.overrides.task
        ]
        folders = [Path(source.path) for source in about.runtime.config_sources if source.schema == "file"]
        origins = Origins(own, folders, str(about.runtime.choices.get("task")), OmegaConf.to_yaml(config))
        jobs.append(Composed(Config(values), own, Path(about.sweep.dir).expanduser().absolute(), origins))

    run_hydra(_with_booleans(arguments), note)
    if not jobs:  # Hydra has answered a flag of its own, such as --cfg job.
        raise SystemExit(0)
    return jobs


def one_job(arguments: list[str]) -> Composed:
    """For a command that runs one job, here."""
    job = None if is_multirun(arguments) else expand(arguments)[0]
    if job is None or job.config.sweep or job.config.cluster:
        raise UserError("--multirun, sweep= and cluster= are for `samestep train`. On SLURM, run this under srun.")
    return job


def compose(arguments: list[str]) -> Config:
    return one_job(arguments).config


def checked(command: str, job: Composed, *must_exist: str) -> Composed:
    """The job with its config checked. Keys that nothing reads are named on the console, once."""
    config = check(job.config, must_exist)
    _check_secrets(job)
    for warning in unread_keys(command, config, job.origins):
        warn(warning)
    config = _with_typed_defaults(config, job.overrides)
    return job._replace(config=_with_named_columns(command, config, job.overrides))


def _with_typed_defaults(config: Config, overrides: list[str]) -> Config:
    """A resume may keep the run's own values in place of these, unless the command line gives them."""
    values, typed = config.flat(), set(map(key_of, overrides))
    insisted = [key for key, default in YIELDING_DEFAULTS.items() if key in typed and values.get(key) == default]
    return config.replace({"resume.allow": list(dict.fromkeys([*config.resume.allow, *insisted]))})


def _with_named_columns(command: str, config: Config, overrides: list[str]) -> Config:
    """data.text_column=text chooses that column, and only the command line tells it from the default."""
    if "messages_column" not in config.data:
        return config
    values, typed = config.flat(), set(map(key_of, overrides))
    named = [str(values[key]) for key in COLUMN_KEYS if key in typed]
    if named or (command == "predict" and "data.named_columns" in values):  # Its input may have other columns.
        return config.replace({"data.named_columns": named})
    return config


def check_swept(jobs: list[Composed]) -> None:
    """Jobs that differ only in what is hidden would pass for one another."""
    settings = [job.config.flat() for job in jobs]
    hidden = [redact.comparable(each) for each in settings]
    for key in settings[0]:
        if len({repr(each.get(key)) for each in hidden}) < len({repr(each.get(key)) for each in settings}):
            raise UserError(f"{key} holds a secret, which is not stored, so it cannot be swept. {NO_SECRET_SWEEP}")


def _check_secrets(job: Composed) -> None:
    """Refuse one that is missing, or that is where it cannot be left out of files."""
    config = job.config
    for override in job.overrides:  # A sweep's command for a rerun has these.
        if override.partition("=")[2].strip("'") == redact.HIDDEN and redact.may_name_a_secret(key_of(override)):
            raise UserError(f"{override} stands for a secret that was not stored. Give its value, or ${{oc.env:NAME}}.")
    for name, path in {"run_dir": config.run_dir, "hydra.sweep.dir": str(job.sweep_dir)}.items():
        if "=" in (path or "") and redact.stored_data(path) != path:  # as with ${hydra:job.override_dirname}
            with contextlib.suppress(OSError):
                job.sweep_dir.rmdir()  # Hydra has just made it.
            raise UserError(f"{name}={path} would put a secret into a folder's name. Choose another.")
    if redact.stored(config.sweep) != config.sweep:
        raise UserError(f"sweep.space holds a secret, and a search stores its choices. {NO_SECRET_SWEEP}")
    for line in config.cluster.get("setup") or ():
        if redact.text(str(line)) != str(line):
            raise UserError(
                f"cluster.setup would write a secret into the job's script: {line}\n"
                "Export it before you submit. SLURM hands your environment to the job."
            )


@cache
def warn(warning: str) -> None:
    """Once for a command, however many jobs and ranks it has."""
    if find_topology().rank == 0:
        warn_early(warning)


def _with_booleans(arguments: list[str]) -> list[str]:
    """Hydra reads yes, no, on and off as texts, all of which are true. Where a Boolean is meant, they become one."""
    words = {argument: argument.partition("=")[2].lower().split(",") for argument in arguments}
    worded = [argument for argument in arguments if not SWITCH_WORDS.keys().isdisjoint(words[argument])]
    if not worded:
        return arguments
    printing = r"--cfg|-c$|--resolve|--package|-p$|--info|-i$|(job|hydra|all)$"  # Hydra's flags, which end the program
    rest = [argument for argument in arguments if argument not in worded and not re.match(printing, argument)]
    defaults, changed = expand(rest)[0].config.flat(), {}
    for argument in worded:
        default = defaults.get(key_of(argument))
        is_switch = isinstance(default, bool) or key_of(argument) == "trainer.deterministic"
        if is_switch or (default is None and is_passed_on(key_of(argument))):
            values = ",".join(SWITCH_WORDS.get(word, word) for word in words[argument])
            changed[argument] = f"{argument.partition('=')[0]}={values}"
    return [changed.get(argument, argument) for argument in arguments]


def _explain(error: Exception, arguments: list[str]) -> str:
    message = str(error).strip()
    _, from_resolver, reason = message.partition("UserError raised while resolving interpolation: ")
    if from_resolver:
        return reason.splitlines()[0]
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        return f"there is no {group}={name}. Choose from: {', '.join(error.options)}."
    unknown = re.match(r"(?:In '.*': )?Could not override '([^']*)'", message)
    if unknown:
        groups = [path.name for folder in (*project.folders, CONF) for path in folder.iterdir() if path.is_dir()]
        chosen = [choice.split(",")[0] for choice in arguments if key_of(choice) in groups]
        hint = did_you_mean(unknown[1], [*expand(chosen)[0].config.flat(), *groups])
        return f"there is no key {unknown[1]}.{hint} `{project.command} train --cfg job` lists them."
    if re.search(r"missing EQUAL|LexerNoViableAlt|Error parsing override", message):
        return f"{message.splitlines()[0]}. Settings are written key=value."
    return message
