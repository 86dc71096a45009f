"""Lightning's callbacks that no task can follow."""

from collections.abc import Iterable

from samestep.errors import UserError

REASONS = {  # by name, as lightning and pytorch_lightning each have these classes
    "StochasticWeightAveraging": "it replaces the scheduler and ends with an epoch outside the plan. "
    "For an average of the weights, set model.ema_decay",
    "GradientAccumulationScheduler": "a step is always one global batch. Set data.global_batch_size",
}


def refuse_callbacks(callbacks: Iterable[object]) -> None:
    for callback in callbacks:
        for kind in type(callback).__mro__:
            if kind.__name__ in REASONS:
                raise UserError(f"the callback {type(callback).__name__} is refused, because {REASONS[kind.__name__]}.")
