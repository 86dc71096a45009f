"""The weights that a timm model wants spared by weight decay."""

import pytest
import timm
import timm.optim
import torch
from launching import train

from samestep.engine.optimizers import build_optimizer, no_weight_decay
from samestep.engine.settings import OptimizerSettings


def decays(model, optimizer):
    by_weight = {id(weight): group["weight_decay"] for group in optimizer.param_groups for weight in group["params"]}
    return {name: by_weight[id(weight)] for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    "name", ["test_vit", "swin_tiny_patch4_window7_224", "levit_128s", "pit_ti_224", "test_resnet"]
)
def test_the_groups_are_those_of_timms_own_factory(name):
    with torch.device("meta"):
        model = timm.create_model(name)
    expected = decays(model, timm.optim.create_optimizer_v2(model, "adamw", lr=1, weight_decay=0.05))
    settings = OptimizerSettings({"name": "adamw", "lr": 1, "weight_decay": 0.05, "fused": False})
    for network in (model, torch.nn.ModuleDict({"backbone": model})):
        assert decays(model, build_optimizer(network, settings, spared=no_weight_decay(network))) == expected


@pytest.mark.slow
def test_a_run_keeps_the_groups_that_it_began_with(folders, tmp_path):
    job = ["model.name=timm/test_vit", "model.pretrained=false", "data.image_size=32", f"data.root={folders}"]
    job += ["trainer.max_epochs=1"]
    run = train(tmp_path / "run", *job).ok()
    saved = torch.load(run.path / "checkpoints/last.ckpt", weights_only=False)
    matrices = [name for name, weight in saved["state_dict"].items() if weight.ndim > 1]
    assert len(saved["optimizer_states"][0]["param_groups"][0]["params"]) == len(matrices) - 2  # pos_embed, cls_token
    assert train(run.path, *job, "trainer.max_epochs=2").ok().result["step"] == 2
