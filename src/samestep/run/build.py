"""From a job's config to its task, data module and Trainer."""

import inspect
import math
from pathlib import Path
from typing import Any

import hydra
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from samestep.callbacks.progress import Progress
from samestep.data.samples import Samples, Subset, digest, spread
from samestep.data.seeds import reseed
from samestep.data.timeline import count
from samestep.engine import checkpoint
from samestep.engine.task import Task
from samestep.errors import UserError, did_you_mean
from samestep.run import group
from samestep.run.internals import disarm_signal_handling
from samestep.run.rank import Job
from samestep.settings import Settings

OURS = (  # Lightning's keys that the engine carries out itself, or that the job has settled
    *("accelerator", "devices", "num_nodes", "precision", "enable_checkpointing", "enable_progress_bar"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "max_epochs", "max_steps"),
    *("check_val_every_n_epoch", "val_check_interval", "limit_train_batches", "limit_val_batches"),
    "limit_test_batches",
)


def build_task(config: Settings, card: dict[str, Any] | None = None) -> Task:
    try:
        kind = hydra.utils.get_class(config.task._target_)
    except (ImportError, ValueError) as error:
        raise UserError(f"cannot import the task {config.task._target_}: {error.__cause__ or error}") from error
    reseed(config.seed, "data")
    return kind(config, card)


def attach_model(task: Task, pretrained: bool) -> None:
    reseed(task.config.seed, "weights")
    task.model = task.build_model(pretrained)
    for weight in task.parameters() if pretrained else ():
        # Loaded weights can lie at any address in a mapped file. Some CPU kernels round by alignment,
        # so they would differ from a resumed run's.
        weight.data = weight.data.clone()
    if task.config.trainer.precision == "64-true":
        task.double()  # Lightning converts only after a checkpoint is loaded, and so would round it.


def restore_task(config: Settings) -> tuple[Task, dict[str, Any]]:
    """The trained task of `ckpt_path`, and that checkpoint."""
    saved = checkpoint.load(Path(config.ckpt_path))
    task = build_task(config, saved["samestep"]["card"])
    attach_model(task, pretrained=False)
    task.load_state_dict(saved["state_dict"])
    return task, saved


def fingerprint(task: Task, samples: Samples) -> str:
    return f"{len(samples)} samples with digest {digest(samples.fingerprint(), task.card.get('labels'))[:12]}"


def accumulation(config: Settings, ranks: int) -> int:
    if config.data.micro_batch_size:
        return math.ceil(config.data.global_batch_size / (ranks * config.data.micro_batch_size))
    return config.trainer.accumulate_grad_batches


def limited(samples: Samples, config: Settings, split: str) -> Samples:
    """Lightning's limit_val_batches counts per rank. Here it picks samples, the same at any rank count."""
    limit = config.trainer.get(f"limit_{split}_batches", 1.0)
    size = count(limit, len(samples)) * (config.data.eval_batch_size if isinstance(limit, int) else 1)
    return samples if size >= len(samples) else Subset(samples, spread(len(samples), max(size, 1)))


def describe_ranks(job: Job) -> str:
    ranks, threads = job.place.size, torch.get_num_threads()
    if job.device.type == "cuda":
        text = f"{ranks} GPU rank{'s on NCCL' * (ranks > 1)} ({torch.cuda.get_device_name(job.device)})"
    else:
        text = f"{ranks} CPU rank{'s on gloo' * (ranks > 1)}, {threads} thread{'s' * (threads > 1)} each"
    return f"{text}{f' over {job.place.nodes} nodes' * (job.place.nodes > 1)}, {job.config.trainer.precision}"


def trainer_options(config: Settings) -> dict[str, Any]:
    """The keys that go to Lightning as they are."""
    known = inspect.signature(Trainer).parameters
    for key in config.trainer.keys() - known:
        hint = did_you_mean(f"trainer.{key}", [f"trainer.{name}" for name in known])
        raise UserError(f"there is no key trainer.{key}.{hint}")
    return {key: value for key, value in config.trainer.items() if key not in OURS}


def build_trainer(job: Job, callbacks: list[Callback], logger: Logger | bool = False, **options: Any) -> Trainer:
    """`callbacks` run in order, after the ones that every job has."""
    config, place, device = job.config, job.place, job.device
    plugins: list[Any] = [checkpoint.AtomicIO(), group.environment(place)]
    if config.trainer.precision == "16-mixed":  # On a CPU, Lightning would quietly run bf16 instead.
        plugins.append(MixedPrecision("16-mixed", device.type, torch.amp.GradScaler(device.type)))
    else:
        options["precision"] = config.trainer.precision
    chosen_gpus = config.trainer.devices if isinstance(config.trainer.devices, list) else None
    options = {"num_sanity_val_steps": 0, "enable_model_summary": False, **trainer_options(config), **options}
    trainer = Trainer(
        **options,
        accelerator=device.type,
        devices=chosen_gpus or place.local_size,
        num_nodes=place.nodes,
        strategy=_strategy(job),
        plugins=plugins,
        logger=logger,
        callbacks=[
            job.watchdog.pulse,
            Progress(config.trainer.enable_progress_bar),
            job.watchdog,
            *callbacks,
        ],
        default_root_dir=config.run_dir,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_progress_bar=False,
        use_distributed_sampler=False,
    )
    disarm_signal_handling(trainer)
    return trainer


def _strategy(job: Job) -> Strategy:
    if not torch.distributed.is_initialized():
        return SingleDeviceStrategy(job.device)
    return DDPStrategy(
        broadcast_buffers=False,  # The step averages BatchNorm's statistics instead.
        gradient_as_bucket_view=True,
        # This also stops DDP from regrouping its buckets after a process's first step, which would
        # make a resumed run add its gradients in another order.
        find_unused_parameters=True,
    )
