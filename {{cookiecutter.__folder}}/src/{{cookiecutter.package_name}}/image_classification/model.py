"""The network: from normalised images of batch x 3 x height x width to logits of batch x classes."""

from typing import Any

from torch import nn

from samestep.models import images
from samestep.models.settings import ImageModelSettings


def build_network(settings: ImageModelSettings, classes: int, size: int, pretrained: bool) -> nn.Module:
    """The torchvision or timm model of `model.name`, or `model._target_`. Any module of these shapes works too."""
    network = images.build(settings, classes, size, pretrained)
    if settings.freeze_backbone:
        images.freeze_backbone(network)
    name, last = [(name, layer) for name, layer in network.named_modules() if list(layer.parameters(False))][-1]
    network.set_submodule(name, build_head(last, settings.head_width))
    return network if settings._target_ else images.speed_up(network)


def build_head(last: Any, width: int | None) -> nn.Module:
    """`last` is the model's own last layer, which gives one logit for each class. Return it, or what replaces it."""
    if width is None:
        return last
    return nn.Sequential(nn.Linear(last.in_features, width), nn.ReLU(), nn.Linear(width, last.out_features))
