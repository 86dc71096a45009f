"""The default length limit, rows without an answer, and the marks and counts of what was truncated."""

import json

import pytest
import torch
import transformers
from conftest import write_table
from launching import forked, train
from probes import probe

import samestep
from samestep.config.compose import compose
from samestep.run.tasks import build_task

SIZES = {"vocab_size": 45, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def words(count, word="w1"):
    return " ".join([word] * count)


def save(folder, tokenizer, kind, **fields):
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    transformers.AutoConfig.for_model(kind, **SIZES | fields).save_pretrained(folder)
    return folder


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("kind", "fields", "limit"),
    [
        ("bert", {"max_position_embeddings": 512}, 512),
        ("bert", {"max_position_embeddings": 8192}, 4096),
        ("roberta", {"max_position_embeddings": 514, "pad_token_id": 1}, 512),
        ("xlm-roberta", {"max_position_embeddings": 514, "pad_token_id": 0}, 513),
        ("mpnet", {"max_position_embeddings": 514, "pad_token_id": 0}, 512),
    ],
)
def test_by_default_a_text_is_as_long_as_the_model_can_take(bert, tmp_path, kind, fields, limit):
    """The tokenizer states no limit, as that of many a finetuned model does not."""
    table = write_table(tmp_path / "train.csv", [(words(5000), "a"), (words(300), "b")])
    model = save(tmp_path / "model", bert, kind, **fields)
    task = build_task(compose(["task=text_classification", f"model.name={model}", f"data.root={table}"]))
    samples = task.read("train")
    assert samples.lengths.tolist() == [limit, 302] and task.config.data.max_length == limit
    assert task.config.data.micro_batch_tokens == (8192 if limit > 512 else None)
    inputs, _ = samples.collate([samples.load(0, False)])
    with torch.no_grad():
        assert task.build_model(False)(**inputs).logits.isfinite().all()


@pytest.mark.parametrize(
    ("kind", "fields", "limit"),
    [("llama", {"max_position_embeddings": 2**17}, 4096), ("mpt", {"max_seq_len": 700}, 700)],
)
def test_by_default_a_long_prompt_keeps_its_answer(gpt, tmp_path, kind, fields, limit):
    rows = [(words(600), "w2"), ("w1", words(5000))]
    table = write_table(tmp_path / "train.csv", rows, ("prompt", "completion"))
    model = save(tmp_path / "model", gpt, kind, **fields)
    samples = build_task(compose(["task=causal_lm", f"model.name={model}", f"data.root={table}"])).read("train")
    assert samples.lengths.tolist() == [602, limit]


def test_truncated_texts_are_counted_and_marked(text, tmp_path):
    """The model has 64 positions, so 62 words just fit."""
    sizes = [3, 63, 62, 200, 10, 61]
    rows = [(words(size, f"w{number}"), "ab"[number % 2]) for number, size in enumerate(sizes)]
    write_table(tmp_path / "data" / "train.csv", [(f"w9 {text}", label) for text, label in rows])
    val = write_table(tmp_path / "data" / "val.csv", rows)
    run = train(tmp_path / "run", *text, f"data.root={tmp_path / 'data'}", "trainer.max_epochs=1").ok()
    assert (run.result["train/truncated"], run.result["val/truncated"]) == (3, 2)
    assert forked("eval", f"ckpt_path={run.path}", path=tmp_path / "eval").ok().result["val/truncated"] == 2

    files = [f"input={val}", f"output={tmp_path / 'out.jsonl'}", "data.eval_batch_size=2"]
    predicted = forked("predict", f"ckpt_path={run.path}", *files, path=tmp_path / "predict", ranks=2).ok()
    assert predicted.result["predict/input_truncated"] == 2
    for found in (lines(tmp_path / "out.jsonl"), samestep.load(run.path).predict([text for text, _ in rows])):
        assert [row["input_truncated"] for row in found] == [size > 62 for size in sizes]


def test_chats_without_an_answer_are_left_out_and_cut_predictions_are_marked(lm, tmp_path):
    def chat(*said):
        return {"messages": [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(said)]}

    good = [chat("w1", "w2"), chat("w3", words(12, "w4"))] * 4 + [chat("w3", words(200, "w4"))]
    mixed = [chat(words(200), "w2"), *good[:3], chat("w5"), *good[3:]]
    runs = {}
    for name, rows in [("good", good), ("mixed", mixed)]:
        (tmp_path / name).mkdir()
        for split, chats in [("train", rows), ("val", [chat("w6", "w2"), chat("w7")])]:
            (tmp_path / name / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in chats))
        job = [f"data.root={tmp_path / name}", "data.global_batch_size=3", "trainer.max_epochs=25"]
        runs[name] = train(tmp_path / name / "run", *lm, *job, "trainer.check_val_every_n_epoch=25").ok()
    run, result = runs["mixed"], runs["mixed"].result
    assert result["digest"] == runs["good"].result["digest"]
    assert [result[name] for name in ("train/left_out", "train/truncated", "val/left_out", "val/samples")] == [
        2,
        1,
        1,
        1,
    ]
    assert "have no answer within data.max_length, and are left out" in run.output

    prompts = ["w1", "w3", words(200)]
    asked = write_table(tmp_path / "asked.csv", [[prompt] for prompt in prompts], ["prompt"])
    files = [f"input={asked}", f"output={tmp_path / 'out.jsonl'}"]
    predicted = forked("predict", f"ckpt_path={run.path}", *files, path=tmp_path / "predict").ok()
    for found in (lines(tmp_path / "out.jsonl"), samestep.load(run.path).predict(prompts)):
        assert [row["input_truncated"] for row in found] == [False, False, True]
        assert [(row["prediction"], row["answer_truncated"]) for row in found[:2]] == [
            ("w2", False),
            (words(6, "w4"), True),
        ]
    assert predicted.result["predict/answer_truncated"] == sum(row["answer_truncated"] for row in found)
    assert "raise task.max_new_tokens" in predicted.output


def test_a_run_of_an_earlier_release_keeps_its_limit_and_its_rows(gpt, tmp_path):
    """Also after a resume has saved it anew, and when it is scored."""
    table = write_table(tmp_path / "train.csv", [(words(600), "w2"), ("w1", "w2")], ("prompt", "completion"))
    model = save(tmp_path / "model", gpt, "llama", max_position_embeddings=2048)
    card = {"format": "pairs", "auto_length": 512, "keeps_unanswered": True}
    for _ in range(2):
        task = build_task(compose(["task=causal_lm", f"model.name={model}", f"data.root={table}"]))
        task.continue_from(card)
        assert task.read("train").lengths.tolist() == [512, 3] and task.config.data.max_length == 512
        card = task.card
    assert len(build_task(task.config, card).read("train")) == 2


@pytest.mark.slow
def test_long_texts_are_cut_into_micro_batches_also_after_a_resume(bert, tmp_path):
    table = write_table(tmp_path / "train.csv", [(words(700, f"w{n}"), "ab"[n % 2]) for n in range(20)])
    model = save(tmp_path / "model", bert, "bert", max_position_embeddings=1024)
    job = ["task=text_classification", f"model.name={model}", "model.pretrained=false", f"data.root={table}"]
    job += ["trainer.max_epochs=2", "trainer.deterministic=true"]
    unbroken = train(tmp_path / "unbroken", *job).ok()
    assert "up to 8,192 tokens" in unbroken.output and "train/truncated" not in unbroken.result
    train(tmp_path / "run", *job, probe("Fault", action="SIGTERM", step=0))
    resumed = train(tmp_path / "run", *job, layout=(2, 1)).ok()
    assert "resumed at step 1" in resumed.output and resumed.result["digest"] == unbroken.result["digest"]


@pytest.mark.slow
def test_a_resume_does_not_take_the_default_for_a_limit_that_was_given(text, tmp_path):
    train(tmp_path, *text, "data.max_length=20", "trainer.max_epochs=1").ok()
    assert "data.max_length was 20 and is now 64" in train(tmp_path, *text).last_line


@pytest.mark.slow
def test_a_hold_out_is_taken_from_the_answered_rows_in_a_resume_and_in_eval_too(lm, tmp_path):
    rows = [(f"w{n} {words(200 if n % 4 == 0 else 1)}", "w2") for n in range(40)]
    table = write_table(tmp_path / "train.csv", rows, ("prompt", "completion"))
    job = [*lm, f"data.root={table}", "data.val_fraction=0.3"]
    train(tmp_path / "run", *job, probe("Fault", action="SIGTERM", step=1))
    run = train(tmp_path / "run", *job).ok()
    held = run.result["val/samples"]
    assert f"{30 - held} train, {held} val" in run.output and "resumed at step 2" in run.output
    assert run.result["train/left_out"] == 10 and "val/left_out" not in run.result
    scored = forked("eval", f"ckpt_path={run.path / 'checkpoints' / 'last.ckpt'}", path=tmp_path / "eval").ok().result
    assert (scored["val/samples"], scored["val/loss"]) == (held, pytest.approx(run.result["val/loss"]))
