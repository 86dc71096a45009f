"""A task that will not be trained, for the commands and for `samestep.load`."""

import contextlib
import logging
import warnings
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torchmetrics import Metric

from samestep.callbacks.logged import load_for_scoring
from samestep.checkpoint import format as checkpoint
from samestep.checkpoint.base_model import SOURCE_KEYS, base_source, left_out
from samestep.checkpoint.first_weights import is_adapter
from samestep.collectives import gather
from samestep.config.saved import saved_config
from samestep.config.schema import KEYS, Config
from samestep.data.text.samples import INPUT_TRUNCATED, TextBatch
from samestep.distributed.group import in_turn
from samestep.distributed.topology import Topology
from samestep.engine.attention import attention_for
from samestep.engine.origins import Origin, parameters
from samestep.engine.predicting import check_predict_keys, predict_keys, predicted_columns
from samestep.engine.protocols import HasBaseline, TakesItems, WrapsModule, read_and_inspect, require
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.formats import Entry
from samestep.models import vocabulary
from samestep.run.assembling import assemble, assemble_new, assemble_on_base, check_first_weights
from samestep.run.job import Job
from samestep.run.tasks import build_task, describe_model
from samestep.seeds import reseed
from samestep.settings import describe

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


class Predictor:
    """A trained model that is ready to predict. `samestep.load` makes one.

    Attributes:
        task: The trained `Task`, in evaluation mode. Its `model` is the torch module, and its `config` holds the run's
            settings.
    """

    def __init__(self, config: Config, device: str = "cpu") -> None:
        target = torch.empty(0, device=device).device
        current = contextlib.nullcontext() if target.type == "cpu" else torch.accelerator.device_index(target.index)
        # Building a model seeds the caller's generators.
        with current, torch.random.fork_rng([] if target.type == "cpu" else [target], device_type=target.type):
            self.task, _ = restore_task(config.replace({"strategy.name": "auto"}), target)
        if self.task.average:
            self.task.average.swap(self.task.model)
        if config.model.lora and config.model.base_dtype == "bfloat16":  # Nothing here runs under autocast.
            self.task.model.float()
        if not _has_float64(target):
            if config.trainer.precision == "64-true":
                warnings.warn(f"{device} has no float64, so this 64-true model runs in float32.", stacklevel=3)
            self.task.float()
            for part in self.task.modules():
                if isinstance(part, Metric):  # It ignores `float`, and samestep keeps its sums in float64.
                    part.set_dtype(torch.float32)
        self.task.to(target).eval()

    def predict(
        self,
        items: Sequence[Any],
        top_k: int | None = None,
        probabilities: bool | None = None,
        embeddings: bool | None = None,
    ) -> list[dict[str, Any]]:
        """Return a dict for each item, with the columns that `samestep predict` writes, such as "prediction".

        An option that you leave out has the value of the run's `predict` key of the same name.

        Args:
            items: A list of what the task takes: images or their paths, texts, pairs of texts, or chats.
            top_k: Add this many of the likeliest labels, each with its confidence.
            probabilities: Add each label's probability.
            embeddings: Add "embedding", the input of the model's head.
        """
        if isinstance(items, str):
            raise TypeError("predict takes a list. For one input, pass [input].")
        given = {"top_k": top_k, "probabilities": probabilities, "embeddings": embeddings}
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            declared = KEYS[f"predict.{name}"]
            if not declared.accepts(value):
                raise UserError(f"{name}={value!r} is not allowed. It must be {describe(declared.type)}.")
        config, stored = self.task.config, self.task.config.predict
        check_predict_keys(self.task, given, stored)
        config["predict"] = stored.replace(given)
        try:
            with attention_for(config):
                return self._rows(items)
        finally:
            config["predict"] = stored

    @torch.no_grad()
    def _rows(self, items: Sequence[Any]) -> list[dict[str, Any]]:
        task, size, rows = self.task, self.task.config.data.eval_batch_size or 1, []
        for first in range(0, len(items), size):
            chosen = items[first : first + size]
            batch = require(task, TakesItems).batch_of(chosen)
            columns = dict(predicted_columns(task, task.transfer_batch_to_device(batch, task.device, 0), len(chosen)))
            if isinstance(batch, TextBatch) and batch.truncated:
                columns[INPUT_TRUNCATED] = batch.truncated
            if "embeddings" in predict_keys(task) and "embedding" in columns:
                columns["embedding"] = [np.asarray(vector).tolist() for vector in columns["embedding"]]
            rows += [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        return rows


def _has_float64(device: torch.device) -> bool:
    """Apple's MPS has none."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def load(path: str | PathLike[str], device: str = "cpu", trust: bool = False) -> Predictor:
    """Load a trained model and return a `Predictor`, as in `samestep.load("runs/first").predict(["cat.jpg"])`.

    Args:
        path: A checkpoint, or a run directory, which stands for its best checkpoint.
        device: The torch device to run on, such as "cuda".
        trust: Allow the checkpoint to run any code that it names. Without this, only samestep's tasks and your own are
            imported.
    """
    return Predictor(saved_config(path, trust), device)
