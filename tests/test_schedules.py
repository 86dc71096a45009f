"""What `configure_optimizers` may return, the optimizer's groups, and what a task of your own logs."""

import pytest
import torch
from launching import train
from probes import probe
from torch.optim import lr_scheduler

from samestep.config.schema import Config
from samestep.engine.optimizers import build_optimizer, check_optimizer
from samestep.engine.schedules import Schedule, check_scheduler
from samestep.errors import UserError


def schedule(make, **settings):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    configured = make(optimizer, lr_scheduler.StepLR(optimizer, 1), lr_scheduler.ReduceLROnPlateau(optimizer))
    return Schedule(configured, Config({"scheduler": settings}).scheduler, 12, 3, lr=1.0)


@pytest.mark.parametrize(
    ("make", "found"),
    [
        (lambda o, s, p: o, []),
        (lambda o, s, p: [o], []),
        (lambda o, s, p: ([o], []), []),
        (lambda o, s, p: {"optimizer": o}, []),
        (lambda o, s, p: ([o], [s]), [("epoch", None)]),
        (lambda o, s, p: ([o], s), [("epoch", None)]),
        (lambda o, s, p: [{"optimizer": o, "lr_scheduler": s}], [("epoch", None)]),
        (lambda o, s, p: {"optimizer": o, "lr_scheduler": p, "monitor": "a"}, [("epoch", "a")]),
        (
            lambda o, s, p: ([o], [{"scheduler": s, "interval": "step"}, {"scheduler": p, "monitor": "a"}]),
            [("step", None), ("epoch", "a")],
        ),
    ],
)
def test_every_form_with_one_optimizer_is_taken(make, found):
    assert [(each.interval, each.monitor) for each in schedule(make).schedulers] == found


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda o, s, p: None, "returned NoneType"),
        (lambda o, s, p: (o, s), "returned SGD, StepLR"),
        (lambda o, s, p: [o, o], "2 optimizers"),
        (lambda o, s, p: ({"optimizer": o}, {"optimizer": o}), "2 optimizers"),
        (lambda o, s, p: {"optimizer": o, "scheduler": s}, "the key scheduler"),
        (lambda o, s, p: ([o], [p]), "needs a score"),
        (lambda o, s, p: ([o], [{"scheduler": s, "intervall": "step"}]), "Did you mean interval"),
        (lambda o, s, p: torch.optim.LBFGS([torch.zeros(1)]), "LBFGS"),
    ],
)
def test_the_other_forms_are_refused(make, words):
    with pytest.raises(UserError, match=words):
        schedule(make)


def test_a_scheduler_takes_the_runs_length_and_may_hold_others():
    parts = [{"_target_": f"torch.optim.lr_scheduler.{name}"} for name in ("LinearLR", "CosineAnnealingLR")]
    sequence = {"_target_": "torch.optim.lr_scheduler.SequentialLR", "schedulers": parts, "milestones": [1]}
    assert schedule(lambda o, *_: o, **sequence).schedulers[0].scheduler._schedulers[1].T_max == 4
    assert schedule(lambda o, *_: o, **parts[1], interval="step").schedulers[0].scheduler.T_max == 12
    with pytest.raises(UserError, match=r"no argument T_mx\. Did you mean T_max"):
        check_scheduler(Config({"scheduler": parts[1] | {"T_mx": 3}}).scheduler)


def test_one_cycle_keeps_the_proportions_of_the_groups():
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)]}, {"params": [torch.zeros(1)], "lr": 1.0}], 0.1)
    settings = Config({"scheduler": {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 0.5}}).scheduler
    Schedule(optimizer, settings, 12, 3, lr=0.1)
    assert [group["max_lr"] for group in optimizer.param_groups] == [0.5, 5.0]


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ([{"pattern": "head", "lr": 1}], "head matches no parameter. The names begin with body, fc"),
        ([{"pattern": ["fc", "haed"]}], "haed matches no parameter"),
        ([{"pattern": "*"}, {"pattern": "fc"}], "in an earlier group"),
        ([{"pattern": "fc", "rate": 1}], "no argument rate"),
        (["fc"], "Each entry is like"),
    ],
)
def test_a_wrong_group_is_refused(groups, words):
    settings = Config({"optimizer": {"groups": groups}}).optimizer
    with pytest.raises(UserError, match=words):
        check_optimizer(settings)
        build_optimizer(torch.nn.ModuleDict({name: torch.nn.Linear(1, 1) for name in ("body", "fc")}), settings)


def test_a_tasks_own_rates_and_logged_values_hold_for_the_global_batch(tmp_path):
    job = ["task._target_=odd_tasks.Logging", "data.global_batch_size=20", "trainer.max_epochs=2", "logger=csv"]
    job += ["checkpoint.monitor=train/ce", "checkpoint.mode=min", "trainer.precision=64-true"]
    train(tmp_path, *job, layout=(2, 3)).ok()
    run = train(tmp_path, *job, "trainer.max_epochs=3", layout=(1, 3)).ok()
    assert run.series("train/ce") == [(step, pytest.approx(loss)) for step, loss in run.series()]
    assert run.series("val/ce") == [(step, pytest.approx(loss)) for step, loss in run.series("val/loss")]
    assert [line["train/lr_1"] / line["train/lr"] for line in run.steps] == pytest.approx([1000] * 9)
    rows = (tmp_path / "csv/metrics.csv").read_text().splitlines()
    column = rows[0].split(",").index("train/ce")
    assert sum(bool(row.split(",")[column]) for row in rows[1:]) >= 9
    assert "train/ce" in run.result and "train/ce" in (tmp_path / "report.html").read_text()


def test_a_tasks_own_scheduler_is_followed_and_weight_averaging_is_refused(tmp_path):
    job = ["task._target_=odd_tasks.OneCycle", "data.global_batch_size=20", "trainer.max_epochs=2"]
    job += ["checkpoint.monitor=val/loss"]
    assert train(tmp_path, *job, probe("Fault", action="SIGTERM", step=1)).code
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler, expected = lr_scheduler.OneCycleLR(optimizer, 0.5, 6), []
    for _ in range(6):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert [rate for _, rate in train(tmp_path, *job).ok().series("train/lr")] == expected
    averaging = "+callbacks.swa={_target_:lightning.pytorch.callbacks.StochasticWeightAveraging,swa_lrs:0.1}"
    assert "StochasticWeightAveraging is refused" in train(tmp_path / "swa", *job, averaging).last_line
