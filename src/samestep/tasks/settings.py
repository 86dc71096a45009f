"""The keys of the built-in tasks. Each task's file in conf/task sets those that it has."""

from typing import Annotated, Literal

from samestep.engine.settings import TaskConfig, TaskSettings
from samestep.models.settings import ImageModelSettings, TextModelSettings
from samestep.settings import FREE, RECORDED, TRAINING, Count, Name, Number, Probability, key

Weights = Annotated[list[Number], "a list with a weight for each class"]


class BuiltInTaskSettings(TaskSettings):
    _in_every_config = False
    problem: Literal["multiclass", "multilabel", "regression"] = key(
        "multiclass", "Images and texts: whether a sample has one class, any number of labels, or a number"
    )
    threshold: Probability = key(
        0.5, "The probability above which a label is predicted", only="task.problem=multilabel"
    )
    label_smoothing: Probability = key(0.0, "Classification: label smoothing in the training loss", TRAINING)
    class_weights: bool | Weights = key(False, "Classification: weights in the training loss. true: balanced", TRAINING)
    auroc: bool = key(True, "Classification: score AUROC, which takes a second pass over a large split", RECORDED)
    mixup: Number = key(0.0, "Images: mixup's alpha. With cutmix too, each micro-batch draws one of them", TRAINING)
    cutmix: Number = key(0.0, "Images: CutMix's alpha", TRAINING)
    format: Name = key("auto", "Language models: chat, pairs or text. auto: by the table's columns", FREE)
    max_new_tokens: Count = key(128, "Language models: the most tokens that `predict` writes", FREE)


class BuiltInModelSettings(ImageModelSettings, TextModelSettings):
    """A task hands this to whichever builder it uses."""


class BuiltInConfig(TaskConfig):
    task: BuiltInTaskSettings
    model: BuiltInModelSettings
