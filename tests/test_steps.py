"""The step, judged against a plain PyTorch loop."""

import csv
import json
import math
from itertools import groupby

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from conftest import random_rows, write_images, write_table
from launching import assert_same_run, distance, train
from PIL import Image
from probes import probe, recorded

EXACT = ["trainer.precision=64-true", "scheduler=constant", probe("Record")]
NO_DROPOUT = ["model.options.hidden_dropout_prob=0", "model.options.attention_probs_dropout_prob=0"]


def global_batches(run):
    steps = groupby(recorded(run), key=lambda line: line["step"])
    return [[index for line in lines for index in line["samples"]] for _, lines in steps]


def assert_equals_plain_loop(run, model, mean_loss, make_optimizer, clip=lambda parameters: None):
    first = torch.load(run.path / "first.pt")
    model.double().train().load_state_dict({name.removeprefix("model."): value for name, value in first.items()})
    spared = [p for name, p in model.named_parameters() if name.endswith("bias") or "Norm" in name]
    decayed = [p for p in model.parameters() if all(p is not other for other in spared)]
    optimizer = make_optimizer([{"params": decayed}, {"params": spared, "weight_decay": 0}])
    losses, norms = [], []
    for batch in global_batches(run):
        optimizer.zero_grad()
        loss = mean_loss(batch)
        loss.backward()
        norms.append(math.sqrt(sum(p.grad.square().sum() for p in model.parameters())))
        clip(model.parameters())
        optimizer.step()
        losses.append(loss.item())
    assert distance(run.weights, {f"model.{name}": value for name, value in model.state_dict().items()}) < 1e-9
    assert distance(run.weights, first) > 1e-4
    assert [loss for _, loss in run.series()] == pytest.approx(losses, abs=1e-9)
    assert [norm for _, norm in run.series("train/grad_norm")] == pytest.approx(norms, abs=1e-9)


@pytest.mark.parametrize(
    ("layout", "per_token", "clip", "mode"),
    [
        ((1, 1), True, None, "auto"),
        ((1, 4), True, "value", "false"),
        ((2, 2), True, "norm", "false"),
        ((2, 3), False, None, "false"),
        ((2, 3), True, "norm", "auto"),
    ],
)
def test_text_equals_a_plain_loop(text, bert, tables, layout, per_token, clip, mode, tmp_path):
    """2 x 3 is more micro-batches than the last batch has samples."""
    options = [f"trainer.gradient_clip_algorithm={clip}", "trainer.gradient_clip_val=0.01"] if clip else []
    options += ["task._target_=odd_tasks.PerToken"] * per_token + [f"trainer.deterministic={mode}"]
    run = train(tmp_path, *text, *EXACT, *NO_DROPOUT, *options, layout=layout).ok()
    assert [len(batch) for batch in global_batches(run)] == [12, 12, 5] * 2
    rows = list(csv.DictReader((tables / "train.csv").read_text().splitlines()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        bert, num_labels=6, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )

    def mean_loss(batch):
        inputs = tokenizer([rows[index]["text"] for index in batch], padding=True, return_tensors="pt")
        classes = torch.tensor(["abcdef".index(rows[index]["label"]) for index in batch])
        weights = inputs["attention_mask"].sum(1) if per_token else torch.ones(len(batch))
        return (F.cross_entropy(model(**inputs).logits, classes, reduction="none") * weights).sum() / weights.sum()

    clipper = {"norm": torch.nn.utils.clip_grad_norm_, "value": torch.nn.utils.clip_grad_value_}.get(clip)
    assert_equals_plain_loop(
        run,
        model,
        mean_loss,
        lambda groups: torch.optim.AdamW(groups, 3e-3, weight_decay=0.01),
        lambda parameters: clipper and clipper(parameters, 0.01),
    )


def test_images_equal_a_plain_loop(tmp_path):
    write_images(tmp_path / "data" / "val", 3, 1)
    paths = sorted(write_images(tmp_path / "data" / "train", 25, 0).glob("*/*"))
    for path in paths:
        Image.open(path).resize((32, 32)).save(path)
    model = ["model.name=squeezenet1_1", "model.pretrained=false", "model.options.dropout=0.0", "optimizer.lr=0.01"]
    data = [f"data.root={tmp_path / 'data'}", "data.image_size=32", "data.augment=none", "data.global_batch_size=12"]
    run = train(tmp_path / "run", *model, *data, *EXACT, "trainer.max_epochs=2", layout=(3, 1)).ok()
    plain = torchvision.models.squeezenet1_1(num_classes=3, dropout=0.0)
    mean, std = (255 * torch.tensor(values) for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))

    def mean_loss(batch):
        pixels = torch.tensor(np.stack([Image.open(paths[index]) for index in batch])).double()
        classes = torch.tensor([["cat", "dog", "owl"].index(paths[index].parent.name) for index in batch])
        return F.cross_entropy(plain(((pixels - mean) / std).permute(0, 3, 1, 2)), classes)

    assert_equals_plain_loop(run, plain, mean_loss, lambda groups: torch.optim.SGD(groups, 0.01, 0.9, 0, 1e-4))


def test_batch_norm_averages_the_micro_batches(image, tmp_path):
    """With frozen weights, a first layer's running mean is the same for any equal cut of the batch."""
    job = [*image, *EXACT, "optimizer.lr=0", "trainer.max_steps=2"]
    whole, cut = (train(tmp_path / str(layout[0]), *job, layout=layout).ok().weights for layout in [(1, 1), (2, 2)])
    name = next(name for name in whole if name.endswith("running_mean"))
    assert whole[name].abs().max() > 1e-3
    assert (whole[name] - cut[name]).abs().max() < 1e-12
    assert {value.item() for name, value in cut.items() if name.endswith("num_batches_tracked")} == {2}


@pytest.mark.parametrize("size", [14, 13])
def test_a_last_batch_of_one_or_three_images(image, size, tmp_path):
    """At 32 px BatchNorm would raise on a lone image, and a filler would move its statistics."""
    job = [*image, *EXACT, "data.image_size=32", f"data.global_batch_size={size}", "optimizer.lr=1e-4"]
    alone = train(tmp_path / "alone", *job, layout=(1, 2)).ok()
    spread = train(tmp_path / "spread", *job, "trainer.deterministic=false", layout=(2, 1)).ok()
    assert [len(line["samples"]) for line in recorded(spread) if line["step"] == 2] == [29 % size]
    assert_same_run(spread, alone, 1e-9)


def test_order_and_augmentation_differ_by_epoch_and_repeat_under_the_seed(image, tmp_path):
    workers = [["data.num_workers=0"], ["data.num_workers=2"], ["data.num_workers=1", "data.persistent_workers=false"]]
    job = [*image, probe("Record"), "trainer.max_epochs=3", "seed=0"]
    first, *others = (recorded(train(tmp_path / str(n), *job, *extra).ok()) for n, extra in enumerate(workers))
    assert others == [first, first]
    epochs = [{} for _ in range(3)]
    for line in first:
        epochs[line["epoch"]].update(zip(line["samples"], line["sums"], strict=True))
    assert all(sorted(epoch) == list(range(29)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert sum(len({epoch[index] for epoch in epochs}) == 3 for index in range(29)) > 25


def test_dropout_is_on_in_a_pretrained_model(text, tmp_path):
    noisy, still = (train(tmp_path / str(n), *text, *extra).ok() for n, extra in enumerate([[], NO_DROPOUT]))
    assert all(a != b for a, b in zip(noisy.series(), still.series(), strict=True))


def test_no_two_micro_batches_share_their_dropout(text, tmp_path):
    train(tmp_path, *text, probe("Draws"), "trainer.max_steps=6", layout=(2, 2)).ok()
    draws = [line for path in tmp_path.glob("draws*") for line in path.read_text().split()]
    assert len(draws) == len(set(draws)) == 6 * 4


@pytest.mark.parametrize("mode", ["auto", "false"])
def test_ranks_average_what_configure_optimizers_has_unfrozen(mode, tmp_path):
    job = ["task._target_=odd_tasks.ThawedForItsOptimizer", "trainer.precision=64-true", "trainer.max_steps=2"]
    job += ["checkpoint.monitor=val/loss", f"trainer.deterministic={mode}"]
    alone, spread = (train(tmp_path / str(layout[0]), *job, layout=layout).ok() for layout in [(1, 2), (2, 1)])
    assert distance(spread.weights, alone.weights) < 1e-9


def test_a_step_all_reduces_the_gradient_once_and_has_no_barrier(text, tmp_path):
    run = train(tmp_path, *text, "trainer.deterministic=false", probe("Collectives"), layout=(2, 3)).ok()
    names, sizes = zip(*json.loads((tmp_path / "collectives0").read_text()), strict=True)
    parameters = sum(value.numel() for value in run.weights.values())
    assert set(names) == {"gloo:all_reduce"}
    assert parameters <= sum(sizes) < parameters + 100


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_clips_the_unscaled_gradient(text, precision, tmp_path):
    job = [*text, *NO_DROPOUT, "optimizer=sgd", "optimizer.lr=1", "optimizer.weight_decay=0", "scheduler=constant"]
    job += ["trainer.gradient_clip_val=0.01", "trainer.max_steps=1", probe("Record")]
    full = train(tmp_path / "full", *job).ok()
    run = train(tmp_path / "mixed", *job, f"trainer.precision={precision}", layout=(2, 2)).ok()
    first = torch.load(run.path / "first.pt")
    moved = math.sqrt(sum((value - first[name]).square().sum() for name, value in run.weights.items()))
    assert moved == pytest.approx(0.01, rel=0.01)
    assert run.series("train/grad_norm")[0][1] == pytest.approx(full.series("train/grad_norm")[0][1], rel=0.05)
    assert run.series() != full.series()
    assert ("MixedPrecision" in run.checkpoint()) == (precision == "16-mixed")


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_the_schedule_warms_up_and_decays(text, name, tmp_path):
    run = train(tmp_path, *text, f"scheduler={name}", "scheduler.warmup=0.2", "trainer.max_steps=10").ok()
    decay = getattr(transformers, f"get_{name}_schedule_with_warmup")(torch.optim.SGD([torch.zeros(1)]), 2, 10)
    expected = [0.5, 1.0, *map(decay.lr_lambdas[0], range(2, 10))]
    assert [rate / 3e-3 for _, rate in run.series("train/lr")] == pytest.approx(expected)


@pytest.mark.slow
def test_bucketing_learns_a_label_that_follows_length(text, tmp_path):
    for split, count in (("train", 600), ("val", 200)):
        rows = random_rows(count, count, labels="ab")
        write_table(tmp_path / f"{split}.csv", [(f"{t} " * (1 if y == "a" else 3) + "w9", y) for t, y in rows])
    job = [*text, f"data.root={tmp_path}", "data.global_batch_size=16", "trainer.max_epochs=3"]
    random, bucketed = (train(tmp_path / s, *job, f"sampler={s}").ok().result for s in ("random", "bucketed"))
    assert bucketed["val/accuracy"] > max(0.9, random["val/accuracy"] - 0.03)
