"""The whole config: the sections that the lower packages declare, and the keys of a job and of a sweep."""

from typing import Annotated, Any, Literal

from pydantic import Field

from samestep.batching.settings import SamplerSettings
from samestep.callbacks.settings import CheckpointSettings, MonitorSettings
from samestep.data.settings import PackingSettings
from samestep.distributed.settings import DeviceSettings, WatchdogSettings
from samestep.engine.settings import (
    OptimizerSettings,
    PredictSettings,
    SchedulerSettings,
    StepSettings,
    StrategySettings,
)
from samestep.report.settings import ReportSettings
from samestep.settings import (
    FREE,
    RECORDED,
    REFUSED,
    Count,
    Key,
    Location,
    Options,
    Rule,
    Settings,
    Whole,
    declarations,
    is_within,
    key,
)
from samestep.tasks.settings import BuiltInConfig, BuiltInDataSettings, BuiltInModelSettings, BuiltInTaskSettings

Duration = Annotated[str, Field(pattern=r"^ *\d+:\d+:\d+:\d+ *$"), "DD:HH:MM:SS"]
Keys = Annotated[list[str], "a list of keys, such as [optimizer.lr]"]
Split = Literal["train", "val", "test"]


class TrainerSettings(StepSettings, DeviceSettings, Options):
    max_time: Duration | dict | None = key(
        None, "Save and stop after training for this long. The same command then continues for as long again", FREE
    )
    enable_checkpointing: bool = key(True, "Save checkpoints")
    enable_progress_bar: bool = key(True, "Show a progress bar on a terminal", FREE)
    enable_model_summary: bool | None = key(False, "Have Lightning list the model's layers in the log", FREE)
    num_sanity_val_steps: int | None = key(0, "The validation batches to try before training", FREE)
    detect_anomaly: bool = key(False, "Name the operation that first gives NaN, which is slow", FREE)
    profiler: str | None = key(None, "One of Lightning's profilers, by name", FREE)


class ResumeSettings(Settings):
    allow: Keys = key(
        [], "The refused keys that may change on this resume. List data.root to allow other training data"
    )


class PreviewSettings(Settings):
    rows: Count | None = key(None, "The number of samples to show. null: 8 texts, or 32 images")


class ExportSettings(Settings):
    merge: bool = key(True, "Merge LoRA's adapters into the base model. false: write only the adapters, for peft")


class LoggerSettings(Options):
    name: Literal["tensorboard", "csv", "wandb", "mlflow", "none"] = key(
        "tensorboard", "The logger. Choose it with the group, as in logger=wandb"
    )


class SearchSettings(Settings):
    _in_every_config = False
    trials: Count = key(
        20, "The total number of trials. Running again in the same directory runs those that are missing"
    )
    random_trials: Whole = key(5, "The trials before the search starts to learn from results")
    parallel: Count = key(1, "The trials that are submitted at once under cluster=slurm")
    seed: int = key(0, "The seed of the search's choices")
    space: Options = key(
        {}, "For each key to search, a list of choices or a range such as `{low: 1e-5, high: 1e-1, log: true}`"
    )


class ClusterSettings(Options):
    _in_every_config = False
    wait: bool = key(True, "Wait until the jobs have ended, and rank their results")
    min_nodes: Count | None = key(
        None, "The fewest nodes on which a job may start or continue. null: trainer.num_nodes"
    )


class Config(BuiltInConfig):
    seed: Whole = key(0, "The seed of the initial weights, the order of the data, augmentation and dropout", REFUSED)
    run_dir: Location = key(
        None, "The run directory. If it has a checkpoint, the run resumes. null: a new one under runs/", FREE
    )
    ckpt_path: Location | None = key(None, "A checkpoint or run directory to continue, score or predict with", REFUSED)
    init_from: Location | None = key(None, "A checkpoint or run directory whose weights start a new run", REFUSED)
    trust_checkpoint: bool = key(
        False, "Allow a checkpoint to run any code that it names. Set it only if you trust the source", FREE
    )
    split: Split = key(
        "val", "The split to score or to show. For preview, the default is train", FREE, "command=eval|preview"
    )
    input: Location | None = key(None, "The file, folder or URL to read", FREE, only="command=predict|shard")
    output: Location | None = key(
        None, "The file or folder to write", FREE, only="command=predict|shard|export|preview"
    )
    overwrite: bool = key(
        False, "Let output replace a file that samestep did not write", FREE, "command=predict|preview"
    )
    resume: ResumeSettings = key({}, "What may change when a run is resumed", FREE)
    task: BuiltInTaskSettings = key(
        {},
        "What is learnt, and with which loss. Choose the task with task=NAME. A task of your own may add keys here",
        REFUSED,
    )
    model: BuiltInModelSettings = key(
        {}, "The model and the weights that it starts from. A task of your own may add keys here", REFUSED
    )
    data: BuiltInDataSettings = key({}, "Where the data is, how it is read, and how it is batched", REFUSED)
    sampler: SamplerSettings = key({}, "Batching samples of similar length together", REFUSED)
    optimizer: OptimizerSettings = key(
        {}, "The optimizer. Weight decay is not applied to normalisation layers and biases", REFUSED
    )
    scheduler: SchedulerSettings = key({}, "How the learning rate changes during the run", REFUSED)
    strategy: StrategySettings = key({}, "How the model is spread over the ranks", RECORDED)
    trainer: TrainerSettings = key(
        {},
        "The run's length, devices and precision. Other arguments of Lightning's Trainer can be set here too",
        RECORDED,
    )
    callbacks: Options = key({}, "Further Lightning callbacks, each written as `name: {_target_: ...}`", RECORDED)
    checkpoint: CheckpointSettings = key({}, "When to save, and which checkpoint is the best", RECORDED)
    logger: LoggerSettings = key(
        {}, "Where metrics are logged, besides metrics.jsonl. Further keys are passed to Lightning's logger", FREE
    )
    monitor: MonitorSettings = key({}, "Measuring the speed of training", FREE)
    report: ReportSettings = key({}, "What report.html shows", FREE)
    watchdog: WatchdogSettings = key({}, "Noticing a rank that hangs, or whose weights differ from the others'", FREE)
    shard: PackingSettings = key({}, "Packing images into shards", FREE, only="command=shard")
    predict: PredictSettings = key(
        {},
        "Extra columns in predictions. Values that you set in training become that run's defaults",
        FREE,
        only="command=train|predict",
    )
    export: ExportSettings = key({}, "Exporting a model for use without samestep", FREE, only="command=export")
    preview: PreviewSettings = key({}, "Showing the samples as the model will get them", FREE, only="command=preview")
    sweep: SearchSettings = key({}, "An Optuna search, chosen with sweep=optuna", FREE)
    cluster: ClusterSettings = key(
        {}, "Submitting to SLURM, chosen with cluster=slurm. Further keys are passed to hydra-submitit-launcher", FREE
    )


KEYS = declarations(Config)


def sections_of(name: str) -> list[Key]:
    """The declaration of a dotted key, if it has one, and then those of the sections around it."""
    return [KEYS[other] for other in sorted(KEYS, key=len, reverse=True) if is_within(name, other)]


def rule_of(name: str) -> Rule:
    return next((declared.rule for declared in sections_of(name) if declared.rule), RECORDED)


def is_passed_on(name: str) -> bool:
    """Whether the key is not ours, and goes to another library."""
    return any(declared.is_section and declared.type._passed_on for declared in sections_of(name)[:1])


def keys_of_type(*types: Any) -> list[str]:
    return [name for name, declared in KEYS.items() if any(declared.type in (kind, kind | None) for kind in types)]
