"""A text's logits do not depend on its batch, whatever the tokenizer and the config say of padding."""

import json

import pytest
import torch
import transformers
from conftest import write_table
from decoders import END, PAD, UNK, VOCABULARY, new_task, save_model, tokenizer_of
from launching import forked, train

import samestep
from samestep.errors import UserError

TEXTS = ["w1", "w2 w3 w0", " ".join(VOCABULARY[5:35]), "w7 w8 w9 w10 <end>", "w4 <end> w6 w5 w9 w1 w2"]
MISMATCHES = {  # the tokenizer's options, and the config's padding id
    "an ordinary token": ({}, 0),
    "another special token": ({"pad_token": "<pad>"}, END),
    "beyond the embeddings": ({}, 999),
    "negative": ({"pad_token": "<pad>"}, -1),
    "no end token": ({"eos_token": None}, None),
    "no special token": ({"eos_token": None, "special": []}, None),
    "an added padding token": ({"pad_token": "[NEW]"}, None),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("texts")
    write_table(root / "train.csv", [(text, "ab"[index % 2]) for index, text in enumerate(TEXTS)])
    write_table(root / "val.csv", [(f"w11 {text}", "ab"[index % 2]) for index, text in enumerate(TEXTS)])
    return root


def assert_close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), expected, atol=1e-5, rtol=0)


@torch.no_grad()
def assert_independent_of_batch(task, samples, folder):
    """In training, from Python and in the export's pipeline, against the export on each text without padding."""
    folder.mkdir()
    task.export(folder)
    pipeline = transformers.pipeline("text-classification", str(folder), device="cpu")
    ids = [torch.tensor([tokens]) for tokens in pipeline.tokenizer(TEXTS)["input_ids"]]
    alone = torch.cat([pipeline.model(input_ids=tokens).logits for tokens in ids])
    assert_close(task(samples.collate([samples.load(index, False) for index in range(len(TEXTS))])[0]), alone)
    assert_close(task(task.batch_of(TEXTS)[0]), alone)
    rows = pipeline(TEXTS, batch_size=len(TEXTS), top_k=None, function_to_apply="none")
    assert_close([[each["score"] for each in sorted(row, key=lambda each: each["label"])] for row in rows], alone)
    return pipeline.model, ids, alone


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom", "opt", "gpt_neox"])
def test_a_decoders_logits_are_those_of_its_texts_last_token_in_any_batch(family, side, root, tmp_path):
    source = save_model(tmp_path / "model", family, tokenizer_of(padding_side=side), pad_token_id=0)
    model, ids, alone = assert_independent_of_batch(*new_task("text_classification", source, root), tmp_path / "out")
    with torch.no_grad():  # The second text ends in the token that the config took for padding.
        assert_close(model.score(model.base_model(ids[1]).last_hidden_state[0, -1]), alone[1])


@torch.no_grad()
@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_an_empty_text_is_one_padding_token_in_any_batch(family, root, tmp_path):
    task, _ = new_task("text_classification", save_model(tmp_path / "model", family, tokenizer_of()), root)
    alone = task.model(input_ids=torch.tensor([[END]])).logits
    for texts in (["", " "], [TEXTS[2], "", ""]):
        assert_close(task(task.batch_of(texts)[0])[-2:], alone.expand(2, -1))


@pytest.mark.parametrize("mismatch", MISMATCHES)
def test_any_padding_id_is_made_to_agree(mismatch, root, tmp_path):
    options, padding = MISMATCHES[mismatch]
    source = save_model(tmp_path / "model", "llama", tokenizer_of(**options), pad_token_id=padding)
    assert_independent_of_batch(*new_task("text_classification", source, root), tmp_path / "out")


@pytest.mark.parametrize(("family", "side"), [("bert", "left"), ("roberta", "left"), ("xlnet", "right")])
def test_an_encoder_is_padded_on_the_side_that_its_head_allows(family, side, root, tmp_path):
    tokenizer = tokenizer_of(pad_token="<pad>", padding_side=side)
    source = save_model(tmp_path / "model", family, tokenizer, auto=transformers.AutoModel, pad_token_id=UNK)
    model, *_ = assert_independent_of_batch(*new_task("text_classification", source, root), tmp_path / "out")
    assert family == "xlnet" or model.config.pad_token_id == UNK  # RoBERTa counts its positions from it.


@torch.no_grad()
def test_a_published_classifier_keeps_the_logits_that_transformers_gives_each_text(root, tmp_path):
    auto, labels = transformers.AutoModelForSequenceClassification, {0: "a", 1: "b"}
    source = save_model(tmp_path / "model", "llama", tokenizer_of(), auto=auto, pad_token_id=PAD, id2label=labels)
    _, ids, alone = assert_independent_of_batch(*new_task("text_classification", source, root), tmp_path / "out")
    published = auto.from_pretrained(source)
    assert_close(torch.cat([published(input_ids=tokens).logits for tokens in ids]), alone)


def test_a_padding_id_that_the_user_gives_holds_or_is_refused(root, tmp_path):
    source = save_model(tmp_path / "model", "gpt2", tokenizer_of())
    task, _ = new_task("text_classification", source, root, model__options={"pad_token_id": PAD})
    assert task.model.config.pad_token_id == task.source.tokenizer.pad_token_id == PAD
    with pytest.raises(UserError, match=r"model.options.pad_token_id=3 is no special token"):
        new_task("text_classification", source, root, model__options={"pad_token_id": 3})


@pytest.mark.parametrize(
    ("family", "side", "padding", "kept"),
    [
        ("llama", "left", END, "left"),
        ("gpt2", "right", None, "right"),
        ("gpt2", "left", END, "right"),
        ("llama", "right", 0, "right"),
    ],
)
def test_an_older_run_goes_on_as_it_was_unless_that_was_wrong(family, side, padding, kept, root, tmp_path):
    source = save_model(tmp_path / "model", family, tokenizer_of(padding_side=side), pad_token_id=padding)
    settled = {"size": 0, "rows": [], "keeps_padding": True}
    task, samples = new_task("text_classification", source, root, card={"vocabulary": settled})
    assert task.source.tokenizer.padding_side == kept
    assert_independent_of_batch(task, samples, tmp_path / "out")


@torch.no_grad()
def test_a_taggers_export_pads_on_the_right(tmp_path):
    source = save_model(tmp_path / "model", "gpt2", tokenizer_of(padding_side="left"), pad_token_id=0)
    (tmp_path / "train.jsonl").write_text(json.dumps({"tokens": ["w1", "w2"], "ner_tags": ["B-X", "O"]}) + "\n")
    task, _ = new_task("token_classification", source, tmp_path)
    task.export(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    together = task.model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
    assert_close(together[1, :3], task.model(**tokenizer(TEXTS[1], return_tensors="pt")).logits[0])


@pytest.mark.parametrize(("family", "padding"), [("gpt2", 0), ("llama", 999), ("opt", PAD), ("bloom", None)])
@torch.no_grad()
def test_an_answer_does_not_depend_on_the_other_prompts(family, padding, tmp_path):
    source = save_model(tmp_path / "model", family, tokenizer_of(), pad_token_id=padding)
    write_table(tmp_path / "train.csv", [("w1", "w2")], ("prompt", "completion"))
    task, _ = new_task("causal_lm", source, tmp_path, task__max_new_tokens=5)
    together, alone = task.predict(task.batch_of(TEXTS)), [task.predict(task.batch_of([text])) for text in TEXTS]
    assert together["prediction"] == [each["prediction"][0] for each in alone]
    assert together["confidence"] == pytest.approx([each["confidence"][0] for each in alone], abs=1e-5)


@pytest.mark.slow
def test_a_run_scores_and_embeds_alike_at_any_batch_size(root, tmp_path):
    source = save_model(tmp_path / "model", "gpt2", tokenizer_of(padding_side="left"), pad_token_id=0)
    job = ["task=text_classification", f"model.name={source}", f"data.root={root}", "trainer.max_epochs=1"]
    run = train(tmp_path / "run", *job, "data.eval_batch_size=5").ok()
    single = forked("eval", f"ckpt_path={run.path}", "data.eval_batch_size=1", path=tmp_path / "eval").ok()
    assert single.result["val/loss"] == pytest.approx(run.result["val/loss"], abs=1e-5)
    predictor = samestep.load(run.path)
    together = [row["embedding"] for row in predictor.predict(TEXTS, embeddings=True)]
    assert_close(together, torch.tensor([predictor.predict([text], embeddings=True)[0]["embedding"] for text in TEXTS]))
