"""All that manual optimization changes within a step, so that each micro-batch can start from the same."""

import copy
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samestep import torch_private
from samestep.engine.whole_batch import tensors_in


class Rewind:
    """The weights, their gradients and flags, the optimizers, the schedulers and the loss scaler, as they are now."""

    def __init__(self, module: nn.Module, optimizers: list[Optimizer], stateful: list[Any]) -> None:
        self.flags = [(weight, weight.requires_grad, weight.grad) for weight in module.parameters()]
        self.modes = [(part, part.training) for part in module.modules()]
        self.groups = [(group, dict(group)) for optimizer in optimizers for group in optimizer.param_groups]
        self.states = [(optimizer, _without_tensors(dict(optimizer.state))) for optimizer in optimizers]
        self.others = [(each, copy.deepcopy(each.state_dict())) for each in stateful]
        weights = {weight: None for group, _ in self.groups for weight in group["params"]}
        self.memory = [(weight, weight.data) for weight in weights]
        gradients = [gradient for *_, gradient in self.flags if gradient is not None]
        states = tensors_in([list(state.values()) for _, state in self.states])
        self.tensors = [each.data for each in (*weights, *gradients, *states)]
        self.copies = [each.clone() for each in self.tensors]

    def go_back(self) -> None:
        if self.tensors:
            torch_private.foreach_copy_(self.tensors, self.copies)
        for weight, data in self.memory:
            weight.data = data
        for weight, is_trained, gradient in self.flags:
            weight.requires_grad_(is_trained)
            weight.grad = gradient
        for part, is_training in self.modes:
            part.training = is_training
        for group, settings in self.groups:
            group.update(settings)
        for optimizer, state in self.states:
            optimizer.state.clear()
            optimizer.state.update(_without_tensors(state))
        for each, saved in self.others:
            each.load_state_dict(copy.deepcopy(saved))
        torch.clear_autocast_cache()


def _without_tensors(value: Any) -> Any:
    """A copy of its dicts and lists, which holds the same tensors."""
    if isinstance(value, dict):
        return {key: _without_tensors(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_without_tensors(member) for member in value]
    return value
