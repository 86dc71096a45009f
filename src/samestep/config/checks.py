"""Refusing a bad config before anything starts. Nothing here imports torch."""

import glob
from functools import reduce
from pathlib import Path

from samestep.config.limits import check_limits
from samestep.config.overrides import ADVICE, PATHS
from samestep.config.schema import KEYS, Config
from samestep.config.unread import BUILT_IN, LANGUAGE, LIGHTNING
from samestep.data.storage.filesystem import is_url
from samestep.engine.settings import names_weights
from samestep.errors import UserError
from samestep.settings import Settings, describe

MAY_BE_NULL = ("data.split_seed", "model.options", "data.options", "data.train_transform", "data.eval_transform")


def check(config: Config, must_exist: tuple[str, ...] = ("data.root",)) -> Config:
    """Returns the config with absolute paths."""
    _check_values(config)
    _check_combinations(config)
    _check_folds(config)
    check_limits(config)
    return _with_absolute_paths(config, must_exist)


def _check_values(config: Config) -> None:
    replaced = ADVICE.keys() & config.flat().keys()
    if replaced:
        raise UserError(ADVICE[min(replaced)])
    for name, declared in KEYS.items():  # A section comes before its keys.
        value = reduce(getattr, name.split("."), config)
        may_be_null = (
            declared.default is None
            or isinstance(declared.default, bool)  # null turns a switch off.
            or name in MAY_BE_NULL
            or (name == "data.global_batch_size" and config.task._target_ == LIGHTNING)  # its loader's
        )
        if not (declared.accepts(value) or (value is None and may_be_null)):
            raise UserError(f"{name}={value} is not allowed. It must be {describe(declared.type)}.")


def _with_absolute_paths(config: Config, must_exist: tuple[str, ...]) -> Config:
    values = config.flat()
    absolute = {}
    for name in PATHS:
        if is_url(values[name]):
            if name not in ("data.root", "input"):
                raise UserError(f"{name}={values[name]} must be a local path. Only data.root and input take a URL.")
        elif values[name] is not None:
            absolute[name] = str(Path(values[name]).expanduser().absolute())
            is_pattern = name == "input" and glob.glob(absolute[name])  # noqa: PTH207
            if name in must_exist and not (Path(absolute[name]).exists() or is_pattern):
                raise UserError(f"{name}={values[name]} does not exist (looked for {absolute[name]}).")
    return config.replace(absolute)


def _check_combinations(config: Config) -> None:
    trainer = config.trainer
    if not config.task._target_:
        raise UserError("task._target_ is not set. A file in conf/task sets it, and begins with `# @package _global_`.")
    if (config.cluster and "wait" not in config.cluster) or (config.sweep and "trials" not in config.sweep):
        raise UserError("cluster.* keys need cluster=slurm, and sweep.* keys need sweep=optuna.")
    if names_weights(config.model.weights) and config.init_from:
        raise UserError("model.weights and init_from both give the first weights. Set only one of them.")
    if config.data.micro_batch_size and trainer.accumulate_grad_batches != 1:
        raise UserError("data.micro_batch_size derives trainer.accumulate_grad_batches. Set only one of them.")
    if config.data.micro_batch_size == "auto" and (config.strategy.name == "fsdp" or trainer.sync_batchnorm):
        raise UserError(
            "data.micro_batch_size=auto cannot be tried with strategy=fsdp or trainer.sync_batchnorm: a rank that ran "
            "out of memory would leave the others in a collective. Give a number, or data.micro_batch_tokens."
        )
    if config.model.lora and config.model.base_dtype == "bfloat16" and trainer.precision != "bf16-mixed":
        raise UserError("model.base_dtype=bfloat16 computes in that type. Set trainer.precision=bf16-mixed too.")
    if config.model.chat_template and config.task._target_ in BUILT_IN and config.task._target_ != LANGUAGE:
        raise UserError("model.chat_template is for task=causal_lm, and this task reads no chats. Leave it out.")
    if trainer.max_steps == -1 and trainer.max_epochs in (-1, None):
        raise UserError("the schedule needs the run's length. Set trainer.max_epochs or trainer.max_steps.")
    if config.strategy.name == "fsdp" and (trainer.precision == "16-mixed" or config.strategy.compression):
        raise UserError("strategy=fsdp takes neither 16-mixed nor strategy.compression. Use bf16-mixed without it.")
    if repr(trainer.get("limit_predict_batches")) not in ("None", "1.0"):
        raise UserError("trainer.limit_predict_batches would leave inputs without a row. Give predict fewer inputs.")
    for name, entry in config.callbacks.items():
        if entry and not (isinstance(entry, Settings) and "_target_" in entry):
            raise UserError(f"callbacks.{name} names no class. Add +callbacks.{name}._target_=<its import path>.")


def _check_folds(config: Config) -> None:
    if config.task._target_ == LIGHTNING:
        refuse_division(config)
    folds, fold = config.data.folds, config.data.fold
    if folds is None and fold is not None:
        raise UserError(f"data.fold={fold} needs data.folds, the number of folds, as in data.folds=5.")
    if folds is None:
        return
    if fold is None:
        raise UserError(f"data.folds={folds} needs data.fold. To run every fold, add: -m 'data.fold=range({folds})'")
    if fold >= folds:
        raise UserError(f"data.fold={fold} is not among data.folds={folds}, which count from 0 to {folds - 1}.")


def refuse_division(config: Config) -> None:
    """For a task that brings its own loaders."""
    for name in ("folds", "fold", "group_column"):
        if config.data.get(name) is not None:
            raise UserError(
                f"data.{name} cannot divide the data of a task that brings its own loaders. Divide it in your "
                "DataModule, and give that its fold through data.options."
            )
