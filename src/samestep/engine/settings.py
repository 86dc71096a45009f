"""The keys that the base task reads."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, SkipValidation, StrictStr

from samestep.batching.settings import BatchSettings, LengthSettings
from samestep.data.settings import ChatSettings, DataModuleSettings, FurtherSetSettings, HoldOutSettings, ImageSettings
from samestep.settings import (
    FREE,
    RECORDED,
    Count,
    Name,
    Number,
    Options,
    Positive,
    Settings,
    Share,
    Whole,
    WithOwnKeys,
    key,
)

SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}  # Lightning's
Precision = Annotated[
    Literal["32-true", "bf16-mixed", "16-mixed", "64-true"],
    BeforeValidator(lambda name: SHORT_PRECISIONS.get(str(name), name)),
]
WITH_TARGET = "scheduler._target_=any"
Groups = Annotated[list[Any], SkipValidation, "a list"]
Factor = Annotated[float, Field(strict=True, gt=1), "a number above 1"]
Decay = Literal["cosine", "linear", "constant", "step"]


WEIGHT_SUFFIXES = (".pth", ".pt", ".safetensors", ".bin", ".ckpt", ".tar")


def names_weights(value: object) -> bool:
    """Whether `model.weights` is a file. A task may read another value itself, such as IMAGENET1K_V2."""
    return str(value).endswith(WEIGHT_SUFFIXES)


def _listed(names: object) -> object:
    """One name needs no brackets, and a list that Hydra's grammar rejects, as for its accents, arrives as a text."""
    if isinstance(names, str) and names.startswith("[") and names.endswith("]"):
        return [name.strip().strip("'\"") for name in names[1:-1].split(",")]
    return [names] if isinstance(names, str | int) else names


Labels = Annotated[list[StrictStr | bool | int | float], BeforeValidator(_listed), "a list, such as [cat,dog]"]


class TaskSettings(WithOwnKeys):
    _target_: str = key(None, "The import path of the task's class")


class WeightFileSettings(WithOwnKeys):
    _in_every_config = False
    weights: Name | None = key(None, "A file with a state dict to start from, such as a .pth, .pt or .safetensors file")
    output_names: Labels | None = key(None, "The label of each output of the weights that you start from, in order")


class ModelSettings(WeightFileSettings):
    _in_every_config = True
    name: Name = key(None, "A torchvision classifier, timm/NAME, or a Hugging Face model's id or folder")
    pretrained: bool = key(False, "Start from the model's published weights")
    ema_decay: Share | None = key(
        None, "The decay of a moving average of the weights, which evaluation, prediction and export then use"
    )


class DataSettings(BatchSettings, HoldOutSettings, FurtherSetSettings, ImageSettings, ChatSettings, DataModuleSettings):
    """A task hands this to whichever reader it uses."""


class OwnOptimizerSettings(Options):
    _in_every_config = False
    _target_: Name | None = key(None, "The import path of any optimizer class. It replaces optimizer.name")
    groups: Groups | None = key(
        None, "Other arguments for the parameters whose names match a pattern, as in `[{pattern: 'fc.*', lr: 0.01}]`"
    )


class OptimizerSettings(OwnOptimizerSettings):
    _in_every_config = True
    name: str = key("AdamW", "A class of torch.optim. The section's other keys are its arguments")
    lr: Number = key(1e-3, "The learning rate, before the schedule scales it")


class StepDecaySettings(Settings):
    _in_every_config = False
    every_n_epochs: Count = key(30, "The epochs between two drops of the learning rate", only="scheduler.name=step")
    factor: Number = key(0.1, "What each drop multiplies the learning rate by", only="scheduler.name=step")


class TorchSchedulerSettings(Settings):
    _in_every_config = False
    _target_: Name | None = key(
        None, "The import path of any torch scheduler. It replaces name and warmup, and further keys are its arguments"
    )
    interval: Literal["auto", "step", "epoch"] = key(
        "auto",
        "How often that scheduler steps. auto: each epoch, except that OneCycleLR and CyclicLR step each step",
        only=WITH_TARGET,
    )
    frequency: Count = key(1, "Step that scheduler only once in this many intervals", only=WITH_TARGET)
    monitor: str = key("val/loss", "The score that ReduceLROnPlateau watches", only=WITH_TARGET)


class SchedulerSettings(StepDecaySettings, TorchSchedulerSettings):
    _in_every_config = True
    name: Decay = key("cosine", "How the learning rate falls after the warm-up")
    warmup: Number = key(
        0.1, "The length of the warm-up: a share of the run if below 1, and otherwise a number of steps"
    )


class StrategySettings(Settings):
    name: Literal["auto", "ddp", "fsdp"] = key(
        "auto", "Choose it with the group, as in strategy=fsdp. auto: DDP if there are several ranks", FREE
    )
    activation_checkpointing: bool = key(False, "Recompute each block in the backward pass, to save memory", FREE)
    compile: bool | str = key(False, "Compile the model with torch.compile. Give true, or the name of a backend")
    bucket_cap_mb: Positive = key(
        25, "The megabytes of gradients that ranks exchange at once", FREE, only="strategy.name=auto|ddp"
    )
    gather_in_bf16: bool = key(
        True, "Under bf16-mixed, gather the model's blocks in bfloat16, to save memory", only="strategy.name=fsdp"
    )
    compression: Literal["fp16", "bf16"] | None = key(
        None, "Send gradients in 16 bits, which halves DDP's traffic. The result then depends on the layout"
    )


class StepSettings(LengthSettings):
    precision: Precision = key("32-true", "The precision of weights and arithmetic")
    tf32: bool | None = key(
        None, "On GPUs, multiply float32 as TF32, which is faster and less precise. null: only in convolutions"
    )
    gradient_clip_val: Number | None = key(None, "Clip the gradient of each step to this limit. null: no clipping")
    gradient_clip_algorithm: Literal["norm", "value"] = key(
        "norm", "Whether the limit applies to the gradient's norm or to each value"
    )
    skip_spikes: Factor | None = key(
        None, "Skip a step whose gradient's norm is more than this many times the recent median", RECORDED
    )
    skip_limit: Count | None = key(
        5,
        "End the run after this many skipped steps in a row, or once more than this many, and more than "
        "5% of all steps, are skipped. null: never",
        FREE,
    )
    deterministic: Literal["auto", "warn"] | bool | None = key(
        "auto",
        "auto: a resume or a repeat gives the same bits on any number of ranks. true: the same command "
        "does, or the run is refused. warn: like true, but it only warns. false: fastest, without same "
        "bits",
    )
    sync_batchnorm: bool = key(
        False, "On GPUs, compute BatchNorm over all ranks. The result then depends on the layout"
    )
    log_every_n_steps: Count = key(10, "The steps between two lines of metrics.jsonl", FREE)


Columns = Annotated[list[StrictStr | Whole], BeforeValidator(_listed), "a list of columns, such as [id,author]"]


class PredictSettings(WithOwnKeys):
    top_k: Count | None = key(None, "Write this many of the likeliest labels, each with its confidence")
    probabilities: bool = key(False, "Add a column with each label's probability")
    embeddings: bool = key(False, "Add the column embedding, which holds the input of the model's head")
    columns: Columns = key([], "The columns of the input table to copy into the output")
    excel: bool = key(
        False, "Write CSV and TSV for Excel: mark the file as UTF-8, and keep texts such as 007 from being converted"
    )


class TaskConfig(Settings):
    """What the engine sees of the whole config, which is `samestep.config.schema.Config`."""

    seed: int
    init_from: str | None
    trust_checkpoint: bool
    task: TaskSettings
    model: ModelSettings
    data: DataSettings
    optimizer: OptimizerSettings
    scheduler: SchedulerSettings
    strategy: StrategySettings
    trainer: StepSettings
    predict: PredictSettings


class FirstWeights(NamedTuple):
    """What a new model is filled with. Each is loaded over those before it."""

    pretrained: bool = False
    file: str | None = None  # a state dict, as of `model.weights`
    init_from: str | None = None

    @classmethod
    def of(cls, config: TaskConfig) -> "FirstWeights":
        file = config.model.weights if names_weights(config.model.weights) else None
        return cls(config.model.pretrained, file, config.init_from)


def layout_dependent(config: TaskConfig) -> list[str]:
    """The settings with which no order of addition can be fixed."""
    found = {
        "strategy=fsdp": config.strategy.name == "fsdp",
        "trainer.sync_batchnorm": config.trainer.sync_batchnorm,
        "strategy.compression": config.strategy.compression,
    }
    return [name for name, chosen in found.items() if chosen]


def fixes_order(config: TaskConfig) -> bool:
    return bool(config.trainer.deterministic) and not layout_dependent(config)
