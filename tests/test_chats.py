"""Chats in the shapes in which they are published, judged against the tokenizer's own `apply_chat_template`."""

import functools
import json
import random
from itertools import groupby

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from chat_templates import GLM, LLAMA, PLAIN, QWEN, save_model
from conftest import write_table
from launching import train

import samestep
from samestep.config.compose import compose
from samestep.data.digests import digest
from samestep.data.samples import origin
from samestep.data.text.samples import list_source
from samestep.errors import UserError
from samestep.run.tasks import build_task

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KETTLE = {"type": "function", "function": {"name": "boil", "parameters": {"litres": {"type": "number"}}}}
CALL = {"id": "a1", "type": "function", "function": {"name": "boil", "arguments": {"litres": 1.5, "cups": 2}}}


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def tea(calling):
    return [user("Tea?"), calling, {"role": "tool", "tool_call_id": "a1", "content": "hot"}, assistant("Ready.")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda template, starts=False: save_model(tmp_path_factory.mktemp("lm"), template, starts))


@pytest.fixture(scope="module")
def config():
    return compose(["task=causal_lm", "data.max_length=null"])


@pytest.fixture
def read(model, config, tmp_path_factory):
    """It gives the task and its training split. `rows` are those of a JSONL file, or the path of the data."""

    def read(rows, template=PLAIN, starts=False, settings=None):
        root = rows
        if isinstance(rows, list):
            root = tmp_path_factory.mktemp("chats")
            (root / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        name = template if template == SMOL else str(model(template, starts))
        task = build_task(config.replace({"model.name": name, "data.root": str(root), **(settings or {})}))
        return task, task.read("train")

    return read


def rows_of(samples):
    """Also of those that are left out, for they have no target."""
    samples = origin(samples)
    spans = (samples.load(index, False)[0] for index in range(len(samples)))
    return [(samples.arrays["tokens"][span].tolist(), samples.arrays["types"][span].tolist()) for span in spans]


def shown(found):
    """Each row as text, with its targets between « and »."""
    task, samples = found
    texts = []
    for tokens, flags in rows_of(samples):
        runs = groupby(zip(tokens, flags, strict=True), key=lambda pair: pair[1])
        pieces = [(flag, task.source.tokenizer.decode([token for token, _ in run])) for flag, run in runs]
        texts.append("".join(f"«{text}»" if flag else text for flag, text in pieces))
    return texts


def prompts(task, batch):
    both = zip(batch[0]["input_ids"], batch[0]["attention_mask"], strict=True)
    return [task.source.tokenizer.decode(tokens[mask == 1]) for tokens, mask in both]


def prompts_in(task, path):
    samples = task.read_inputs(str(path))
    return prompts(task, samples.collate([samples.load(index, False) for index in range(len(samples))]))


TEA = (
    f"<s><open>system\nDay: 2025\n{json.dumps(KETTLE, indent=2)}\n<close><open>user\nTea?<close><open>assistant\n"
    '«{"name": "boil", "parameters": {"litres": 1.5, "cups": 2}}<wait>»<open>ipython\n"hot"<close>'
    "<open>assistant\n«Ready.<close>»"
)
HELLO = "<open>user\nHi<close>\n<open>assistant\n«Hello<close>\n»"


def test_a_tool_call_is_the_same_target_in_every_spelling(read, tmp_path):
    flat = CALL["function"]
    as_text = CALL | {"function": flat | {"arguments": json.dumps(flat["arguments"], separators=(",", ":"))}}
    sharegpt = [("human", "Tea?"), ("function_call", json.dumps(flat)), ("observation", "hot"), ("gpt", "Ready.")]
    legacy = [user("Tea?"), assistant(None, function_call=as_text["function"]), {"role": "function", "content": "hot"}]
    rows = [
        {"messages": tea(assistant("", tool_calls=[CALL])), "tools": [KETTLE]},
        {"messages": tea(assistant(None, tool_calls=[CALL])), "tools": json.dumps([KETTLE])},
        {"messages": tea({"role": "assistant", "tool_calls": [as_text]}), "tools": [json.dumps(KETTLE)]},
        {"messages": tea(assistant("", tool_calls=json.dumps([flat]))), "tools": [KETTLE]},
        {"messages": [*legacy, assistant("Ready.")], "functions": [KETTLE["function"]]},
        {"messages": [{"from": role, "value": value} for role, value in sharegpt], "tools": json.dumps([KETTLE])},
    ]
    found = read(rows, LLAMA, starts=True)
    assert shown(found) == [TEA] * len(rows)
    cells = [(spell(rows[1]["messages"]), spell([KETTLE])) for spell in (json.dumps, repr)]
    assert shown(read(write_table(tmp_path / "train.csv", cells, ("messages", "tools")), LLAMA)) == [TEA] * 2


def test_arguments_are_given_as_text_to_a_template_that_wants_text(read):
    joining = GLM.replace("call.function.arguments | tojson", "call.function.arguments")
    (text,) = shown(read([{"messages": tea(assistant(None, tool_calls=[CALL]))}], joining))
    assert '«\nboil{"litres": 1.5, "cups": 2}<|tool|>»' in text


def test_the_nulls_that_parquet_adds_are_dropped_and_those_of_the_data_stay(read, tmp_path):
    lamp = {"type": "function", "function": {"name": "light", "parameters": {"room": {"type": "string"}}}}
    light = {"type": "function", "function": {"name": "light", "arguments": {"room": "hall"}}}
    rows = [
        {"messages": tea(assistant(None, tool_calls=[CALL])), "tools": [KETTLE]},
        {"messages": tea(assistant(None, tool_calls=[light])), "tools": [lamp]},
        {"messages": [user("Hi"), assistant("Hello")], "tools": None},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train.parquet")
    found = read(tmp_path / "train.parquet", LLAMA)
    assert shown(found) == shown(read(rows, LLAMA)) and shown(found)[0] == TEA
    assert found[1].notes()[0].startswith("2 rows of train.parquet have null fields")

    light["function"]["arguments"]["colour"] = None
    features = datasets.Features({name: datasets.List(datasets.Json()) for name in ("messages", "tools")})
    datasets.Dataset.from_list(rows, features=features).to_parquet(tmp_path / "json.parquet")
    for source in (rows, tmp_path / "json.parquet"):
        assert '{"room": "hall", "colour": null}' in shown(read(source, LLAMA))[1]


def test_every_shape_of_a_plain_chat_gives_the_same_row(read, tmp_path):
    parts = [{"type": "text", "text": "Hel"}, {"type": "output_text", "text": "lo", "image_url": None}]
    for row in [
        {"messages": [user([{"type": "text", "text": "Hi"}]), assistant(parts)]},
        {"messages": [user("Hi"), assistant(None, refusal="Hello", tool_calls=[])]},
        {"conversations": [{"from": "human", "value": "Hi", "weight": 0.0}, {"from": "gpt", "value": "Hello"}]},
        {"conversation": [{"role": "Human", "content": "Hi"}, {"role": "model", "content": "Hello"}]},
        {"prompt": [user("Hi")], "completion": [assistant("Hello")]},
        {"prompt": [user("Hi")], "completion": "Hello"},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"messages": [user("Hi"), assistant("Hello", function_call={"name": None})], "tools": "{}", "functions": False},
    ]:
        assert shown(read([row])) == [HELLO], row
    assert shown(read([{"prompt": "Hi", "completion": "Hello"}], settings={"task.format": "chat"})) == [HELLO]
    cells = [(json.dumps([user("Hi")]), json.dumps([assistant("Hello")]))]
    assert shown(read(write_table(tmp_path / "train.csv", cells, ("prompt", "completion")))) == [HELLO]


def test_a_content_that_is_a_number_stays_as_it_was_typed(read, tmp_path):
    turns = '[{"role": "user", "content": 7}, {"role": "assistant", "content": 1.50}]'
    (tmp_path / "train.jsonl").write_text(f'{{"messages": {turns}}}')
    assert shown(read(tmp_path)) == [HELLO.replace("Hi", "7").replace("Hello", "1.50")]


@pytest.mark.parametrize(
    "result", [{"degrees": 90}, 90, [], [{"type": "file", "name": "a"}], [{"type": "text", "text": "a", "page": 2}]]
)
def test_a_result_that_is_no_text_is_rendered_once(read, result):
    turns = tea(assistant("", tool_calls=[CALL]))
    turns[2]["content"] = result
    assert f"<open>ipython\n{json.dumps(result)}<close>" in shown(read([{"messages": turns}], LLAMA))[0]
    dropping = QWEN.replace(
        "'<open>user\\n<result>' + m.content", "'<result>' + (m.content if m.content is string else '')"
    )
    for template in (QWEN, dropping):
        assert f"<result>{json.dumps(result)}</result>" in shown(read([{"messages": turns}], template))[0]


def test_a_prompt_that_only_looks_like_messages_stays_a_text(read):
    for records, template in [
        ([{"role": "nurse", "name": "A"}], PLAIN),
        ([{"role": "nurse", "content": "A"}], PLAIN),
        ([{"from": "Oslo", "value": 3}], PLAIN),
        ([user("Hi")], None),
    ]:
        text = json.dumps(records)
        assert shown(read([{"prompt": text, "completion": "1"}], template)) == [f"{text}«1</s>»"]
    text = json.dumps([{"from": "Oslo", "value": 3}])
    task, _ = found = read([{"prompt": text, "completion": text}], settings={"task.format": "chat"})
    assert shown(found) == [HELLO.replace("Hi", text).replace("Hello", text)]
    assert prompts(task, task.batch_of([text])) == [f"<open>user\n{text}<close>\n<open>assistant\n"]


def test_predict_takes_a_prompt_from_any_column_of_a_file_or_key_of_a_dict(read, tmp_path):
    task, _ = read([{"messages": [user("Hi"), assistant("Hello")]}])
    asked = HELLO.partition("«")[0]
    for rows in [
        [{"messages": [user("Hi")]}, {"prompt": "Hi"}, {"text": "Hi"}],
        [{"conversation": [user("Hi"), assistant("Hello")], "text": "Hi Hello"}],
        [{"instruction": "Hi", "output": "Hello", "text": "Hi Hello"}],
    ]:
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        assert prompts_in(task, tmp_path / "in.jsonl") == prompts(task, task.batch_of(rows)) == [asked] * len(rows)
    for other in ("conversation", "instruction"):
        assert prompts_in(task, write_table(tmp_path / "in.csv", [("Hi", "7")], ("text", other))) == [asked]
    row = {"instruction": "Add.", "context": ["1", "2"], "system_prompt": "Obey."}
    expected = "<open>system\nObey.<close>\n" + asked.replace("Hi", "Add.\n\n1\n\n2")
    assert prompts(task, task.batch_of([row])) == [expected]
    pair = {"prompt": "a", "completion": "b"}
    task, _ = read([pair])
    assert prompts(task, task.batch_of([pair, {"text": "a"}])) == ["a", "a"]


def test_a_greeting_stays_context_behind_the_system_column(read):
    (text,) = shown(read([{"messages": [assistant("Welcome"), user("Hi"), assistant("Hello")], "system": "Obey."}]))
    assert text == f"<open>system\nObey.<close>\n<open>assistant\nWelcome<close>\n{HELLO}"


def test_a_template_that_renders_only_parts_is_given_parts(read):
    template = """{% for m in messages %}<open>{{ m.role }}
{% for part in m.content %}{{ part.text }}{% endfor %}<close>
{% endfor %}{% if add_generation_prompt %}<open>assistant
{% endif %}"""
    parts = [turn([{"type": "text", "text": text}]) for turn, text in [(user, "Hi"), (assistant, "Hello")]]
    assert shown(read([{"messages": parts}, {"messages": [user("Hi"), assistant("Hello")]}], template)) == [HELLO] * 2


def test_a_turn_with_weight_zero_or_in_the_prompt_is_context_only(read):
    turns = [user("2+2?"), assistant("5", weight=0), user("No."), assistant("4", weight=1)]
    expected = (
        "<open>user\n2+2?<close>\n<open>assistant\n5<close>\n<open>user\nNo.<close>\n<open>assistant\n«4<close>\n»"
    )
    found = read([{"messages": turns}])
    assert shown(found) == [expected]
    turns[1] = assistant(5)
    assert shown(read([{"prompt": turns[:3], "completion": turns[3:]}])) == [expected]


def test_the_model_learns_the_reasoning_that_the_template_keeps(read):
    inline = [user("A"), assistant("<think>\nx\n</think>\n\nB"), user("C"), assistant("<think>\ny\n</think>\n\nD")]
    apart = [user("A"), assistant("B", reasoning_content="x"), user("C"), assistant("D", thinking="y")]
    found = read([{"messages": inline}, {"messages": apart}], QWEN)
    first = "<open>user\nA<close>\n<open>assistant\n«B<close>\n»"
    assert shown(found) == [f"{first}<open>user\nC<close>\n<open>assistant\n«<think>\ny\n</think>\n\nD<close>\n»"] * 2
    note = "2 rows of train.jsonl have reasoning in earlier turns, which the chat template leaves out"
    assert note in found[1].notes()


def test_an_answer_that_opens_with_a_tag_keeps_it_in_mid_chat(read):
    for answer in ("<b>B</b>", "<think>B"):
        (text,) = shown(read([{"messages": [user("A"), assistant(answer), user("C"), assistant("D")]}], QWEN))
        assert f"<open>assistant\n«{answer}<close>\n»" in text


def test_options_of_the_template_are_honoured(read):
    row = {"messages": [user("Hi"), assistant("Hello")], "chat_template_kwargs": {"enable_thinking": False}}
    task, _ = found = read([row], QWEN)
    prompt = "<open>user\nHi<close>\n<open>assistant\n<think>\n\n</think>\n\n"
    assert shown(found) == [f"{prompt}«Hello<close>\n»"] and prompts(task, task.batch_of([row])) == [prompt]


def test_what_is_ignored_is_counted(read):
    rows = [
        {"messages": [user("Hi", name="Ann", weight=1), assistant("Hello", score=3)]},
        {"messages": [assistant("Welcome"), user("Hi", name="Bo"), assistant("")]},
        {"messages": [system("Mine"), user("Hi"), assistant("Hello")], "system": "Other"},
        {"messages": [user("Hi"), {"role": "asistant", "content": "Hello"}, assistant("Hi", thinking=False)]},
        {"messages": [user("Hi"), assistant("Hello")], "tools": ["hammer"], "system": {"os": "linux"}},
    ]
    notes = "\n".join(read(rows)[1].notes())
    for words in [
        "2 rows of train.jsonl have turns with the key 'name', which the chat template does not use",
        "turns with the key 'score'",
        "give the weight 1 to a turn that is not the assistant's",
        "open with an assistant turn",
        "have an empty answer",
        "have a system message of their own",
        "the unknown role 'asistant'",
        "whose key 'thinking' holds no text",
        "a column tools that holds no JSON objects",
        "a column system that holds no text",
    ]:
        assert words in notes
    naming = PLAIN.replace("m.role +", "m.role + (m.name or '') +")
    assert "'name'" not in "\n".join(read(rows, naming)[1].notes())


NO_SYSTEM = PLAIN.replace("in messages", "in messages if m.role != 'system'")
NO_REASONING = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
NO_ARGUMENTS = GLM.replace(" + call.function.arguments | tojson", "")
BROKEN_CALL = {"function": {"name": "boil", "arguments": '{"litres": '}}


@pytest.mark.parametrize(
    ("template", "turns", "more", "words"),
    [
        (PLAIN, tea(assistant("", tool_calls=[CALL])), {}, "drops the tool call of turn 2 (assistant). Choose a model"),
        (PLAIN, tea(assistant(None, tool_calls=[CALL])), {}, "drops the tool call of turn 2"),
        (PLAIN, [user("A"), assistant("B")], {"tools": [KETTLE]}, "drops the row's tools"),
        (PLAIN, [user("A"), assistant("B", thinking="x"), user("C"), assistant("D")], {}, "the reasoning of turn 2"),
        (NO_REASONING, [user("A"), assistant("<think>x</think>B")], {}, "drops the reasoning of turn 2"),
        (NO_SYSTEM, [system("A"), user("A"), assistant("B")], {}, "drops the content of turn 1 (system)"),
        (NO_ARGUMENTS, tea(assistant("", tool_calls=[CALL])), {}, "drops the arguments of turn 2"),
        (QWEN, [user("A"), assistant("Well <think>x</think>B")], {}, "drops the content of turn 2"),
        (LLAMA, tea(assistant("At once.", tool_calls=[CALL])), {}, "drops the content of turn 2 (assistant)"),
        (LLAMA, tea(assistant("", tool_calls=[CALL, CALL])), {}, "refuses the chat: one call at a time"),
        (LLAMA, tea(assistant("", tool_calls=[BROKEN_CALL])), {}, "of a tool call are not a JSON object"),
        (PLAIN, [user([{"type": "image_url", "image_url": {}}]), assistant("B")], {}, "part of type 'image_url'"),
        (PLAIN, [user("A"), assistant("B", weight=0.5)], {}, "turn 2 has the weight 0.5"),
        (PLAIN, [user("A"), {"role": "assistant", "text": "B"}], {}, "turn 2 has no 'content', only 'text'"),
        (PLAIN, [{"from": "Ann", "value": "A"}], {}, "turn 1 is from 'Ann', which is no role"),
        (PLAIN, [user("A"), assistant("B\ud83d")], {}, "half of a character"),
        (PLAIN, [user("A"), assistant("B")], {"chat_template_kwargs": {"effort": 1}}, "has no option 'effort'"),
        (QWEN, [user("A"), assistant("B")], {"tools": '[{"name": '}, "is not a JSON object"),
        (PLAIN, [user("A"), assistant(["B", "C"])], {}, "turn 2 holds a list of 2 texts"),
        (PLAIN, [user("A"), assistant([{"type": "text", "text": "B", "weight": 0}])], {}, "a weight in a part"),
    ],
    ids=lambda value: value if isinstance(value, str) and "{" not in value else "",
)
def test_what_cannot_be_learnt_as_it_is_given_is_refused_by_name(read, template, turns, more, words):
    with pytest.raises(UserError) as error:
        read([{"messages": [user("Hi"), assistant("Hello")]}, {"messages": turns, **more}], template)
    assert "train.jsonl, line 2: " in str(error.value) and words in str(error.value)


ALPACA = [
    {"instruction": "Greet.", "input": "", "output": "Hello"},
    {"instruction": "Shout.", "input": "tea", "output": "TEA", "system": "Obey.", "history": [["Hi", "Hello"]]},
]


@pytest.mark.parametrize(
    ("template", "settings", "expected"),
    [
        (
            PLAIN,
            {},
            [
                "<open>user\nGreet.<close>\n<open>assistant\n«Hello<close>\n»",
                f"<open>system\nObey.<close>\n{HELLO}<open>user\nShout.\n\ntea<close>\n<open>assistant\n«TEA<close>\n»",
            ],
        ),
        (None, {}, ["Greet.\n\n«Hello</s>»", "Obey.\n\nHi\n\nHello\n\nShout.\n\ntea\n\n«TEA</s>»"]),
        (
            PLAIN,
            {"data.prompt_column": "instruction", "data.completion_column": "output"},
            ["Greet.«Hello</s>»", "Obey.\n\nHi\n\nHello\n\nShout.\n\ntea«TEA</s>»"],
        ),
    ],
    ids=["chat", "no template", "pairs"],
)
def test_an_instruction_has_its_input_in_training_and_in_predict(read, template, settings, expected, tmp_path):
    (tmp_path / "train.json").write_text(json.dumps(ALPACA, indent=2))
    task, _ = found = read(tmp_path, template, settings=settings)
    assert shown(found) == expected
    asked = [text.rpartition("«")[0].replace("«", "").replace("»", "") for text in expected]
    assert prompts_in(task, tmp_path / "train.json") == prompts(task, task.batch_of(ALPACA)) == asked
    assert prompts(task, task.batch_of(["Greet."])) == asked[:1]


@pytest.mark.parametrize("template", [PLAIN, None], ids=["chat", "no template"])
def test_an_empty_output_is_counted_and_not_learnt(read, template):
    found = read([ALPACA[0], {"instruction": "Wait.", "input": "", "output": ""}], template)
    assert "«" not in shown(found)[1] and any("an empty output" in note for note in found[1].notes())
    assert len(found[1]) == 1


def test_every_format_has_one_start_token(read, tmp_path):
    def started(rows, **settings):
        return shown(read(rows, LLAMA, starts=True, settings=settings))

    assert started([{"text": "<s>ab</s>"}, {"text": "ab"}]) == ["<s>«ab</s>»"] * 2
    pairs = [{"prompt": "<s>a", "completion": "b"}, {"prompt": "a", "completion": "<s>b</s>"}]
    assert started(pairs) == ["<s>a«b</s>»"] * 2
    typed, plain = started([{"messages": [user(text), assistant("b")]} for text in ("<s>a", "a")])
    assert typed == plain and plain.count("<s>") == 1
    (tmp_path / "train.txt").write_text("<s>abcdefg")
    assert started(tmp_path, **{"data.max_length": 4}) == ["<s>«abc»", "<s>«def»", "<s>«g»"]
    task, _ = read(pairs, LLAMA, starts=True)
    task.encoder.prompt_limit = 4
    assert prompts(task, task.batch_of(["<s>a", "abcdef"])) == ["<s>a", "<s>def"]


def test_a_start_of_two_tokens_is_kept_whole_and_once(read, tmp_path):
    pairs = [{"prompt": "<s><open>a", "completion": "b"}, {"prompt": "a", "completion": "<s><open>b"}]
    task, _ = found = read(pairs, starts=2)
    assert shown(found) == ["<s><open>a«b</s>»"] * 2
    task.encoder.prompt_limit = 4
    assert prompts(task, task.batch_of(["abcdef"])) == ["<s><open>ef"]
    (tmp_path / "train.txt").write_text("abc")
    assert shown(read(tmp_path, starts=2, settings={"data.max_length": 4})) == ["<s><open>«ab»", "<s><open>«c»"]


def test_an_answer_that_the_template_leaves_open_gets_a_stop_target(read):
    rows = [{"messages": [*tea(assistant("", tool_calls=[CALL])), user("More?"), assistant("No.")]}]
    task, _ = found = read([*rows, {"messages": rows[0]["messages"][:2]}], GLM)
    call = '<|user|>\nTea?<|assistant|>«\nboil{"litres": 1.5, "cups": 2}<|tool|>»'
    assert shown(found) == [f"{call}\nhot<|assistant|>«\nReady.<|user|>»\nMore?<|assistant|>«\nNo.<|user|>»", call]
    assert task.source.tokenizer.convert_ids_to_tokens(task.card["stops"]) == ["</s>", "<|user|>", "<|tool|>"]

    hello = [{"messages": [user("Hi"), assistant("Hello")]}]
    prose = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}. {% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
    )
    assert shown(read(hello, prose)) == ["user: Hi. assistant: «Hello. </s>»"]
    task, _ = read(hello)
    assert task.source.tokenizer.convert_ids_to_tokens(task.card["stops"]) == ["</s>", "<close>"]


def test_the_next_role_is_no_target_where_the_template_ends_the_whole_chat(read):
    ending = GLM.replace("m.content", "m.content + '<close>'").replace("{% endif %}", "{% else %}<|tool|>{% endif %}")
    (text,) = shown(read([{"messages": [user("A"), assistant("B"), user("C"), assistant("D")]}], ending))
    assert text == "<|user|>\nA<close><|assistant|>\n«B<close>»<|user|>\nC<close><|assistant|>«\nD<close><|tool|>»"


def test_a_trained_model_stops_at_the_next_role_and_is_shown_its_tools(model, tmp_path):
    listing = "{{ tools[0].function.name if tools else 'none' }}" + GLM
    rows = [
        {"messages": [user("Tea?"), assistant("Yes")], "tools": [KETTLE]},
        {"messages": [user("Tea?"), assistant("Sorry")]},
    ]
    for split, times in [("train", 12), ("val", 1)]:
        (tmp_path / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows * times))
    job = ["task=causal_lm", f"model.name={model(listing)}", f"data.root={tmp_path}", "task.max_new_tokens=20"]
    quick = ["optimizer.lr=1e-2", "trainer.max_epochs=5", "trainer.check_val_every_n_epoch=5"]
    run = train(tmp_path / "run", *job, *quick, "data.global_batch_size=2").ok()
    assert [row["prediction"] for row in samestep.load(run.path).predict(rows)] == ["\nYes", "\nSorry"]
    task = samestep.load(run.path).task
    asked = [f"{tools}<|user|>\nTea?<|assistant|>" for tools in ("boil", "none")]
    assert prompts_in(task, tmp_path / "val.jsonl") == asked


def test_a_step_without_a_target_has_no_loss_to_log_or_to_judge(lm, tmp_path):
    write_table(tmp_path / "train.csv", [("w1", "w2"), ("w1 " * 9, "w2"), ("w3", "w4")], ("prompt", "completion"))
    write_table(tmp_path / "val.csv", [("w5", "w2")], ("prompt", "completion"))
    job = [*lm, f"data.root={tmp_path}", "data.max_length=8", "data.global_batch_size=1"]
    job += ["task._target_=unanswered_task.KeepsUnanswered"]
    plateau = {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau", "patience": 0, "threshold": 0.9}
    job += [f"++scheduler.{key}={value}" for key, value in plateau.items()]
    job += ["scheduler.interval=step", "scheduler.monitor=train/loss", "trainer.max_epochs=2", "optimizer.lr=1e-3"]
    run = train(tmp_path / "run", *job, "trainer.log_every_n_steps=1").ok()
    losses = [loss for _, loss in run.series()]
    assert len(run.steps) == 6 and len(losses) == 4 and min(losses) > 1
    # Each loss but the first falls short of the threshold, and divides the rate by ten.
    judged = sum(step < 6 for step, _ in run.series())
    assert dict(run.series("train/lr"))[6] == pytest.approx(1e-3 / 10 ** (judged - 1))


def test_the_cut_is_kept_for_a_preview(read):
    for row in [{"text": "abcdef"}, {"prompt": "abc", "completion": "def"}]:
        task, samples = read([row], settings={"data.max_length": 4})
        assert task.source.tokenizer.decode(samples.cut_off([0])[0]) == "ef</s>"
    task, samples = read([{"messages": [user("Hi"), assistant("a" * 200)]}], settings={"data.max_length": 30})
    assert task.source.tokenizer.decode(samples.cut_off([0])[0]) == "a" * 64


def test_a_folder_has_one_text_in_each_file(read, tmp_path):
    for name in ("a/1.txt", "b/2.txt", "b/3.txt"):
        (tmp_path / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "train" / name).write_text(f"x{name[2]}\n")
    assert shown(read(tmp_path)) == ["x«1</s>»", "x«2</s>»", "x«3</s>»"]


def test_only_a_run_with_the_real_date_is_served_the_tokens_of_the_first_release(model, config):
    rows, settings = list_source("rows", []), config.replace({"model.name": str(model(LLAMA))})
    new, old = build_task(settings), build_task(settings)
    old.continue_from({"date": None})
    first_key = digest(rows.key, old.source.digest, 512, "chat")
    assert old._key(rows, 512, "chat") == first_key != new._key(rows, 512, "chat")
    undated = build_task(config.replace({"model.name": str(model(PLAIN))}))
    undated.continue_from({})
    assert undated._key(rows, 512, "chat") != digest(rows.key, undated.source.digest, 512, "chat")


# Random chats. Each is made in the standard spelling, for the reference, and then published in a random one.

WORDS = [
    "tea",
    "user",
    "assistant",
    "42",
    "naïve",
    "日本語",
    "🙂",
    '"quoted"',
    "a\nb",
    "{x}",
    "<b>",
    "back\\slash",
    "Yes.",
]


def words(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 3)))


def random_answer(rng, family, calls):
    turn = assistant("" if calls and (family == "llama" or rng.random() < 0.6) else words(rng))
    if calls:
        values = [3, 2.5, True, None, words(rng), [1, {"deep": 0}]]
        functions = [
            {"name": "boil", "arguments": dict(zip("xyz", rng.sample(values, rng.randint(0, 3)), strict=False))}
        ]
        turn["tool_calls"] = [{"type": "function", "function": function} for function in functions * calls]
    if rng.random() < 0.3:
        turn["content"] = turn["content"] if family == "llama" and calls else f"<think>\n{words(rng)}\n</think>\n\nSo."
    elif family == "qwen" and rng.random() < 0.4:
        turn["reasoning_content"] = words(rng)
    return turn


def random_chat(rng, family):
    messages = [system(words(rng))] if rng.random() < 0.4 else []
    tools = [KETTLE] if family != "smol" and rng.random() < 0.6 else None
    for _ in range(rng.randint(1, 3)):
        messages.append(user(words(rng)))
        for _ in range(rng.randint(0, 2) if tools else 0):
            calls = rng.randint(1, 2) if family == "qwen" else 1
            messages += [random_answer(rng, family, calls), *[{"role": "tool", "content": words(rng)}] * calls]
        messages.append(random_answer(rng, family, 0))
    return messages[: rng.choice([None, None, None, -1])], tools


def published_turn(rng, turn, counts):
    turn = json.loads(json.dumps(turn))
    for call in turn.get("tool_calls", ()):
        if rng.random() < 0.5:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    if len(turn.get("tool_calls", ())) == 1 and rng.random() < 0.3:
        turn["function_call"] = turn.pop("tool_calls")[0]["function"]
    if "reasoning_content" in turn:
        turn[rng.choice(["reasoning_content", "thinking", "reasoning"])] = turn.pop("reasoning_content")
    text, cut = turn.pop("content"), rng.randint(0, 5)
    if text:
        turn["content"] = rng.choice([text, [{"type": "text", "text": part} for part in (text[:cut], text[cut:])]])
    else:
        turn |= rng.choice([{}, {"content": None}, {"content": ""}, {"content": []}])
    if turn["role"] == "assistant":
        turn |= rng.choice([{}, {"weight": 1}, {"weight": None}]) if counts else {"weight": 0}
    if rng.random() < 0.3:
        names = {"user": "human", "assistant": "gpt", "tool": "observation", "system": "system"}
        turn |= {"from": names[turn.pop("role")], "value": turn.pop("content", None)}
    return turn


def published(rng, messages, tools, shape):
    """The row, and for each assistant turn whether it counts."""
    counts = [rng.random() < 0.75 for _ in messages]
    turns = [published_turn(rng, turn, count) for turn, count in zip(messages, counts, strict=True)]
    row = {"tools": rng.choice([tools, json.dumps(tools)])} if tools else {}
    if shape == "prompt":
        cut = rng.randint(1, max(len(turns) - 1, 1))
        row |= {"prompt": turns[:cut], "completion": turns[cut:]}
        counts[:cut] = [False] * cut
    elif messages[0]["role"] == "system" and rng.random() < 0.5:
        row |= {"system": messages[0]["content"], shape: turns[1:]}
    else:
        row[shape] = rng.choice([turns, json.dumps(turns)])
    return row, [count for turn, count in zip(messages, counts, strict=True) if turn["role"] == "assistant"]


def reference_flags(tokenizer, tokens, opener, counts):
    """From the tokens alone: an assistant's turn runs from the end of its header to the next turn's opener."""
    header = tokenizer(f"{opener}assistant\n", add_special_tokens=False).input_ids
    starts = [position for position, token in enumerate(tokens) if token == header[0]]
    turns = zip(starts, [*starts[1:], len(tokens)], strict=True)
    answers = [(start + len(header), end) for start, end in turns if tokens[start : start + len(header)] == header]
    counted = [range(*answer) for answer, count in zip(answers, counts, strict=True) if count]
    return [int(any(position in answer for answer in counted)) for position in range(len(tokens))]


@pytest.mark.parametrize("shape", ["messages", "conversations", "prompt"])
@pytest.mark.parametrize("family", ["qwen", "llama", pytest.param("smol", marks=pytest.mark.slow)])
def test_random_chats_have_the_templates_tokens_and_just_the_answers_as_targets(read, family, shape):
    rng = random.Random(f"{family} {shape}")
    chats = [chat for chat in (random_chat(rng, family) for _ in range(100)) if len(chat[0]) > 1]
    rows, counts = zip(*(published(rng, *chat, shape) for chat in chats), strict=True)
    template = {"qwen": QWEN, "llama": LLAMA, "smol": SMOL}[family]
    task, samples = read(list(rows), template, starts=family == "llama")
    tokenizer, opener = task.source.tokenizer, "<|im_start|>" if family == "smol" else "<open>"
    tokenizer.chat_template = tokenizer.chat_template.replace("strftime_now('%Y')", "'2025'")
    for (messages, tools), row, counted, ours in zip(chats, rows, counts, rows_of(samples), strict=True):
        tokens = tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
        assert ours == (tokens, reference_flags(tokenizer, tokens, opener, counted)), row
    assert len(chats) > 75 and {True, False} == {count for counted in counts for count in counted}


@pytest.mark.slow
def test_smollm2_refuses_the_tools_that_its_template_drops(read):
    with pytest.raises(UserError, match=r"drops the tool call of turn 2 \(assistant\) and the row's tools"):
        read([{"messages": tea(assistant(None, tool_calls=[CALL])), "tools": [KETTLE]}], SMOL)
