"""Which columns a language model reads where a table has several that would do."""

import json
import re

import pytest
from chat_templates import PLAIN, save_model
from conftest import write_table
from test_chats import HELLO, assistant, prompts_in, shown, user

from samestep.config.compose import _with_named_columns, checked, compose, one_job
from samestep.errors import UserError
from samestep.run.tasks import build_task

CHAT = [user("Hi"), assistant("Hello")]
SHARED = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
WRITTEN = "Q: Hi A: Hello"
AS_TEXT = "Q«: Hi A: Hello</s>»"
PAIR = "Hi«Hello</s>»"
STRUCTURED = [
    ({"instruction": "Hi", "input": "", "output": "Hello"}, HELLO),
    ({"Instruction": "Hi", "Response": "Hello"}, HELLO),
    ({"conversations": SHARED}, HELLO),
    ({"conversation": CHAT}, HELLO),
    ({"messages": CHAT}, HELLO),
    ({"prompt": "Hi", "completion": "Hello"}, PAIR),
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return ["task=causal_lm", f"model.name={save_model(tmp_path_factory.mktemp('lm'), PLAIN)}"]


@pytest.fixture(scope="module")
def config(job):
    return compose(job)


@pytest.fixture
def read(config, tmp_path):
    def read(rows, *keys, name="train.jsonl", card=None):
        path = tmp_path / name
        if name.endswith(".csv"):
            cells = [[json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows]
            write_table(path, cells, list(rows[0]))
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = config.replace({"data.root": str(path), **dict(key.split("=") for key in keys)})
        task = build_task(_with_named_columns("train", settings, list(keys)), card)
        return task, task.read("train")

    return read


@pytest.mark.parametrize("name", ["train.jsonl", "train.csv"])
@pytest.mark.parametrize(("row", "expected"), STRUCTURED)
def test_structured_columns_win_over_a_text_that_writes_them_out(read, tmp_path, name, row, expected):
    task, samples = read([{"text": WRITTEN} | row], name=name)
    assert shown((task, samples)) == [expected]
    assert "text" in samples.account().other_columns
    assert prompts_in(task, tmp_path / name) == [expected.partition("«")[0]]
    for key in ("task.format=text", "data.text_column=text"):
        assert shown(read([{"text": WRITTEN} | row], key, name=name)) == [AS_TEXT]


def old_card(form):
    return {"format": form, "keeps_format": True}


def test_a_prompt_never_holds_the_answer_and_an_old_run_keeps_its_column(read, tmp_path):
    task, _ = read([{"text": "Any text"}])
    path = write_table(tmp_path / "in.csv", [("Hi", WRITTEN)], ("instruction", "text"))
    assert prompts_in(task, path) == ["Hi"]
    assert shown(read([{"text": WRITTEN} | STRUCTURED[0][0]], card=old_card("text"))) == [AS_TEXT]  # as it was scored
    assert shown(read([{"conversation": "17", "text": WRITTEN}])) == [AS_TEXT]


def test_a_column_that_a_key_names_wins(read, job, tmp_path):
    row = {"messages": [user("No"), assistant("No")], "ask": "Hi", "say": "Hello", "text": WRITTEN}
    task, samples = read([row], "data.prompt_column=ask", "data.completion_column=say")
    assert shown((task, samples)) == [PAIR] and prompts_in(task, tmp_path / "train.jsonl") == ["Hi"]
    with pytest.raises(UserError, match="needs a column 'asks' and 'say'"):
        read([row], "data.prompt_column=asks", "data.completion_column=say")
    assert checked("train", one_job([*job, "data.text_column=text"])).config.data.named_columns == ["text"]


WORSE = [user("Hi"), assistant("Go away")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"}, PAIR),
        ({"question": "Hi", "Chosen": "Hello", "Rejected": "Go away", "text": "Go away"}, PAIR),
        ({"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": WORSE[1:]}, HELLO),
        ({"prompt": "Hi", "chosen": CHAT, "rejected": WORSE, "messages": WORSE}, HELLO),
        ({"conversations": SHARED[:1], "chosen": SHARED[1], "rejected": SHARED[1] | {"value": "No"}}, HELLO),
        ({"messages": CHAT[:1], "chosen": "Hello", "rejected": "Go away"}, HELLO),
        ({"chosen": CHAT, "rejected": WORSE}, HELLO),
        ({"chosen": WRITTEN, "rejected": "Go away"}, AS_TEXT),
    ],
)
def test_preference_data_is_refused_with_keys_that_train_on_the_chosen_side(read, row, expected):
    with pytest.raises(UserError, match="is preference data") as refusal:
        read([row])
    assert shown(read([row], *re.findall(r"data\.\w+=\w+", str(refusal.value)))) == [expected]


@pytest.mark.parametrize("name", ["train.jsonl", "train.csv"])
def test_answers_that_are_labelled_bad_are_refused(read, name):
    good, bad = ({"prompt": "Hi", "completion": "Hello", "label": label} for label in (True, False))
    with pytest.raises(UserError, match=r"line [23]: the label is false, so this is preference data.*format=pairs"):
        read([good, bad], name=name)
    assert shown(read([good, bad], "task.format=pairs", name=name)) == [PAIR] * 2
    assert shown(read([good, good], name=name)) == [PAIR] * 2
    assert shown(read([good | {"label": "greeting"}], name=name)) == [PAIR]
    assert shown(read([good, bad], name=name, card=old_card("pairs"))) == [PAIR] * 2  # a release's checkpoint


@pytest.mark.parametrize("name", ["train.jsonl", "train.csv"])
def test_zero_marks_a_bad_answer_unless_it_is_a_class(read, name):
    def rows(*answers):
        return [{"messages": [user(f"Hi {n}"), assistant(text)], "label": of} for n, (text, of) in enumerate(answers)]

    with pytest.raises(UserError, match=r"line [23]: the label is 0, so this is preference data"):
        read(rows(("Hello", 1), ("Go", 0), ("Hi", 1)), name=name)
    assert len(read(rows(("yes", 1), ("no", 0), ("yes", 1)), name=name)[1]) == 3
    assert len(read(rows(("Hello", 1), ("Go", 0), ("Hi", 2)), name=name)[1]) == 3


def test_a_role_may_have_spaces_or_wide_letters_and_an_empty_question_is_counted(read):
    wide = "".join(chr(ord(letter) + 0xFEE0) for letter in "user")
    chat = [{"role": wide, "content": "Hi"}, {"role": " Assistant ", "content": "Hello"}]
    task, samples = read([{"messages": chat}, {"messages": [{"role": "user"}, assistant("Hello")]}])
    assert shown((task, samples))[0] == HELLO
    assert "1 rows of train.jsonl have an empty turn of the user" in samples.notes()
