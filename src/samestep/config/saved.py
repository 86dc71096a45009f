"""The settings and the task of a checkpoint, for the commands that use a trained model."""

import warnings
from os import PathLike
from pathlib import Path
from typing import Any

from samestep import redact
from samestep.config.compose import checked, compose, one_job, warn
from samestep.config.outside import StoredValues
from samestep.config.overrides import OPEN, OWN_PARTS, key_of
from samestep.config.own import is_own
from samestep.config.schema import KEYS, Config, sections_of
from samestep.config.trust import check_named_code
from samestep.engine import checkpoint
from samestep.engine.base_model import SOURCE_KEYS
from samestep.errors import UserError, did_you_mean
from samestep.formats import Entry, outdated_reading
from samestep.settings import is_within

KEPT = ("seed", "task", "model", "data", "sampler", "checkpoint", "report", "trainer.precision", "trainer.tf32")
OF_THE_MACHINE = ("data.num_workers", "data.micro_batch_size", "data.cache_dir", "data.cache_limit")
OF_TRAINING = ("data.train_transform", "optimizer._target_", "scheduler._target_", "scheduler.schedulers")
OF_THE_FILES = ("data.encoding", "data.separator", "data.quoted", "data.sheet")


def restored(command: str, arguments: list[str], must_exist: str) -> Config:
    """Today's defaults, then what the checkpoint says of its task, model and data, then the command line."""
    dotted = [argument for argument in arguments if "." in key_of(argument) and "=" in argument]
    job = one_job([f"++{argument.lstrip('+')}" if argument in dotted else argument for argument in arguments])
    asked = job.config.flat()
    if not job.config.ckpt_path:
        return _baseline(command, arguments, must_exist)
    path = checkpoint.locate(Path(job.config.ckpt_path).expanduser(), checkpoint.BEST)
    trust = asked["trust_checkpoint"] is True  # Any other value is refused later, and must not count until then.
    stored = Entry.of(checkpoint.load_verified(path, trust))
    saved = {name: KEYS[name].default for name in asked if name in KEYS} | _stored_config(stored.config).flat()
    dropped = OF_THE_MACHINE + OF_THE_FILES if asked["input"] or asked["data.root"] else OF_THE_MACHINE
    kept = {name: saved[name] for name in saved if _is_kept(name) and name not in dropped}
    kept |= {name: saved[name] for name in saved if is_within(name, "predict") and _was_set(name, saved[name])}
    known = kept | compose([argument for argument in arguments if argument not in dotted]).flat()
    typed = [key_of(argument) for argument in arguments if "=" in argument]
    was, now = redact.comparable(saved), redact.comparable(asked)
    for name in typed:
        if "." in name and name not in known and not name.startswith((*OPEN, *OWN_PARTS, "hydra.", "-")):
            raise UserError(f"there is no key {name}.{did_you_mean(name, known)}")
        if name == "model.trust_remote_code":
            raise UserError(f"the model's code is named by {path}, so the key for it is trust_checkpoint=true.")
        moved_base = stored.base and name in SOURCE_KEYS  # Its digests are checked.
        if is_within(name, "model", "data.image_size") and not moved_base and now.get(name) != was.get(name):
            raise UserError(f"{name} is {was.get(name)} in {path}, and cannot change. Leave it out.")
        kept.pop(name, None)
        if name in ("data.eval_transform", "data.eval_transform._target_"):  # Another one takes other arguments.
            kept = {other: value for other, value in kept.items() if not is_within(other, "data.eval_transform")}
    if not trust:  # What the command line names too is the user's own choice.
        check_named_code(path, {name: value for name, value in kept.items() if value != asked.get(name)}, stored.card)
    reads_data = command == "eval" or (command == "predict" and not asked["input"])
    values = StoredValues(path, trust, is_own(stored.config), reads_data)
    kept = values.to_use(kept, asked)
    for warning in _warnings(stored, values):
        warn(warning)
    config = job.config
    if "task" not in typed:  # The default task's file has no say, or a key added since would alter the old model.
        config = config.replace(
            {"task": {}, "model": {}} | {name: asked[name] for name in asked if is_within(name, *typed)}
        )
    return checked(command, job._replace(config=config.replace(kept | {"ckpt_path": str(path)})), must_exist).config


def _warnings(stored: Entry, values: StoredValues) -> list[str]:
    if stored.read_by:
        return [f"warning: {outdated_reading(stored.read_by)}.", *values.warnings]
    return values.warnings


def _is_kept(name: str) -> bool:
    return is_within(name, *KEPT) or not sections_of(name)


def _was_set(name: str, value: Any) -> bool:
    return name not in KEYS or value != KEYS[name].default


def _baseline(command: str, arguments: list[str], must_exist: str) -> Config:
    """Without a checkpoint, the command line must name a model that has weights of its own."""
    missing = UserError(
        "ckpt_path is missing. Give a checkpoint file or a run directory"
        + ("." if command == "export" else ", or a pretrained model, as in model.name=resnet50.")
    )
    typed = set(map(key_of, arguments))
    if command == "export" or not any(is_within(name, "task", "model", "experiment") for name in typed):
        raise missing
    job = one_job(arguments)
    if command == "predict" and not job.config.data.root and "experiment" not in typed:
        # Without data.root, the image task's defaults are those for the embedded digits.
        usual = {"data.image_size": None, "model.pretrained": job.config.model.pretrained or "model.name" in typed}
        usual = {name: value for name, value in usual.items() if name not in typed}
        job = job._replace(config=job.config.replace(usual))
    model = job.config.model
    if not (model.pretrained or model.weights or model._target_):
        raise missing
    return checked(command, job, must_exist, "data.root").config


def _stored_config(values: dict[str, Any]) -> Config:
    """Without the parts that only training builds, whose code therefore needs no trust."""
    config = Config(values)
    for section, _, name in (dotted.partition(".") for dotted in OF_TRAINING):
        if isinstance(config[section].get(name), str if name == "_target_" else dict | list):
            del config[section][name]
    return config


def saved_config(location: str | PathLike[str], trust: bool = False) -> Config:
    """For a program that loads a model. It may have a Hydra of its own running, so none is started."""
    path = checkpoint.locate(Path(location).expanduser(), checkpoint.BEST)
    stored = Entry.of(checkpoint.load_verified(path, trust))
    plain = {"strategy.compile": False, "strategy.activation_checkpointing": False, "trainer.sync_batchnorm": False}
    config = _stored_config(stored.config).replace(plain | {"ckpt_path": str(path), "trust_checkpoint": trust})
    if not trust:  # Callbacks are for training, and are not built.
        check_named_code(path, config.replace({"callbacks": {}}), stored.card)
    values = StoredValues(path, trust, is_own(stored.config), reads_data=False)
    used = {name: value for name, value in config.flat().items() if _is_kept(name)}
    changed = {name: value for name, value in values.to_use(used, {}).items() if value != used[name]}
    for warning in _warnings(stored, values):
        warnings.warn(warning.removeprefix("warning: "), stacklevel=3)
    return config.replace(changed)
