"""From a job's config to its Trainer."""

import inspect
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import DoublePrecision, MixedPrecision

from samestep.callbacks.first_batch import AfterFirstBatch
from samestep.callbacks.progress import Progress
from samestep.engine import checkpoint
from samestep.errors import UserError, did_you_mean
from samestep.run import group
from samestep.run.internals import disarm_signal_handling
from samestep.run.rank import Job
from samestep.run.strategies import build_strategy
from samestep.settings import Settings

OURS = (  # Lightning's keys that the engine carries out itself, or that the job has settled
    *("accelerator", "devices", "num_nodes", "precision", "enable_checkpointing", "enable_progress_bar"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "max_epochs", "max_steps"),
    *("check_val_every_n_epoch", "val_check_interval", "limit_train_batches", "limit_val_batches"),
    *("limit_test_batches", "sync_batchnorm", "min_epochs", "min_steps", "max_time"),
)


def describe_ranks(job: Job) -> str:
    ranks, threads = job.place.size, torch.get_num_threads()
    if job.device.type == "cuda":
        text = f"{ranks} GPU rank{'s on NCCL' * (ranks > 1)} ({torch.cuda.get_device_name(job.device)})"
    else:
        text = f"{ranks} CPU rank{'s on gloo' * (ranks > 1)}, {threads} thread{'s' * (threads > 1)} each"
    return f"{text}{f' over {job.place.nodes} nodes' * (job.place.nodes > 1)}, {job.config.trainer.precision}"


def beginning(job: Job, layout: str, about: dict[str, Any] | None = None, resumed: bool = False) -> AfterFirstBatch:
    """Has rank 0 make the run directory this job's: at once, unless that would replace an earlier result."""

    def begin() -> None:
        if job.place.rank == 0:
            job.directory.begin(job.config, layout, about, resumed)

    callback = AfterFirstBatch(begin)
    if not job.directory.result():
        callback.now()
    return callback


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
    plugins: list[Any] = [checkpoint.AtomicIO(config.trust_checkpoint), group.environment(place)]
    if config.trainer.precision == "16-mixed":  # On a CPU, Lightning would quietly run bf16 instead.
        plugins.append(MixedPrecision("16-mixed", device.type, torch.amp.GradScaler(device.type)))
    elif config.trainer.precision == "64-true":  # By name, Lightning refuses it under FSDP.
        plugins.append(DoublePrecision())
    else:
        options["precision"] = config.trainer.precision
    chosen_gpus = config.trainer.devices if isinstance(config.trainer.devices, list) else None
    if config.strategy.name == "fsdp":
        options["inference_mode"] = False  # FSDP refills its parameters in place.
    options = {"num_sanity_val_steps": 0, "enable_model_summary": False, **trainer_options(config), **options}
    trainer = Trainer(
        **options,
        accelerator=device.type,
        devices=chosen_gpus or place.local_size,
        num_nodes=place.nodes,
        strategy=build_strategy(config.strategy, device, config.trust_checkpoint),
        plugins=plugins,
        logger=logger,
        callbacks=[job.watchdog.pulse, Progress(config.trainer.enable_progress_bar), job.watchdog, *callbacks],
        default_root_dir=config.run_dir,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_progress_bar=False,
        use_distributed_sampler=False,
    )
    disarm_signal_handling(trainer)
    return trainer
