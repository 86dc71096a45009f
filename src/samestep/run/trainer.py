"""From a job to its Trainer and loaders, and scoring a split again without the samples that are also in train."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import DoublePrecision, MixedPrecision, Precision
from lightning.pytorch.trainer.states import TrainerFn

from samestep.batching.loader import DataModule, Loading
from samestep.callbacks.logged import Logged
from samestep.callbacks.progress import Phases, Progress
from samestep.callbacks.stopping import Signals
from samestep.checkpoint.saving import AtomicIO
from samestep.config.schema import Config, TrainerSettings
from samestep.config.unread import still_unread
from samestep.data.extras import loader_settings_of
from samestep.data.samples import Samples, Subset
from samestep.data.splits.sets import sets_of, stage_of
from samestep.distributed import cores
from samestep.distributed.for_lightning import Joined, placement
from samestep.distributed.settings import DeviceSettings
from samestep.engine.deterministic import PoolingBySlices, choose_kernels
from samestep.engine.internals import disarm_signal_handling, place_loop
from samestep.engine.protocols import HasBatchLoss
from samestep.engine.settings import StepSettings
from samestep.engine.task import Task
from samestep.errors import UserError, did_you_mean
from samestep.parallel.batch_norm import has_batch_norm
from samestep.run.job import Job
from samestep.run.strategies import build_strategy
from samestep.scores.evaluation import passes
from samestep.scores.names import numbers
from samestep.settings import declarations

log = logging.getLogger(__name__)
OURS = {  # Lightning's keys that the engine carries out itself, or that the job has settled
    *(declarations(StepSettings).keys() - {"log_every_n_steps"}),
    *declarations(DeviceSettings),
    *("enable_checkpointing", "enable_progress_bar", "max_time"),
}


def precision_plugin(precision: str, device: torch.device) -> Precision:
    """Given a name, Lightning would run bf16 for 16-mixed on a CPU, and refuse 64-true under FSDP."""
    if precision == "16-mixed":
        return MixedPrecision("16-mixed", device.type, torch.amp.GradScaler(device.type))
    if precision == "bf16-mixed":
        return MixedPrecision("bf16-mixed", device.type)
    return DoublePrecision() if precision == "64-true" else Precision()


def set_tf32(trainer: TrainerSettings) -> None:
    """By the older switches, because Lightning and others read those, and torch refuses a mix of old and new."""
    if trainer.tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = trainer.tf32


class UnreadKeys(Callback):
    """When the task has had its chance: after a validation, or at the end. A likely slip is named after one step."""

    def __init__(self, config: Config) -> None:
        self.config, self.has_stepped = config, False

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not self.has_stepped:
            self.has_stepped = True
            self.warn(trainer, only_slips=True)

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        if not trainer.sanity_checking:
            self.warn(trainer)

    def warn(self, trainer: Trainer, *_: Any, only_slips: bool = False, **__: Any) -> None:
        if trainer.is_global_zero:
            for warning in still_unread(self.config, trainer.state.fn == TrainerFn.FITTING, only_slips):
                log.warning(warning)

    on_train_end = on_test_end = on_predict_end = warn


class Beginning(Callback):
    """Has rank 0 make the run directory this job's. An earlier result stays until a batch shows that the job works."""

    def __init__(self, job: Job, layout: str, record: dict[str, Any] | None = None, resumed: bool = False) -> None:
        self.job, self.layout, self.record, self.resumed = job, layout, record, resumed
        self.is_due = job.topology.rank == 0
        if not job.directory.result():
            self.now()

    def now(self, *_: Any, **__: Any) -> None:
        if self.is_due:
            self.is_due = False
            self.job.directory.begin(self.job.config, self.layout, self.record, self.resumed)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not trainer.sanity_checking:
            self.now()

    on_train_batch_end = on_test_batch_end = on_predict_batch_end = now


def loading_of(job: Job, task: Task) -> Loading:
    return Loading(
        settings=job.config.data,
        seed=job.config.seed,
        layout=job.layout(smallest=2 if has_batch_norm(task.model) else 1),
        workers=cores.workers(job.config.data.num_workers, job.topology, job.device),
        passes=lambda size: passes(task.metrics(), size),
        whole_batches=isinstance(task, HasBatchLoss),
    )


def trainer_options(settings: TrainerSettings) -> dict[str, Any]:
    """The keys that go to Lightning as they are."""
    known = inspect.signature(Trainer).parameters
    unknown = [f"trainer.{name}" for name in settings if name not in known and name not in OURS]
    if unknown:
        raise UserError(
            f"there is no key {unknown[0]}.{did_you_mean(unknown[0], (f'trainer.{name}' for name in known))}"
        )
    return {name: value for name, value in settings.items() if name not in OURS}


def build_trainer(
    job: Job, callbacks: list[Callback], logger: Logger | bool = False, epoch: int = 0, **options: Any
) -> Trainer:
    """It starts at the step that the job has reached. `callbacks` run in order, after those that every job has."""
    config, topology, device, arithmetic = job.config, job.topology, job.device, job.arithmetic
    precision = precision_plugin(config.trainer.precision, device)
    if config.strategy.name == "fsdp":
        options["inference_mode"] = False  # FSDP refills its parameters in place.
    if arithmetic.deterministic_kernels and device.type != "cpu":
        callbacks = [PoolingBySlices(), *callbacks]
    trainer = Trainer(
        **trainer_options(config.trainer) | options,
        **placement(topology, device),
        strategy=build_strategy(config, arithmetic, device),
        deterministic=arithmetic.deterministic_kernels,
        plugins=[AtomicIO(config.trust_checkpoint), Joined(topology), precision],
        logger=logger,
        callbacks=[
            Logged(),
            Progress(config.trainer.enable_progress_bar, config.checkpoint.monitor, job.watchdog.activity),
            Phases(job.watchdog),
            UnreadKeys(config),
            *callbacks,
        ],
        default_root_dir=config.run_dir,
        enable_checkpointing=True,  # Lightning adds no ModelCheckpoint, because `Signals` is a Checkpoint.
        enable_progress_bar=False,
        use_distributed_sampler=False,
    )
    disarm_signal_handling(trainer)
    place_loop(trainer, epoch, job.watchdog.activity.step)
    choose_kernels(arithmetic.deterministic_kernels, device)
    return trainer


def without_overlap(splits: dict[str, Samples], overlap: dict[str, np.ndarray]) -> dict[str, Samples]:
    """The rest of each split that has some of its samples in train, and not all.

    A LightningModule's hooks count on all loaders of a stage, so the others are then there too.
    """
    partly = [split for split, shared in overlap.items() if shared.any() and not shared.all()]
    rest: dict[str, Samples] = {}
    for split, samples in splits.items():
        if split in partly:
            rest[split] = Subset(samples, np.flatnonzero(~overlap[split]))
        elif loader_settings_of(samples) and stage_of(split) in map(stage_of, partly):
            rest[split] = samples
    return rest


def score_again(
    job: Job, task: Task, split: str, rest: dict[str, Samples], callbacks: Sequence[Callback]
) -> dict[str, float]:
    """On every rank at once, for those of `rest` that belong to val or test. The task's own scores stay as they are."""
    if not sets_of(rest, split):
        return {}
    scores, latest = task.scores, task.logged_values.latest
    data = DataModule(sets_of(rest, split), loading_of(job, task))
    trainer = build_trainer(job, [*callbacks, Signals(job.stop, None)])
    (trainer.test if split == "test" else trainer.validate)(task, data, verbose=False)
    found = {f"{name}_without_overlap": value for name, value in numbers(task.scores).items()}
    task.scores, task.logged_values.latest = scores, latest
    return found
