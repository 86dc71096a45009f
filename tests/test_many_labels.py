"""Sets out of very many labels: memory follows the labels that are set, and all that runs stored keeps its value."""

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from samestep.data import targets
from samestep.data.digests import digest
from samestep.data.targets import LabelRows, TargetRows
from samestep.metrics.labels import AveragePrecision


def test_sparse_rows_give_what_a_dense_table_gave(monkeypatch):
    monkeypatch.setattr(targets, "HASHED_AT_ONCE", 200)
    rng = np.random.default_rng(0)
    flags, codes = rng.random((50, 30)) < np.linspace(0, 0.1, 30), rng.integers(0, 50, 400).astype(np.int32)
    assert not flags.any(1).all()
    totals = flags[codes].sum(0)
    by_rarity = flags[:, np.argsort(totals, kind="stable")]
    for values in (LabelRows([np.flatnonzero(row) for row in flags], 30), flags):
        rows = TargetRows.of(values, codes)
        assert np.array_equal(rows.totals(), totals) and np.array_equal(values[7], flags[7])
        assert np.array_equal(rows.strata(), np.where(flags.any(1), by_rarity.argmax(1), 30))
        assert np.array_equal(rows.batch(torch.from_numpy(codes)), flags[codes])
        assert rows.digest(codes) == digest(flags, codes)
    numbers = rng.random((50, 1))
    assert TargetRows.of(numbers, codes).digest(codes) == digest(numbers, codes)


def test_average_precision_of_rare_and_common_labels():
    rng = np.random.default_rng(0)
    flags, scores = rng.random((200, 60)) < np.geomspace(0.002, 0.9, 60), rng.random((200, 60)).round(1)
    metric, present = AveragePrecision(60), flags.any(0)
    for rows in np.array_split(np.arange(200), 7):
        metric.update(torch.from_numpy(scores[rows]), torch.from_numpy(flags[rows]))
    found = metric.compute()["label_average_precision"].numpy()
    assert np.isnan(found[~present]).all() and not present.all()
    assert found[present] == pytest.approx(average_precision_score(flags[:, present], scores[:, present], average=None))
