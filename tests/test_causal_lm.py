"""The language model, judged against transformers in one process."""

import csv
import json
import math

import pytest
import torch
import transformers
from conftest import CHAT, random_pairs, write_table
from launching import assert_same_run, forked, train
from probes import probe

import samestep
from samestep.config.compose import compose
from samestep.errors import UserError
from samestep.run.tasks import build_task

TALK = [("user", "w1 w2"), ("assistant", "w3"), ("user", "w3"), ("assistant", "w5 w6")]
MESSAGES = [{"role": role, "content": content} for role, content in TALK]


@pytest.fixture(scope="module")
def run(lm, tmp_path_factory):
    return train(tmp_path_factory.mktemp("lm"), *lm, "trainer.max_epochs=12", layout=(3, 1)).ok()


def exported(run, folder):
    forked("export", f"ckpt_path={run.path / 'checkpoints' / 'last.ckpt'}", f"output={folder}").ok()
    return transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def perplexity(model, tokenizer, rows):
    total = count = 0
    for prompt, completion in rows:
        asked, answer = tokenizer(prompt).input_ids, [*tokenizer(completion).input_ids, tokenizer.eos_token_id]
        loss = model(torch.tensor([asked + answer]), labels=torch.tensor([[-100] * len(asked) + answer])).loss
        total, count = total + loss.item() * len(answer), count + len(answer)
    return math.exp(total / count)


def test_perplexity_equals_transformers_and_falls(run, tmp_path):
    expected = perplexity(*exported(run, tmp_path / "model"), random_pairs(11, 11))
    alone = forked("eval", f"ckpt_path={run.path / 'checkpoints' / 'last.ckpt'}", path=tmp_path / "eval").ok()
    assert [run.result["val/perplexity"], alone.result["val/perplexity"]] == pytest.approx([expected] * 2, rel=1e-5)
    assert expected < run.series("val/perplexity")[0][1] / 2


def test_predict_the_export_and_python_generate_alike(run, pairs, tmp_path):
    last, output = run.path / "checkpoints" / "last.ckpt", tmp_path / "out.csv"
    forked("predict", f"ckpt_path={last}", f"input={pairs / 'val.csv'}", f"output={output}", ranks=2).ok()
    model, tokenizer = exported(run, tmp_path / "model")
    prompts, expected = [prompt for prompt, _ in random_pairs(11, 11)], []
    for prompt in prompts:
        tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=6)[0, len(prompt.split()) :]
        expected.append(tokenizer.decode(tokens, skip_special_tokens=True))
    rows, own = list(csv.DictReader(output.open())), samestep.load(last).predict(prompts)
    assert [row["prediction"] for row in rows] == [row["prediction"] for row in own] == expected
    assert [float(row["confidence"]) for row in rows] == pytest.approx([row["confidence"] for row in own], abs=1e-4)
    assert len(set(expected)) > 3


@pytest.mark.slow
def test_lora_trains_only_its_adapters_survives_fsdp_and_is_merged(lm, gpt, pairs, tmp_path):
    job = [*lm, "model.lora=true", "model.lora_options.r=2", "trainer.precision=64-true"]
    plain = train(tmp_path / "plain", *job, probe("Record"), layout=(1, 2)).ok()
    first = torch.load(plain.path / "first.pt")
    moved = [name for name, value in plain.weights.items() if not torch.equal(value, first[name])]
    assert len(moved) == 16 and all("lora_" in name for name in moved)
    sharded = train(tmp_path / "fsdp", *job, "strategy=fsdp", layout=(2, 1)).ok()
    assert_same_run(sharded, plain, 1e-9)
    model, tokenizer = exported(sharded, tmp_path / "model")
    assert not any("lora" in name for name in model.state_dict())
    assert perplexity(model, tokenizer, random_pairs(11, 11)) == pytest.approx(plain.result["val/perplexity"], rel=1e-5)
    for strategy, ranks in [("fsdp", 2), ("auto", 1)]:
        files = [f"input={pairs / 'val.csv'}", f"output={tmp_path / strategy}.csv"]
        forked("predict", f"ckpt_path={sharded.path}", *files, f"strategy={strategy}", ranks=ranks).ok()
    texts = [[row[1] for row in csv.reader((tmp_path / f"{name}.csv").open())] for name in ("fsdp", "auto")]
    assert texts[0] == texts[1]


def targets(lm, path, *settings, template=None):
    """For each sample, the words that the model is asked to predict."""
    task = build_task(compose([*lm, f"data.root={path}", *settings]))
    task.source.tokenizer.chat_template = template or CHAT
    samples = task.read("train")
    _, wanted = samples.collate([samples.load(index, False) for index in range(len(samples))])
    return [task.source.tokenizer.decode(row[row >= 0]) for row in wanted]


def test_only_answers_are_targets(lm, tmp_path):
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": MESSAGES}))
    write_table(tmp_path / "chats.csv", [[json.dumps(MESSAGES)]], ["messages"])
    assert targets(lm, tmp_path / "chats.jsonl") == ["w3 <end> w5 w6 <end>"]
    thinking = CHAT.replace("{{ m.content }}", "{{ 'w9 ' * loop.last * (m.role != 'user') }}{{ m.content }}")
    assert targets(lm, tmp_path / "chats.csv", template=thinking) == ["w3 <end> w9 w5 w6 <end>"]
    write_table(tmp_path / "pairs.csv", [("w1 w2", "w3 w4", "x")], ("Prompt", "Completion", "text"))
    assert targets(lm, tmp_path / "pairs.csv") == ["w3 w4 <end>"]
    assert targets(lm, write_table(tmp_path / "texts.csv", [("w1 w2 w3", "a")])) == ["w2 w3 <end>"]


def test_running_text_is_cut_into_windows_and_loses_no_token(lm, tmp_path):
    (tmp_path / "train.txt").write_text("w0 w1 w2\n\nw3 w4\nw5 w6 w7\n")
    assert targets(lm, tmp_path, "data.max_length=4") == ["w1 w2 w3", "w4 w5 w6", "w7"]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"question": "w1", "answer": "w2"}, "It has: 'question', 'answer'"),
        ({"messages": [{"speaker": "human", "said": "w1"}]}, "is not a list of"),
        ({"messages": MESSAGES[:1]}, "no answer to learn from"),
        ({"prompt": "w1 " * 200, "completion": "w2"}, "raise data.max_length"),
    ],
)
def test_bad_data_is_refused_with_its_cause(lm, row, words, tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps(row))
    with pytest.raises(UserError, match=words):
        targets(lm, tmp_path)
