"""The network: a Hugging Face decoder, whose `logits` are batch x tokens x vocabulary."""

from typing import Any

from torch import nn

from samestep.models.settings import TextModelSettings
from samestep.models.text import TextModel


def build_network(source: TextModel, settings: TextModelSettings, pretrained: bool) -> nn.Module:
    """The model that `model.name` chooses, with adapters if `model.lora` is set."""
    network: Any = source.build("AutoModelForCausalLM", pretrained, {})
    if settings.freeze_embeddings:  # The head is often the same matrix.
        network.get_input_embeddings().requires_grad_(False)
        network.get_output_embeddings().requires_grad_(False)
    return network
