"""`data.val_sets`, judged against a run that has each set as its only validation split."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from conftest import random_pairs, random_rows, write_images, write_table
from launching import forked, train
from torch.utils.data import TensorDataset
from torchmetrics import MeanMetric

from samestep import Outcome, Task
from samestep.config.checks import check
from samestep.config.compose import compose
from samestep.data.tables import Table
from samestep.errors import UserError
from samestep.report.records import without_samples
from samestep.run.data.splits import describe_data, read_splits
from samestep.run.tasks import build_task

OWN = ["task=lightning", "data.global_batch_size=4", "trainer.max_epochs=2"]


class Numbers(Task):
    """It keeps a metric of its own, and logs."""

    def read(self, split):
        table = Table.find(self.config.data, split)
        return table and TensorDataset(torch.tensor([[float(cell)] for _, (cell,) in table.records("x")]))

    def build_model(self, pretrained):
        self.mean = MeanMetric()
        return torch.nn.Linear(1, 1)

    def measure(self, batch):
        if not self.training:
            self.mean.update(batch[0])
            self.log("val/mean", self.mean)
            self.log("largest", batch[0].max(), reduce_fx="max")
        return Outcome(F.mse_loss(self.model(batch[0] / 50), batch[0] / 50, reduction="sum"), len(batch[0]))


class Fixed(Numbers):
    def read(self, split):
        return TensorDataset(torch.rand(5, 1))


def numbers(root, **files):
    for name, values in files.items():
        write_table(root / f"{name}.csv", [[value] for value in values], ["x"])
    return [*OWN, "task._target_=test_val_sets.Numbers", f"data.root={root}"]


def of_set(result, split):
    found = {name.removeprefix(f"{split}/"): value for name, value in result.items() if name.startswith(f"{split}/")}
    return {name: value for name, value in found.items() if "/" not in name}


def read(*settings):
    task = build_task(check(compose([*map(str, settings)])))
    splits, _ = read_splits(task)
    return {name: len(each) for name, each in splits.items()}, "\n".join(describe_data(task, splits))


@pytest.mark.slow
def test_a_set_is_scored_as_if_it_were_the_validation_split(text, tables, tmp_path):
    root = shutil.copytree(tables, tmp_path / "data")
    write_table(root / "legal.csv", random_rows(9, 5))
    write_table(root / "leaky.csv", random_rows(9, 5) + random_rows(29, 0)[:3])
    settings = [*text, f"data.root={root}", "data.val_sets={legal: legal.csv, leaky: leaky.csv}"]
    run = train(tmp_path / "run", *settings, "checkpoint.monitor=val/legal/accuracy", layout=(2, 1)).ok()
    last = f"ckpt_path={run.path}/checkpoints/last.ckpt"
    swapped = ["data.val_files=legal.csv", "data.val_sets={main: val.csv}"]
    scored = forked("eval", last, *swapped, path=tmp_path / "eval").ok()
    assert of_set(run.result, "val/legal") == of_set(scored.result, "val") and scored.result["val/samples"] == 9
    assert of_set(run.result, "val") == of_set(scored.result, "val/main") and "val/legal/loss" not in scored.result
    assert run.result["best"]["val/legal/accuracy"] == max(value for _, value in run.series("val/legal/accuracy"))
    assert "3 of 12 val/leaky samples are also in train" in run.output and "not used" not in run.output
    assert run.result["val/leaky/loss_without_overlap"] == run.result["val/legal/loss"]
    assert "val/legal/loss " in run.output and "validation on legal" in (run.path / "report.html").read_text().replace(
        " of the final weights", ""
    )
    details = json.loads((run.path / "details.json").read_text())
    assert details["val/legal/mistakes"][0]["text"] and "val/legal/mistakes" not in without_samples(details)


def test_sets_of_a_task_of_ones_own_stay_apart_and_follow_the_rule_for_running_again(tmp_path):
    settings = numbers(tmp_path / "data", train=range(8), val=[10, 11, 15], a=[20, 22], b=[30])
    settings += ["checkpoint.monitor=val/a/loss", "data.val_sets.a=a.csv"]
    run = train(tmp_path / "run", *settings, "data.val_sets.b=b.csv").ok()
    assert [run.result[f"val/{name}mean"] for name in ("", "a/", "b/")] == [12, 21, 30]
    assert [run.result[f"{name}largest"] for name in ("", "val/a/", "val/b/")] == [15, 22, 30]
    assert "warning" not in run.output

    longer = train(run.path, *settings, "trainer.max_epochs=3").ok()
    assert "the data of val/b changed" in longer.output and "judged anew" not in longer.output
    assert "val/b/loss" not in longer.result
    numbers(tmp_path / "data", a=[20, 24])
    assert "the data of val/a changed" in train(run.path, *settings, "trainer.max_epochs=3").last_line
    assert "judged anew" in train(run.path, *settings, "trainer.max_epochs=4").ok().output


@pytest.mark.slow
def test_a_folder_of_images_is_a_set_and_no_class(image, tmp_path):
    root = write_images(tmp_path / "data", 30, 0)
    write_images(root / "night", 7, 3)
    run = train(tmp_path / "run", *image, f"data.root={root}", "data.val_sets={night: night}", "trainer.max_epochs=1")
    assert "27 train, 3 val, 7 val/night" in run.ok().output and "warning" not in run.output
    scored = forked("eval", f"ckpt_path={run.path}", path=tmp_path / "eval").ok()
    assert of_set(scored.result, "val/night") == of_set(run.result, "val/night")
    other = ["data.val_sets=null", "data.val_files=night"]
    alone = forked("eval", f"ckpt_path={run.path}", *other, path=tmp_path / "alone").ok()
    assert of_set(alone.result, "val") == of_set(run.result, "val/night")


@pytest.mark.slow
def test_other_forms_of_data(lm, text, image, tmp_path):
    chats = write_table(tmp_path / "chats.csv", random_pairs(4, 1), ("prompt", "completion"))
    assert read(*lm, f"data.val_sets.chats={chats}")[0]["val/chats"] == 4
    for number, (words, label) in enumerate(random_rows(5, 9)):
        (tmp_path / "texts" / label).mkdir(parents=True)
        (tmp_path / "texts" / label / f"{number}.txt").write_text(words)
    assert read(*text, f"data.val_sets.files={tmp_path / 'texts'}")[0]["val/files"] == 5
    write_images(tmp_path / "night" / "train", 6, 3)
    forked("shard", f"input={tmp_path / 'night'}", f"output={tmp_path / 'packed'}", "shard.workers=1").ok()
    assert read(*image, f"data.val_sets.packed={tmp_path / 'packed' / 'train'}")[0]["val/packed"] == 6


def test_a_sets_file_is_no_split_unless_it_is_plainly_one(tmp_path):
    settings = numbers(tmp_path, data=range(20), val_legal=[30, 31], test=[40])
    sizes, _ = read(*settings, "data.val_sets={legal: val_legal.csv, soon: test.csv}", "data.train_files=data.csv")
    assert sizes == {"train": 18, "val": 2, "val/legal": 2, "val/soon": 1, "test": 1}
    said = read(*settings, "data.val_sets.a=test.csv", "data.train_files=data.csv", "trainer.limit_val_batches=0")[1]
    assert "data.val_sets is not scored" in said


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["data.val_sets.a=b.csv"], "data.val_sets.a=b.csv matches nothing.*data.val_sets.a=null"),
        (["data.val_sets={a: 3}"], "data.val_sets.a=3 is not allowed"),
        (["data.val_sets=a.csv"], "data.val_sets=a.csv is not allowed"),
        (["data.val_sets.a=a.csv", "task._target_=test_val_sets.Fixed"], "Fixed.read.* does not follow data.val_files"),
        (["data.val_sets.a=a.csv", "task._target_=samestep.tasks.lightning.LightningTask"], "a list of loaders"),
    ],
)
def test_a_set_that_cannot_be_scored_is_refused(more, words, tmp_path):
    with pytest.raises(UserError, match=words):
        read(*numbers(tmp_path, train=range(8), a=[9]), *more)
