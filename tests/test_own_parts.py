"""A model, weights, transforms, an optimizer and a scheduler of the user's own, by config alone."""

import csv
import json
import logging

import albumentations as A
import numpy as np
import onnxruntime
import own_parts
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from launching import assert_same_run, distance, forked, train
from PIL import Image
from probes import probe, recorded
from torchvision import transforms

import samestep
from samestep.checkpoint.first_weights import load_file, locate_start
from samestep.config.schema import Config
from samestep.data.images.digits import Digits
from samestep.errors import UserError
from samestep.models.images import IMAGENET
from samestep.seeds import reseed

T = "_target_:torchvision.transforms"
TAIL = f"{{{T}.ToTensor}},{{{T}.Normalize,mean:0.5,std:0.25}}"
TRANSFORMS = [
    "data.train_transform._target_=torchvision.transforms.Compose",
    f"data.train_transform.transforms=[{{{T}.RandomResizedCrop,size:[20,24]}},{TAIL}]",
    f"data.eval_transform={{{T}.Compose,transforms:[{{{T}.Resize,size:[20,24]}},{TAIL}]}}",
]
BY_HAND = transforms.Compose([transforms.Resize([20, 24]), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])


@pytest.fixture(scope="module")
def finetuned(folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetuned")
    start = {f"module.{name}": value for name, value in own_parts.SmallStem(7).state_dict().items()}
    del start["module.bn1.bias"]
    torch.save({"epoch": 3, "state_dict": start | {"module.aux.weight": torch.ones(1)}}, folder / "start.pth")
    job = ["model._target_=own_parts.SmallStem", "model.options.dropout=0.1", f"model.weights={folder / 'start.pth'}"]
    job += [f"data.root={folders}", "data.global_batch_size=12", *TRANSFORMS, "trainer.max_epochs=2", "task.mixup=0.2"]
    job += ["optimizer.lr=1e-3", "optimizer.groups=[{pattern:fc,lr:0.05}]", probe("Record")]
    return forked("train", *job, "logger=none", "trainer.log_every_n_steps=1", path=folder / "run", ranks=2).ok()


def test_the_weights_are_loaded_and_each_group_keeps_its_rate(finetuned):
    first = torch.load(finetuned.path / "first.pt")
    start = torch.load(finetuned.path.with_name("start.pth"))["state_dict"]
    assert torch.equal(first["model.conv1.weight"], start["module.conv1.weight"])
    for words in ("differs: fc.weight, fc.bias", "missing from the file: bn1.bias", "unused: aux.weight"):
        assert words in finetuned.output
    assert "warning" not in finetuned.output and "SGD at 0.001, 0.05" in finetuned.output
    slow, fast = ([rate for _, rate in finetuned.series(name)] for name in ("train/lr", "train/lr_2"))
    assert len(set(slow)) == 6 and fast == pytest.approx([50 * rate for rate in slow])


def test_predict_load_and_export_equal_the_model_and_transform_by_hand(finetuned, folders, tmp_path):
    model = own_parts.SmallStem(3).eval()
    model.load_state_dict({name[6:]: value for name, value in finetuned.checkpoint("best")["state_dict"].items()})
    paths = sorted((folders / "val").glob("*/*"))
    inputs = torch.stack([BY_HAND(Image.open(path)) for path in paths])
    confidence, best = model(inputs).softmax(1).max(1)

    files = [f"input={folders / 'val'}", f"output={tmp_path / 'out.csv'}"]
    forked("predict", f"ckpt_path={finetuned.path}", *files, path=tmp_path).ok()
    written = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    for rows in (written, samestep.load(finetuned.path).predict(paths)):
        assert [row["prediction"] for row in rows] == [["cat", "dog", "owl"][index] for index in best]
        assert [float(row["confidence"]) for row in rows] == pytest.approx(confidence.tolist(), abs=1e-6)

    forked("export", f"ckpt_path={finetuned.path}", f"output={tmp_path / 'model'}").ok()
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model/model.onnx").run(None, {"pixels": inputs.numpy()})
    assert np.allclose(logits, model(inputs).detach(), atol=1e-4)
    about = json.loads((tmp_path / "model/config.json").read_text())
    assert (about["model"], about["transform"]["transforms"][0]["size"]) == ("own_parts.SmallStem", [20, 24])


@pytest.mark.parametrize(
    "part",
    [
        {"_target_": "os.system", "command": "true"},
        {"_target_": "torchvision.transforms.functional.Image.open"},
        {"_target_": "torchvision.datasets.utils.download_url"},
        {"_target_": "hydra.utils.get_object", "path": "os.system"},
        {"_target_": "conftest.write_table", "path": "a/file"},  # the project's own, but with a text from the file
        {"_target_": "conftest.os.getpid"},
    ],
    ids=lambda part: part["_target_"],
)
def test_a_checkpoints_transform_cannot_be_any_code(finetuned, part, tmp_path):
    saved = finetuned.checkpoint()
    saved["samestep"]["config"]["data"]["eval_transform"]["transforms"].append(part)
    torch.save(saved, tmp_path / "edited.ckpt")
    with pytest.raises(UserError, match="trust_checkpoint"):
        samestep.load(tmp_path / "edited.ckpt")


def digits(**settings):
    return Digits(IMAGENET._replace(size=8, crop=1.0), Config({"data": settings}).data)


NOISE = {"_target_": "albumentations.GaussNoise", "p": 1.0}


@pytest.mark.parametrize(
    ("transform", "kind"),
    [
        ({"_target_": "torchvision.transforms.v2.RandomRotation", "degrees": 90}, torch.uint8),
        ({"_target_": "timm.data.create_transform", "input_size": 12, "is_training": True}, torch.float32),
        ({"_target_": "albumentations.Compose", "transforms": [NOISE], "seed": 1}, torch.uint8),
        (
            {"_target_": "albumentations.Compose", "transforms": [NOISE, {"_target_": "albumentations.Normalize"}]},
            torch.float32,
        ),
        ({"_target_": f"{__name__}.wrapped"}, torch.uint8),
    ],
    ids=["torchvision", "timm", "albumentations", "albumentations to floats", "in a lambda"],
)
def test_a_transform_is_seeded_for_each_sample(transform, kind):
    def batch(samples, seeds):
        return samples.collate([reseed(seed) or samples.load(0, augment=True) for seed in seeds])[0]

    first, second = batch(digits(train_transform=transform), [1, 2]), batch(digits(train_transform=transform), [2, 1])
    assert torch.equal(first, second.flip(0)) and not torch.equal(first[0], first[1])
    assert first.dtype == kind and first.shape[-1 if kind == torch.uint8 else 1] == 3


def wrapped():
    pipeline = A.Compose([A.GaussNoise(p=1.0)])
    return lambda image: pipeline(image=np.array(image))


def test_a_transform_that_fails_is_not_taken_for_a_bad_image():
    normalise = {"_target_": "torchvision.transforms.Normalize", "mean": 0, "std": 1}
    with pytest.raises(UserError, match=r"data\.eval_transform fails on a PIL image"):
        digits(eval_transform=normalise, skip_bad_images=True).load(0, augment=False)
    with pytest.raises(UserError, match=r"cannot build data\.train_transform.*size"):
        digits(train_transform={"_target_": "torchvision.transforms.Resize"})


def test_mirroring_can_be_switched_off():
    with_it, without = digits(augment="basic"), digits(augment="basic", mirror=False)
    pairs = [[reseed(seed) or samples.load(4, True)[0] for samples in (with_it, without)] for seed in range(20)]
    mirrored = [np.array_equal(first, second[:, ::-1]) for first, second in pairs]
    assert any(mirrored) and mirrored == [not np.array_equal(*pair) for pair in pairs]


def test_weight_files_as_people_save_them(tmp_path, caplog):
    source, path = own_parts.linear(3), tmp_path / "weights.pt"
    state = source.state_dict()
    for saved in (
        state,
        {"model": state, "best": np.float64(0.9), "optimizer": {"state": {}}},
        {f"net._orig_mod.{k}": v.half() for k, v in state.items()},
    ):
        torch.save(saved, path)
        load_file(model := own_parts.linear(3), path)
        assert distance(model.state_dict(), state) < 1e-4
    safetensors.torch.save_file(state, path.with_suffix(".safetensors"))
    with caplog.at_level(logging.INFO, "samestep"):
        load_file(wrapper := torch.nn.ModuleDict({"body": own_parts.linear(3)}), path.with_suffix(".safetensors"))
    assert distance(wrapper.body.state_dict(), state) == 0 and "after body." in caplog.text
    for saved, words in [
        (source, "pickled torch.nn"),
        ({"a": torch.ones(2)}, "nothing in"),
        ({"g": state, "d": state}, "g, d"),
    ]:
        torch.save(saved, path)
        with pytest.raises(UserError, match=words):
            load_file(model, path)
    for file in (path, path.with_suffix(".safetensors")):
        with pytest.raises(UserError, match=r"Set model\.weights"):
            locate_start(file, trust=False)


@pytest.fixture(scope="module")
def tiny(folders):
    job = ["model._target_=own_parts.linear", f"data.root={folders}", "data.image_size=8", "data.augment=none"]
    return [*job, "data.global_batch_size=12", "trainer.max_epochs=4", "trainer.precision=64-true"]


def test_class_weights_groups_and_a_scheduler_equal_a_plain_loop(tiny, folders, tmp_path):
    job = [*tiny, "task.class_weights=[1,5,0.2]", "optimizer._target_=torch.optim.AdamW", "optimizer.lr=0.01"]
    job += ["optimizer.groups=[{pattern:'*.bias',lr:0.1,weight_decay:0.5}]", probe("Record")]
    job += ["scheduler._target_=torch.optim.lr_scheduler.StepLR", "scheduler.step_size=2", "scheduler.gamma=0.5"]
    run = train(tmp_path, *job, layout=(2, 2)).ok()
    task = samestep.Task.load_from_checkpoint(run.path / "checkpoints/last.ckpt")
    assert distance(task.state_dict(), run.weights) == 0
    task.load_state_dict(torch.load(run.path / "first.pt"))
    layer, paths = task.model[1], sorted((folders / "train").glob("*/*"))
    groups = [{"params": [layer.weight]}, {"params": [layer.bias], "lr": 0.1, "weight_decay": 0.5}]
    optimizer = torch.optim.AdamW(groups, 0.01, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for step in range(12):
        batch = [paths[index] for line in recorded(run) if line["step"] == step for index in line["samples"]]
        classes = torch.tensor([["cat", "dog", "owl"].index(path.parent.name) for path in batch])
        F.cross_entropy(
            task(task.batch_of(batch)[0]), classes, torch.tensor([1, 5, 0.2], dtype=torch.float64)
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 3 == 2:
            scheduler.step()
    assert distance(task.state_dict(), run.weights) < 1e-9


@pytest.mark.parametrize(
    "scheduler",
    [["OneCycleLR", "max_lr=0.1", "cycle_momentum=false"], ["ReduceLROnPlateau", "patience=1", "threshold=0.9"]],
    ids=lambda scheduler: scheduler[0],
)
def test_any_optimizer_and_scheduler_resume_exactly(tiny, scheduler, tmp_path):
    job = [*tiny, "optimizer._target_=own_parts.Lion", "optimizer.beta=0.5"]
    job += [
        f"scheduler._target_=torch.optim.lr_scheduler.{scheduler[0]}",
        *(f"scheduler.{key}" for key in scheduler[1:]),
    ]
    unbroken = train(tmp_path / "unbroken", *job).ok()
    assert train(tmp_path / "run", *job, probe("Fault", action="SIGTERM", step=5)).code
    run = train(tmp_path / "run", *job).ok()
    assert_same_run(run, unbroken)
    assert run.lines == unbroken.lines and len({rate for _, rate in run.series("train/lr")}) > 1
    if scheduler[0] == "OneCycleLR":  # A saved one would raise at its old end.
        longer = train(tmp_path / "run", *job, "trainer.max_epochs=6").ok()
        assert (
            longer.series("train/lr")[12:]
            == train(tmp_path / "new", *job, "trainer.max_epochs=6").series("train/lr")[12:]
        )


def test_a_baseline_is_scored_and_predicts_without_a_checkpoint(tiny, text, bert, tmp_path):
    names = dict(enumerate("fedcba"))  # not in the order that training would give them
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bert, id2label=names).eval()
    model.classifier.weight.data *= 100
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    root = next(setting for setting in text if setting.startswith("data.root="))
    rows = list(csv.DictReader(open(f"{root[10:]}/val.csv")))  # noqa: PTH123, SIM115
    logits = model(**tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")).logits
    job = ["task=text_classification", f"model.name={tmp_path / 'model'}"]
    scored = forked("eval", *job, root, path=tmp_path / "eval").ok()
    expected = F.cross_entropy(logits, torch.tensor(["fedcba".index(row["label"]) for row in rows]))
    assert scored.result["val/loss"] == pytest.approx(expected.item(), abs=1e-5) and "warning" not in scored.output
    forked("predict", *job, f"input={root[10:]}/val.csv", f"output={tmp_path / 'out.csv'}", path=tmp_path / "out").ok()
    written = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [row["prediction"] for row in written] == [names[index] for index in logits.argmax(1).tolist()]
    assert "it could only guess" in forked("eval", *text[:2], root, path=tmp_path / "guess").last_line
