"""Scores and the report with as many classes as ImageNet-21k has."""

import json

import numpy as np
import pytest
import torch
from launching import forked, train
from probes import probe
from sklearn import metrics

from samestep import Outcome
from samestep.batching.loader import MicroBatch, Step
from samestep.metrics.classes import PresentAUROC
from samestep.scores.evaluation import Evaluation
from samestep.scores.metric_states import HeldMetrics

TASK = [
    "task=text_classification",
    "model.pretrained=false",
    "task._target_=odd_tasks.Lookup",
    "trainer.max_steps=1",
    "optimizer.lr=0",
]


def scored(path, classes, samples, *more, ranks=1):
    job = [*TASK, f"+task.classes={classes}", f"+task.samples={samples}", "data.eval_batch_size=64", *more]
    return train(path, *job, probe("PeakMemory"), layout=(ranks, 1)).ok()


def expected(run, classes, samples):
    """Each sample's true and predicted class, and a function that gives all samples' probabilities for some classes."""
    from odd_tasks import lookup_data

    features, truth = lookup_data(classes, samples)
    weight = run.weights["model.weight"]
    batches = features.split(64)
    said = torch.cat([(batch @ weight.T).argmax(1) for batch in batches])

    def probabilities(chosen):
        return torch.cat([(batch @ weight.T).double().softmax(1)[:, chosen] for batch in batches]).numpy()

    return truth.numpy(), said.numpy(), probabilities


def test_a_split_that_takes_two_passes_is_never_kept():
    metric, cpu = PresentAUROC(21_841), torch.device("cpu")
    evaluation = Evaluation({"auroc": metric}, lambda _: None, HeldMetrics(metric), samples=1000, seed=0, device=cpu)
    outcome = Outcome(0, 2, torch.rand(2, 21_841).softmax(1), torch.tensor([3, 5]))
    evaluation.run(Step([MicroBatch(0, torch.arange(2), outcome)], 2), lambda micro: micro.batch)
    assert metric.samples == 2 and not metric.kept


@pytest.mark.slow
def test_21841_classes_take_little_memory_and_score_as_scikit_learn_does(tmp_path):
    size = 21_841
    few, many = (scored(tmp_path / str(classes), classes, size) for classes in (10, size))
    extra = int((many.path / "peak").read_text()) - int((few.path / "peak").read_text())
    print(f"{extra / 1e6:.0f} MB more")
    assert extra < 500e6 and (many.path / "report.html").stat().st_size < 2e6
    truth, said, _ = expected(many, size, size)
    assert 0.1 < many.result["val/accuracy"] == metrics.accuracy_score(truth, said) < 0.9
    for average in ("macro", "weighted"):
        assert many.result[f"val/f1_{average}"] == pytest.approx(
            metrics.f1_score(truth, said, average=average), abs=1e-12
        )
    assert many.result["val/samples"] == size and 0.9 < many.result["val/auroc"] < 1
    cells = json.loads((many.path / "details.json").read_text())["val/confusion_cells"]
    pairs, counts = np.unique(np.column_stack([truth, said]), axis=0, return_counts=True)
    assert cells == np.column_stack([pairs, counts]).tolist()
    assert "most confused of 21,841 classes" in (many.path / "report.html").read_text()


@pytest.mark.slow
def test_auroc_in_two_passes_is_scikit_learns_on_any_rank_count(tmp_path):
    """Classes are very uneven, some are absent, and samples repeat, so that there are ties."""
    classes, samples = 4200, 4033
    run = scored(tmp_path / "run", classes, samples, "trainer.num_sanity_val_steps=2", ranks=3)
    truth, _, probabilities = expected(run, classes, samples)
    present = np.unique(truth)
    areas = [
        metrics.roc_auc_score(truth == c, column) for c, column in zip(present, probabilities(present).T, strict=True)
    ]
    alone = forked("eval", f"ckpt_path={run.path}", path=tmp_path / "eval").ok()
    assert [run.result["val/auroc"], alone.result["val/auroc"]] == pytest.approx([np.mean(areas)] * 2, abs=1e-9)
    assert alone.result["val/samples"] == samples
