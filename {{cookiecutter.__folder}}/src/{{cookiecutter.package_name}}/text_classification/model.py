"""The network: from a tokenizer's tensors to an output whose `logits` are batch x classes."""

from typing import Any

from torch import nn

from samestep.models.settings import TextModelSettings
from samestep.models.text import TextModel, keep_first_token


def build_network(source: TextModel, settings: TextModelSettings, labels: list[str], pretrained: bool) -> nn.Module:
    """The Hugging Face model that `model.name` chooses, with adapters if `model.lora` is set."""
    names = {"id2label": dict(enumerate(labels)), "label2id": {label: number for number, label in enumerate(labels)}}
    network = source.build("AutoModelForSequenceClassification", pretrained, names)
    keep_first_token(network)  # This saves time. Remove it if your head reads other tokens than the first.
    name, last = [(name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Linear)][-1]
    network.set_submodule(name, build_head(last, settings.head_width))
    return network


def build_head(last: Any, width: int | None) -> nn.Module:
    """`last` is the model's own last layer, which gives one logit for each class. Return it, or what replaces it."""
    if width is None:
        return last
    return nn.Sequential(nn.Linear(last.in_features, width), nn.GELU(), nn.Linear(width, last.out_features))
