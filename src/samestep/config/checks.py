"""Refusing a bad config or an excessive count before anything starts. Nothing here imports torch."""

import contextlib
import glob
import math
import re
from functools import reduce
from pathlib import Path

import psutil
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, RangeSweep
from hydra.errors import HydraException

from samestep.config.overrides import ADVICE, PATHS
from samestep.config.schema import KEYS, Config
from samestep.config.unread import BUILT_IN, LANGUAGE, LIGHTNING
from samestep.data.settings import named_sets
from samestep.data.storage.filesystem import is_url
from samestep.engine.settings import names_weights
from samestep.errors import UserError
from samestep.settings import Settings, describe

MOST_MICRO_BATCHES = 4096  # of one rank in one step
LIMITS = {  # for each key, its largest value and what it counts
    "trainer.accumulate_grad_batches": (
        MOST_MICRO_BATCHES,
        "It is the number of micro-batches into which each rank cuts its share of data.global_batch_size",
    ),
    "trainer.micro_batches": (65_536, "It is the number of micro-batches into which data.global_batch_size is cut"),
    "trainer.devices": (256, "It is the number of ranks on one node, and each is a process"),
    "trainer.threads": (1024, "It is the number of threads of each rank. Leave it out to use the rank's cores"),
    "data.num_workers": (256, "It is the number of loader processes of each rank. auto chooses it by the cores"),
    "data.image_size": (8192, "It is the side of the model's input in pixels"),
    "data.shard_streams": (65_536, "It is the number of groups of shards that are read at once. Try auto"),
    "shard.workers": (1024, "It is the number of processes that pack. auto gives one to each core"),
    "sweep.parallel": (1024, "It is the number of trials that are submitted at once"),
}
MOST_JOBS = 10_000
RANK_BYTES = 200 * 10**6  # less than a process needs for itself to import torch and Lightning
MAY_BE_NULL = (
    *("data.split_seed", "model.options", "data.options", "data.train_transform", "data.eval_transform"),
    "data.val_sets",
)


def check_limits(config: Config) -> None:
    values = config.flat()
    for name, (most, meaning) in LIMITS.items():
        value = values.get(name)
        if isinstance(value, int) and value > most:
            raise UserError(f"{name}={value} is past its limit of {most:,}. {meaning}.")
    ranks, memory = config.trainer.devices, psutil.virtual_memory().total
    if isinstance(ranks, int) and not config.cluster and ranks * RANK_BYTES > memory:
        raise UserError(
            f"trainer.devices={ranks} starts as many processes, and they do not fit this machine's "
            f"{memory / 1e9:.0f} GB of memory. Use fewer, with trainer.accumulate_grad_batches for the same step."
        )


def check_derived_accumulation(config: Config, ranks: int) -> None:
    whole, part = config.data.global_batch_size, config.data.micro_batch_size
    if whole and isinstance(part, int) and whole > part * ranks * MOST_MICRO_BATCHES:
        raise UserError(
            f"data.micro_batch_size={part} cuts data.global_batch_size={whole} into {whole // (part * ranks):,} "
            f"micro-batches for each rank, which is past the limit of {MOST_MICRO_BATCHES:,}. Raise the first, or "
            "lower the second."
        )


def check_sweep_size(arguments: list[str]) -> None:
    """Before Hydra lists the jobs."""
    counts = {argument: _count_values(argument) for argument in arguments}
    jobs = math.prod(counts.values())
    if jobs > MOST_JOBS:
        raise UserError(
            f"this sweep has {jobs:,} jobs, which is past the limit of {MOST_JOBS:,}. "
            f"Give fewer values than {max(counts, key=counts.__getitem__)}, or search with sweep=optuna."
        )


def _count_values(argument: str) -> int:
    with contextlib.suppress(HydraException):  # It is a flag, or Hydra will explain it.
        value = OverridesParser.create().parse_override(argument).value()
        if isinstance(value, RangeSweep) and value.step:
            return max(1, math.ceil(((value.stop or 0) - (value.start or 0)) / value.step))
        if isinstance(value, ChoiceSweep):
            return len(value.list)
    return 1


def check(config: Config, must_exist: tuple[str, ...] = ("data.root",)) -> Config:
    """Returns the config with absolute paths."""
    _check_values(config)
    _check_combinations(config)
    _check_folds(config)
    _check_val_sets(config)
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


def _check_val_sets(config: Config) -> None:
    for name, patterns in named_sets(config.data).items():
        if not re.fullmatch(r"(?!dataloader_idx_)[\w-]+", name if isinstance(name, str) else ""):
            raise UserError(f"data.val_sets cannot have a set named {name!r}. Use a word such as legal or web-2024.")
        each = patterns if isinstance(patterns, list) else [patterns]
        if not (each and all(isinstance(pattern, str) and pattern for pattern in each)):
            raise UserError(
                f"data.val_sets.{name}={patterns} is not allowed. It must be a file, a folder, a pattern such as "
                f"{name}-*.csv, or a list of them."
            )


def refuse_division(config: Config) -> None:
    """For a task that brings its own loaders."""
    if named_sets(config.data):
        raise UserError(
            "data.val_sets cannot add to the data of a task that brings its own loaders. Return a list of loaders "
            "from val_dataloader instead."
        )
    for name in ("folds", "fold", "group_column"):
        if config.data.get(name) is not None:
            raise UserError(
                f"data.{name} cannot divide the data of a task that brings its own loaders. Divide it in your "
                "DataModule, and give that its fold through data.options."
            )
