"""Saying what a rank was doing when its memory ran out, and which keys would help."""

import contextlib
from collections.abc import Iterator

import torch
from lightning_utilities import apply_to_collection

from samestep.batching.loader import MicroBatch
from samestep.collectives import ranks
from samestep.engine.settings import TaskConfig
from samestep.errors import is_out_of_memory


@contextlib.contextmanager
def working_on(micro: MicroBatch, config: TaskConfig, training: bool) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            shapes: dict[str, None] = {}
            apply_to_collection(micro.batch, torch.Tensor, lambda each: shapes.setdefault(str(list(each.shape))))
            size = len(micro.samples)
            found = f"The micro-batch has {size} sample{'s' if size > 1 else ''}, in tensors of {', '.join(shapes)}"
            error.advice = f"{found}. Try {', or '.join(_keys(config, size, training))}."  # type: ignore[attr-defined]
        raise


def _keys(config: TaskConfig, size: int, training: bool) -> Iterator[str]:
    """Those that change the run least come first."""
    each = config.trainer.get("accumulate_grad_batches", 1)
    k = config.trainer.get("micro_batches")
    if size > 1 and not training:
        yield f"data.eval_batch_size={size // 2}"
    elif size > 1 and isinstance(config.data.micro_batch_tokens, int):
        yield f"a data.micro_batch_tokens below {config.data.micro_batch_tokens}"
    elif size > 1 and k:
        yield f"trainer.micro_batches={2 * k}"
    elif size > 1 and each > 1:
        yield f"trainer.accumulate_grad_batches={2 * each}"
    elif size > 1:
        yield f"data.micro_batch_size={size // 2}"
    if training and not config.strategy.activation_checkpointing:
        yield "strategy.activation_checkpointing=true"
    if config.trainer.precision in ("32-true", "64-true"):
        yield "trainer.precision=bf16-mixed"
    if config.strategy.name != "fsdp":
        yield "strategy=fsdp" if ranks() > 1 else "strategy=fsdp on several devices"
    smaller = [f"data.{name}" for name in ("max_length", "image_size") if name in config.data]
    yield f"a lower {smaller[0]}" if smaller else "smaller samples"
