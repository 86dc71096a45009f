"""`task=lightning`, judged against stock Lightning in one process."""

import csv
import json
import random

import hydra
import lightning as L
import numpy as np
import odd_modules
import ordinary_modules
import pytest
import pytorch_lightning
import torch
from launching import distance, forked, train
from ordinary_modules import NAMES, job
from probes import probe

import samestep
from samestep.adapter.hooks import unread_settings
from samestep.adapter.sources import LoaderSamples
from samestep.batching.cut import Part
from samestep.batching.loader import Steps
from samestep.config.compose import compose
from samestep.config.schema import Config
from samestep.errors import UserError
from samestep.processes import INTERRUPTED
from samestep.run.assembling import assemble
from samestep.run.tasks import build_task
from samestep.seeds import reseed

BASE = Config({"task": {"_target_": "samestep.tasks.lightning.LightningTask"}})
EXACT = ["trainer.precision=64-true", "trainer.max_epochs=5"]


def built(section):
    return section._target_ and hydra.utils.instantiate({"_target_": section._target_, **section.options.plain()})


class Keep(L.pytorch.loggers.CSVLogger):
    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            vars(self).setdefault("series", {}).setdefault(name, []).append(float(value))


def stock(settings, folder, package=L, **options):
    """The module that Lightning has trained, and each series that it has logged."""
    config = compose(settings)
    reseed(0, "weights")
    module, logger = built(config.model), Keep(folder)
    quiet = dict.fromkeys(["enable_progress_bar", "enable_checkpointing", "enable_model_summary"], False)
    options = {"max_epochs": 5, "num_sanity_val_steps": 0, "log_every_n_steps": 1, **quiet, **options}
    package.Trainer(accelerator="cpu", precision="64-true", logger=logger, **options).fit(module, built(config.data))
    return module, {name: values for name, values in logger.series.items() if not name.startswith(("epoch", "lr-"))}


def assert_equals_stock(run, module, series):
    assert distance(run.weights, module.state_dict()) < 1e-9
    for name, values in series.items():
        assert [value for _, value in run.series(name)] == pytest.approx(values, abs=1e-9), name
        assert run.result[name] == pytest.approx(values[-1], abs=1e-9), name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_one_two_and_three_ranks_equal_stock_lightning(name, tmp_path):
    module, series = stock(job(name), tmp_path, gradient_clip_val=0.3)
    for layout in [(1, 1), (2, 2), (3, 1)]:
        run = train(tmp_path / str(layout[0]), *job(name), *EXACT, "trainer.gradient_clip_val=0.3", layout=layout).ok()
        assert_equals_stock(run, module, series)
        assert "warning" not in run.output
    rates = [rate for _, rate in run.series("train/lr")]
    assert len(set(rates)) > 2
    report = (run.path / "report.html").read_text()
    assert all(report.count(name) >= 2 for name in series if "/" not in name)  # in the table, and as a curve


HOOKED = ["task=lightning", "model._target_=odd_modules.Hooked", "data._target_=odd_modules.OtherPictures"]


@pytest.mark.filterwarnings("ignore")
def test_hooks_and_callbacks_act_as_in_lightning_and_across_a_resume(tmp_path):
    module, series = stock(HOOKED, tmp_path, package=pytorch_lightning, max_epochs=3)
    settings = [*HOOKED, "trainer.precision=64-true", "checkpoint.monitor=val_pearson"]
    assert train(tmp_path, *settings, probe("Fault", action="SIGTERM", step=4), layout=(2, 2)).code == INTERRUPTED
    run = train(tmp_path, *settings, layout=(2, 1)).ok()
    assert {"mse", "batch_idx", "val_pearson", "val_index", "val_seen", "val_example", "val_kept"} == series.keys()
    assert f"best so far: {run.path}/checkpoints/best.ckpt" in run.output and "warning" not in run.output
    assert_equals_stock(run, module, series)
    assert "downloading" in run.output and "downloading" not in (run.path / "logs/rank1.log").read_text()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_step_may_set_rates_and_unfreeze_though_a_rank_has_no_sample(tmp_path):
    settings = ["task=lightning", "model._target_=odd_modules.Thawing", *EXACT, "trainer.log_every_n_steps=1"]
    module, series = stock(settings, tmp_path)
    fixed = [*settings, "trainer.deterministic=true", "data.micro_batch_size=4"]
    usual = train(tmp_path / "usual", *settings, layout=(2, 2)).ok()
    alone, spread = (train(tmp_path / str(ranks), *fixed, layout=(ranks, 1)).ok() for ranks in (1, 4))
    sliced = train(tmp_path / "sliced", *settings, "strategy=fsdp", "model.options.sparse=false", layout=(2, 1)).ok()
    for run in (usual, alone, sliced):
        assert_equals_stock(run, module, series)
    assert spread.result["digest"] == alone.result["digest"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return train(
        folder,
        *job("classifier"),
        "checkpoint.monitor=train/acc",
        "callbacks=early_stopping",
        "data.options.batch_size=16",
    ).ok()


def test_its_own_class_loads_the_weights(classifier, tmp_path):
    best = classifier.path / "checkpoints" / "best.ckpt"
    assert "load_from_checkpoint must be given net" in classifier.output
    loaded = ordinary_modules.Classifier.load_from_checkpoint(best, net=ordinary_modules.Net())
    assert distance(loaded.state_dict(), classifier.checkpoint("best")["state_dict"]) == 0
    assert ordinary_modules.Pictures.load_from_checkpoint(best).hparams.batch_size == 16
    forked("export", f"ckpt_path={best}", f"output={tmp_path / 'out'}").ok()
    whole = ordinary_modules.Classifier.load_from_checkpoint(tmp_path / "out/model.ckpt", weights_only=False)
    assert distance(whole.state_dict(), loaded.state_dict()) == 0
    scores, loss = classifier.series("train/acc"), dict(classifier.series("val/loss"))
    assert "checkpoint.mode" not in classifier.output  # The metric knows that higher is better.
    best_step, _ = max(scores, key=lambda pair: (pair[1], -loss[pair[0]]))  # The loss breaks ties.
    assert classifier.checkpoint("best")["global_step"] == best_step


def test_predictions_are_those_of_predict_step(classifier, tmp_path):
    forked("predict", f"ckpt_path={classifier.path}", f"output={tmp_path / 'out.csv'}", path=tmp_path, ranks=2).ok()
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    data, predictor = ordinary_modules.Pictures(), samestep.load(classifier.path)
    data.trainer = L.Trainer(logger=False)
    data.setup()
    logits = predictor.task.module(next(iter(data.predict_dataloader()))[0])
    assert [int(row["class"]) for row in rows] == logits.argmax(1).tolist()
    assert torch.allclose(torch.tensor([json.loads(row["logits"]) for row in rows]), logits)
    assert predictor.predict([data.sets[2][0]])[0]["class"] == int(rows[0]["class"])


def test_a_module_without_optimizer_or_validation_takes_the_configs(tmp_path):
    settings = ["task=lightning", "model._target_=odd_modules.Bare", "data._target_=odd_modules.Loaders"]
    settings += ["data.options.kind=subset", "optimizer=sgd", "scheduler=linear", "scheduler.warmup=0"]
    run = train(tmp_path, *settings, "trainer.max_epochs=2").ok()
    assert [rate for _, rate in run.series("train/lr")] == pytest.approx([0.02, 0.015, 0.01, 0.005])
    assert "there is no validation_step" in run.output and "10 train" in run.output
    assert odd_modules.Bare.load_from_checkpoint(run.path / "checkpoints/last.ckpt").layer.weight.shape == (3, 64)
    assert "has already finished" in train(tmp_path, *settings, "trainer.max_epochs=2").ok().output


@pytest.mark.parametrize(
    ("module", "loader", "words"),
    [
        ("odd_modules.Outdated", None, "Move its work to on_validation_epoch_end"),
        ("odd_modules.Averaged", None, "StochasticWeightAveraging is refused.*model.ema_decay"),
        ("odd_modules.Bare", None, "has no train_dataloader"),
        ("odd_modules.Missing", None, "cannot import model._target_"),
        ("ordinary_modules.Net", None, "gave a Net, not a LightningModule"),
        ("ordinary_modules.Classifier", None, "missing 3 required"),
        ("null", None, "needs model._target_"),
        ("odd_modules.Bare", "stream", "ChainDataset, an IterableDataset"),
        ("odd_modules.Bare", "weighted", "the sampler WeightedRandomSampler"),
        ("odd_modules.Bare", "replacing", "the sampler RandomSampler"),
        ("odd_modules.Bare", "batched", "the batch_sampler list"),
        ("odd_modules.Bare", "several", "several loaders"),
        ("odd_modules.Bare", "unseeded", "another sample each time"),
        ("odd_modules.Bare", "list", "Return a torch DataLoader"),
    ],
)
def test_what_cannot_keep_the_promises_is_refused_by_name(module, loader, words):
    config = BASE.replace({"model._target_": None if module == "null" else module})
    if loader:
        config = config.replace({"data._target_": "odd_modules.Loaders", "data.options.kind": loader})
    with pytest.raises(UserError, match=words):
        task = build_task(config)
        task.read("train").fingerprint()
        assemble(task, torch.device("cpu")).adopt_callbacks({})


def test_the_lower_default_rate_for_given_weights_is_not_named_as_unread():
    settings = ["task=lightning", "model.weights=old.ckpt"]
    assert not [*unread_settings(compose(settings), own_optimizer=True)]
    assert "optimizer.lr" in next(unread_settings(compose([*settings, "optimizer.lr=1e-3"]), own_optimizer=True))


def test_a_run_without_a_loss_fails_and_unread_keys_are_named(tmp_path):
    run = train(tmp_path, "task=lightning", "model._target_=odd_modules.Skipping", "optimizer.lr=0.5", "model.name=x")
    assert "nothing reads optimizer.lr" in run.output and "nothing reads model.name" in run.output
    assert run.code == 1 and "training_step returned None for every batch" in run.last_line


def test_lengths_come_through_a_subset_or_from_a_hook():
    config = BASE.replace({"model._target_": "ordinary_modules.Tagger", "data._target_": "ordinary_modules.Texts"})
    samples = build_task(config).read("train")
    assert samples.lengths.tolist() == [len(samples.load(index, False)[0]) for index in range(31)]
    task = build_task(config)
    task.sources.datamodule.sample_lengths = lambda dataset: range(len(dataset))
    assert task.read("train").lengths.tolist() == list(range(31)) and task.read("val").lengths is None


@pytest.mark.parametrize("draw", [random.random, np.random.random, lambda: torch.rand(()).item(), torch.initial_seed])
def test_a_sample_draws_the_same_in_any_micro_batch(draw):
    def drawn(*parts):
        steps = Steps(LoaderSamples(torch.utils.data.DataLoader(odd_modules.Noise(draw)), "a loader", None), 0)
        return torch.cat([steps.micro_batch(Part(0, np.array(part)), epoch=0).batch for part in parts]).tolist()

    assert drawn(range(8)) == drawn(range(3), [3], range(4, 8)) and len(set(drawn(range(8)))) == 8


def test_a_sample_that_alone_draws_anything_gets_its_own_seed():
    class Rarely(odd_modules.Noise):
        def __getitem__(self, index):
            return self.draw() if index == 5 else 0.0

    samples = LoaderSamples(torch.utils.data.DataLoader(Rarely(lambda: torch.rand(()).item())), "a loader", None)
    found = Steps(samples, 0).micro_batch(Part(0, np.arange(8)), epoch=3).batch[5]
    reseed(0, "sample", 3, 5)
    assert found == torch.rand(())
