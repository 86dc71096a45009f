"""Building torchvision and timm classifiers, and the preprocessing that their weights expect.

Convolutions on very small maps, as one matrix product.

Small images end in maps of a few pixels, where the weights are far larger than the activations. PyTorch's CPU kernel
then spends much of the backward pass copying the weights' gradient between layouts.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from importlib.util import find_spec
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from samestep import targets
from samestep.data.images.transforms import SMALL, Preprocessing
from samestep.engine.head_names import placeholders
from samestep.errors import UserError, did_you_mean, require
from samestep.models import hub
from samestep.models.settings import ImageModelSettings
from samestep.settings import Settings

TIMM = "timm/"
IMAGENET = Preprocessing(224, 0.875, "bilinear", [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
INCEPTIONS = ("googlenet", "inception_v3")
RESNETS = ("resnet", "resnext", "wide_resnet")
_card: ContextVar[dict[str, Any]] = ContextVar("card")
SMALL_MAP = 16  # pixels


def preprocessing(model: ImageModelSettings, size: int | None) -> Preprocessing:
    if model.get("_target_"):
        native = IMAGENET
    elif str(model.name).startswith(TIMM):
        found = _timm_config(model.name)
        native = Preprocessing(found.input_size[-1], found.crop_pct, found.interpolation, [*found.mean], [*found.std])
    else:
        found = _torchvision_weights(str(model.name)).transforms()
        crop = found.crop_size[0] / found.resize_size[0]
        native = Preprocessing(found.crop_size[0], crop, found.interpolation.value, found.mean, found.std)
    size = size or native.size
    return native._replace(size=size, crop=1.0 if size < SMALL else min(native.crop, 1.0))


def build(model: ImageModelSettings, classes: int, size: int, pretrained: bool) -> nn.Module:
    """Return the torchvision or timm model of `model.name`, or the one that `model._target_` builds.

    Args:
        model: The config's `model` section.
        classes: The number of outputs.
        size: The side of the input in pixels.
        pretrained: Whether to load the model's published weights.
    """
    if model.get("_target_"):
        built = targets.build("model", {"_target_": model._target_, **(model.options or {})}, num_classes=classes)
        if not isinstance(built, nn.Module):
            raise UserError(f"model._target_={model._target_} gave a {type(built).__name__}, not an nn.Module.")
        return built
    try:
        builder = _timm if model.name.startswith(TIMM) else _torchvision
        return builder(model, classes, size, pretrained)
    except TypeError as error:
        if not any(option in str(error) for option in model.options):
            raise
        raise UserError(f"{model.name} refuses model.options: {error}.") from error
    except OSError as error:
        raise UserError(
            f"cannot fetch the weights of {model.name}: {str(error).splitlines()[0]}. "
            "Check the network, or train from scratch with model.pretrained=false."
        ) from error


@contextlib.contextmanager
def pinned_in(card: dict[str, Any]) -> Iterator[None]:
    """Meanwhile, `build` takes timm's weights at the commit that `card` keeps. Projects call it without a card."""
    token = _card.set(card)
    try:
        yield
    finally:
        _card.reset(token)


def arguments(model: ImageModelSettings, size: int) -> dict[str, Any]:
    """With `num_classes`, all that the model's builder needs to give the same architecture."""
    implied: dict[str, Any] = {}
    if model.get("_target_"):
        return Settings(model.options or {}).plain()
    if model.name.startswith(TIMM):
        implied = {"img_size": size} if _timm_config(model.name).fixed_input_size else {}
    elif model.name.startswith("vit_"):
        implied = {"image_size": size}
    elif model.name in INCEPTIONS:
        implied = {"aux_logits": False, "transform_input": model.pretrained, "init_weights": True}
    return implied | model.options.plain()


def build_named(about: dict[str, Any], is_target: bool) -> nn.Module:
    """What a reader builds from an export's config.json."""
    name, options = about["model"], {"num_classes": len(about["labels"])} | about["options"]
    if is_target:
        return targets.build("model", {"_target_": name, **options})
    if name.startswith(TIMM):
        return require("timm", "timm").create_model(name.removeprefix(TIMM), **options)
    return torchvision.models.get_model(name, **options)


def published_labels(model: ImageModelSettings) -> list[list[str]]:
    """What the outputs of the published weights stand for, in each spelling that is known."""
    if model.get("_target_") or not model.pretrained:
        return []
    if model.name.startswith(TIMM):
        published = _timm_config(model.name)
        subset = require("timm.data", "timm").infer_imagenet_subset(published.to_dict())
        if subset:
            return _imagenet_labels(subset)
        return [placeholders(published.num_classes)] if published.num_classes else []
    categories = list(_torchvision_weights(model.name).meta["categories"])  # All are ImageNet's.
    return [categories, *(_imagenet_labels("imagenet-1k") if find_spec("timm") else [])]


def _imagenet_labels(subset: str) -> list[list[str]]:
    """As "tench", as "n01440764" and as "tench, Tinca tinca"."""
    about = require("timm.data", "timm").ImageNetInfo(subset)
    descriptions = list(about.label_descriptions())
    return [[text.partition(",")[0] for text in descriptions], list(about.label_names()), descriptions]


def freeze_backbone(model: Any) -> None:
    """Freeze all of `model` except its head, in place. BatchNorm keeps the statistics that it came with."""
    layers = [module for module in model.modules() if list(module.parameters(recurse=False))]
    head = model.get_classifier() if hasattr(model, "get_classifier") else layers[-1]
    model.requires_grad_(False)
    for layer in layers:
        if getattr(layer, "track_running_stats", False):
            layer.eval()
    for part in head if isinstance(head, tuple) else [head]:
        part.requires_grad_(True)


def _torchvision_weights(name: str) -> Any:
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        hint = did_you_mean(name, known)
        raise UserError(f"model.name={name} is no torchvision classifier.{hint} timm's are named timm/<name>.")
    return torchvision.models.get_model_weights(name).DEFAULT


def _torchvision(model: ImageModelSettings, classes: int, size: int, pretrained: bool) -> nn.Module:
    options: dict[str, Any] = {"num_classes": classes}
    if model.name.startswith(RESNETS):
        options["zero_init_residual"] = True  # Each block starts as the identity, so deep ones learn at once.
    built = torchvision.models.get_model(model.name, **options | arguments(model, size))
    if pretrained:
        source = torchvision.models.get_model(model.name, weights=_torchvision_weights(model.name)).state_dict()
        head = list(built.state_dict())[-1].rpartition(".")[0] + "."
        for key, tensor in built.state_dict().items():
            if source[key].shape == tensor.shape:
                tensor.copy_(source[key])
            elif not key.startswith(head):
                raise UserError(f"the weights of {model.name} do not fit at {key}. Try data.image_size=null.")
    return built


def _timm_config(name: str) -> Any:
    timm, name = require("timm", "timm"), name.removeprefix(TIMM)
    try:
        found = timm.get_pretrained_cfg(name)
    except RuntimeError:  # a known architecture with an unknown tag
        found = None
    if found is None:
        known = timm.list_models() + timm.list_pretrained()
        raise UserError(f"timm has no model {name}.{did_you_mean(name, known)}")
    return found


def _timm(model: ImageModelSettings, classes: int, size: int, pretrained: bool) -> nn.Module:
    options, published = arguments(model, size), _timm_config(model.name)
    if pretrained and published.hf_hub_id and "pretrained_cfg_overlay" not in options:
        commit = hub.pin(published.hf_hub_id, _card.get({}), published.hf_hub_filename or "model.safetensors")
        if commit:
            options["pretrained_cfg_overlay"] = {"hf_hub_id": f"{published.hf_hub_id}@{commit}"}
    name = model.name.removeprefix(TIMM)
    return require("timm", "timm").create_model(name, pretrained=pretrained, num_classes=classes, **options)


def speed_up(model: nn.Module) -> nn.Module:
    """Return `model`, changed in place to run faster.

    It gets the channels-last memory format, and a faster path for convolutions on small feature maps.
    """
    multiply_small_maps(model)
    return model.to(memory_format=torch.channels_last)


class Convolution(nn.Conv2d):
    padding: Any

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        if not (self.training and maps.is_cpu and maps.shape[2] * maps.shape[3] <= SMALL_MAP):
            return super().forward(maps)
        (tall, wide), (down, across), (top, left) = self.kernel_size, self.stride, self.padding
        pixels = F.pad(maps.permute(0, 2, 3, 1), (0, 0, left, left, top, top))
        rows, columns = pixels.shape[1] - tall + 1, pixels.shape[2] - wide + 1
        taps = [pixels[:, y : y + rows : down, x : x + columns : across] for y, x in product(range(tall), range(wide))]
        return F.linear(torch.cat(taps, 3), self.weight.permute(0, 2, 3, 1).flatten(1), self.bias).permute(0, 3, 1, 2)


def multiply_small_maps(model: nn.Module) -> None:
    """In place, so that the weights keep their names."""
    for layer in model.modules():
        plain = type(layer) is nn.Conv2d and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        if plain and not isinstance(layer.padding, str):
            layer.__class__ = Convolution
