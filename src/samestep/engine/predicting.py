"""From a batch to the columns of its predictions."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from samestep.batching.loader import MicroBatch
from samestep.engine.embeddings import HeadInput, as_vectors
from samestep.engine.out_of_memory import working_on
from samestep.engine.protocols import Columns, Predicts, require
from samestep.errors import UserError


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
