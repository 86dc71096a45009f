"""Building a job's task and its model."""

import contextlib
from pathlib import Path
from typing import Any

import hydra
import torch

from samestep.data.seeds import reseed
from samestep.engine import checkpoint, sharding
from samestep.engine.averaging import Average
from samestep.engine.blocks import recompute_activations
from samestep.engine.task import Task
from samestep.errors import UserError
from samestep.run.rank import Job
from samestep.settings import Settings


def build_task(config: Settings, card: dict[str, Any] | None = None) -> Task:
    try:
        kind = hydra.utils.get_class(config.task._target_)
    except (ImportError, ValueError) as error:
        raise UserError(f"cannot import the task {config.task._target_}: {error.__cause__ or error}") from error
    if not issubclass(kind, Task):
        raise UserError(f"task._target_={config.task._target_} is no subclass of samestep's Task.")
    reseed(config.seed, "data")
    return kind(config, card)


def attach_model(task: Task, pretrained: bool, job: Job | None = None) -> None:
    """Without a job, the model is for this process alone."""
    config, rank, device = task.config, job.place.rank if job else 0, job.device if job else torch.device("cpu")
    sharded = config.strategy.name == "fsdp"
    hollow = sharded and rank > 0  # Its slices come from rank 0.
    reseed(config.seed, "weights")
    with sharding.without_weights() if hollow else contextlib.nullcontext():
        task.model = task.build_model(pretrained and not hollow)
    for weight in task.parameters() if pretrained else ():
        # Loaded weights can lie at any address in a mapped file. Some CPU kernels round by alignment,
        # so they would differ from a resumed run's.
        weight.data = weight.data.clone()
    if config.trainer.precision == "64-true":
        task.double()  # Lightning converts only after a checkpoint is loaded, and so would round it.
    if config.trainer.sync_batchnorm:
        if device.type != "cuda":
            raise UserError("trainer.sync_batchnorm needs GPUs. Leave it false on a CPU.")
        task.model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(task.model)
    if config.strategy.activation_checkpointing and not recompute_activations(task.model):
        raise UserError("strategy.activation_checkpointing found no blocks in an nn.Sequential or nn.ModuleList.")
    if sharded:
        sharding.shard(task.model, device)
        if loose := [name for name, weight in task.named_parameters() if not sharding.is_sharded(weight)]:
            raise UserError(f"strategy=fsdp shards what build_model returns, and {loose[0]} is outside it.")
    if backend := config.strategy.compile:  # In place, so that checkpoints keep their names.
        task.model.compile(dynamic=True, backend="inductor" if backend is True else backend)


def attach_average(task: Task) -> None:
    if decay := task.config.model.ema_decay:
        task.average = Average(task.model, decay)


def restore_task(config: Settings, job: Job | None = None) -> tuple[Task, dict[str, Any]]:
    """The trained task of `ckpt_path`, and that checkpoint. `config` is from restore.py, which has checked both."""
    path = Path(config.ckpt_path)
    saved = checkpoint.load(path, config.trust_checkpoint)
    task = build_task(config, saved["samestep"]["card"])
    attach_model(task, False, job)
    attach_average(task)
    checkpoint.read_weights(path, task, config.trust_checkpoint)
    reseed(config.seed, "data")  # A task that draws its data must get what it got in training.
    return task, saved
