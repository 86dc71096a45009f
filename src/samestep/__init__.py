"""Training whose result does not depend on how many devices it is spread over."""

from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from samestep.run.predictor import Predictor

__version__ = "0.1.0"


def load(path: str | PathLike[str], device: str = "cpu", trust: bool = False) -> "Predictor":
    """The model of a checkpoint, or the best one of a run directory: `load(path).predict([...])`.

    `trust` lets the checkpoint name any code, which then runs. Without it, only your own task is imported.
    """
    from samestep.run.predictor import Predictor
    from samestep.run.restore import saved_config

    return Predictor(saved_config(path, trust), device)
