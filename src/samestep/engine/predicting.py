"""From a batch to the columns of its predictions, with the embedding: what the model's head is given."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from samestep.batching.loader import MicroBatch
from samestep.engine.out_of_memory import working_on
from samestep.engine.protocols import Columns, Predicts, require
from samestep.errors import UserError

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
ADVICE = "Leave it out, or have a task of your own define"


class HeadInput:
    """Notes the input of `head`, or else that of the last nn.Linear to run."""

    def __init__(self, model: nn.Module, head: nn.Module | None) -> None:
        self.model, self.head = model, head
        self.latest: torch.Tensor | None = None

    @contextlib.contextmanager
    def watching(self, compiled: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if compiled:  # A graph that was traced before the hooks were added would run without them.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for layer in self._layers():
                stack.enter_context(layer.register_forward_pre_hook(self._note, with_kwargs=True))
            yield

    def features(self) -> torch.Tensor:
        if self.latest is not None:
            return self.latest
        if self.head is not None:
            raise UserError(
                f"predict.embeddings found no input: the {type(self.head).__name__} of find_head never ran."
            )
        raise UserError(
            f"predict.embeddings takes the input of the model's last nn.Linear, and {type(self.model).__name__} "
            f"does not end in one. {ADVICE} find_head."
        )

    def _layers(self) -> list[nn.Module]:
        """LoRA's adapters are linear layers too, and run after the one that they adapt."""
        if self.head is not None:
            return [self.head]
        kinds = (nn.Linear, *CONVOLUTIONS)
        return [
            layer for name, layer in self.model.named_modules() if isinstance(layer, kinds) and ".lora_" not in name
        ]

    def _note(self, layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """A linear layer that a convolution follows was not the head."""
        may_be_head = layer is self.head or isinstance(layer, nn.Linear)
        self.latest = (*arguments, *keywords.values())[0] if may_be_head else None


def as_vectors(features: torch.Tensor, samples: int) -> list[np.ndarray]:
    """One for each sample. Dimensions of size 1, such as those of a pooled map, are dropped."""
    if features.ndim < 2 or len(features) != samples or sum(size > 1 for size in features.shape[1:]) > 1:
        raise UserError(
            f"predict.embeddings needs one vector for each sample, and the model's head gets {list(features.shape)} "
            f"for {samples} samples. {ADVICE} pool or find_head."
        )
    kind = torch.promote_types(features.dtype, torch.float32)
    return list(features.flatten(1).to("cpu", kind).numpy(force=True))


def predict_keys(task: Any) -> tuple[str, ...]:
    """Those of top_k, probabilities and embeddings that the task honours."""
    return getattr(task, "predict_keys", ())


def check_predict_keys(task: Any, asked: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> None:
    """Refuses a key that the task would ignore. `stored` is the checkpoint's section, which training has accepted."""
    kind, honoured = type(task), predict_keys(task)
    for name in ("top_k", "probabilities", "embeddings"):
        value = asked.get(name)
        if value and value != (stored or {}).get(name) and name not in honoured:
            others = " and ".join(f"predict.{other}" for other in honoured)
            only = f", only {others}" if others else ""
            fix = "" if kind.__module__.startswith("samestep.") else ", or list it in the task's predict_keys"
            raise UserError(f"this {kind.__name__} does not take predict.{name}{only}. Leave it out{fix}.")


@contextlib.contextmanager
def outside_training(task: Any, micro: MicroBatch) -> Iterator[None]:
    """Around a micro-batch that is scored or predicted. The model then has its averaged weights, if there are any."""
    averaged = task.average.applied(task.model) if task.average else contextlib.nullcontext()
    with averaged, working_on(micro, task.config, training=False):
        yield


def predict_micro_batch(task: Any, micro: MicroBatch) -> dict[str, list[Any]]:
    """With each sample's index as `id`. A filler runs too, for the other ranks' sake, and gives no column."""
    with outside_training(task, micro):
        columns = predicted_columns(task, micro.batch, len(micro.samples))
    if not micro.real:
        return {}
    indices = micro.samples.tolist()
    if list(columns.get("id", indices)) != indices:
        raise UserError("predict returned a column id, which comes from Samples.name. Give yours another name.")
    return {"id": indices, **columns}


def predicted_columns(task: Any, batch: Any, samples: int) -> Columns:
    """Those of `predict`, and `embedding` if that is asked for and the task has not made it itself."""
    predict = require(task, Predicts).predict
    if not ("embeddings" in predict_keys(task) and task.config.predict.embeddings):
        return predict(batch)
    head = HeadInput(task.model, task.find_head())
    with head.watching(compiled=bool(task.config.strategy.compile)):
        columns = predict(batch)
    if "embedding" in columns:
        return columns
    return {**columns, "embedding": as_vectors(task.pool(head.features(), batch), samples)}
