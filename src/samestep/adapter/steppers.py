"""Choosing who takes a module's steps."""

from typing import Any

import torch

from samestep.adapter.step import ModuleStepper


def stepper_for(task: Any, device: torch.device) -> ModuleStepper:
    return ModuleStepper(task, device)
