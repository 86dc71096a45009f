"""The keys of the built-in tasks. Each task's file in conf/task sets those that it has."""

from typing import Annotated, Literal

from pydantic import Field

from samestep.data.text.settings import PairSettings
from samestep.engine.settings import DataSettings, TaskConfig, TaskSettings
from samestep.models.settings import ImageModelSettings, TextModelSettings
from samestep.settings import FREE, RECORDED, TRAINING, Count, Name, Number, Probability, key

Weights = Annotated[list[Number], "a list with a weight for each class"]
Scale = Annotated[Number, Field(gt=0), "a number above 0"]


class BuiltInTaskSettings(TaskSettings):
    _in_every_config = False
    problem: Literal["multiclass", "multilabel", "regression"] = key(
        "multiclass", "Whether a sample has one class, any number of labels, or a number to predict"
    )
    threshold: Probability = key(
        0.5, "The probability above which a label is predicted", only="task.problem=multilabel"
    )
    label_smoothing: Probability = key(0.0, "The label smoothing in the training loss", TRAINING)
    class_weights: bool | Weights = key(
        False,
        "Weigh the classes in the training loss. true: rarer classes weigh more, so that all count equally",
        TRAINING,
    )
    auroc: bool = key(True, "Report AUROC. On a very large split, that takes a second pass over the data", RECORDED)
    mixup: Number = key(
        0.0,
        "The alpha of mixup. 0: off. If cutmix is set too, each micro-batch uses one of the two at random",
        TRAINING,
    )
    cutmix: Number = key(0.0, "The alpha of CutMix. 0: off", TRAINING)
    format: Name = key(
        "auto",
        "How rows are read: as chat, as pairs of prompt and completion, or as text. auto: the table's columns decide",
        FREE,
    )
    max_new_tokens: Count = key(128, "The most tokens that `predict` generates for one prompt", FREE)
    scale: Scale = key(20.0, "What cosines are multiplied by in the loss: the inverse of its temperature")
    query_prompt: str | None = key(None, "The text that is put before each anchor. null: the model's own, if any")
    document_prompt: str | None = key(
        None, "The text that is put before each positive and negative. null: the model's own, if any"
    )
    predict_as: Literal["query", "document"] = key("document", "Which prompt `predict` puts before its texts", FREE)


class BuiltInModelSettings(ImageModelSettings, TextModelSettings):
    """A task hands this to whichever builder it uses."""


class BuiltInDataSettings(DataSettings, PairSettings):
    """A task hands this to whichever reader it uses."""


class BuiltInConfig(TaskConfig):
    task: BuiltInTaskSettings
    model: BuiltInModelSettings
    data: BuiltInDataSettings
