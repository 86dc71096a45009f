"""Where a run's first weights come from, what it keeps of them, and what an export says that they are."""

import json
import shutil
import sys
from functools import partial

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
import transformers
from conftest import random_rows
from launching import command, distance, forked, train
from probes import probe
from safetensors.torch import load_file, save_file

import samestep
from samestep import cli
from samestep.checkpoint import first_weights
from samestep.config.checks import check
from samestep.config.compose import compose
from samestep.config.saved import saved_config
from samestep.engine.origins import Origin, Origins
from samestep.errors import UserError
from samestep.models import images
from samestep.processes import INTERRUPTED
from samestep.run.data.splits import read_splits
from samestep.run.rerun.resume import Start
from samestep.run.tasks import build_task, describe_model
from samestep.run.training.first_weights import assemble_to_train, prepare_first_weights
from samestep.tools.export import export

LORA = ["model.lora=true", "model.lora_options.r=2", "optimizer.lr=0.05"]
SMALL, ONE_STEP = "checkpoint.trainable_only=true", "trainer.max_steps=1"
TEXTS = [text for text, _ in random_rows(11, 1)]


def own(task):
    return f"task._target_=own_models.{task}"


def started(*settings, labels="abcdef"):
    """The task as a new run has it before its first step."""
    task = build_task(check(compose(list(settings))))
    prepare_first_weights(task, Start.fresh())
    task.card["labels"] = list(labels)
    assemble_to_train(task, torch.device("cpu"), Start.fresh(), task.config.checkpoint.trainable_only)
    return task


def exported(run, folder, merge=True):
    export(saved_config(run.path).replace({"output": str(folder), "export.merge": merge}))
    return folder


def edited(model, folder, edit):
    shutil.copytree(model, folder)
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def poolless(bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("poolless") / "bert"
    return edited(bert, folder, lambda weights: {name: each for name, each in weights.items() if "pooler" not in name})


@pytest.mark.parametrize(
    ("save", "load"), [(torch.save, torch.load), (save_file, load_file)], ids=["pt", "safetensors"]
)
def test_origins_are_observed(save, load, tmp_path):
    save(torch.nn.Linear(3, 3).state_dict(), tmp_path / "layer.pt")
    origins = Origins()
    origins.observe()
    with origins.watching():
        names = ("copied", "widened", "scaled", "partly", "numpy", "redrawn", "zeroed", "drawn")
        model = torch.nn.ModuleDict({name: torch.nn.Linear(3, 3, bias=False) for name in names})
        for name in names[:-1]:
            model[name].load_state_dict(load(tmp_path / "layer.pt"), strict=False)
        model["widened"].double()
        model["scaled"].weight.data *= 2
        model["partly"].weight.data[0] = 0
        model["numpy"].weight.data = torch.from_numpy(np.ones((3, 3)))
        torch.nn.init.normal_(model["redrawn"].weight)
        torch.nn.init.zeros_(model["zeroed"].weight)
    origins.note_built(model)
    assert list(origins.by_name.values()) == [Origin.FILE] * 2 + [Origin.DERIVED] * 3 + [Origin.FRESH] * 3


def test_lora_saves_by_default_just_what_its_base_lacks(text, poolless, tmp_path):
    run = train(tmp_path / "run", *text, *LORA, f"model.name={poolless}", ONE_STEP).ok()
    left_out = {name.replace(".base_layer", "") for name in run.checkpoint()["samestep"]["base"]["digests"]}
    assert left_out == {f"model.bert.{name}" for name in load_file(poolless / "model.safetensors")}
    other = ["seed=5", "trainer.precision=64-true"]
    scored = forked("eval", f"ckpt_path={run.path}", *other, path=tmp_path / "eval").ok()
    assert scored.result["val/loss"] == pytest.approx(run.result["val/loss"], rel=1e-5)


@pytest.mark.slow
def test_it_opens_where_the_processor_draws_other_numbers(text, poolless, tmp_path):
    run = train(tmp_path / "run", *text, *LORA, SMALL, f"model.name={poolless}", ONE_STEP).ok()
    plain = {"program": (sys.executable, "-m", "samestep"), "env": {"ATEN_CPU_CAPABILITY": "default"}}
    scored = command("eval", f"ckpt_path={run.path}", path=tmp_path / "eval", **plain).ok()
    assert scored.result["val/loss"] == pytest.approx(run.result["val/loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["lora", "whole"])
def test_a_run_outlives_the_run_of_its_init_from(first, text, poolless, tmp_path):
    """PiSSA moves the frozen weights, so some are the base's and some only the first run's."""
    base = [*text, f"model.name={poolless}"]
    job = [*base, *LORA, SMALL, *(["model.lora_options.init_lora_weights=pissa"] if first == "lora" else [])]
    source = train(tmp_path / "a", *(job if first == "lora" else base), ONE_STEP).ok()
    job.append(f"init_from={source.path}")
    unbroken = train(tmp_path / "unbroken", *job, "seed=3", probe("Record")).ok()
    begun = {name.replace(".base_layer", ""): each for name, each in torch.load(unbroken.path / "first.pt").items()}
    assert all(torch.equal(begun[name.replace(".base_layer", "")], each) for name, each in source.weights.items())
    assert train(tmp_path / "b", *job, "seed=3", probe("Fault", action="SIGTERM", step=1)).code == INTERRUPTED
    if first == "lora":
        assert "holds LoRA's adapters" in train(tmp_path / "c", *base, f"init_from={source.path}").last_line
    shutil.rmtree(source.path)
    resumed = forked("train", *job, "seed=3", "logger=none", path=tmp_path / "b").ok()
    assert resumed.result["digest"] == unbroken.result["digest"]
    assert bool(resumed.checkpoint()["samestep"]["base"]) == (first == "lora")
    assert samestep.load(resumed.path).predict(TEXTS) == samestep.load(unbroken.path).predict(TEXTS)


@pytest.mark.slow
def test_a_frozen_backbone_from_init_from_needs_no_published_weights(image, tmp_path):
    source = train(tmp_path / "a", *image, ONE_STEP).ok()
    job = [*image, "model.pretrained=true", "model.freeze_backbone=true", SMALL, f"init_from={source.path}"]
    offline = partial(forked, "train", *job, path=tmp_path / "b", main=partial(_with_cache, tmp_path / "hub"))
    offline(ONE_STEP).ok()
    backbone = source.weights["model.conv1.0.weight"]
    train(source.path, *image, "checkpoint.monitor=val/loss").ok()
    assert torch.equal(offline("trainer.max_steps=2").ok().weights["model.conv1.0.weight"], backbone)


@pytest.mark.slow
def test_a_whole_run_stays_whole_and_a_weight_that_moves_is_saved(text, tmp_path):
    train(tmp_path / "whole", *text, *LORA, "checkpoint.trainable_only=false", ONE_STEP).ok()
    assert train(tmp_path / "whole", *text, *LORA).ok().checkpoint()["samestep"]["base"] is None
    run = train(tmp_path / "run", *text, *LORA, "+callbacks.thaw={_target_:own_models.Thaw}").ok()
    assert [name for name in run.weights if "embeddings" in name] == ["model.bert.embeddings.word_embeddings.weight"]
    scored = forked("eval", f"ckpt_path={run.path}/checkpoints/last.ckpt", path=tmp_path / "eval").ok()
    assert scored.result["val/loss"] == pytest.approx(run.result["val/loss"], rel=1e-6)


@pytest.mark.slow
def test_a_module_leaves_out_only_what_it_read_from_a_file(tmp_path):
    torch.save(torch.nn.Linear(4, 4).state_dict(), tmp_path / "layer.pt")
    job = ["task=lightning", "model._target_=own_models.Probing", f"model.options.file={tmp_path / 'layer.pt'}"]
    run = train(tmp_path / "run", *job, SMALL, ONE_STEP).ok()
    assert {name.partition(".")[0] for name in run.weights} == {"drawn", "head"}


def _with_cache(cache, arguments):
    huggingface_hub.constants.HF_HUB_CACHE, huggingface_hub.constants.HF_HUB_OFFLINE = str(cache), True
    cli.main(arguments)


def publish(cache, name, commit, folder, edit=dict):
    """As the hub's cache holds a model, after a download of its newest commit."""
    home = cache / f"models--{name.replace('/', '--')}"
    edited(folder, home / "snapshots" / commit, edit)
    (home / "refs").mkdir(exist_ok=True)
    (home / "refs" / "main").write_text(commit)


def doubled(weights):
    return {name: 2 * each for name, each in weights.items()}


@pytest.mark.slow
def test_a_base_from_the_hub_stays_at_its_commit(text, bert, tmp_path):
    offline = partial(forked, main=partial(_with_cache, tmp_path / "hub"))
    job = [*text, *LORA, SMALL, "model.name=someone/bert", "logger=none"]
    publish(tmp_path / "hub", "someone/bert", "a" * 40, bert)
    run = offline("train", *job, ONE_STEP, path=tmp_path / "run").ok()
    publish(tmp_path / "hub", "someone/bert", "b" * 40, bert, doubled)
    scored = offline("eval", f"ckpt_path={run.path}", path=tmp_path / "eval").ok()
    assert scored.result["val/loss"] == pytest.approx(run.result["val/loss"], rel=1e-6)
    offline("train", *job, "trainer.max_steps=2", path=run.path).ok()
    offline("train", *job, ONE_STEP, f"init_from={run.path}", path=tmp_path / "next").ok()
    offline("export", f"ckpt_path={run.path}", f"output={tmp_path / 'adapter'}", "export.merge=false").ok()
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == "a" * 40


def test_so_does_one_of_timm(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    weights, name = timm.create_model("test_resnet").state_dict(), timm.get_pretrained_cfg("test_resnet").hf_hub_id
    (tmp_path / "model").mkdir()
    save_file(weights, tmp_path / "model/model.safetensors")
    settings, card = ["model.name=timm/test_resnet", "model.pretrained=true", "model.freeze_backbone=true", SMALL], {}
    for commit, edit in [("a" * 40, dict), ("b" * 40, doubled)]:
        publish(tmp_path / "hub", name, commit, tmp_path / "model", edit)
        task = build_task(check(compose(settings)))
        task.card = card = card | {"labels": ["a", "b"]}
        base = assemble_to_train(task, torch.device("cpu"), Start.fresh(), True)
        frozen = {name: each for name, each in timm.create_model("test_resnet").named_parameters() if "fc" not in name}
        assert distance(base.weights, {f"model.{name}": weights[name] for name in frozen}) == 0


def test_exports_keep_the_sampling_settings_of_the_base(lm, gpt, tmp_path):
    base = shutil.copytree(gpt, tmp_path / "base")
    # transformers would refuse to save these, because nothing turns sampling on.
    theirs = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 9.0, "eos_token_id": 7}
    (base / "generation_config.json").write_text(json.dumps(theirs))
    run = train(tmp_path / "run", *lm, *LORA, f"model.name={base}", ONE_STEP).ok()
    (base / "generation_config.json").unlink()
    for merge in (True, False):
        found = transformers.GenerationConfig.from_pretrained(exported(run, tmp_path / str(merge), merge)).to_dict()
        assert {name: found[name] for name in theirs} == theirs | {"eos_token_id": [0, 7]}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "True")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "True")
    greedy = model.generate(**tokenizer("w1 w2", return_tensors="pt"), max_new_tokens=6, repetition_penalty=1.0)
    (row,) = samestep.load(run.path).predict(["w1 w2"])
    assert row["prediction"] == tokenizer.decode(greedy[0, 2:], skip_special_tokens=True)


@pytest.mark.slow
def test_an_image_export_does_not_name_a_model_that_the_task_has_changed(image, tmp_path):
    run = train(tmp_path / "run", *image, own("OtherPooling"), ONE_STEP).ok()
    done = forked("export", f"ckpt_path={run.path}", f"output={tmp_path / 'model'}").ok()
    about = json.loads((tmp_path / "model/config.json").read_text())
    assert (about["model"], about["custom"], about["based_on"]) == (None, True, "timm/test_resnet")
    assert "marks it as custom" in done.output
    pixels = torch.randn(2, 3, 48, 48)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model/model.onnx").run(None, {"pixels": pixels.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), samestep.load(run.path).task(pixels), atol=1e-4, rtol=1e-4)


def test_an_image_export_names_the_arguments_that_were_implied():
    settings = compose(["model.name=googlenet", "model.pretrained=true", "model.options.init_weights=false"]).model
    theirs = torchvision.models.get_model("googlenet", num_classes=3, **images.arguments(settings, 32))
    assert theirs.transform_input and not theirs.aux_logits


@pytest.mark.slow
def test_a_text_export_is_refused_if_its_reader_would_build_another_model(text, lm, tmp_path):
    wide = train(tmp_path / "wide", *text, *LORA, own("WideHead"), ONE_STEP).ok()
    for merge in (True, False):
        with pytest.raises(UserError, match=r"custom model.*classifier\.0\.bias"):
            exported(wide, tmp_path / "out", merge)
    with pytest.raises(UserError, match="forward changes the model's logits"):
        exported(train(tmp_path / "tempered", *text, own("Tempered"), ONE_STEP).ok(), tmp_path / "out")
    other = train(tmp_path / "other", *lm, *LORA, "model.options.layer_norm_epsilon=0.1", ONE_STEP).ok()
    with pytest.raises(UserError, match="nothing is written"):  # An adapter's reader takes the base's own config.
        exported(other, tmp_path / "out", merge=False)
    assert not (tmp_path / "out").exists()


def test_a_model_from_from_pretrained_trains_with_its_dropout(text, tmp_path):
    expected = train(tmp_path / "expected", *text, own("LoadedToTrain")).ok()
    train(tmp_path / "run", *text, own("Loaded"), probe("Fault", action="SIGTERM", step=1))
    run = train(tmp_path / "run", *text, own("Loaded")).ok()
    assert run.result["digest"] == expected.result["digest"]
    assert (exported(run, tmp_path / "model") / "model.safetensors").exists()


def test_what_is_meant_to_be_in_evaluation_mode_stays_there(text):
    model = started(*text, own("WithTeacher")).model
    assert all(part.training for part in model["student"].modules())
    assert not any(part.training for part in (*model["teacher"].modules(), model["steady"]))
    model = started(own("FrozenInEvalMode"), labels="abc").model
    assert model.classifier[0].training and not model.features[1].training


def test_model_weights_does_not_depend_on_the_text_of_the_task(text, bert, tmp_path):
    weights = doubled(load_file(bert / "model.safetensors"))
    torch.save(weights, tmp_path / "w.pt")
    task = started(*text, own("Commented"), f"model.weights={tmp_path / 'w.pt'}")
    assert distance(task.model.bert.state_dict(), weights) == 0
    wrapped = started(*text, *LORA, f"model.weights={tmp_path / 'w.pt'}").model.bert
    assert torch.equal(wrapped.pooler.dense.base_layer.weight, weights["pooler.dense.weight"])
    task = started(*text, own("WithOwnKey"), "model.weights=IMAGENET1K_V2")
    assert task.card["version"] == "IMAGENET1K_V2" and "IMAGENET" not in describe_model(task)
    with pytest.raises(UserError, match=r"is no \.pth"):
        started(*text, own("Commented"), "model.weights=IMAGENET1K_V2")


def test_a_file_of_weights_must_fit_the_model_or_a_whole_part(tmp_path):
    def resnet(block, classes=3):
        return torchvision.models.ResNet(getattr(torchvision.models.resnet, block), [1, 1, 1, 1], classes)

    def load(model, weights, **options):
        torch.save(weights, tmp_path / "w.pt")
        return first_weights.load_file(model, tmp_path / "w.pt", **options)

    small, large = resnet("BasicBlock"), resnet("Bottleneck")
    one, head = {"conv1.weight": small.conv1.weight}, small.fc.state_dict(prefix="fc.")
    for model, weights in [(small, one), (small, head), (small, large.state_dict()), (large, small.state_dict())]:
        with pytest.raises(UserError, match=r"only \d+ of the model's \d+ tensors are in model\.weights"):
            load(model, weights)
    with pytest.raises(UserError, match="only 1 of"):
        load(small, one, on_pretrained=True)
    assert len(load(small, head, on_pretrained=True)) == 2
    assert len(load(small, resnet("BasicBlock", 7).state_dict())) == len(small.state_dict()) - 2


def test_an_untrained_head_is_not_scored(text, bert, tables, folders, tmp_path):
    save_file(timm.create_model("test_resnet", num_classes=7).state_dict(), tmp_path / "seven.safetensors")
    seven = ["model.name=timm/test_resnet", f"model.weights={tmp_path / 'seven.safetensors'}", f"data.root={folders}"]
    files = [f"input={tables / 'val.csv'}", f"output={tmp_path / 'out.csv'}"]
    for name, *settings in [("eval", *seven), ("predict", *text[:2], f"data.root={tables}", *files)]:
        refused = forked(name, *settings, path=tmp_path / name)
        assert refused.code and "could only guess" in refused.last_line, refused.output
    assert not (tmp_path / "out.csv").exists()


def test_keys_that_would_be_ignored_are_refused(text, folders):
    task = build_task(check(compose([*text, "data.label_column=[label,text]"])))
    with pytest.raises(UserError, match=r"only one of data\.label_column"):
        list(task.describe_data(read_splits(task)[0]))
    job = ["model._target_=own_parts.linear", f"data.root={folders}", "data.image_size=8"]
    assert started(*job).model[1].out_features == 6
    with pytest.raises(UserError, match=r"loads nothing into model\._target_.*set model\.pretrained=false"):
        started(*job, "model.pretrained=true")
    with pytest.raises(UserError, match="is for task=lightning"):
        build_task(check(compose(["data._target_=my.Data"]))).read("train")
