"""Choosing who takes a module's steps."""

from typing import Any

import torch

from samestep.adapter.manual import ManualStepper
from samestep.adapter.step import ModuleStepper


def stepper_for(task: Any, device: torch.device) -> ModuleStepper:
    kind = ModuleStepper if task.module.automatic_optimization else ManualStepper
    return kind(task, device)
