"""Regression scores as scikit-learn and SciPy define them."""

import numpy as np
import torch
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from samestep.data.samples import spread
from samestep.metrics.base import append_joined

POINTS = 2000  # for the report's plot


class RegressionScores(Metric):
    """A correlation is NaN if either side is constant."""

    is_order_free = True  # It sorts its pairs before it adds them.
    pairs: list[torch.Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("pairs", [], "cat")

    def update(self, predictions: torch.Tensor, targets: torch.Tensor) -> None:
        append_joined(self.pairs, torch.column_stack([targets.double(), predictions.double()]))

    def compute(self) -> dict[str, torch.Tensor]:
        from scipy.stats import rankdata  # Its import is slow.

        pairs = dim_zero_cat(self.pairs).cpu().numpy()
        pairs = pairs[np.lexsort(pairs.T[::-1])]
        true, said = pairs.T
        scores = {
            "mae": np.abs(said - true).mean(),
            "rmse": np.sqrt(np.square(said - true).mean()),
            "pearson": _correlation(true, said),
            "spearman": _correlation(rankdata(true), rankdata(said)),
            "points": pairs[spread(len(pairs), POINTS)],
        }
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in scores.items()}


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Without BLAS, whose sums depend on the number of threads."""
    if not (np.ptp(first) > 0 and np.ptp(second) > 0):
        return np.nan
    first, second = first - first.mean(), second - second.mean()
    return np.clip((first * second).sum() / np.sqrt(np.square(first).sum() * np.square(second).sum()), -1, 1)
