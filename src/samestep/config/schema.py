"""The whole config: the sections that the lower packages declare, and the keys of a job and of a sweep."""

from typing import Annotated, Any, Literal

from pydantic import Field

from samestep.batching.settings import SamplerSettings
from samestep.callbacks.settings import CheckpointSettings, MonitorSettings
from samestep.data.settings import PackingSettings
from samestep.distributed.settings import DeviceSettings, WatchdogSettings
from samestep.engine.settings import (
    DataSettings,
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
from samestep.tasks.settings import BuiltInConfig, BuiltInModelSettings, BuiltInTaskSettings

Duration = Annotated[str, Field(pattern=r"^ *\d+:\d+:\d+:\d+ *$"), "DD:HH:MM:SS"]
Keys = Annotated[list[str], "a list of keys, such as [optimizer.lr]"]
Split = Literal["train", "val", "test"]


class TrainerSettings(StepSettings, DeviceSettings, Options):
    max_time: Duration | dict | None = key(None, "The training time after which this start saves and stops", FREE)
    enable_checkpointing: bool = key(True, "Save checkpoints")
    enable_progress_bar: bool = key(True, "Show a progress bar on a terminal", FREE)
    enable_model_summary: bool | None = key(False, "Have Lightning list the model's layers in the log", FREE)
    num_sanity_val_steps: int | None = key(0, "The validation batches to try before training", FREE)
    detect_anomaly: bool = key(False, "Name the operation that first gives NaN, which is slow", FREE)
    profiler: str | None = key(None, "One of Lightning's profilers, by name", FREE)


class ResumeSettings(Settings):
    allow: Keys = key([], "Keys that define the run and may differ on this resume. data.root stands for the data")


class PreviewSettings(Settings):
    rows: Count | None = key(None, "The samples to show. null: 8 texts, or 32 images")


class ExportSettings(Settings):
    merge: bool = key(True, "Merge LoRA's adapters into the base model. false: write them alone, as peft does")


class LoggerSettings(Options):
    name: Literal["tensorboard", "csv", "wandb", "mlflow", "none"] = key("tensorboard", "Which logger")


class SearchSettings(Settings):
    _in_every_config = False
    trials: Count = key(20, "The trials in all. A rerun in the same directory makes up the rest")
    random_trials: Whole = key(5, "The trials before the search starts to learn from results")
    parallel: Count = key(1, "The trials that are submitted at once under cluster=slurm")
    seed: int = key(0, "Fixes the search's choices")
    space: Options = key({}, "For each key to search, a list of choices, or low, high and log")


class ClusterSettings(Options):
    _in_every_config = False
    wait: bool = key(True, "Follow the jobs to their end, and rank them")
    min_nodes: Count | None = key(None, "The fewest nodes on which a job starts or goes on. null: trainer.num_nodes")


class Config(BuiltInConfig):
    seed: Whole = key(0, "Fixes the first weights, the order of the data, augmentation and dropout", REFUSED)
    run_dir: Location = key(None, "The run directory, which is resumed if it has a checkpoint. null: a new one", FREE)
    ckpt_path: Location | None = key(None, "A checkpoint or run directory to continue, score or predict with", REFUSED)
    init_from: Location | None = key(None, "A checkpoint or run directory whose weights start a new run", REFUSED)
    trust_checkpoint: bool = key(False, "Let a checkpoint name any code, which then runs", FREE)
    split: Split = key("val", "The split to score, or to show. preview starts from train", FREE, "command=eval|preview")
    input: Location | None = key(None, "What to read", FREE, only="command=predict|shard")
    output: Location | None = key(None, "What to write", FREE, only="command=predict|shard|export|preview")
    overwrite: bool = key(
        False, "Let output replace a file that samestep did not write", FREE, "command=predict|preview"
    )
    resume: ResumeSettings = key({}, "Running again with other settings", FREE)
    task: BuiltInTaskSettings = key({}, "The task. A task of your own may add keys here", REFUSED)
    model: BuiltInModelSettings = key({}, "The model. A task of your own may add keys here", REFUSED)
    data: DataSettings = key({}, "The data and its batches", REFUSED)
    sampler: SamplerSettings = key({}, "Bucketing by length", REFUSED)
    optimizer: OptimizerSettings = key({}, "The optimizer. Weight decay spares norms and biases", REFUSED)
    scheduler: SchedulerSettings = key({}, "The learning rate's schedule", REFUSED)
    strategy: StrategySettings = key({}, "How the model is spread over the ranks", RECORDED)
    trainer: TrainerSettings = key({}, "Lightning's Trainer, whose other arguments work too, without a `+`", RECORDED)
    callbacks: Options = key({}, "Further Lightning callbacks, each as `name: {_target_: ...}`", RECORDED)
    checkpoint: CheckpointSettings = key({}, "When to save, and which checkpoint is the best", RECORDED)
    logger: LoggerSettings = key({}, "Where numbers go beside metrics.jsonl. Other keys go to Lightning's logger", FREE)
    monitor: MonitorSettings = key({}, "The speed monitor", FREE)
    report: ReportSettings = key({}, "What report.html shows", FREE)
    watchdog: WatchdogSettings = key({}, "Noticing a rank that hangs or drifts", FREE)
    shard: PackingSettings = key({}, "Packing images into shards", FREE, only="command=shard")
    predict: PredictSettings = key(
        {}, "More columns in predictions. What training sets is the run's default", FREE, only="command=train|predict"
    )
    export: ExportSettings = key({}, "Writing a model for other libraries", FREE, only="command=export")
    preview: PreviewSettings = key({}, "Looking at what the model gets", FREE, only="command=preview")
    sweep: SearchSettings = key({}, "An Optuna search, chosen with sweep=optuna", FREE)
    cluster: ClusterSettings = key({}, "Set by cluster=slurm. Other keys go to hydra-submitit-launcher", FREE)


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
