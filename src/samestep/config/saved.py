"""The settings and the task of a checkpoint, for the commands that use a trained model."""

import warnings
from os import PathLike
from pathlib import Path
from typing import Any

from samestep import redact
from samestep.checkpoint import format as checkpoint
from samestep.checkpoint.base_model import SOURCE_KEYS
from samestep.config.compose import checked, compose, one_job, warn
from samestep.config.overrides import OPEN, OWN_PARTS, key_of
from samestep.config.schema import KEYS, Config, sections_of
from samestep.config.stored_values import StoredValues
from samestep.config.trust import check_named_code
from samestep.errors import UserError, did_you_mean
from samestep.formats import Entry
from samestep.settings import is_within

KEPT = ("seed", "task", "model", "data", "sampler", "checkpoint", "report", "trainer.precision", "trainer.tf32")
OF_THE_MACHINE = ("data.num_workers", "data.micro_batch_size", "data.cache_dir", "data.cache_limit")
OF_TRAINING = ("data.train_transform", "optimizer._target_", "scheduler._target_", "scheduler.schedulers")
OF_THE_FILES = ("data.encoding", "data.separator", "data.quoted", "data.sheet")
NO_CHECKPOINT = "ckpt_path is missing. Give a checkpoint file or a run directory"


def restored(command: str, arguments: list[str], must_exist: str) -> Config:
    """Today's defaults, then what the checkpoint says of its task, model and data, then the command line."""
    # A dotted key may be one that only the checkpoint has, so Hydra is told to add each.
    dotted = [argument for argument in arguments if "." in key_of(argument) and "=" in argument]
    others = [argument for argument in arguments if argument not in dotted]
    job = one_job([f"++{argument.lstrip('+')}" if argument in dotted else argument for argument in arguments])
    if not job.config.ckpt_path:
        return _baseline(command, arguments, must_exist)
    asked = job.config.flat()
    typed = [key_of(argument) for argument in arguments if "=" in argument]
    trust = asked["trust_checkpoint"] is True  # Any other value is refused later, and must not count until then.
    path, entry = _open(job.config.ckpt_path, trust)

    defaults = {name: KEYS[name].default for name in asked if name in KEYS}
    saved = defaults | _stored_config(entry).flat()
    kept = _kept(saved, has_other_files=bool(asked["input"] or asked["data.root"]))
    _check_names(typed, kept | compose(others).flat())
    _check_same_model(path, entry, typed, saved, asked)
    kept = _without_typed(kept, typed)
    if not trust:  # What the command line names too is the user's own choice.
        check_named_code(path, {name: value for name, value in kept.items() if value != asked.get(name)}, entry.card)
    reads_data = command == "eval" or (command == "predict" and not asked["input"])
    values = StoredValues(path, entry, trust=trust, reads_data=reads_data)
    kept = values.to_use(kept, asked)
    for warning in values.warnings:
        warn(f"warning: {warning}")

    config = job.config
    if "task" not in typed:  # The default task's file has no say, or a key added since would alter the old model.
        given = {name: value for name, value in asked.items() if is_within(name, *typed)}
        config = config.replace({"task": {}, "model": {}} | given)
    config = config.replace(kept | {"ckpt_path": str(path)})
    return checked(command, job._replace(config=config), must_exist).config


def saved_config(location: str | PathLike[str], trust: bool = False) -> Config:
    """For a program that loads a model. It may have a Hydra of its own running, so none is started."""
    path, entry = _open(location, trust)
    plain = {"strategy.compile": False, "strategy.activation_checkpointing": False, "trainer.sync_batchnorm": False}
    config = _stored_config(entry).replace(plain | {"ckpt_path": str(path), "trust_checkpoint": trust})
    if not trust:  # Callbacks are for training, and are not built.
        check_named_code(path, config.replace({"callbacks": {}}), entry.card)
    values = StoredValues(path, entry, trust=trust, reads_data=False)
    kept = {name: value for name, value in config.flat().items() if _is_kept(name)}
    changed = {name: value for name, value in values.to_use(kept, {}).items() if value != kept[name]}
    for warning in values.warnings:
        warnings.warn(warning, stacklevel=3)
    return config.replace(changed)


def _open(location: str | PathLike[str], trust: bool) -> tuple[Path, Entry]:
    path = checkpoint.locate(Path(location).expanduser(), checkpoint.BEST)
    return path, Entry.of(checkpoint.load_verified(path, trust))


def _kept(saved: dict[str, Any], has_other_files: bool) -> dict[str, Any]:
    """The checkpoint's settings that take the place of today's."""
    kept = {}
    for name, value in saved.items():
        if name in OF_THE_MACHINE or (has_other_files and name in OF_THE_FILES):
            continue
        was_set = name not in KEYS or value != KEYS[name].default
        if _is_kept(name) or (is_within(name, "predict") and was_set):
            kept[name] = value
    return kept


def _without_typed(kept: dict[str, Any], typed: list[str]) -> dict[str, Any]:
    if "data.eval_transform" in typed or "data.eval_transform._target_" in typed:  # Another takes other arguments.
        kept = {name: value for name, value in kept.items() if not is_within(name, "data.eval_transform")}
    if "data.val_sets" in typed:  # They take the place of the run's.
        kept = {name: value for name, value in kept.items() if not is_within(name, "data.val_sets")}
    return {name: value for name, value in kept.items() if name not in typed}


def _check_names(typed: list[str], known: dict[str, Any]) -> None:
    for name in typed:
        if "." in name and name not in known and not name.startswith((*OPEN, *OWN_PARTS, "hydra.", "-")):
            raise UserError(f"there is no key {name}.{did_you_mean(name, known)}")


def _check_same_model(path: Path, entry: Entry, typed: list[str], saved: dict[str, Any], asked: dict[str, Any]) -> None:
    if "model.trust_remote_code" in typed:
        raise UserError(f"the model's code is named by {path}, so the key for it is trust_checkpoint=true.")
    was, now = redact.comparable(saved), redact.comparable(asked)
    for name in typed:
        if entry.base and name in SOURCE_KEYS:
            continue  # The base model may have moved. Its digests are checked.
        if is_within(name, "model", "data.image_size") and now.get(name) != was.get(name):
            raise UserError(f"{name} is {was.get(name)} in {path}, and cannot change. Leave it out.")


def _is_kept(name: str) -> bool:
    return is_within(name, *KEPT) or not sections_of(name)


def _baseline(command: str, arguments: list[str], must_exist: str) -> Config:
    """Without a checkpoint, the command line must name a model that has weights of its own."""
    if command == "export":
        raise UserError(f"{NO_CHECKPOINT}.")
    missing = UserError(f"{NO_CHECKPOINT}, or a pretrained model, as in model.name=resnet50.")
    typed = set(map(key_of, arguments))
    if not any(is_within(name, "task", "model", "experiment") for name in typed):
        raise missing
    job = one_job(arguments)
    if command == "predict" and not job.config.data.root and "experiment" not in typed:
        # Without data.root, the image task's defaults are those for the built-in digits.
        usual = {"data.image_size": None, "model.pretrained": job.config.model.pretrained or "model.name" in typed}
        usual = {name: value for name, value in usual.items() if name not in typed}
        job = job._replace(config=job.config.replace(usual))
    model = job.config.model
    if not (model.pretrained or model.weights or model._target_):
        raise missing
    return checked(command, job, must_exist, "data.root").config


def _stored_config(entry: Entry) -> Config:
    """Without the parts that only training builds, whose code therefore needs no trust."""
    config = Config(entry.config)
    for dotted in OF_TRAINING:
        section, _, name = dotted.partition(".")
        if isinstance(config[section].get(name), str | dict | list):
            del config[section][name]
    return config
