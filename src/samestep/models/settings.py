"""The keys of `model` that the builders take."""

from typing import Literal

from samestep.engine.settings import ModelSettings
from samestep.settings import FREE, Name, Options, key


class BuilderSettings(ModelSettings):
    _in_every_config = False
    options: Options = key(
        {}, "The arguments of an image model or of model._target_, or fields of a Hugging Face model's config"
    )


class ImageModelSettings(BuilderSettings):
    """The type of `config.model` for image models. Its keys are attributes, as in `model.freeze_backbone`."""

    _target_: Name | None = key(
        None, "The import path of a class or function that builds your image model, or of your LightningModule"
    )
    freeze_backbone: bool = key(False, "Train only the model's head")


class TextModelSettings(BuilderSettings):
    """The type of `config.model` for Hugging Face models. Its keys are attributes, as in `model.lora`."""

    trust_remote_code: bool = key(False, "Run the code that comes with a Hugging Face model", FREE)
    chat_template: Name | None = key(
        None, "A Jinja file with a chat template, or a model to take one from. null: that of model.name"
    )
    lora: bool = key(False, "Train only LoRA adapters, and the head of a classifier")
    base_dtype: Literal["float32", "bfloat16"] = key(
        "float32",
        "The dtype of the frozen weights. bfloat16 needs trainer.precision=bf16-mixed",
        only="model.lora=True",
    )
    lora_options: Options = key({}, "The arguments of peft's LoraConfig", only="model.lora=True")
