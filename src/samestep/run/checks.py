"""Refusing a bad config before anything starts. Nothing here imports torch."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samestep.data.cache import parse_size
from samestep.data.storage import is_url
from samestep.errors import UserError
from samestep.run.overrides import ADVICE, PATHS
from samestep.settings import Settings

Rule = tuple[str, Callable[[Any], bool]]


def whole(least: int) -> Rule:
    return f"a whole number from {least} up", lambda value: type(value) is int and value >= least


def one_of(*choices: Any) -> Rule:
    return " or ".join(map(str, choices)).replace("None", "null"), lambda value: value in choices


def either(*rules: Rule) -> Rule:
    return " or ".join(text for text, _ in rules), lambda value: any(holds(value) for _, holds in rules)


NULL = one_of(None)
SWITCH: Rule = "true or false", lambda value: isinstance(value, bool)
POSITIVE: Rule = "a positive number", lambda value: type(value) in (int, float) and value > 0
SHARE: Rule = "a share up to 1.0", lambda value: type(value) is float and 0 < value <= 1
GPUS: Rule = "a list of GPU indices", lambda v: type(v) is list and v != [] and all(type(i) is int for i in v)
SIZE: Rule = "a size such as 500GB", lambda value: bool(parse_size(value))
KEYS: Rule = "a list of keys, such as [optimizer.lr]", lambda v: type(v) is list and all(type(key) is str for key in v)
DURATION: Rule = "DD:HH:MM:SS", lambda value: bool(re.fullmatch(r"\d+:\d\d:\d\d:\d\d", str(value).strip()))
RULES: dict[str, Rule] = {
    "seed": whole(0),
    "split": one_of("val", "test"),
    "trust_checkpoint": SWITCH,
    "resume.allow": KEYS,
    **dict.fromkeys(("model.pretrained", "model.lora", "model.freeze_backbone", "task.class_weights"), SWITCH),
    **dict.fromkeys(("task.mixup", "task.cutmix"), either(POSITIVE, one_of(0))),
    **dict.fromkeys(("task.label_smoothing", "data.random_erasing"), either(SHARE, one_of(0, 1))),
    "task.max_new_tokens": whole(1),
    "model.ema_decay": either(SHARE, NULL),
    "data.global_batch_size": whole(1),
    "data.micro_batch_size": either(whole(1), NULL),
    "data.eval_batch_size": either(whole(1), NULL),
    "data.drop_last": SWITCH,
    "data.val_fraction": SHARE,
    "data.num_workers": either(whole(0), one_of("auto")),
    "data.image_size": either(whole(1), NULL),
    "data.augment": one_of("none", "basic", "strong"),
    "data.max_length": either(whole(3), NULL),
    "data.separator": either(one_of(None, "tab", "\\t"), ("one character", lambda value: len(str(value)) == 1)),
    "data.quoted": either(SWITCH, NULL),
    "data.skip_bad_images": SWITCH,
    "data.cache_limit": either(SIZE, NULL),
    "data.shard_streams": either(whole(1), one_of("auto")),
    "data.shard_window": either(whole(1), one_of("auto")),
    "shard.size": either(SIZE, NULL),
    "shard.workers": either(whole(1), one_of("auto")),
    "sampler.pool": whole(0),
    "optimizer.lr": either(POSITIVE, one_of(0)),
    "scheduler.name": one_of("cosine", "linear", "constant", "step"),
    "scheduler.every_n_epochs": whole(1),
    "scheduler.warmup": either(POSITIVE, one_of(0)),
    "strategy.name": one_of("auto", "ddp", "fsdp"),
    "strategy.activation_checkpointing": SWITCH,
    "strategy.bucket_cap_mb": POSITIVE,
    "strategy.compression": one_of(None, "fp16", "bf16"),
    "trainer.accelerator": one_of("auto", "cpu", "gpu", "cuda"),
    "trainer.devices": either(whole(1), GPUS, one_of("auto", -1)),
    "trainer.num_nodes": either(whole(1), one_of("auto")),
    "trainer.precision": one_of("32-true", "bf16-mixed", "16-mixed", "64-true"),
    "trainer.accumulate_grad_batches": whole(1),
    "trainer.max_epochs": either(whole(1), one_of(-1, None)),
    "trainer.max_steps": either(whole(1), one_of(-1)),
    "trainer.min_epochs": either(whole(0), NULL),
    "trainer.min_steps": either(whole(0), NULL),
    "trainer.max_time": either(DURATION, NULL),
    "trainer.gradient_clip_val": either(POSITIVE, one_of(0, None)),
    "trainer.gradient_clip_algorithm": one_of("norm", "value"),
    "trainer.log_every_n_steps": whole(1),
    "trainer.check_val_every_n_epoch": either(whole(1), NULL),
    "trainer.val_check_interval": either(whole(1), SHARE),
    "trainer.limit_train_batches": either(whole(1), SHARE),
    "trainer.limit_val_batches": either(whole(1), SHARE, one_of(0)),
    "checkpoint.every_n_steps": either(whole(0), NULL),
    "checkpoint.every_n_minutes": either(POSITIVE, one_of(0, None)),
    "checkpoint.mode": one_of("auto", "min", "max"),
    "monitor.enabled": SWITCH,
    "monitor.grad_norm_every_n_steps": either(whole(1), NULL),
    "sweep.trials": whole(1),
    "sweep.parallel": whole(1),
    "watchdog.timeout": either(POSITIVE, one_of(0, None)),
    "watchdog.collective_timeout": POSITIVE,
    "watchdog.replica_check_every_n_steps": either(whole(0), NULL),
}
ADDED: dict[str, Any] = {"trust_checkpoint": False, "resume.allow": []}  # for a config.yaml from before these keys
LOWER_IS_BETTER = ("loss", "error", "perplexity", "mse", "mae")
SPELLINGS: dict[str, dict[Any, Any]] = {  # Lightning's other ways to say the same
    "trainer.precision": {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"},
    "trainer.max_steps": {"None": -1},
}


def check(config: Settings, must_exist: tuple[str, ...] = ("data.root",)) -> Settings:
    """Returns the config with absolute paths."""
    config = config.replace({key: value for key, value in ADDED.items() if key not in config.flat()})
    values = config.flat()
    changes = {key: other[str(values[key])] for key, other in SPELLINGS.items() if str(values[key]) in other}
    values |= changes
    for key in ADVICE.keys() & values.keys():
        raise UserError(ADVICE[key])
    for key, (expected, holds) in RULES.items():
        if key in values and not holds(values[key]):
            raise UserError(f"{key}={values[key]} is not allowed. It must be {expected}.")
    if (config.cluster and "wait" not in config.cluster) or (config.sweep and "trials" not in config.sweep):
        raise UserError("cluster.* keys need cluster=slurm, and sweep.* keys need sweep=optuna.")
    if config.data.micro_batch_size and config.trainer.accumulate_grad_batches != 1:
        raise UserError("data.micro_batch_size derives trainer.accumulate_grad_batches. Set only one of them.")
    if values["trainer.max_steps"] == -1 and config.trainer.max_epochs in (-1, None):
        raise UserError("the schedule needs the run's length. Set trainer.max_epochs or trainer.max_steps.")
    if config.strategy.name == "fsdp" and (values["trainer.precision"] == "16-mixed" or config.strategy.compression):
        raise UserError("strategy=fsdp takes neither 16-mixed nor strategy.compression. Use bf16-mixed without it.")
    if config.checkpoint.mode == "auto":
        lower = any(word in config.checkpoint.monitor for word in LOWER_IS_BETTER)
        changes["checkpoint.mode"] = "min" if lower else "max"
    for key in PATHS:
        if is_url(values.get(key)):
            if key not in ("data.root", "input"):
                raise UserError(f"{key}={values[key]} must be a local path. Only data.root and input take a URL.")
        elif values.get(key) is not None:
            changes[key] = str(Path(str(values[key])).expanduser().absolute())
            if key in must_exist and not Path(changes[key]).exists():
                raise UserError(f"{key}={values[key]} does not exist (looked for {changes[key]}).")
    return config.replace(changes)
