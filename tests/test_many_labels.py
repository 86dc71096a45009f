"""Sets out of very many labels: memory follows the labels that are set, and all that runs stored keeps its value."""

import tracemalloc

import numpy as np
import pytest
import torch
from conftest import write_table
from sklearn.metrics import average_precision_score

from samestep.config.compose import compose
from samestep.data import targets
from samestep.data.digests import digest
from samestep.data.samples import origin
from samestep.data.targets import LabelRows, TargetRows
from samestep.metrics.classes import AveragePrecision
from samestep.run.data.splits import describe_data, read_splits
from samestep.run.tasks import build_task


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


def test_reading_and_describing_take_memory_for_the_labels_that_are_set(bert, tmp_path):
    count = 12_000
    rows = [(f"w{n % 40} w{n // 40 % 40} w{n // 1600}", f"l{n};l{(7 * n + 1) % count}") for n in range(count)]
    table = write_table(tmp_path / "train.csv", rows)
    job = ["task=text_classification", f"model.name={bert}", "task.problem=multilabel", "data.label_separator=';'"]
    task = build_task(compose([*job, f"data.root={table}"]))
    assert task.source
    tracemalloc.start()
    try:
        splits, _ = read_splits(task)
        described = describe_data(task, splits)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < count * count / 4 and any("2.00 labels on average" in line for line in described)
    whole = origin(splits["train"])
    assert task.answers(whole.collate([whole.load(5, False)]))["target"] == [["l36", "l5"]]
