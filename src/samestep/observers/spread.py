"""Where a rank's own micro-batch goes in `on_train_batch_end`, which must do the same on every rank."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch.overrides import TorchFunctionMode

from samestep.observers.contents import is_plain_tensor

LIKE_ANOTHER = ("to", "type_as", "expand_as", "view_as", "reshape_as")  # They take no values from the other tensor.


class Spread(TorchFunctionMode):
    """While it is entered, what is computed from a marked tensor is marked too. A mark is on the tensor's memory.

    It must not be around a step, because torch chooses other kernels for attention under any such mode.
    """

    def __init__(self, own: Any, shared: Any) -> None:
        """Marks the tensors in `own` that are not also in `shared`."""
        super().__init__()
        self.marked: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet(_memory_of(own))
        self.marked.difference_update(_memory_of(shared))
        self.has_trained = False  # on marked values

    def has_reached(self, values: Any) -> bool:
        return any(memory in self.marked for memory in _memory_of(values))

    @torch.compiler.disable
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        inputs = args, kwargs
        if name in LIKE_ANOTHER:
            inputs = args[0], None
        if name.startswith("new_") or name.endswith("_like") or not self.has_reached(inputs):
            return result
        self.has_trained |= name == "backward"
        self.marked.update(_memory_of(result))
        if name == "__setitem__":
            self.marked.update(_memory_of(args[0]))
        return result


def _memory_of(values: Any) -> list[torch.UntypedStorage]:
    tensors: list[torch.Tensor] = []
    apply_to_collection(values, torch.Tensor, tensors.append, allow_frozen=True)
    return [tensor.untyped_storage() for tensor in tensors if is_plain_tensor(tensor)]
