"""Where a model's first weights come from, observed in the operations that torch runs while the model is built.

A tensor that no operation makes was read from a file. So this holds for any builder, a user's own included.
"""

import contextlib
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from samestep.torch_private import TorchDispatchMode

COPIES = ("_to_copy", "clone", "copy_", "cat", "stack", "_unsafe_view")
FILLS = ("fill_", "zero_")


class Origin(IntEnum):
    FILE = 0  # a copy of what a file holds, with the same bits on any machine
    DERIVED = 1  # computed from that
    FRESH = 2  # random or constant


class Origins:
    """Those of one task's parameters. Until `observe` is called it knows none, and costs nothing."""

    def __init__(self) -> None:
        self.by_name: dict[str, Origin] = {}  # as in the task's state dict
        self._watcher: _Watcher | None = None

    def observe(self) -> None:
        self._watcher = self._watcher or _Watcher()

    def watching(self) -> contextlib.AbstractContextManager:
        """For code that builds the model, or a part of it."""
        return self._watcher or contextlib.nullcontext()

    def note_built(self, task: nn.Module) -> None:
        if self._watcher:
            self.by_name = {name: self._watcher.origin(weight) for name, weight in parameters(task).items()}
            self._watcher = None

    def note_loaded(self, task: nn.Module, loaded: Iterable[torch.Tensor], origin: Origin) -> None:
        identities = set(map(id, loaded))
        for name, weight in parameters(task).items():
            if name in self.by_name and id(weight) in identities:
                self.by_name[name] = origin

    def names(self, origin: Origin) -> list[str]:
        return [name for name, found in self.by_name.items() if found == origin]


def parameters(task: nn.Module) -> dict[str, nn.Parameter]:
    """By their names in a checkpoint. A tied one has several."""
    state = task.state_dict(keep_vars=True)
    return {name: weight for name, weight in state.items() if isinstance(weight, nn.Parameter)}


class _Watcher(TorchDispatchMode):
    """It follows storages, which views and parameters share with the tensor that they are made from."""

    def __init__(self) -> None:
        super().__init__()
        self.made: WeakKeyDictionary[torch.UntypedStorage, Origin] = WeakKeyDictionary()

    def origin(self, tensor: torch.Tensor) -> Origin:
        if not _has_storage(tensor):
            return Origin.DERIVED
        return self.made.get(tensor.untyped_storage(), Origin.FILE)

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operation(*arguments, **options or {})
        name = operation.overloadpacket.__name__
        if _keeps_the_origin(operation, name, result):
            return result
        sources = arguments[1:] if name == "copy_" else arguments
        origin = self._origin_of_result(operation, name, list(_tensors(sources)))
        for tensor in filter(_has_storage, _tensors([result])):
            storage = tensor.untyped_storage()
            is_part = name.endswith("_") and tensor.nbytes < storage.nbytes()
            self.made[storage] = Origin.DERIVED if is_part and origin != self.origin(tensor) else origin
        return result

    def _origin_of_result(self, operation: Any, name: str, sources: list[torch.Tensor]) -> Origin:
        takes_only_a_shape = name in FILLS or name.endswith("_like") or name.startswith("new_")
        if not sources or takes_only_a_shape or torch.Tag.nondeterministic_seeded in operation.tags:
            return Origin.FRESH
        return max(Origin.FILE if name in COPIES else Origin.DERIVED, *map(self.origin, sources))


def _keeps_the_origin(operation: Any, name: str, result: Any) -> bool:
    if name == "lift_fresh":  # It takes in lists and NumPy's arrays, and the raw bytes that safetensors reads.
        return result.dtype == torch.uint8
    # With `set_`, torch.load gives an empty tensor the file's bytes.
    return operation.is_view or torch.Tag.inplace_view in operation.tags or name == "set_"


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value


def _has_storage(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
