"""What a task of one's own may import and return."""

import importlib
import sys

import numpy as np
import pytest
import torch
from launching import assert_same_run, command, forked, train

from samestep import Samples, Task, UserError
from samestep.config.schema import Config
from samestep.data import extras
from samestep.data.account import Account
from samestep.data.samples import ShardLayout, Subset, as_samples, origin
from samestep.engine import protocols
from samestep.run.tasks import build_task

OWN = ["task._target_=odd_tasks.FromDataset", "checkpoint.monitor=val/loss", "data.global_batch_size=12"]


def test_the_public_names_are_imported_only_when_they_are_used():
    code = "import sys, samestep; from samestep import Table, UserError, main; assert 'torch' not in sys.modules"
    command(program=(sys.executable, "-c", code)).ok()
    package = importlib.import_module("samestep")
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__


def test_a_torch_dataset_keeps_the_promises(tmp_path):
    job = [*OWN, "trainer.precision=64-true", "trainer.max_epochs=2", "checkpoint.every_n_steps=1"]
    alone = train(tmp_path / "alone", *job, layout=(1, 2)).ok()
    assert_same_run(train(tmp_path / "spread", *job, "data.num_workers=1", layout=(2, 1)).ok(), alone, 1e-9)
    scored = forked("eval", f"ckpt_path={alone.path}/checkpoints/last.ckpt", path=tmp_path / "eval", ranks=3).ok()
    assert scored.result["val/loss"] == pytest.approx(alone.result["val/loss"], abs=1e-9)
    assert "already finished" in train(alone.path, *job, layout=(1, 2)).ok().output
    other = train(alone.path, *job, "trainer.max_epochs=3", "+task.samples=51", "resume.allow=[task]")
    assert "the training data changed" in other.last_line

    torch.save(inputs := torch.randn(7, 16).double(), tmp_path / "inputs.pt")
    forked("predict", f"ckpt_path={alone.path}", f"input={tmp_path}/inputs.pt", f"output={tmp_path}/out.csv").ok()
    weights = alone.checkpoint("best")["state_dict"]
    expected = (inputs @ weights["model.weight"].T + weights["model.bias"]).argmax(1).tolist()
    assert (tmp_path / "out.csv").read_text().split()[1:] == [f"{row},{said}" for row, said in enumerate(expected)]


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        ("bare", "Slipping.measure returned a Tensor in place of an Outcome"),
        ("number", "a float as the loss"),
        ("unreduced", "a loss of shape [2]"),
        ("unscored", "the metric confidence needs"),
    ],
)
def test_a_slip_in_measure_is_named_and_so_is_training_data_in_another_split(slip, words, tmp_path):
    run = train(tmp_path, *OWN, "task._target_=odd_tasks.Slipping", f"+task.slip={slip}")
    assert run.code == 1 and words in run.last_line and "Traceback" not in run.output
    assert "50 of 50 val samples are also in train" in run.output and "51 parameters" in run.output


def test_a_missing_method_or_class_is_named(tmp_path):
    run = train(tmp_path, *OWN, "task._target_=odd_tasks.Unmeasured")
    assert "Unmeasured defines no measure(batch)" in run.last_line and "also in train" not in run.output
    with pytest.raises(UserError, match=r"odd_tasks has no task Unmesured\. Did you mean Unmeasured"):
        build_task(Config({"task": {"_target_": "odd_tasks.Unmesured"}}))


def test_a_task_may_override_lightnings_hooks_and_call_super(tmp_path):
    run = train(tmp_path, *OWN, "task._target_=odd_tasks.Hooked", "trainer.max_steps=2").ok()
    said = [line.partition("hook: ")[2] for line in run.output.splitlines() if "hook: " in line]
    assert said[-3:] == ["step 1 of 2", "step 2 of 2", f"True {run.result['val/loss']}"]


class Bare(Task):
    pass


@pytest.mark.parametrize(
    ("ability", "words"),
    [
        (protocols.ReadsInputs, r"Bare cannot predict: it needs read_inputs\(path\)"),
        (protocols.Predicts, r"Bare cannot predict: it defines no predict\(batch\)"),
        (protocols.TakesItems, "Bare cannot predict from Python"),
        (protocols.Exports, "Bare cannot be exported"),
        (protocols.ExportsAdapter, "Bare defines no export_adapter"),
    ],
)
def test_a_task_is_told_what_it_lacks_for_a_command(ability, words):
    with pytest.raises(UserError, match=words):
        protocols.require(Bare(Config({})), ability)


@pytest.mark.parametrize("name", ["assemble", "apply_optimizer", "brings_loaders", "adopt_callbacks", "running_state"])
def test_a_hook_that_nothing_would_call_is_refused(name, monkeypatch):
    config = Config({"task": {"_target_": "test_interface.Bare"}})
    assert isinstance(build_task(config), Bare)
    monkeypatch.setattr(Bare, name, lambda self: None, raising=False)
    with pytest.raises(UserError, match=f"Bare defines {name}, which nothing calls"):
        build_task(config)


def test_a_stream_is_refused_by_name(tmp_path):
    assert "of type ChainDataset" in train(tmp_path, *OWN, "task._target_=odd_tasks.FromStream").last_line


@pytest.mark.slow
def test_an_image_task_with_its_own_model_mixes_and_exports(image, tmp_path):
    run = train(tmp_path / "run", *image, "task._target_=odd_tasks.OwnHead", "task.mixup=1", "trainer.max_steps=2").ok()
    assert "checked  model.onnx" in forked("export", f"ckpt_path={run.path}", f"output={tmp_path}/model").ok().output


def test_a_wrapper_passes_on_optional_methods_only_if_it_is_a_dataset():
    class Inner:
        shard_layout = ShardLayout(counts=np.array([9]), streams=1, window=1)

        def sample_hashes(self):
            return [7, 8]

        def groups_by(self, column):
            return ["a", "b"]

    class Wrapper:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return index

        def __getattr__(self, name):
            return getattr(Inner(), name)

    class Part(Wrapper, Samples):
        pass

    dataset = as_samples(Wrapper())
    assert extras.hashes_of(dataset).tolist() == [7, 8] and extras.groups_of(dataset, "patient") == ["a", "b"]
    assert extras.hashes_of(Part()) is None and extras.shard_layout_of(Part()) is None


def test_optional_methods_are_found_through_any_subset():
    class Plain(Samples):
        def __len__(self):
            return 5

        def load(self, index, augment):
            return index or None

    class Full(Plain):
        shard_layout = ShardLayout(counts=np.array([2, 3]), streams=1, window=1)

        def account(self):
            return Account(["train.csv"])

        def preview(self, index):
            return {"text": str(index)}

        def sample_hashes(self):
            return np.arange(5) * 10

        def expected_weight(self, indices):
            return indices.sum()

        def lookahead(self, step_size):
            return 16 // step_size

        def prefetch(self, indices):
            self.fetched = indices.tolist()

        def stand_in(self):
            return -1

    plain, full = (Subset(Subset(kind(), np.array([0, 1, 3, 4])), np.array([1, 2, 3])) for kind in (Plain, Full))
    assert extras.account_of(plain) is None and extras.account_of(full).files == ["train.csv"]
    assert extras.preview_of(plain, 1) == {} and extras.preview_of(full, 1) == {"text": "3"}
    assert extras.hashes_of(plain) is None and extras.hashes_of(full).tolist() == [10, 30, 40]
    assert [extras.expected_weight_of(part, np.array([0, 2])) for part in (plain, full)] == [None, 5]
    assert [extras.lookahead_of(part, 8) for part in (plain, full)] == [0, 2]
    assert [extras.stand_in_of(part) for part in (plain, full)] == [1, -1]
    assert extras.shard_layout_of(plain) is None and extras.shard_layout_of(full).counts.tolist() == [1, 2]
    extras.prefetch(full, np.array([2, 0]))
    assert origin(full).fetched == [4, 1]
