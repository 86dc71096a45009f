"""No validation holds a sample that the weights were trained on."""

import contextlib
import json
import os
import re
import shutil

import numpy as np
import pytest
import torch
from conftest import random_rows, write_images, write_table
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import forked, train
from probes import probe
from torch.utils.data import Dataset, TensorDataset

from samestep.config.compose import compose
from samestep.data.identity import Keys, Seen, Source, keys_of
from samestep.data.samples import DatasetSamples, Samples
from samestep.errors import UserError
from samestep.run.data.lineage import find_scored
from samestep.run.data.splits import read_splits
from samestep.run.tasks import build_task

OWN = ["checkpoint.monitor=val/loss", "data.global_batch_size=64"]
RECORDING = ["task._target_=seen_probes.Recording", *OWN, "data.val_fraction=0.25"]
HEADER = ("number", "group")


def numbered(numbers):
    """Four numbers make a group, whose name has two spellings."""
    return [(number, f"{number // 4}{'.0' if number % 2 else ''}") for number in numbers]


def edited(numbers, rng):
    """Rows are added, removed, repeated and reordered, each in half of the cases."""
    numbers, chosen = list(numbers), rng.random(4) < 0.5
    if chosen[0]:
        numbers += rng.integers(0, 120, rng.integers(1, 20)).tolist()
    if chosen[1]:
        numbers = [number for number in numbers if rng.random() < 0.85]
    if chosen[2]:
        numbers += rng.choice(numbers, rng.integers(1, 20)).tolist()
    return rng.permutation(numbers).tolist() if chosen[3] else numbers


def loaded(samples):
    return {samples.load(index, False) for index in range(len(samples))}


@pytest.fixture(scope="module")
def config():
    return compose([*RECORDING, "data.eval_batch_size=8"])


KEYS = [{}, {}, {}, {"data.split_seed": 1}, {"data.val_fraction": 0.1}, {"data.folds": 3, "data.fold": 1}]


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.lists(st.sampled_from(KEYS), min_size=2, max_size=4), st.booleans())
def test_no_chain_of_runs_and_edits_scores_a_trained_row(config, tmp_path_factory, seed, chain, grouped):
    rng, root = np.random.default_rng(seed), tmp_path_factory.mktemp("rows")
    numbers, seen, trained, before = range(60), Seen(), set(), None
    for position, keys in enumerate(chain):
        numbers = edited(numbers, rng)
        write_table(root / "train.csv", numbered(numbers), HEADER)
        task = build_task(
            config.replace(keys | {"data.root": str(root), "data.group_column": "group" if grouped else None})
        )
        with contextlib.suppress(UserError):
            assert not loaded(find_scored(task, "val", seen)["val"].samples) & trained
        try:
            splits, _ = read_splits(task, seen)
        except UserError as error:
            assert position and "none is left to score" in str(error)
            continue
        training, val = loaded(splits["train"]), loaded(splits["val"])
        trained |= training
        assert val and not val & trained and len(splits["train"]) + len(splits["val"]) == len(numbers)
        if grouped:
            assert not {number // 4 for number in val} & {number // 4 for number in training}
        elif before and before[0] == keys:
            assert before[1] & set(numbers) <= val  # No row has crossed.
        seen, before = Seen.unpacked(splits.seen.packed()), (keys, val)
        assert read_splits(task, seen)[0]["val"].indices.tolist() == splits["val"].indices.tolist()
        assert loaded(find_scored(task, "val", seen)["val"].samples) == val


class Rows:
    """Runs commands, and reads what `Recording` wrote down in each."""

    def __init__(self, folder):
        self.folder, self.root, self.env = folder, folder / "data", {"ROWS_LOG": str(folder)}

    def write(self, numbers, name="train.csv"):
        write_table(self.root / name, numbered(numbers), HEADER)

    def take(self, name):
        path = self.folder / name
        numbers = set(map(int, path.read_text().split())) if path.exists() else set()
        path.unlink(missing_ok=True)
        return numbers

    def train(self, name, *more, **options):
        job = [*RECORDING, f"data.root={self.root}", "trainer.max_epochs=1", *more]
        return train(self.folder / name, *job, env=self.env, **options)

    def eval(self, name, *more):
        shutil.rmtree(self.folder / "eval", ignore_errors=True)
        last = self.folder / name / "checkpoints/last.ckpt"
        return forked("eval", f"ckpt_path={last}", *more, path=self.folder / "eval", env=self.env)


@pytest.fixture
def rows(tmp_path):
    return Rows(tmp_path)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_the_commands_carry_the_record_from_run_to_run(rows, seed):
    rng, numbers, trained = np.random.default_rng(seed), range(60), set()
    commands = [
        lambda: rows.train("a"),
        lambda: rows.train("a", "trainer.max_epochs=2", "resume.allow=[data.root]", layout=(2, 1)),
        lambda: rows.eval("a"),
        lambda: rows.train("b", f"init_from={rows.folder / 'a'}", "data.split_seed=5"),
        lambda: rows.eval("b", "data.split_seed=6"),
        lambda: rows.train("c", f"init_from={rows.folder / 'b'}", "data.folds=2", "data.fold=1"),
    ]
    for command in commands:
        numbers = edited([*numbers, 200 + len(trained)], rng)
        rows.write(numbers)
        command().ok()
        trained |= rows.take("trained")
        scored = rows.take("scored")
        assert scored and not scored & trained
    assert "already finished" in commands[-1]().ok().output


def test_eval_leaves_out_trained_rows_and_refuses_if_that_is_all(rows):
    rows.write(range(40))
    rows.train("a").ok()
    trained, held = rows.take("trained"), rows.take("scored")
    copy = write_table(rows.folder / "copy/train.csv", numbered([*range(1, 40), 77]), HEADER).parent
    result = rows.eval("a", f"data.root={copy}").ok().result
    assert rows.take("scored") == held - {0} | {77} and result["val/loss"] == pytest.approx(np.mean([*held - {0}, 77]))

    write_table(copy / "val.csv", numbered(trained), HEADER)
    assert "trained on every sample of the val data" in rows.eval("a", f"data.root={copy}").last_line
    result = rows.eval("a", "split=train").ok().result
    assert rows.take("scored") == trained and result["train/loss"] == pytest.approx(np.mean([*trained]))
    assert not [name for name in result if name.startswith("val/")]

    # Rows that have moved from train to the user's own validation split.
    moved = sorted(trained)[:5]
    rows.write(set(range(40)) - set(moved))
    rows.write([*moved, 90, 91], "val.csv")
    run = rows.train("b", f"init_from={rows.folder / 'a'}").ok()
    assert rows.take("scored") == {90, 91} and "5 of 7 val samples are not scored" in run.output


@pytest.mark.parametrize("strategy", ["auto", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_splits_that_overlap_are_also_scored_without_the_overlap(rows, strategy):
    rows.write(range(20))
    rows.write([0, 1, 30, 40], "val.csv")
    rows.write([2, 50], "test.csv")
    run = rows.train("a", "trainer.max_epochs=2", f"strategy={strategy}", layout=(2, 1)).ok()
    expected = {"val/loss": 71 / 4, "val/loss_without_overlap": 35, "val/samples_without_overlap": 2}
    assert run.result.items() >= (expected | {"test/loss": 26, "test/loss_without_overlap": 50}).items()
    assert run.result["best"].items() >= expected.items() and "2 of 4 val samples are also in train" in run.output
    assert rows.eval("a").ok().result.items() >= expected.items()


def test_the_rest_of_a_split_is_scored_at_the_runs_last_step(rows):
    rows.write(range(20))
    rows.write([30, 40], "val.csv")
    rows.write([2, 50], "test.csv")
    run = rows.train("a", "trainer.max_epochs=2", probe("TestedAt")).ok()
    assert (run.path / "tested_at").read_text().split() == [str(run.result["step"])] * 2


def test_a_modules_overlap_is_scored_before_its_data_is_closed(tmp_path):
    parts = ["model._target_=seen_probes.MeanOfInputs", "data._target_=seen_probes.Overlapping"]
    run = train(tmp_path, "task=lightning", *parts, "trainer.max_epochs=2").ok()
    expected = {"val_loss": 71 / 4, "val_loss_without_overlap": 35}.items()
    assert run.result.items() >= expected and run.result["best"].items() >= expected and "closed" in run.output


def test_a_group_in_two_of_the_users_splits_is_refused(text, tmp_path):
    texts = random_rows(12, 0, "ab")
    write_table(tmp_path / "train.csv", [(*row, n) for n, row in enumerate(texts[:8])], ("text", "label", "patient"))
    write_table(tmp_path / "val.csv", [(*row, "6.0") for row in texts[8:]], ("text", "label", "patient"))
    task = build_task(compose([*text, f"data.root={tmp_path}", "data.group_column=patient"]))
    with pytest.raises(UserError, match=r"train and val share 1 of the groups in data\.group_column=patient.*'6'"):
        read_splits(task)


@pytest.mark.parametrize("keys", [["data.val_fraction=0.3"], ["data.folds=3", "data.fold=0"]])
def test_copies_of_a_text_or_an_image_stay_on_one_side(text, image, keys, tmp_path):
    rows = random_rows(20, 0, "ab")
    write_table(tmp_path / "texts/train.csv", [*rows, *rows, *((words, "a") for words, _ in rows)])
    for path in [*write_images(tmp_path / "images", 20, 0).glob("*/*")]:
        shutil.copy(path, path.with_stem(f"{path.stem}_copy"))
    for job, root, original in [(text, "texts", lambda name: int(name) % 20), (image, "images", lambda name: name[:6])]:
        splits, _ = read_splits(build_task(compose([*job, *keys, f"data.root={tmp_path / root}"])))
        training, val = ({original(part.name(index)) for index in range(len(part))} for part in splits.values())
        assert not training & val and len(training | val) == 20 and 5 <= len(val) <= 7


def test_a_sample_with_very_many_copies_is_trained_on(config, tmp_path):
    write_table(tmp_path / "train.csv", numbered([0] * 30 + [1, 2, 3]), HEADER)
    for seed in range(6):
        splits, _ = read_splits(build_task(config.replace({"data.root": str(tmp_path), "data.split_seed": seed})))
        assert 0 in loaded(splits["train"]) and 1 <= len(splits["val"]) <= 2


def test_a_datasets_samples_are_known_through_random_transforms_but_not_if_they_are_drawn():
    class Jittered(Dataset):
        def __init__(self, values):
            self.values = values

        def __len__(self):
            return len(self.values)

        def __getitem__(self, index):
            return {"x": self.values[index] + torch.randn(3), "tags": {"a", "b"}}

    keys = keys_of(DatasetSamples(Jittered([1, 2, 3, 1])), "some")
    assert keys.by_content and keys.first_copies().tolist() == [0, 1, 2, 0]
    assert keys_of(DatasetSamples(Jittered([3, 7])), "others").among(keys.key_set()).tolist() == [True, False]
    assert not keys_of(DatasetSamples(Jittered([0] * 20)), "drawn").by_content
    Jittered.sample_hashes = lambda self: [7, 8, 7]
    assert keys_of(DatasetSamples(Jittered([0] * 3)), "told").first_copies().tolist() == [0, 1, 0]


def test_a_sample_stays_the_same_under_another_label():
    inputs = torch.randn(6, 3)
    first, second = (keys_of(DatasetSamples(TensorDataset(inputs, torch.arange(6) + n)), str(n)) for n in (0, 1))
    assert second.among(first.key_set()).all() and first.content != second.content


def test_samples_that_all_change_with_one_new_row_are_not_taken_for_new(config, tmp_path, monkeypatch):
    monkeypatch.setattr("seen_probes.Numbers.load", lambda self, index, augment: self.rows[index][0] + 1 / len(self))
    config, seen = config.replace({"data.root": str(tmp_path)}), Seen()
    for count in (40, 41):
        write_table(tmp_path / "train.csv", numbered(range(1, count)), HEADER)
        splits, _ = read_splits(build_task(config), before := seen)
        seen = splits.seen
    for root in (tmp_path, tmp_path / "a copy"):
        with pytest.raises(UserError, match=r"none is found again without sample_hashes\(\)"):
            list(splits.doubt.check(config.replace({"data.root": str(root)}), before))


def test_a_split_that_cannot_be_searched_for_trained_samples_says_so(config, tmp_path, monkeypatch, caplog):
    write_table(tmp_path / "train.csv", numbered(range(40)), HEADER)
    config = config.replace({"data.root": str(tmp_path)})
    seen = read_splits(build_task(config))[0].seen
    write_table(tmp_path / "val.csv", numbered(range(30, 50)), HEADER)
    monkeypatch.setattr("seen_probes.Numbers.load", lambda self, index, augment: os.urandom(8))
    assert len(find_scored(build_task(config), "val", seen)["val"].samples) == 20
    assert "val is not compared with the samples of the weights' training: its own are random" in caplog.text


@pytest.mark.parametrize("shape", [lambda x, y, index: (x, y, index), lambda x, y, index: {"x": x, "index": index}])
def test_a_sample_that_holds_its_index_is_known_at_another(shape):
    inputs = torch.randn(6, 3)
    first, second = (
        keys_of(DatasetSamples([shape(x, 1, index) for index, x in enumerate(inputs[n:])]), str(n)) for n in (0, 1)
    )
    assert second.among(first.key_set()).all()
    only_numbers_differ = DatasetSamples([shape(inputs[0], 1, number) for number in range(9)])
    assert len(keys_of(only_numbers_differ, "numbers").key_set()) == 9


def test_a_sample_that_is_only_a_place_is_known_by_what_is_there():
    class Places(Samples):
        def __init__(self, values):
            self.values = values

        def __len__(self):
            return len(self.values)

        def load(self, index, augment):
            return index

        def collate(self, samples):
            return self.values[samples]

    first, second = (keys_of(Places(torch.tensor(values)), str(values)) for values in ([5, 6], [7, 5]))
    assert second.among(first.key_set()).tolist() == [False, True]


def test_running_text_may_grow_but_not_shift(lm, tmp_path):
    lines = [f"{words}\n" for words, _ in random_rows(40, 0)]
    config, seen = compose([*lm, f"data.root={tmp_path}", "data.max_length=16"]), Seen()
    for kept in (lines[:30], lines[:35], lines):
        (tmp_path / "train.txt").write_text("".join(kept))
        splits, _ = read_splits(build_task(config), seen)
        assert not splits.doubt
        seen = splits.seen
    copy = tmp_path / "copy/train.txt"
    copy.parent.mkdir()
    copy.write_text("".join([*lines[:10], "w1\n", *lines[10:]]))
    with pytest.raises(UserError, match="running text is cut into other windows"):
        find_scored(build_task(config.replace({"data.root": str(copy.parent)})), "val", seen)


def test_a_module_that_augments_and_splits_by_the_seed_scores_only_what_it_scored_before(rows):
    job = ["task=lightning", "model._target_=seen_probes.MeanOfInputs", "data._target_=seen_probes.SplitBySeed"]
    first = train(rows.folder / "a", *job, "trainer.max_epochs=1").ok()
    assert "val is not searched for training samples" in first.output
    held = [set(torch.randperm(200, generator=torch.Generator().manual_seed(seed))[:50].tolist()) for seed in (0, 1)]
    again = [*job, f"init_from={first.path}", "+data.options.seed=1"]
    runs = [train(rows.folder / "b", *again, f"trainer.max_epochs={epochs}").ok().result for epochs in (1, 2)]
    for result in (*runs, rows.eval("a", "data.options.seed=1").ok().result):
        assert result["val_loss"] == pytest.approx(np.mean([*held[0] & held[1]]))


def test_a_modules_checkpoint_without_a_record_is_not_flattered_by_another_seed(rows):
    job = ["task=lightning", "model._target_=seen_probes.MeanOfInputs", "data._target_=seen_probes.RandomSplit"]
    first = train(rows.folder / "a", *job, "trainer.max_epochs=1").ok()
    saved = first.checkpoint()
    saved["samestep"]["seen"] = None
    torch.save(saved, first.path / "checkpoints/last.ckpt")
    again = rows.eval("a", "seed=7").ok()
    before, now = (set(map(int, line.split())) for line in set(re.findall(r"(?m)^held (.*)", again.output)))
    assert again.result["val_loss"] == pytest.approx(np.mean([*before & now]))


def test_weights_that_know_every_row_train_on_without_scores(rows):
    rows.write(range(20))
    rows.write([30], "val.csv")
    rows.train("a").ok()
    again = [f"init_from={rows.folder / 'a'}", "data.val_files=[]"]
    assert "trainer.limit_val_batches=0" in rows.train("b", *again).last_line
    assert "20 train" in rows.train("b", *again, "trainer.limit_val_batches=0").ok().output


def test_the_record_takes_four_bytes_a_sample():
    keys = Keys(np.random.default_rng(0).integers(0, 2**48, 10**6), Source.HASHES).key_set()
    stored = Seen(trained=keys).packed()
    assert sum(part.nbytes for part in stored["trained"].values()) < 4.6e6
    assert np.array_equal(Seen.unpacked(stored).trained, keys)


@pytest.mark.slow
def test_a_few_changed_labels_in_memory_are_seen(tmp_path):
    job = ["task._target_=seen_probes.InMemory", *OWN, "trainer.max_steps=1", "trainer.limit_val_batches=1"]
    train(tmp_path, *job).ok()
    assert "the content of the training data changed" in train(tmp_path, *job, env={"FLIP": "1"}).last_line


def test_an_edit_of_the_bases_config_is_seen(text, bert, tmp_path):
    path = shutil.copytree(bert, tmp_path / "bert") / "config.json"
    job = [*text, f"model.name={path.parent}", "trainer.max_epochs=1"]
    train(tmp_path / "run", *job).ok()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_dropout_prob": 0.5}))
    for more in ([], ["trainer.max_epochs=2"]):
        words = "hidden_dropout_prob in the model's config.json changed (it was 0.1, and is now 0.5)"
        assert words in train(tmp_path / "run", *job, *more).last_line


@pytest.mark.slow
def test_a_checkpoint_without_a_record_gets_one_from_its_data_or_is_refused(rows):
    rows.write(range(40))
    rows.train("a").ok()
    trained = rows.take("trained")
    for path in (rows.folder / "a/checkpoints").iterdir():
        saved = torch.load(path)
        saved["samestep"]["seen"] = None
        torch.save(saved, path)
    rows.take("scored")
    copy = write_table(rows.folder / "copy/train.csv", numbered(range(1, 40)), HEADER).parent
    rows.eval("a", f"data.root={copy}").ok()
    assert rows.take("scored") == set(range(1, 40)) - trained

    # The parent of a run without a record counts too.
    rows.train("child", f"init_from={rows.folder / 'a'}").ok()
    saved = torch.load(path := rows.folder / "child/checkpoints/last.ckpt")
    saved["samestep"]["seen"] = None
    saved["samestep"]["config"]["data"]["split_seed"] = 5
    torch.save(saved, path)
    rows.take("scored")
    rows.train("grandchild", f"init_from={path}").ok()
    assert not rows.take("scored") & trained

    rows.write(range(41))
    for run in (
        rows.eval("a"),
        rows.train("b", f"init_from={rows.folder / 'a'}"),
        rows.train("a", "trainer.max_epochs=2", "resume.allow=[data.root]"),
    ):
        assert "their checkpoint has no record of them" in run.last_line
