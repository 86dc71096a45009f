"""The checks that transformers, given only an exported folder, builds the model that was trained."""

from pathlib import Path
from typing import Any

import torch
import transformers

from samestep.errors import UserError

PROBES = ["A short one.", "What does the exported model make of a longer text, with 3 numbers: 14, 15 and 92?"]


def _auto_class_of(model: Any) -> Any:
    """For a model that the task has loaded by itself."""
    for head in ("ForSequenceClassification", "ForTokenClassification"):
        if any(kind.__name__.endswith(head) for kind in type(model).__mro__):
            return getattr(transformers, f"AutoModel{head}")
    return transformers.AutoModelForCausalLM


def check_same_logits(of_the_task: torch.Tensor, of_the_model: torch.Tensor) -> None:
    same_shape = of_the_task.shape == of_the_model.shape
    if not (same_shape and torch.allclose(of_the_task.double(), of_the_model.double(), atol=1e-5)):
        raise _custom_model("the task's forward changes the model's logits")


def check_stock(stock: Any, odd_weights: list[str]) -> None:
    """`stock` is what a reader of the export would build."""
    if odd_weights:
        raise _custom_model(f"it differs from {type(stock).__name__} at {min(odd_weights)}")


def _custom_model(reason: str) -> UserError:
    return UserError(
        f"this is a custom model, which transformers would not build from an export: {reason}. "
        "Nothing is written. Use samestep.load with the checkpoint and your project in its place."
    )


def load_copy(model: Any, builder: Any, folder: Path, remote_code: bool) -> Any:
    """What transformers makes of the folder in which `model` was saved."""
    copy, report = (builder or _auto_class_of(model)).from_pretrained(
        folder,
        trust_remote_code=remote_code,
        use_kernels=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    reshaped = [name for name, *_ in report["mismatched_keys"]]
    check_stock(copy, [*report["unexpected_keys"], *report["missing_keys"], *reshaped])
    return copy
