"""Parts that a config names by `_target_`."""

import torch
import torchvision
from torch import nn
from torchvision.models.resnet import BasicBlock


class SmallStem(torchvision.models.ResNet):
    """A ResNet10 with the stem for small images, and a hidden `view` that channels-last memory would break."""

    def __init__(self, num_classes, dropout=0.0):
        super().__init__(BasicBlock, [1, 1, 1, 1], num_classes)
        self.conv1, self.maxpool = nn.Conv2d(3, 64, 3, 2, 1, bias=False), nn.Dropout(dropout)
        self.layer3 = self.layer4 = nn.Identity()
        self.fc = nn.Linear(128, num_classes)

    def forward(self, images):
        return super().forward(images.view(-1).view(images.shape))


def linear(num_classes, side=8):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * side * side, num_classes))


class Lion(torch.optim.Optimizer):
    """Not torch's, and with a state that is no tensor."""

    def __init__(self, params, lr, beta=0.9):
        super().__init__(params, {"lr": lr, "beta": beta})

    @torch.no_grad()
    def step(self, closure=None):
        closure()
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["steps"] = state.get("steps", 0) + 1
                state.setdefault("average", torch.zeros_like(weight)).lerp_(weight.grad, 1 - group["beta"])
                weight -= group["lr"] * state["average"].tanh() / state["steps"] ** 0.5
