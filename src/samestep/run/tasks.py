"""Making the task that a config names, new or from a checkpoint."""

import contextlib
import inspect
import logging
import re
import sys
from pathlib import Path
from typing import Any

import hydra
import torch

from samestep.config.schema import Config
from samestep.distributed.group import in_turn
from samestep.distributed.topology import Topology
from samestep.engine import checkpoint
from samestep.engine.base_model import SOURCE_KEYS, check_base, describe_base, left_out
from samestep.engine.task import Task
from samestep.engine.weights import needs_base_model
from samestep.errors import UserError, did_you_mean
from samestep.run.predict_keys import check_predict_keys
from samestep.seeds import reseed

log = logging.getLogger(__name__)


def build_task(
    config: Config, card: dict[str, Any] | None = None, topology: Topology | None = None, turn: str = "downloaded"
) -> Task:
    """With a `topology`, on every rank at once, and what the task downloads is there afterwards.

    A job that builds a second task gives another name for the ranks' `turn`.
    """
    kind = task_class(config)
    reseed(config.seed, "data")
    task = kind(config, card)
    if not config.ckpt_path:  # A checkpoint must open whatever it has stored.
        check_predict_keys(task, config.predict_settings)
    if topology and task.brings_loaders:
        with in_turn(topology, name=turn):
            if topology.local_rank == 0:
                task.prepare_on_node(first_of_job=topology.rank == 0)
    return task


def task_class(config: Config) -> type[Task]:
    try:
        kind = hydra.utils.get_class(config.task._target_)
    except (ImportError, ValueError) as error:
        module, _, name = config.task._target_.rpartition(".")
        cause = error.__cause__ or error
        if module in sys.modules and getattr(cause, "name", None) == config.task._target_:
            raise UserError(f"{module} has no task {name}.{did_you_mean(name, vars(sys.modules[module]))}") from error
        raise UserError(f"cannot import the task {config.task._target_}: {cause}") from error
    if not issubclass(kind, Task):
        raise UserError(f"task._target_={config.task._target_} is no subclass of samestep's Task.")
    return kind


def weights_file(task: Task) -> str | None:
    """`model.weights`, unless the task's own source reads a key of that name, as one for the first release may."""
    for kind in type(task).__mro__:
        if issubclass(kind, Task) and not kind.__module__.startswith("samestep."):
            with contextlib.suppress(OSError, TypeError):  # It has no source file.
                if re.search(r"""config\.model(\.|\[["']|\.get\(["'])weights\b""", inspect.getsource(kind)):
                    return None
    return task.config.model.weights


def assemble_new(task: Task, device: torch.device, init_from: str | None = None) -> None:
    """With the weights that a run starts from. `init_from` is for a config that no longer has it."""
    config, file = task.config, weights_file(task)
    init_from = config.init_from or init_from
    pretrained = config.model.pretrained and (not init_from or needs_base_model(init_from, config.trust_checkpoint))
    # A task of the first release may have overridden `assemble` with its three arguments.
    more = {"weights_file": file} if file else {}
    task.assemble(pretrained, device, init_from, **more)


def assemble_on_base(task: Task, device: torch.device, path: Path, saved: dict[str, Any]) -> None:
    """For a checkpoint that holds only the trained weights."""
    try:
        assemble_new(task, device, saved["samestep"]["base"]["source"]["init_from"])
    except UserError as error:
        raise UserError(f"{path} holds only the trained weights, and needs {describe_base(saved)}: {error}") from error
    check_base(path, saved, task)


def _with_base_paths(config: Config, about: dict[str, Any]) -> Config:
    """The base model's absolute paths, in the place of those that the run was given, unless the command has others."""
    now, then = config.flat(), Config(about["config"]).flat()
    source = about["base"]["source"]
    return config.replace({key: source[key] for key in SOURCE_KEYS if source[key] and now.get(key) == then.get(key)})


def task_to_use(config: Config, device: torch.device, topology: Topology, with_data: bool) -> tuple[Task, dict | None]:
    """For `eval` and `predict`: the task of `ckpt_path` and that checkpoint, or else one with its starting weights."""
    if config.ckpt_path:
        task, saved = restore_task(config, device, topology)
        log.info(f"model    {config.ckpt_path}, step {saved['global_step']}")
        return task, saved
    task = build_task(config, None, topology)
    with in_turn(topology, name="labelled"):
        remarks = list(task.prepare_baseline(with_data))
    log.info(f"model    {describe_model(task)}, without a checkpoint")
    for remark in remarks:
        log.info(remark)
    assemble_new(task, device)
    reseed(config.seed, "data")
    return task, None


def describe_model(task: Task) -> str:
    model = task.config.model
    name = model._target_ or model.name or type(task).__name__
    if model.weights:
        return f"{name}, from {model.weights}"
    return name if model._target_ else f"{name}, {'pretrained' if model.pretrained else 'from scratch'}"


def restore_task(config: Config, device: torch.device, topology: Topology | None = None) -> tuple[Task, dict[str, Any]]:
    """The trained task of `ckpt_path`, and that checkpoint. `config` is from config/saved.py, which checks both."""
    path = Path(str(config.ckpt_path))
    saved = checkpoint.load(path, config.trust_checkpoint)
    if left_out(saved):
        task = build_task(_with_base_paths(config, saved["samestep"]), saved["samestep"]["card"], topology)
        assemble_on_base(task, device, path, saved)
    else:
        task = build_task(config, saved["samestep"]["card"], topology).assemble(False, device)
    task.load_extras(saved)
    checkpoint.read_weights(path, task, config.trust_checkpoint)
    reseed(config.seed, "data")  # A task that draws its data must get what it got in training.
    return task, saved
