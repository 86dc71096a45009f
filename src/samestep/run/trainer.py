"""From a job's config to its Trainer."""

import inspect
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger

from samestep.batching.loader import Loading
from samestep.callbacks.logged import Logged
from samestep.callbacks.phases import Phases
from samestep.callbacks.progress import Progress
from samestep.config.schema import TrainerSettings
from samestep.distributed import cores
from samestep.distributed.for_lightning import Joined, placement
from samestep.distributed.settings import DeviceSettings
from samestep.engine.background import AtomicIO
from samestep.engine.batch_norm import has_batch_norm
from samestep.engine.deterministic import count_with_bincount
from samestep.engine.internals import disarm_signal_handling
from samestep.engine.settings import StepSettings
from samestep.engine.strategies import build_strategy
from samestep.engine.task import Task
from samestep.errors import UserError, did_you_mean
from samestep.run.job import Job
from samestep.run.precision import precision_plugin
from samestep.run.unread_keys import UnreadKeys
from samestep.scores.evaluation import passes
from samestep.settings import declarations

OURS = {  # Lightning's keys that the engine carries out itself, or that the job has settled
    *(declarations(StepSettings).keys() - {"log_every_n_steps"}),
    *declarations(DeviceSettings),
    *("enable_checkpointing", "enable_progress_bar", "max_time"),
}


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


def build_trainer(job: Job, callbacks: list[Callback], logger: Logger | bool = False, **options: Any) -> Trainer:
    """`callbacks` run in order, after the ones that every job has."""
    config, topology, device, arithmetic = job.config, job.topology, job.device, job.arithmetic
    precision = precision_plugin(config.trainer.precision, device)
    if config.strategy.name == "fsdp":
        options["inference_mode"] = False  # FSDP refills its parameters in place.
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
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_progress_bar=False,
        use_distributed_sampler=False,
    )
    disarm_signal_handling(trainer)
    # With deterministic kernels, torch would first fill each new tensor with NaN, which only a faulty program reads.
    torch.utils.deterministic.fill_uninitialized_memory = not arithmetic.deterministic_kernels  # type: ignore[attr-defined]
    if arithmetic.deterministic_kernels:
        count_with_bincount()
    return trainer
