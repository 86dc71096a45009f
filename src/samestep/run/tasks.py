"""Making the task that a config names, new or from a checkpoint."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
import torch

from samestep.callbacks.logged import load_for_scoring
from samestep.config.schema import Config
from samestep.distributed.group import in_turn
from samestep.distributed.topology import Topology
from samestep.engine import checkpoint
from samestep.engine.base_model import SOURCE_KEYS, base_source, check_base, describe_base, left_out
from samestep.engine.collectives import gather
from samestep.engine.origins import Origin, parameters
from samestep.engine.settings import names_weights
from samestep.engine.task import Task
from samestep.engine.weight_files import find_file, is_adapter
from samestep.engine.weights import open_start
from samestep.errors import UserError, did_you_mean
from samestep.models import vocabulary
from samestep.run.predict_keys import check_predict_keys
from samestep.seeds import reseed
from samestep.settings import Settings

log = logging.getLogger(__name__)


def build_task(
    config: Config,
    card: dict[str, Any] | None = None,
    topology: Topology | None = None,
    turn: str = "downloaded",
    baseline: bool = False,
) -> Task:
    """With a `topology`, on every rank at once, and what the task downloads is there afterwards.

    A job that builds a second task gives another name for the ranks' `turn`. A `baseline` will be used untrained.
    """
    kind = task_class(config)
    reseed(config.seed, "data")
    task = kind(config, card)
    if not config.ckpt_path:  # A checkpoint must open whatever it has stored.
        check_predict_keys(task, config.predict)
    if baseline or (card is None and config.checkpoint.trainable_only is True):
        task.weight_origins.observe()
    if topology and task.brings_loaders:
        with in_turn(topology, name=turn):
            with task.weight_origins.watching():
                _ = task.named_model  # Such a task makes its module before it is assembled.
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
    """`model.weights`, if that names a file. A task may read another value itself, such as IMAGENET1K_V2."""
    return task.config.model.weights if names_weights(task.config.model.weights) else None


def check_first_weights(task: Task) -> None:
    """The keys that give a new model its weights, before any data is read."""
    model = task.config.model
    is_built_in = type(task).build_model.__module__.startswith("samestep.")
    if model.weights and (is_built_in or weights_file(task)):
        find_file(model.weights)
    reads_images = any(kind.__module__ == "samestep.tasks.image_classification" for kind in type(task).__mro__)
    has_weights = model.weights or task.config.init_from or (model.options or {}).get("pretrained")
    if model._target_ and model.pretrained and (is_built_in or reads_images) and not has_weights:
        raise UserError(
            f"model.pretrained=true loads nothing into model._target_={model._target_}. Give its weights with "
            "model.weights. If it loads them itself, or is to be trained from scratch, set model.pretrained=false."
        )


def assemble_new(task: Task, device: torch.device) -> str | None:
    """With the weights that a run starts from. Returns the file that it took as `model.weights`."""
    config, file = task.config, weights_file(task)
    if config.model.weights and not file:
        with _noting_reads(config.model) as read:
            assemble_from(task, device, None, config.init_from, is_new=True)
        if "weights" not in read:
            find_file(config.model.weights)
        return None
    return assemble_from(task, device, file, config.init_from, is_new=True)


def assemble_from(
    task: Task, device: torch.device, file: str | None, init_from: str | None, is_new: bool = False
) -> str | None:
    """A checkpoint that holds only the trained weights is loaded over its base model, which may be a file."""
    config = task.config
    pretrained, base = config.model.pretrained, init_from
    met = set()
    while base:
        if base in met:
            raise UserError(
                f"{base} holds only the trained weights, and names itself as their base. Restore that base."
            )
        met.add(base)
        saved = open_start(base, config.trust_checkpoint)
        pretrained = pretrained and bool(left_out(saved))
        file, base = file or base_source(saved)["model.weights"], base_source(saved)["init_from"]
    if not names_weights(file):
        file = None
    if is_new:
        task.follow_labels(pretrained, file, init_from)
    task.assemble(pretrained, device, init_from, file)
    return file


def assemble_on_base(task: Task, device: torch.device, path: Path, saved: dict[str, Any]) -> str | None:
    """For a checkpoint that holds only the trained weights. The task's config may give its base another place."""
    source, config = base_source(saved), task.config
    file, init_from = (source[key] and (config.flat().get(key) or source[key]) for key in SOURCE_KEYS[1:])
    # The weights that it leaves out may include frozen ones that were drawn, with its own seed.
    seed, config["seed"] = config.seed, saved["samestep"]["config"]["seed"]
    try:
        file = assemble_from(task, device, file, init_from)
    except UserError as error:
        raise UserError(f"{path} holds only the trained weights, and needs {describe_base(source)}: {error}") from error
    finally:
        config["seed"] = seed
    check_base(path, saved, task)
    return file


@contextlib.contextmanager
def _noting_reads(section: Settings) -> Iterator[set[str]]:
    """The keys that are read meanwhile."""
    read: set[str] = set()
    kind: Any = type(section)

    class Noting(kind):
        def __getitem__(self, name: str) -> Any:
            read.add(name)
            return super().__getitem__(name)

        def get(self, name: str, default: Any = None) -> Any:
            read.add(name)
            return super().get(name, default)

    section.__class__ = Noting
    try:
        yield read
    finally:
        section.__class__ = kind


def _check_trained(task: Task) -> None:
    """Scores and predictions of layers that nothing has trained would be chance, and would not look like it."""
    own = parameters(task)
    fresh = gather(task.weight_origins.names(Origin.FRESH))[0]
    untrained = [name for name in fresh if own[name].requires_grad and own[name].ndim > 1 and not is_adapter(name)]
    if untrained:
        labels = [str(label) for label in task.card.get("labels", ())]
        purpose = f" for these labels ({', '.join(labels[:5])}{', ...' if len(labels) > 5 else ''})" if labels else ""
        raise UserError(
            f"{describe_model(task)}, has no trained {untrained[-1].removeprefix('model.')}{purpose}, so it could only "
            "guess. Train it and give that run as ckpt_path, or give trained weights with model.name or model.weights."
        )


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
    task = build_task(config, None, topology, baseline=True)
    check_first_weights(task)
    vocabulary.keep_as_published(task.card)
    with in_turn(topology, name="labelled"):
        remarks = list(task.prepare_baseline(with_data))
    log.info(f"model    {describe_model(task)}, without a checkpoint")
    assemble_new(task, device)
    _check_trained(task)
    for remark in remarks:
        log.info(remark)
    reseed(config.seed, "data")
    return task, None


def describe_model(task: Task) -> str:
    model = task.config.model
    name = model._target_ or model.name or type(task).__name__
    if weights_file(task):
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
    load_for_scoring(task, saved)
    checkpoint.read_weights(path, task, config.trust_checkpoint)
    reseed(config.seed, "data")  # A task that draws its data must get what it got in training.
    return task, saved
