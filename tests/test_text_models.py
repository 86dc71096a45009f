"""What comes with a Hugging Face model: its own code, further chat templates, a date, and a loss over tokens."""

import json
import shutil
from datetime import datetime

import pytest
import torch
import transformers
from conftest import CHAT, random_pairs
from launching import assert_same_run, forked, train
from probes import probe

import samestep
from samestep import cli
from samestep.errors import Untrusted
from samestep.models.settings import TextModelSettings
from samestep.models.text import TextModel
from samestep.processes import INTERRUPTED

OWN_CODE = """
from transformers import BertConfig, BertForSequenceClassification

class OwnConfig(BertConfig):
    model_type = "own"

class OwnModel(BertForSequenceClassification):
    config_class = OwnConfig
"""


def test_the_card_keeps_a_tokenizers_folders_and_cannot_write_outside_its_own(gpt, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt)
    tokenizer.chat_template = {"default": CHAT, "tool_use": "tools"}
    tokenizer.save_pretrained(shutil.copytree(gpt, tmp_path / "model"))
    settings, card = TextModelSettings({"name": str(tmp_path / "model")}), {}
    TextModel(settings, card)
    shutil.rmtree(tmp_path / "model")
    card["files"] |= {str(tmp_path / "absolute"): b"", f"../..{tmp_path}/relative": b""}
    assert TextModel(settings, card).tokenizer.chat_template == {"default": CHAT, "tool_use": "tools"}
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_model_with_code_of_its_own_needs_a_key_and_its_checkpoint_needs_trust(text, bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "model")
    (folder / "own.py").write_text(OWN_CODE)
    named = {"AutoConfig": "own.OwnConfig", "AutoModelForSequenceClassification": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": named}
    (folder / "config.json").write_text(json.dumps(config))
    job, env = [*text, f"model.name={folder}"], {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    refused = train(tmp_path / "refused", *job, env=env)
    assert "set model.trust_remote_code=true" in refused.last_line and "[y/N]" not in refused.output

    job.append("model.trust_remote_code=true")
    stopped = train(tmp_path / "run", *job, probe("Fault", action="SIGTERM", step=1), layout=(2, 1), env=env)
    assert stopped.code == INTERRUPTED and "nothing reads" not in stopped.output, stopped.output
    run = train(tmp_path / "run", *job, layout=(2, 1), env=env).ok()
    with pytest.raises(Untrusted, match="custom code"):
        samestep.load(run.path)
    assert "trust_checkpoint=true" in forked("eval", f"ckpt_path={run.path}", "model.trust_remote_code=true").last_line
    trusted = [f"ckpt_path={run.path}/checkpoints/last.ckpt", "trust_checkpoint=true"]
    scored = forked("eval", *trusted, path=tmp_path / "eval", env=env).ok()
    assert scored.result["val/loss"] == pytest.approx(run.result["val/loss"])
    assert "checked" in forked("export", *trusted, f"output={tmp_path / 'export'}", env=env).ok().output


def _tomorrow(arguments):
    class Later(datetime):
        @classmethod
        def now(cls):
            return datetime(2099, 1, 1 + datetime.now().day % 28)

    transformers.utils.chat_template_utils.datetime = Later
    cli.main(arguments)


def test_a_chat_template_that_prints_the_date_resumes_on_another_day(lm, gpt, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt)
    tokenizer.chat_template = "w{{ strftime_now('%-d') }} " + CHAT
    tokenizer.save_pretrained(shutil.copytree(gpt, tmp_path / "model"))
    chats = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in random_pairs(30, 0)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    job = [*lm, f"model.name={tmp_path / 'model'}", f"data.root={tmp_path}", "trainer.log_every_n_steps=1"]
    unbroken = train(tmp_path / "unbroken", *job).ok()
    assert "prints a date, which is always 2025-01-01" in unbroken.output
    assert train(tmp_path / "run", *job, probe("Fault", action="SIGTERM", step=1)).code == INTERRUPTED
    elsewhere = f"data.cache_dir={tmp_path / 'another node'}"
    assert_same_run(forked("train", *job, elsewhere, path=tmp_path / "run", main=_tomorrow).ok(), unbroken)


def _skipped_by_a_plain_loop(run, gpt):
    """The steps that torch's scaler skips before it takes one, for the mean loss over the run's first batches."""
    model, scaler = transformers.AutoModelForCausalLM.from_pretrained(gpt), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0)
    for skipped, (inputs, targets) in enumerate(torch.load(run.path / "batches.pt")):
        with torch.autocast("cpu", torch.float16):
            loss = torch.nn.functional.cross_entropy(model(**inputs).logits.flatten(0, 1), targets.flatten())
        scaler.scale(loss).backward()
        before = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if scaler.get_scale() == before:
            return skipped


def test_float16_skips_no_more_steps_for_a_loss_over_tokens_than_for_its_mean(lm, gpt, text, tmp_path):
    """A task whose data cannot tell its weight skips one step to learn it."""
    half = ["trainer.precision=16-mixed", "trainer.max_steps=10", "data.global_batch_size=29", "scheduler=constant"]
    still = "+callbacks.still={_target_:samestep.commands.verify.WithoutNoise}"
    run = train(tmp_path / "lm", *lm, *half, still, probe("Batches")).ok()
    assert run.result["train/skipped_steps"] == _skipped_by_a_plain_loop(run, gpt)
    tasks = {"rows": [], "tokens": ["task._target_=odd_tasks.Heavy"]}
    rows, tokens = (train(tmp_path / name, *text, *half, still, *task).ok() for name, task in tasks.items())
    assert tokens.result["train/skipped_steps"] <= rows.result["train/skipped_steps"] + 1


def test_a_loss_scale_that_was_found_for_rows_keeps_its_divisor(lm, tmp_path):
    job = [*lm, "trainer.precision=16-mixed", probe("Divisors")]
    assert train(tmp_path, *job, probe("Fault", action="SIGTERM", step=0)).code == INTERRUPTED
    saved = torch.load(tmp_path / "checkpoints/last.ckpt")
    saved["samestep"]["divides_by_weight"] = False
    torch.save(saved, tmp_path / "checkpoints/last.ckpt")
    train(tmp_path, *job).ok()
    first, *later = map(float, (tmp_path / "divisors0").read_text().split())
    assert first > 12 and set(later) == {12, 5}
