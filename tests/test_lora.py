"""LoRA without the base model: checkpoints, the exported adapter, and what the ranks exchange."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers
from conftest import random_pairs, random_rows
from launching import assert_same_run, forked, train
from probes import probe

import samestep
from samestep.checkpoint import format as checkpoint
from samestep.errors import UserError
from samestep.processes import INTERRUPTED

LORA = ["model.lora=true", "model.lora_options.r=2", "optimizer.lr=0.05"]
SMALL, WHOLE = "checkpoint.trainable_only=true", "checkpoint.trainable_only=false"
DDP = "trainer.deterministic=false"
PROMPTS = [prompt for prompt, _ in random_pairs(11, 11)]


@pytest.fixture(scope="module")
def base(gpt, tmp_path_factory):
    """With a file that is large enough to be packed, as a real tokenizer's is."""
    folder = shutil.copytree(gpt, tmp_path_factory.mktemp("base") / "gpt")
    with (folder / "chat_template.jinja").open("a") as file:
        file.write("{# " + "remark " * 30_000 + "#}")
    return folder


@pytest.fixture(scope="module")
def job(lm, base):
    return [*lm, f"model.name={base}", *LORA]


@pytest.fixture(scope="module")
def whole(job, tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), *job, WHOLE, layout=(2, 1)).ok()


@pytest.fixture(scope="module")
def small(job, tmp_path_factory):
    """It has been stopped and resumed."""
    path = tmp_path_factory.mktemp("small")
    assert train(path, *job, SMALL, probe("Fault", action="SIGTERM", step=1), layout=(2, 1)).code == INTERRUPTED
    return train(path, *job, SMALL, layout=(2, 1)).ok()


def test_a_checkpoint_of_the_adapters_resumes_bit_for_bit_and_predicts(small, whole, base):
    assert (small.result["digest"], small.lines) == (whole.result["digest"], whole.lines)
    assert set(small.weights) == {name for name in whole.weights if "lora_" in name}
    about = small.checkpoint()["samestep"]
    assert whole.checkpoint()["samestep"]["base"] is None
    assert about["base"]["source"]["model.name"] == str(base)
    assert set(about["base"]["digests"]) == set(whole.weights) - set(small.weights)
    last = small.path / "checkpoints/last.ckpt"
    assert last.stat().st_size < 200_000
    assert checkpoint.load(last)["samestep"]["card"] == whole.checkpoint()["samestep"]["card"]
    assert samestep.load(small.path).predict(PROMPTS) == samestep.load(whole.path).predict(PROMPTS)


def test_another_base_is_refused_and_a_moved_one_is_found(small, job, base, tmp_path):
    moved = shutil.move(base, tmp_path / "moved")
    try:
        with pytest.raises(UserError, match=f"holds only the trained weights, and needs model.name={base}"):
            samestep.load(small.path)
        last = f"ckpt_path={small.path}/checkpoints/last.ckpt"
        scored = forked("eval", last, f"model.name={moved}", path=tmp_path / "eval").ok()
        assert scored.result["val/loss"] == pytest.approx(small.result["val/loss"], rel=1e-6)
        weights = safetensors.torch.load_file(shutil.copytree(moved, base) / "model.safetensors")
        weights["transformer.h.1.mlp.c_fc.weight"][3, 3] += 1e-4
        safetensors.torch.save_file(weights, base / "model.safetensors", {"format": "pt"})
        for more in ([last], [f"init_from={small.path}"]):
            refused = train(tmp_path / "run", *job, *more, "trainer.max_epochs=3").last_line
            assert "not the one it was trained on: model.transformer.h.1.mlp.c_fc.base_layer.weight" in refused
    finally:
        shutil.copytree(moved, base, dirs_exist_ok=True)


def test_init_from_takes_the_base_and_the_adapters(small, whole, job, tmp_path):
    started = train(tmp_path, *job, f"init_from={small.path}", "trainer.max_steps=1", probe("Record")).ok()
    torch.testing.assert_close(torch.load(started.path / "first.pt"), whole.checkpoint("best")["state_dict"])


def test_no_frozen_weight_is_exchanged(whole, job, tmp_path):
    trained = sum(weight.numel() for name, weight in whole.weights.items() if "lora_" in name)
    job = [*job, DDP, "trainer.max_steps=1"]
    seeded = train(tmp_path / "seeded", *job, probe("Sent"), layout=(2, 1)).ok()
    sent = json.loads((seeded.path / "sent0").read_text())  # from the start of the fit to the end of its first step
    assert 2 * trained <= sum(sent) < 2 * trained + 20
    unseeded = train(tmp_path / "unseeded", *job, probe("Sent", drift="true"), layout=(2, 1)).ok()
    assert sum(json.loads((unseeded.path / "sent0").read_text())) == sum(sent) + 44 * 16  # the one that differs


def test_peft_gives_our_predictions(small, base, tmp_path):
    forked("export", f"ckpt_path={small.path}", f"output={tmp_path / 'adapter'}", "export.merge=false").ok()
    assert not (tmp_path / "adapter/model.safetensors").exists()
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")

    def answers():
        asked = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
        written = [model.generate(**each, max_new_tokens=6)[0, each.input_ids.shape[1] :] for each in asked]
        return tokenizer.batch_decode(written, skip_special_tokens=True)

    assert answers() == [row["prediction"] for row in samestep.load(small.path).predict(PROMPTS)]
    with model.disable_adapter():
        assert answers() != [row["prediction"] for row in samestep.load(small.path).predict(PROMPTS)]


@pytest.mark.slow
def test_a_classifier_on_a_base_in_bfloat16(text, bert, tmp_path):
    job = [*text, *LORA, "model.base_dtype=bfloat16", "trainer.precision=bf16-mixed", "model.ema_decay=0.5"]
    assert "Set trainer.precision=bf16-mixed" in train(tmp_path / "32", *job, "trainer.precision=32-true").last_line
    whole = train(tmp_path / "whole", *job, WHOLE).ok()
    types = {("lora_" in name or "classifier" in name, weight.dtype) for name, weight in whole.weights.items()}
    assert types == {(True, torch.float32), (False, torch.bfloat16)}
    train(tmp_path / "run", *job, WHOLE, probe("Fault", action="SIGTERM", step=0))
    train(tmp_path / "run", *job, SMALL, probe("Fault", action="SIGTERM", step=3))
    assert train(tmp_path / "run", *job).ok().result["digest"] == whole.result["digest"]

    folder, texts = tmp_path / "adapter", [text for text, _ in random_rows(11, 1)]
    forked("export", f"ckpt_path={whole.path}", f"output={folder}", "export.merge=false").ok()
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bert, config=config)
    model = peft.PeftModel.from_pretrained(model, folder)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    confidences, classes = model(**inputs).logits.softmax(1).max(1)
    ours = samestep.load(whole.path).predict(texts)
    assert [config.id2label[each] for each in classes.tolist()] == [row["prediction"] for row in ours]
    assert confidences.tolist() == pytest.approx([row["confidence"] for row in ours], abs=0.01)


@pytest.mark.slow
def test_under_fsdp_with_adapters_on_the_head(job, tmp_path):
    job = [*job, "model.lora_options.target_modules=[c_attn,lm_head]", "trainer.precision=64-true", SMALL]
    alone = train(tmp_path / "alone", *job, layout=(1, 2)).ok()
    for step, strategy in [(0, "ddp"), (2, "fsdp")]:
        stop = probe("Fault", action="SIGTERM", step=step)
        assert train(tmp_path / "run", *job, f"strategy={strategy}", stop, layout=(2, 1)).code == INTERRUPTED
    assert_same_run(train(tmp_path / "run", *job, "strategy=fsdp", layout=(2, 1)).ok(), alone, 1e-9)
    halved = ["trainer.precision=bf16-mixed", "model.base_dtype=bfloat16", "strategy=fsdp", "trainer.max_steps=1"]
    run = train(tmp_path / "halved", *job, *halved, layout=(2, 1)).ok()
    assert run.series()[0][1] == pytest.approx(alone.series()[0][1], rel=0.02)


def test_what_cannot_be_left_out_is_named(job, lm, tmp_path):
    changed = train(tmp_path / "changed", *job, SMALL, probe("Fault", action="drift", step=1))
    assert "leaves out model.transformer.wte.weight, which has changed" in changed.last_line
    run = train(tmp_path / "all", *lm, SMALL, "trainer.max_steps=1").ok()
    assert "trainable_only has no effect" in run.output
    refused = forked("export", f"ckpt_path={run.path}", f"output={tmp_path / 'out'}", "export.merge=false")
    assert "is for a run with model.lora=true" in refused.last_line and not (tmp_path / "out").exists()
