"""A LightningModule's several loaders and its habits from DDP, judged against stock Lightning in one process."""

import lightning as L
import loader_modules
import pytest
from launching import assert_same_run, distance, forked, train
from probes import probe
from test_lightning import BASE, assert_equals_stock, stock

from samestep.adapter.mean_loss import _divisors, _uneven
from samestep.errors import UserError
from samestep.processes import INTERRUPTED
from samestep.run.data.splits import describe_data, read_splits
from samestep.run.tasks import build_task
from samestep.seeds import reseed

EXACT = ["trainer.precision=64-true", "trainer.max_epochs=2"]
QUIET = dict.fromkeys(["enable_progress_bar", "enable_checkpointing", "enable_model_summary", "logger"], False)
pytestmark = pytest.mark.filterwarnings("ignore")


def job(module="Glue", data="Mnli"):
    return ["task=lightning", f"model._target_=loader_modules.{module}", f"data._target_=loader_modules.{data}", *EXACT]


def task_of(module, data, **options):
    targets = {"model._target_": f"loader_modules.{module}", "data._target_": f"loader_modules.{data}"}
    return build_task(BASE.replace(targets | {"data.options": options}))


def scores(result):
    return {name: value for name, value in result.items() if name.startswith(("val", "accuracy", "test"))}


def test_each_loader_has_stock_lightnings_scores_and_names(tmp_path):
    module, series = stock(job(), tmp_path, max_epochs=2)
    series = {name: values for name, values in series.items() if "_step" not in name}
    run = train(tmp_path / "run", *job(), "trainer.num_sanity_val_steps=1", layout=(3, 1)).ok()
    assert {"val_loss/dataloader_idx_1", "val_mean_epoch/dataloader_idx_0", "val_index_1"} < series.keys()
    shared = {name: series.pop(name) for name in list(series) if "shared" in name}  # It computes in float32.
    assert_equals_stock(run, module, series)
    assert {name: run.result[name] for name in shared} == pytest.approx({n: v[-1] for n, v in shared.items()}, abs=1e-6)
    assert run.result["val/loss"] == run.result["val_loss/dataloader_idx_0"]
    assert (run.result["val/samples"], run.result["val/samples/dataloader_idx_1"]) == (11, 7)
    tested = L.Trainer(accelerator="cpu", precision="64-true", **QUIET).test(
        module, loader_modules.Mnli(), verbose=False
    )
    for name, value in (tested[0] | tested[1]).items():
        assert run.result[name] == pytest.approx(value, abs=1e-6)
    assert "the metric shared is logged for several loaders" in run.output and "the metric errors" not in run.output
    assert "val_loss/dataloader_idx_1" in (run.path / "report.html").read_text()


@pytest.mark.slow
def test_scores_are_equal_on_any_ranks_after_a_kill_and_in_eval(tmp_path):
    settings = [*job(), "trainer.micro_batches=2", "data.options.leaks=true", "data.options.form=dict"]
    settings += ["checkpoint.monitor=val_error/dataloader_idx_1"]
    whole = train(tmp_path / "whole", *settings).ok()
    assert train(tmp_path / "cut", *settings, probe("Fault", action="SIGTERM", step=1)).code == INTERRUPTED
    resumed = train(tmp_path / "cut", *settings, layout=(2, 1)).ok()
    assert_same_run(whole, resumed)
    assert scores(whole.result) == scores(resumed.result)
    assert "2 of 9 val/dataloader_idx_1 samples are also in train" in whole.output
    assert whole.result["val/samples/dataloader_idx_1_without_overlap"] == 7
    assert whole.result["best"]["val_error/dataloader_idx_1"] == min(
        dict(whole.series("val_error/dataloader_idx_1")).values()
    )

    last = whole.path / "checkpoints/last.ckpt"
    scored = forked("eval", f"ckpt_path={last}", "data.options.leaks=false", path=tmp_path / "eval").ok()
    name = "val_loss/dataloader_idx_1"
    assert scored.result[name] == pytest.approx(whole.result[f"{name}_without_overlap"], abs=1e-12)


@pytest.mark.slow
def test_lightnings_usual_callbacks_run_and_the_first_loaders_loss_is_the_default(tmp_path):
    names = {"bar": "RichProgressBar", "summary": "RichModelSummary"}
    settings = [f"+callbacks.{key}._target_=lightning.pytorch.callbacks.{name}" for key, name in names.items()]
    watching = "monitor:val_loss_a,_target_:lightning.pytorch.callbacks"
    settings += [f"+callbacks.{name}={{{watching}.{name}}}" for name in ("ModelCheckpoint", "EarlyStopping")]
    run = train(tmp_path, *job("NamesItsLosses"), *settings, "trainer.limit_val_batches=2").ok()
    assert "RichProgressBar is not used" in run.output and "val/loss is val_loss_z" in run.output
    assert run.result["val/loss"] == run.result["val_loss_z"] != run.result["val_loss_a"]
    assert (run.result["val/samples"], run.result["val/samples/dataloader_idx_1"]) == (8, 4)


@pytest.mark.parametrize("form", ["tuple", "dict", "combined"])
def test_loaders_come_in_lightnings_order(form):
    splits, _ = read_splits(task_of("Glue", "Mnli", form=form))
    assert list(map(len, splits.values())) == [12, 11, 7, 5, 3]


@pytest.mark.parametrize(
    ("module", "data", "options", "words"),
    [
        ("Plain", "Mnli", {}, "Plain.validation_step takes no dataloader_idx"),
        ("Glue", "Mnli", {"form": "cycled"}, "mode=max_size_cycle.*mode='sequential'"),
        ("Plain", "loaders", {"keys": ["train", "dev"]}, "a dict with the keys train, dev"),
    ],
)
def test_loaders_that_cannot_be_scored_are_refused(module, data, options, words):
    with pytest.raises(UserError, match=words):
        read_splits(task_of(module, data, **options))


def test_a_function_may_name_its_loaders_as_fit_does_and_sorted_data_is_warned_of():
    task = task_of("Plain", "loaders", keys=["train_dataloaders", "val_dataloaders"])
    splits, _ = read_splits(task)
    assert {name: len(each) for name, each in splits.items()} == {"train": 30, "val": 11}
    (warning,) = [line for line in describe_data(task, splits) if "shuffle" in line]
    assert warning.startswith("warning") and "sorted by class" in warning and "DDP" in warning
    task = task_of("Glue", "Mnli")
    assert "shuffle" not in str(describe_data(task, read_splits(task)[0]))


@pytest.mark.slow
def test_loaders_of_a_function_train_as_those_passed_to_fit(tmp_path):
    reseed(0, "weights")
    module = loader_modules.Plain()
    L.Trainer(accelerator="cpu", precision="64-true", max_epochs=2, **QUIET).fit(module, *loader_modules.loaders())
    run = train(tmp_path / "run", *job("Plain", "loaders"), layout=(2, 1)).ok()
    assert distance(run.weights, module.state_dict()) < 1e-9
    assert "data.global_batch_size=20" in run.output and "batch_weight" not in run.output
    scored = forked("eval", f"ckpt_path={run.path}", path=tmp_path / "eval").ok()
    assert scored.result["val_loss"] == run.result["best"]["val_loss"]


@pytest.mark.slow
def test_a_meter_that_holds_one_ranks_part_cannot_be_monitored(tmp_path):
    run = train(tmp_path, *job("Metered", "loaders"), "checkpoint.monitor=val_error", layout=(2, 1))
    assert run.code and "val_error differs between the ranks, so it cannot choose" in run.last_line


@pytest.mark.parametrize("way", ["ignored", "divided", "indexed", "by sample"])
def test_a_mean_is_noticed_just_if_weighing_by_samples_would_change_it(way):
    reseed(0, "weights")
    module, samples = loader_modules.Masked(way).double(), loader_modules.samples(7, 0)
    parts = [(size, module.loss(samples[rows])) for size, rows in [(4, slice(4)), (3, slice(4, 7))]]
    is_wrong = abs(sum(size * loss for size, loss in parts) / 7 - module.loss(samples[:])) > 1e-9
    found = [
        (size, [each._replace(count=float(each.count)) for each in _divisors(loss.grad_fn)]) for size, loss in parts
    ]
    assert bool(_uneven(found)) == is_wrong == (way != "by sample")


@pytest.mark.slow
def test_a_token_mean_is_named_in_the_first_step(tmp_path):
    run = train(tmp_path, *job("Masked", "loaders"), "model.options.way=ignored", "trainer.max_steps=1", layout=(2, 1))
    assert any("Masked.training_step" in text and "batch_weight" in text for text in run.ok().result["warnings"])
    assert run.result["same_bits"]
