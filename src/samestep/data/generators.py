"""Random generators that a transform or a data set keeps for itself, as albumentations does."""

import random
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from samestep.seeds import derive

KINDS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
MOST_MEMBERS = 256  # A longer list or dict holds data, not transforms.
DEEPEST = 12


class OwnGenerators:
    """Those that can be reached from an object when this is made. One that is created later is not seeded."""

    def __init__(self, owner: object) -> None:
        self.found: list[Any] = []
        self.add(owner)

    def add(self, owner: object) -> None:
        seen: dict[int, object] = {id(generator): generator for generator in self.found}
        level = [owner]
        for _ in range(DEEPEST):
            new = {id(value): value for value in level if id(value) not in seen}
            seen |= new
            self.found += [value for value in new.values() if isinstance(value, KINDS)]
            level = [member for value in new.values() for member in _members(value)]

    def reseed(self) -> None:
        """From the seed that the global generators were last given, without drawing from those."""
        for number, generator in enumerate(self.found):
            seed = derive(torch.initial_seed(), number)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(seed)
            else:
                generator.seed(seed % 2**32)


def _members(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = value.values()
    elif isinstance(value, partial):
        value = [value.func, value.args, value.keywords]
    elif isinstance(value, MethodType):
        value = [value.__self__]
    elif isinstance(value, FunctionType):  # What a lambda or a function wraps lies in its closure or its module.
        used = [value.__globals__.get(name) for name in value.__code__.co_names]
        value = [*(cell.cell_contents for cell in value.__closure__ or ()), *used]
    elif isinstance(value, type | ModuleType):
        value = []
    elif not isinstance(value, list | tuple):
        value = getattr(value, "__dict__", {}).values()
    return list(value) if len(value) <= MOST_MEMBERS else []
