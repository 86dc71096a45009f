"""The keys of `model` that the builders take."""

from typing import Literal

from samestep.engine.settings import ModelSettings
from samestep.settings import FREE, Name, Options, key


class BuilderSettings(ModelSettings):
    _in_every_config = False
    options: Options = key({}, "Arguments for an image model or `_target_`, or fields of a Hugging Face model's config")


class ImageModelSettings(BuilderSettings):
    _target_: Name | None = key(None, "A class or function that gives an image model, or task=lightning's module")
    freeze_backbone: bool = key(False, "Train only an image model's head")


class TextModelSettings(BuilderSettings):
    trust_remote_code: bool = key(False, "Run the code that comes with a Hugging Face model", FREE)
    chat_template: Name | None = key(
        None, "Language models: a Jinja file, or a model whose chat template to take. null: that of model.name"
    )
    lora: bool = key(False, "Train only LoRA adapters, and a classifier's head")
    base_dtype: Literal["float32", "bfloat16"] = key(
        "float32", "The type of LoRA's frozen weights. bfloat16 needs bf16-mixed", only="model.lora=True"
    )
    lora_options: Options = key({}, "The arguments of peft's LoraConfig", only="model.lora=True")
