"""Pretrained weights, and the preprocessing that belongs to them."""

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from launching import train
from PIL import Image
from sklearn.datasets import load_sample_image

from samestep.data.images.transforms import prepare
from samestep.errors import UserError
from samestep.models import images
from samestep.models.images import Convolution, multiply_small_maps
from samestep.models.text import FIRST_TOKEN_HEADS, keep_first_token
from samestep.settings import Settings


def model(name, pretrained=False):
    return Settings({"name": name, "pretrained": pretrained, "options": {}})


@pytest.mark.parametrize("name", ["resnet152", "efficientnet_b3", "timm/resnet18.a1_in1k"])
def test_preprocessing_matches_the_weights(name, tmp_path):
    Image.fromarray(load_sample_image("flower.jpg")).resize((1920, 1281)).save(tmp_path / "photo.jpg", quality=95)
    if name.startswith("timm/"):
        theirs = timm.data.create_transform(**timm.data.resolve_data_config(vars(timm.get_pretrained_cfg(name[5:]))))
    else:
        theirs = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    how = images.preprocessing(model(name), None)
    ours = (prepare(Image.open(tmp_path / "photo.jpg"), how, "none") / 255 - how.mean) / how.std
    assert np.abs(ours - theirs(Image.open(tmp_path / "photo.jpg")).permute(1, 2, 0).numpy()).mean() < 0.06


@pytest.mark.parametrize("name", ["resnet18", "squeezenet1_1", "googlenet", "mobilenet_v3_small"])
def test_pretrained_weights_are_kept_and_the_head_is_new(name, tmp_path, monkeypatch):
    """The weights come from torchvision's own cache folder, so nothing is downloaded."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    source = torchvision.models.get_model(name, **{"init_weights": False} if name == "googlenet" else {}).state_dict()
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    url = torchvision.models.get_model_weights(name).DEFAULT.url
    torch.save(source, tmp_path / "hub" / "checkpoints" / url.rpartition("/")[2])
    built = images.build(model(name, True), 3, 64, pretrained=True)
    assert built.train()(torch.zeros(2, 3, 64, 64)).shape == (2, 3)
    built = images.build(model(name, True), 3, 64, pretrained=True).state_dict()
    assert [key for key in built if not torch.equal(built[key], source[key])] == list(built)[-2:]


def test_an_unknown_model_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean resnet152"):
        images.preprocessing(model("resnet_152"), 224)


def test_an_unknown_option_is_named():
    with pytest.raises(UserError, match=r"resnet18 refuses model.options: .*'depth'"):
        images.build(model("resnet18").replace({"options.depth": 3}), 2, 32, pretrained=False)


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 5), (4, 4)])
@pytest.mark.parametrize(
    "kernel, stride, padding", [(1, 1, 0), (1, 2, 0), (3, 1, 1), (3, 2, 1), ((1, 7), (2, 1), (0, 3)), (2, 3, 2)]
)
def test_a_convolution_on_a_small_map_is_torchs(shape, kernel, stride, padding):
    layer = torch.nn.Conv2d(3, 4, kernel, stride, padding).double()
    maps = torch.randn(2, 3, *shape, dtype=torch.float64, requires_grad=True)

    def results():
        return [found := layer(maps), *torch.autograd.grad(found.square().sum(), [maps, *layer.parameters()])]

    expected = results()
    multiply_small_maps(layer)
    torch.testing.assert_close(found := results(), expected, rtol=0, atol=1e-12)
    assert "Convolution" not in found[0].grad_fn.name()


@pytest.mark.parametrize("option", [{"groups": 2}, {"dilation": 2}, {"padding": "same"}, {"padding_mode": "reflect"}])
def test_other_convolutions_stay_as_they_are(option):
    multiply_small_maps(layer := torch.nn.Conv2d(4, 4, 3, **option))
    assert not isinstance(layer, Convolution)


@pytest.mark.parametrize("kind", FIRST_TOKEN_HEADS)
def test_skipping_the_last_layers_other_tokens_changes_no_gradient(kind):
    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=8, pooler_hidden_size=8)
    built = transformers.AutoModelForSequenceClassification.from_config(config).double().eval()
    tokens, mask = torch.arange(3, 15).view(2, 6), torch.tensor([[1] * 6, [1, 1, 1, 0, 0, 0]])

    def gradients():
        loss = built(tokens, mask, labels=torch.tensor([0, 1])).loss
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, [*built.parameters()])])

    whole = gradients()
    keep_first_token(built)
    assert built.base_model(tokens, mask).last_hidden_state.shape == (2, 1, 8)
    assert (gradients() - whole).abs().max() < 1e-12


@pytest.mark.slow
def test_a_hub_model_learns_the_embedded_texts(tmp_path):
    job = ["task=text_classification", "model.name=google/bert_uncased_L-2_H-128_A-2", "optimizer.lr=1e-3"]
    result = train(tmp_path, *job, "data.max_length=48", layout=(2, 1)).ok().result
    assert result["val/accuracy"] > 0.8
