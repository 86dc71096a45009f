"""What c78a0b3 and e5e2943 stored and offered. The samples, and all that they are compared with, are their own work.

They were written by release/make_samples.py. A test here may gain checks, but the samples never change.
"""

import contextlib
import csv
import importlib
import json
import os
import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F
from damage import damage
from launching import Run, distance, forked
from probes import probe
from release import entry
from safetensors import safe_open
from safetensors.torch import load_file

import samestep
from samestep.config.checks import check
from samestep.config.compose import expand

pytestmark = pytest.mark.slow
SAMPLES = Path(__file__).parent / "release" / "c78a0b3"
ABOUT = json.loads((SAMPLES / "samples.json").read_text())
RUNS = ABOUT["runs"]
PREDICTING = [name for name in RUNS if RUNS[name]["input"]]
SECOND = SAMPLES.with_name("e5e2943")
ABOUT_SECOND = json.loads((SECOND / "samples.json").read_text())
SECOND_RUNS = ABOUT_SECOND["runs"]
# What the manuals, the notebooks and the generated projects of both releases import or name.
NAMES = """
load main cli.main BucketedDistributedSampler Outcome Samples Table Task at_least_float32 testing.Promises
engine.task.Task engine.task.Outcome engine.task.Outputs callbacks.profile.Profile metrics.perplexity.Perplexity
data.samples.Samples data.extras.Extras data.tables.Table data.splits.find_table data.digests.digest
data.embedded.docstrings data.embedded.labelled_docstrings
data.settings.ChatSettings data.settings.ImageSettings data.settings.TextSettings
data.image_sources.Sharded data.image_sources.find_images data.images.digits.Digits data.images.digits.digit_labels
data.images.samples.ImageFiles data.images.transforms.Preprocessing data.shards.samples.ImageShards
data.text.causal.read_split data.text.labelled.find_labelled data.text.samples.list_source data.text.tokens.Source
models.settings.ImageModelSettings models.settings.TextModelSettings models.text.TextModel models.text.keep_first_token
tasks.classification.Classification tasks.image_classification.ImageClassification tasks.causal_lm.CausalLM
tasks.text_classification.TextClassification tasks.token_classification.TokenClassification
tasks.lightning.LightningTask
"""
# PyTorch draws dropout masks with MKL where it has that, and in another way on Arm.
same_dropout = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="the samples are from x86-64")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "samples")


@pytest.fixture
def second(tmp_path):
    return shutil.copytree(SECOND, tmp_path / "samples")


def call(folder, command, settings, path=None):
    ranks = 2 if "trainer.devices=2" in settings else 1
    own = ["--config-dir=example"] if "task=regression" in settings else []
    where = {"WORK_IN": str(folder)}
    return forked(command, *own, *settings.split(), path=path, ranks=ranks, env=where, main=entry.main)


def tolerance(name):
    """Another processor rounds differently."""
    return 1e-4 if "32-true" in RUNS[name]["settings"] else 1e-8


def comparable(result):
    return {key: value for key, value in result.items() if key not in ("train/samples_per_second", "format")}


def assert_holds(found, expected, within, where=""):
    """Later code may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{where} {key}"
            assert_holds(found[key], value, within, f"{where} {key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, value in enumerate(expected):
            assert_holds(found[index], value, within, f"{where} {index}")
    elif type(expected) is float:
        assert found == pytest.approx(expected, rel=within, abs=within), where
    else:
        assert found == expected, where


def best_with_ties_broken(expected, step):
    """The release kept the first of equal accuracies, at `step`. A new run keeps the one with the lowest loss."""
    accuracies, losses = (dict(expected.series(key)) for key in ("val/accuracy", "val/loss"))
    return min((other for other in accuracies if accuracies[other] == accuracies[step]), key=losses.get, default=step)


def assert_ends_as_released(run, name, within, release=SAMPLES, is_new=False):
    expected = Run(0, "", release / "expected" / name)
    ours, theirs = run.weights, load_file(expected.path / "weights.safetensors")
    if name == "lora":  # The pooler that its base lacks is now saved too.
        ours = {key: value for key, value in ours.items() if key in theirs or ".pooler." not in key}
    if name == "head":  # So are the frozen weights that came from init_from.
        first = Run(0, "", SECOND / "stopped" / "image").checkpoint("best")["state_dict"]
        theirs = {key: first[key] for key in ours.keys() - theirs.keys()} | theirs
    assert distance(ours, theirs) < within
    with safe_open(expected.path / "weights.safetensors", "pt") as file:
        step = int(file.metadata()["best_step"])
    result = comparable(expected.result)
    if distance(ours, theirs) > 0:  # Another processor than that of the samples rounds differently.
        result.pop("digest", None)
    if is_new and best_with_ties_broken(expected, step) != step:  # Other weights are then tested.
        step = best_with_ties_broken(expected, step)
        result = {key: value for key, value in result.items() if not key.startswith("test/")}
    assert_holds(run.result, result, max(within, 1e-6))  # AUROC was in float32.
    assert len(expected.lines) > 6
    for ours, theirs in zip(run.lines, expected.lines, strict=True):
        assert_holds(ours, theirs, max(within, 1e-6))
    best = run.path / "checkpoints" / "best.ckpt"
    assert torch.load(best / "meta.pt" if best.is_dir() else best)["global_step"] == step


@same_dropout
@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_is_scored_and_resumed(folder, name):
    moved = " ".join(re.findall(r"data\.root=\S+", RUNS[name]["settings"]))
    scored = call(folder, "eval", f"ckpt_path=stopped/{name} {moved}", folder / "eval").ok()
    expected = json.loads((folder / "expected" / name / "eval.json").read_text())
    assert_holds(scored.result, comparable(expected), max(tolerance(name), 1e-6))
    call(folder, "report", f"stopped/{name}").ok()
    run = call(folder, "train", RUNS[name]["settings"], folder / "stopped" / name).ok()
    assert "resumed at step 4" in run.output
    assert_ends_as_released(run, name, tolerance(name))
    assert (run.result["same_bits"], run.result["repeat"]) == (False, [])
    assert "trainer.deterministic was" not in run.output and "order    fixed" not in run.output


def test_a_run_from_before_the_default_keeps_its_mode_until_the_command_names_another(folder):
    def resume(step, more=""):
        stop = probe("Fault", action="SIGTERM", step=step).replace("callbacks.Fault", f"callbacks.stop{step}")
        run = call(folder, "train", f"{RUNS['image']['settings']} {stop} {more}", folder / "stopped" / "image")
        assert run.code == 75, run.output
        trainer = run.checkpoint()["samestep"]["config"]["trainer"]
        return trainer["deterministic"], trainer["benchmark"]

    assert resume(4) == (False, True)
    assert resume(5, "trainer.benchmark=false") == (False, False)
    assert resume(6, "trainer.deterministic=auto") == ("auto", False)


@same_dropout
def test_in_the_fixed_order_a_stopped_run_keeps_its_k_on_other_ranks(folder):
    """It was on 1 x 2, and the same command on two ranks would otherwise be 2 x 2."""
    settings = f"{RUNS['image']['settings']} trainer.deterministic=true trainer.devices=2"
    run = call(folder, "train", settings, folder / "stopped" / "image").ok()
    assert "resumed at step 4" in run.output and "K = 2 micro-batches" in run.output
    assert distance(run.weights, load_file(SAMPLES / "expected/image/weights.safetensors")) < tolerance("image")


@same_dropout
@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_still_gives_the_same_run(folder, name):
    """First weights are drawn in float32, whose last bit can depend on the processor.

    A new language-model run is cut by a token budget, and dropout's masks follow the cut. It also saves no base.
    """
    as_then = " data.micro_batch_tokens=null checkpoint.trainable_only=false" if name == "causal_lm" else ""
    run = call(folder, "train", RUNS[name]["settings"] + as_then, folder / "again").ok()
    assert_ends_as_released(run, name, 1e-4, is_new=True)
    if name != "fsdp":
        ours, theirs = run.checkpoint(), Run(0, "", folder / "stopped" / name).checkpoint()
        assert ours.keys() >= theirs.keys() and ours["samestep"]["data"] == theirs["samestep"]["data"]
        for part in ("config", "card"):
            assert ours["samestep"][part].keys() >= theirs["samestep"][part].keys()
        for callback, state in theirs["callbacks"].items():
            assert ours["callbacks"][callback].keys() >= state.keys()


@pytest.mark.parametrize("name", PREDICTING)
def test_a_checkpoint_predicts_and_exports(folder, name):
    for gone in ("models", "data/shards"):  # A checkpoint needs neither.
        shutil.rmtree(folder / gone)
    expected = folder / "expected" / name
    call(folder, "predict", f"ckpt_path=stopped/{name} input={RUNS[name]['input']} output=new.csv").ok()
    assert_same_predictions(folder / "new.csv", expected / "predictions.csv")
    theirs = read_predictions(expected / "predictions.csv")
    (row,) = samestep.load(folder / "stopped" / name).predict([first_input(folder / RUNS[name]["input"])])
    assert_holds(row, {key: theirs[0][key] for key in ("prediction", "confidence")}, 1e-6)

    call(folder, "export", f"ckpt_path=stopped/{name} output=new").ok()
    assert_same_export(folder / "new", expected / "export")


def assert_same_export(ours, theirs):
    assert {path.name for path in ours.iterdir()} >= {path.name for path in theirs.iterdir()}
    assert distance(*(load_file(path / "model.safetensors") for path in (ours, theirs))) < 1e-6
    config, released = (json.loads((path / "config.json").read_text()) for path in (ours, theirs))
    released.pop("transformers_version", None)
    assert {key: config.get(key) for key in released} == released
    if (theirs / "model.onnx").exists():
        pixels = {"pixels": np.random.default_rng(0).random((2, 3, 48, 48), np.float32)}
        logits = [onnxruntime.InferenceSession(path / "model.onnx").run(None, pixels)[0] for path in (ours, theirs)]
        assert np.abs(logits[0] - logits[1]).max() < 1e-5


def read_predictions(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    lines = path.read_text().splitlines()
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in lines]
    rows = list(csv.DictReader(lines, delimiter="\t" if path.suffix == ".tsv" else ","))
    for row in rows:
        for key, cell in row.items():
            with contextlib.suppress(ValueError):
                row[key] = json.loads(cell) if cell.startswith("[") or "." in cell else cell
    return rows


def assert_same_predictions(ours, theirs):
    assert_holds(read_predictions(ours), read_predictions(theirs), 1e-6)


def first_input(path):
    if path.is_dir():
        return min(path.glob("*/*"))
    lines = path.read_text().splitlines()
    return json.loads(lines[0])["messages"] if path.suffix == ".jsonl" else next(csv.DictReader(lines))["text"]


def read_table_of_jobs(path):
    """Without the ranks: a sweep is now ranked by its best weights, and no longer by its last."""
    rows = sorted(read_predictions(path), key=lambda row: row.get("job", ""))
    return [{key: row[key] for key in row.keys() - {"run_dir", "rerun", "rank", "format"}} for row in rows]


def test_a_finished_sweep_is_still_finished(folder):
    assert call(folder, "train", ABOUT["sweep"]).ok().output.count("has already finished") == 2
    ours, theirs = (read_table_of_jobs(path / "sweep/summary.csv") for path in (folder, SAMPLES))
    assert_holds(ours, theirs, 0)
    assert [row["status"] for row in ours] == ["finished"] * 2
    call(folder, "report", "sweep").ok()


def test_a_run_that_max_time_cut_goes_on_though_it_was_called_finished(folder):
    again = call(folder, "train", ABOUT["cut"], folder / "cut")
    assert "resumed at step 4" in again.output and again.result["status"] == "interrupted"
    settings = ABOUT["cut"].replace("00:00:00:02", "00:01:00:00")
    run, unbroken = (call(folder, "train", settings, folder / name).ok() for name in ("cut", "unbroken"))
    assert "resumed" in run.output and run.result["step"] == 13
    assert distance(run.weights, unbroken.weights) < 1e-6


def test_damage_is_found_in_shards_that_have_no_checksum_of_ours(folder):
    damage(folder / "stopped" / "fsdp" / "checkpoints" / "best.ckpt")
    assert "best.ckpt is damaged" in call(folder, "export", "ckpt_path=stopped/fsdp output=new").last_line


def test_the_same_images_give_the_same_shards(folder):
    call(folder, "shard", f"{ABOUT['shard']} output=new").ok()
    for split in ("train", "test"):
        ours, theirs = (folder / name / split for name in ("new", "data/shards"))
        indices = [json.loads((path / "index.json").read_text()) for path in (ours, theirs)]
        for shard in (shard for index in indices for shard in index["shards"]):
            del shard["table_bytes"]  # A table holds its shard's time stamp, compressed.
        assert indices[0] == indices[1]
        for shard in indices[1]["shards"]:
            assert (ours.parent / shard["path"]).read_bytes() == (theirs.parent / shard["path"]).read_bytes()


def test_released_names_are_imported():
    for name in NAMES.split():
        module, _, attribute = f"samestep.{name}".rpartition(".")
        assert callable(getattr(importlib.import_module(module), attribute)), name


def test_a_checkpoint_of_a_renamed_copy_opens(folder):
    """The release's cookiecutter put the project's name wherever samestep's stood."""
    path = folder / "stopped" / "text" / "checkpoints" / "best.ckpt"
    saved = torch.load(path)
    saved["my_project"] = saved.pop("samestep")
    task = saved["my_project"]["config"]["task"]
    ours, task["_target_"] = task["_target_"], task["_target_"].replace("samestep", "my_project")
    torch.save(saved, path)
    run = call(folder, "eval", f"ckpt_path={path} data.root=data/reviews task._target_={ours}", folder / "eval").ok()
    assert_holds(run.result, comparable(json.loads((folder / "expected" / "text" / "eval.json").read_text())), 1e-6)


def test_documented_command_lines_compose_to_the_same_values():
    lines = [line for release in (SAMPLES, SECOND) for line in (release / "commands.jsonl").read_text().splitlines()]
    commands = [json.loads(line) for line in lines]
    assert len(commands) > 60
    composed = cache(lambda settings: expand([f"--config-dir={SAMPLES / 'example'}", *settings.split()]))
    for command in commands:
        for job, released in zip(composed(command["settings"]), command["jobs"], strict=True):
            values = job.config.flat()
            for key in ("data.max_length", "checkpoint.trainable_only"):  # A resumed run keeps what it had.
                if values[key] == "auto" and key not in command["settings"]:
                    released.pop(key, None)
            if values["trainer.deterministic"] == "auto":  # And the mode, of which the other is derived.
                released = {
                    key: released[key] for key in released.keys() - {"trainer.deterministic", "trainer.benchmark"}
                }
            assert {key: values.get(key, "gone") for key in released} == released, command["settings"]
            check(job.config, must_exist=())


@pytest.mark.parametrize("page", [SAMPLES / "example" / "from-ddp.txt", SAMPLES.parents[2] / "docs/guides/from-ddp.md"])
def test_the_sampler_example_trains_as_a_plain_loop_does(page, tmp_path):
    upgraded = tmp_path / "page.md"  # as the changelog says
    upgraded.write_text(page.read_text().replace("from samestep.data.sampler import", "from samestep import"))
    run = forked(upgraded, tmp_path, ranks=2, main=entry.fit_with_the_sampler).ok()
    ranks = [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)]
    inputs, labels, model = entry.problem()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    batches = [first + second for first, second in zip(*(rank["batches"] for rank in ranks), strict=True)]
    assert [len(batch) for batch in batches] == [128, 128, 44] * 2, run.output
    assert sorted(index for batch in batches[:3] for index in batch) == list(range(300))
    for batch in batches:
        F.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert distance(ranks[0]["weights"], model.state_dict()) < 1e-12


def moved(folder, name, data=True):
    """The keys by which a run of the second release finds its base model and its data where they are now."""
    given = dict(word.split("=", 1) for word in SECOND_RUNS[name]["settings"].split())
    keys = ["data.root"] if data else []
    if "checkpoint.trainable_only" in given:
        keys.append("init_from" if "init_from" in given else "model.name")
    return " ".join(f"{key}={folder / given[key]}" for key in keys if key in given)


@same_dropout
@pytest.mark.parametrize("name", SECOND_RUNS)
def test_a_stopped_run_of_the_second_release_is_scored_and_resumed(second, name):
    """Their hold-outs and folds part equal rows and equal groups, and their texts are cut at the defaults of then."""
    expected = second / "expected" / name
    run = call(second, "train", SECOND_RUNS[name]["settings"], second / "stopped" / name).ok()
    assert f"resumed at step {Run(0, '', SECOND / 'stopped' / name).result['step']}" in run.output
    assert_ends_as_released(run, name, 1e-8, SECOND)
    if name == "fold":
        assert_same_predictions(*(path / "val_predictions.jsonl" for path in (run.path, expected)))
        assert_holds(*(json.loads((path / "fold.json").read_text()) for path in (run.path, expected)), 0)

    shutil.rmtree(run.path)
    shutil.copytree(SECOND / "stopped" / name, run.path)
    scored = call(second, "eval", f"ckpt_path=stopped/{name} {moved(second, name)}", second / "eval").ok()
    assert_holds(scored.result, comparable(json.loads((expected / "eval.json").read_text())), 1e-6)


@same_dropout  # The base of `lora` lacks a pooler, which is drawn.
@pytest.mark.parametrize("name", [name for name, run in SECOND_RUNS.items() if run["input"]])
def test_a_checkpoint_of_the_second_release_predicts_and_exports(second, name):
    base = moved(second, name, data=False)
    call(second, "predict", f"ckpt_path=stopped/{name} {base} input={SECOND_RUNS[name]['input']} output=new.csv").ok()
    assert_same_predictions(second / "new.csv", SECOND / "expected" / name / "predictions.csv")
    call(second, "export", f"ckpt_path=stopped/{name} {base} output=new").ok()
    assert_same_export(second / "new", SECOND / "expected" / name / "export")


@pytest.mark.parametrize("path", [path for path in ABOUT_SECOND["others"] if "export" not in path and "." in path])
def test_a_file_of_the_second_release_is_written_again(second, path):
    command, settings = ABOUT_SECOND["others"][path].split(maxsplit=1)
    ours = second / "expected" / path
    os.utime(ours, (0, 0))
    if command != "compare":  # Nothing tells the release's other files from a user's.
        settings += " overwrite=true"
    call(second, command, f"{settings} output={ours}").ok()
    assert ours.stat().st_mtime
    if command == "predict":
        assert_same_predictions(ours, SECOND / "expected" / path)


def test_adapters_and_modules_of_the_second_release_are_exported_alike(second):
    base = moved(second, "chat", data=False)
    call(second, "export", f"ckpt_path=stopped/chat {base} export.merge=false output=adapters").ok()
    folders = second / "adapters", SECOND / "expected/chat/adapters"
    assert distance(*(load_file(path / "adapter_model.safetensors") for path in folders)) < 1e-6
    call(second, "export", "ckpt_path=stopped/module output=module").ok()
    ours, theirs = (torch.load(path / "model.ckpt") for path in (second / "module", SECOND / "expected/module/export"))
    assert distance(ours["state_dict"], theirs["state_dict"]) == 0
    assert ours["hyper_parameters"] == theirs["hyper_parameters"]


@pytest.mark.parametrize(("name", "jobs"), [("grid", 2), ("folds", 2), ("search", 1)])
def test_a_finished_sweep_of_the_second_release_is_still_finished(second, name, jobs):
    assert call(second, "train", ABOUT_SECOND["sweeps"][name]).ok().output.count("has already finished") == jobs
    for path in (SECOND / "sweeps" / name).glob("*.csv"):
        ours = read_table_of_jobs(second / "sweeps" / name / path.name)
        assert_holds(ours, read_table_of_jobs(path), 1e-6, path.name)
    call(second, "report", f"sweeps/{name}").ok()


def test_the_rest_of_a_fold_sweep_of_the_second_release_takes_the_same_folds(second):
    """Otherwise some samples would be in two folds of the one sweep, and others in none."""
    shutil.rmtree(second / "sweeps/folds/1")
    call(second, "train", ABOUT_SECOND["sweeps"]["folds"]).ok()
    ours, theirs = (read_predictions(path / "sweeps/folds/out_of_fold.csv") for path in (second, SECOND))
    assert [(row["id"], row["fold"]) for row in ours] == [(row["id"], row["fold"]) for row in theirs]


@pytest.mark.parametrize(("release", "most"), [(SAMPLES, 6e6), (SECOND, 7e6)])
def test_the_samples_are_small_and_name_no_machine(release, most):
    files = [path for path in release.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < most
    assert not [path for path in files if re.search(rb"/(home|root|Users)/", path.read_bytes())]
