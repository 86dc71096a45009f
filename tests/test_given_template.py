"""model.chat_template, judged against transformers' own rendering."""

import json

import pytest
import torch
import transformers
from chat_templates import LLAMA, PLAIN, save_model
from launching import forked, train

import samestep
from samestep.config.checks import check
from samestep.config.compose import compose
from samestep.errors import UserError
from samestep.run.tasks import build_task

CHATS = [[{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n + 1}."}] for n in range(12)]
IN_WORDS = "{% for m in messages %}{{ m.role }}: {{ m.content + eos_token }}{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"  # noqa: E501


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"), None)


@pytest.fixture(scope="module")
def instruct(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("instruct"), LLAMA)


@pytest.fixture(scope="module")
def job(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("chats")
    for name, chats in [("train", CHATS[:8]), ("val", CHATS[8:])]:
        (root / f"{name}.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return ["task=causal_lm", f"model.name={base}", f"data.root={root}", "data.global_batch_size=4"]


@pytest.fixture(scope="module")
def config(job):
    return compose([*job, "model.chat_template=x"])


def first_row(config, template, **settings):
    task = build_task(config.replace({"model.chat_template": template and str(template), **settings}))
    samples = task.read("train")
    return task, samples.arrays["tokens"][samples.load(0, False)[0]].tolist()


def rendered(base, template):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    return tokenizer.apply_chat_template(CHATS[0], chat_template=template, return_dict=False)


@pytest.mark.parametrize(
    ("name", "content", "template"),
    [
        ("a.jinja", PLAIN, PLAIN),
        ("from windows.txt", "\ufeff" + PLAIN.replace("\n", "\r\n"), PLAIN),
        ("tokenizer_config.json", json.dumps({"chat_template": PLAIN}), PLAIN),
        ("several.json", json.dumps({"chat_template": [{"name": "default", "template": PLAIN}]}), PLAIN),
        ("words", IN_WORDS, IN_WORDS),
    ],
)
def test_a_file_wins_over_the_models_own_template(config, base, instruct, tmp_path, name, content, template):
    (tmp_path / name).write_bytes(content.encode())
    for model in (base, instruct):
        task, tokens = first_row(config, tmp_path / name, **{"model.name": str(model)})
        assert tokens == rendered(base, template)
        stops = task.source.tokenizer.convert_ids_to_tokens(task.card["stops"])
        assert stops == ["</s>", "<close>"][: 1 + (template == PLAIN)]


def test_a_model_gives_its_template_and_a_prompt_that_is_not_written_with_it_is_named(config, base, pairs, tmp_path):
    other = save_model(tmp_path, PLAIN)
    assert first_row(config, other)[1] == rendered(base, PLAIN)
    task, _ = first_row(config, other, **{"data.root": str(pairs)})
    assert f"warning: model.chat_template={other} is not trained on" in next(task.describe_data({}))


def test_markers_that_are_no_tokens_are_named(config, tmp_path):
    (tmp_path / "a.jinja").write_text(IN_WORDS.replace("{{ m.role }}: ", "<open>[turn]").replace("'assistant: '", "''"))
    task, _ = first_row(config, tmp_path / "a.jinja")
    assert "a.jinja writes [turn], which the tokenizer" in next(task.describe_data({}))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", "has no chat template"),
        (b"\xff\xfe{\x00", "in UTF-8"),
        (b"{% for m in messages %}{{ m.content }}", "refuses the chat: Unexpected end of template"),
        (b"### Instruction: {instruction}", "does not render the content"),
        (PLAIN.replace("<close>", "<|eot_id|>").encode(), r"has no token <\|eot_id\|>"),
    ],
)
def test_a_bad_template_is_refused_by_its_key(config, tmp_path, content, words):
    if content is not None:
        (tmp_path / "a.jinja").write_bytes(content)
    with pytest.raises(UserError, match=f"model.chat_template={tmp_path}/a.jinja: .*{words}"):
        first_row(config, tmp_path / "a.jinja")


def test_models_and_tasks_that_do_not_fit_are_refused_by_the_key(config, base, gpt):
    with pytest.raises(UserError, match=r"model.chat_template=.*has no token <end>"):
        first_row(config, gpt)
    with pytest.raises(UserError, match=r"model.chat_template=.*it has no chat template"):
        first_row(config, base)
    with pytest.raises(UserError, match=r"no chat template. Give one with model.chat_template"):
        first_row(config, None)
    with pytest.raises(UserError, match=r"model.chat_template is for task=causal_lm"):
        check(compose(["task=text_classification", "model.chat_template=a.jinja"]))


def test_a_stored_config_chooses_no_file_to_read(config, tmp_path):
    (tmp_path / "private.jinja").write_text(PLAIN)
    task = build_task(config.replace({"model.chat_template": str(tmp_path / "private.jinja")}), {"format": "chat"})
    assert task.source.tokenizer.chat_template is None


@pytest.mark.slow
def test_the_checkpoint_holds_the_template_for_all_that_follows(job, base, tmp_path):
    file, run = tmp_path / "a.jinja", tmp_path / "run"
    file.write_text(PLAIN)
    job = [*job, "scheduler=constant", "optimizer.lr=1e-2", "task.max_new_tokens=4"]
    given = [*job, f"model.chat_template={file}"]
    whole = train(tmp_path / "whole", *given, "trainer.max_epochs=2").ok()
    train(run, *given).ok()
    file.write_text(IN_WORDS)
    assert f"model.chat_template={file} has changed" in train(run, *given, "trainer.max_epochs=2").last_line
    file.unlink()
    resumed = train(run, *given, "trainer.max_epochs=2").ok()
    assert resumed.result["digest"] == whole.result["digest"]
    train(tmp_path / "next", *job, f"init_from={run}").ok()
    assert samestep.load(tmp_path / "next").task.source.tokenizer.chat_template == PLAIN

    forked("export", f"ckpt_path={run}", f"output={tmp_path / 'out'}").ok()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == PLAIN
    assert tokenizer.convert_tokens_to_ids("<close>") in model.generation_config.eos_token_id
    prompt = tokenizer.apply_chat_template(CHATS[9][:1], add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        written = model.generate(**prompt, max_new_tokens=4)[0, prompt["input_ids"].shape[1] :]
    expected = tokenizer.decode(written, skip_special_tokens=True)
    assert samestep.load(run).predict([CHATS[9]])[0]["prediction"] == expected
