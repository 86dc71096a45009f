"""A task that will not be trained: that of a checkpoint, or one with the weights that training would start from."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch

from samestep.callbacks.logged import load_for_scoring
from samestep.config.schema import Config
from samestep.distributed.group import in_turn
from samestep.distributed.topology import Topology
from samestep.engine import checkpoint
from samestep.engine.base_model import SOURCE_KEYS, base_source, left_out
from samestep.engine.collectives import gather
from samestep.engine.origins import Origin, parameters
from samestep.engine.protocols import HasBaseline, WrapsModule, read_and_inspect
from samestep.engine.task import Task
from samestep.engine.weight_files import is_adapter
from samestep.errors import UserError
from samestep.formats import Entry
from samestep.models import vocabulary
from samestep.run.assembling import assemble, assemble_new, assemble_on_base, check_first_weights
from samestep.run.job import Job
from samestep.run.tasks import build_task, describe_model
from samestep.seeds import reseed

log = logging.getLogger(__name__)


class Restored(NamedTuple):
    job: Job  # with a size for its batches
    task: Task
    entry: Entry | None = None  # the checkpoint's
    step: int = 0


def task_to_use(job: Job, with_data: bool) -> Restored:
    """For `eval` and `predict`: the task of `ckpt_path`, or else one with its first weights."""
    if not job.config.ckpt_path:
        job = job.with_eval_batch_size()
        return Restored(job, _baseline(job, with_data))
    task, saved = restore_task(job.config, job.device, job.topology)
    log.info(f"model    {job.config.ckpt_path}, step {saved['global_step']}")
    return Restored(job, task, Entry.of(saved), saved["global_step"])


def _baseline(job: Job, with_data: bool) -> Task:
    task = build_task(job.config, None, job.topology, baseline=True)
    check_first_weights(task)
    vocabulary.keep_as_published(task.card)
    remarks = []
    with in_turn(job.topology, name="labelled"):
        if isinstance(task, HasBaseline):
            remarks = list(task.prepare_baseline(with_data))
        else:
            read_and_inspect(task, "train")  # which fills the card
    log.info(f"model    {describe_model(task)}, without a checkpoint")
    assemble_new(task, job.device, keeps_head=isinstance(task, HasBaseline))
    _check_trained(task)
    for remark in remarks:
        log.info(remark)
    reseed(job.config.seed, "data")
    return task


def restore_task(config: Config, device: torch.device, topology: Topology | None = None) -> tuple[Task, dict[str, Any]]:
    """The trained task of `ckpt_path`, and that checkpoint. `config` is from config/saved.py, which checks both."""
    path = Path(str(config.ckpt_path))
    saved = checkpoint.load(path, config.trust_checkpoint)
    entry = Entry.of(saved)
    if left_out(saved):
        task = build_task(_with_base_paths(config, entry.config, base_source(saved)), entry.card, topology)
        assemble_on_base(task, device, path, saved)
    else:
        task = build_task(config, entry.card, topology)
        assemble(task, device)
    if isinstance(task, WrapsModule):
        task.load_extras(saved)
    load_for_scoring(task, saved)
    checkpoint.read_weights(path, task, config.trust_checkpoint)
    reseed(config.seed, "data")  # A task that draws its data must get what it got in training.
    return task, saved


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


def _with_base_paths(config: Config, stored: dict[str, Any], source: dict[str, Any]) -> Config:
    """The base model's absolute paths, in the place of those that the run was given, unless the command has others."""
    now, then = config.flat(), Config(stored).flat()
    return config.replace({key: source[key] for key in SOURCE_KEYS if source[key] and now.get(key) == then.get(key)})
