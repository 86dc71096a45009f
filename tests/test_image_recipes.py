"""The recipes' ingredients within the promises, and an image model outside the project."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from launching import assert_same_run, distance, forked, train
from PIL import Image
from probes import probe
from safetensors.torch import load_file
from sklearn.metrics import log_loss
from sklearn.utils import compute_class_weight

import samestep
from samestep.config.compose import compose
from samestep.processes import INTERRUPTED

LOCAL = ["trainer.num_nodes=1", "trainer.devices=auto", "data.micro_batch_size=null", "trainer.precision=64-true"]


@pytest.fixture(scope="module")
def modern(image):
    return ["experiment=imagenet_modern", *image, *LOCAL, "data.random_erasing=0.5", "optimizer.lr=0.01"]


@pytest.fixture(scope="module")
def reference(modern, tmp_path_factory):
    return train(tmp_path_factory.mktemp("modern"), *modern, layout=(1, 2)).ok()


def test_the_modern_recipe_is_the_same_run_across_layouts_strategies_and_a_stop(modern, reference, tmp_path):
    stop = probe("Fault", action="SIGTERM", step=3, at="validation")
    assert train(tmp_path, *modern, stop, "strategy=fsdp", layout=(2, 1)).code == INTERRUPTED
    assert_same_run(train(tmp_path, *modern, "data.num_workers=1", layout=(2, 1)).ok(), reference, 1e-9)


@pytest.mark.parametrize("without", ["task.mixup=0", "task.cutmix=0", "data.random_erasing=0"])
def test_each_ingredient_changes_the_run(modern, reference, without, tmp_path):
    assert distance(train(tmp_path, *modern, without, layout=(1, 2)).ok().weights, reference.weights) > 1e-6


def test_the_average_is_torchs_and_is_what_is_scored(modern, tmp_path):
    job = [*modern, "model.ema_decay=0.15", "trainer.max_steps=2", probe("Record")]
    run = train(tmp_path / "run", *job, "trainer.val_check_interval=1").ok()
    states = [torch.load(run.path / "first.pt"), run.checkpoint("previous")["state_dict"], run.weights]
    for name in ("conv1.0.weight", "bn1.running_var"):
        average = states[0][f"model.{name}"].clone()
        for decay, state in zip((0.1, 0.15), states[1:], strict=True):
            torch.optim.swa_utils.get_ema_multi_avg_fn(decay)([average], [state[f"model.{name}"]], None)
        assert torch.allclose(run.weights[f"average.{name.replace('.', '/')}"], average, 0, 1e-12)
    still = [f"init_from={run.path / 'checkpoints' / 'last.ckpt'}", "model.ema_decay=null", "optimizer.lr=0"]
    again = train(tmp_path / "again", *modern, *still, "model.freeze_backbone=true", "trainer.max_steps=1").ok()
    assert again.result["val/loss"] == pytest.approx(run.result["val/loss"], abs=1e-12)


def test_the_classic_recipe_cuts_the_rate_by_epochs(image, tmp_path):
    job = ["experiment=imagenet_classic", *image, *LOCAL, "scheduler.every_n_epochs=1", "trainer.max_steps=7"]
    rates = [rate for _, rate in train(tmp_path, *job).ok().series("train/lr")]
    assert rates == pytest.approx([3e-3] * 3 + [3e-4] * 3 + [3e-5])
    config = compose(["experiment=imagenet_classic", "data.root=x"])
    assert (config.optimizer.lr, config.data.global_batch_size, config.scheduler.every_n_epochs) == (0.1, 256, 30)
    assert "needs data.root=" in forked("train", "experiment=imagenet_classic").last_line


def test_a_frozen_backbone_and_class_weights(image, folders, tmp_path):
    shutil.copytree(folders, tmp_path / "data")
    for path in sorted((tmp_path / "data" / "train" / "owl").iterdir())[2:]:
        path.unlink()
    job = ["experiment=finetune_images", *image, f"data.root={tmp_path / 'data'}", "data.augment=none", probe("Record")]
    job += ["model.freeze_backbone=true", "task.class_weights=true", "task.label_smoothing=0", "scheduler=constant"]
    job += ["data.global_batch_size=22", "model.options.drop_rate=0"]
    run = train(tmp_path / "run", *job, layout=(2, 1)).ok()
    first = torch.load(run.path / "first.pt")
    assert [name for name in first if not torch.equal(first[name], run.weights[name])] == list(first)[-2:]
    paths = sorted((tmp_path / "data" / "train").glob("*/*"))
    task, truth = samestep.load(run.path / "checkpoints" / "previous.ckpt").task, [path.parent.name for path in paths]
    shares = task(task.batch_of(paths)[0]).detach().double().softmax(1)
    weights = dict(
        zip(task.card["labels"], compute_class_weight("balanced", classes=np.unique(truth), y=truth), strict=True)
    )
    assert run.series()[1][1] == pytest.approx(log_loss(truth, shares, sample_weight=[weights[y] for y in truth]), 1e-5)


@pytest.mark.slow
def test_onnxruntime_alone_gives_the_labels_of_predict(image, folders, tmp_path):
    run = train(tmp_path / "run", *image, "optimizer.lr=0.05", "data.augment=none", "trainer.max_epochs=8").ok()
    forked("predict", f"ckpt_path={run.path}", f"input={folders / 'val'}", f"output={tmp_path / 'out.csv'}").ok()
    forked("export", f"ckpt_path={run.path}", f"output={tmp_path / 'model'}").ok()
    rows, about = (
        list(csv.DictReader((tmp_path / "out.csv").open())),
        json.load((tmp_path / "model/config.json").open()),
    )
    how, paths, pixels = about["preprocessing"], [folders / "val" / row["id"] for row in rows], []
    for picture in (Image.open(path).convert("RGB") for path in paths):
        (width, height), side = picture.size, min(picture.size) * how["crop"]
        box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
        resized = picture.resize((how["size"],) * 2, Image.Resampling[how["interpolation"].upper()], box)
        pixels.append(((np.asarray(resized) / 255 - how["mean"]) / how["std"]).transpose(2, 0, 1))
    pixels = np.stack(pixels).astype("float32")
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model" / "model.onnx").run(None, {"pixels": pixels})
    model = timm.create_model("test_resnet", num_classes=3).eval()
    model.load_state_dict(load_file(tmp_path / "model" / "model.safetensors"))
    expected = [row["prediction"] for row in rows]
    assert [about["labels"][index] for index in logits.argmax(1)] == expected and len(set(expected)) > 1
    assert np.abs(model(torch.from_numpy(pixels)).detach().numpy() - logits).max() < 1e-4
    assert [row["prediction"] for row in samestep.load(run.path).predict(paths)] == expected
