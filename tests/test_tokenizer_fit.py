"""Text that a tokenizer does not know, and text that is longer than a model's positions."""

from functools import cache

import pytest
import torch
import transformers
from chat_templates import PLAIN, save_model
from conftest import WORDS, write_table
from launching import forked, train

from samestep.config.compose import compose
from samestep.data.text.samples import Texts, list_source, unknown_tokens
from samestep.data.text.tokens import Encoded
from samestep.run.data.splits import describe_data, read_splits
from samestep.run.tasks import build_task

FOREIGN = [(f"{word} ja nein dort", "ab"[at % 2]) for at, word in enumerate(WORDS)]  # 3 of 4 words


@cache
def classification():
    return compose(["task=text_classification"])


def warnings(*settings):
    task = build_task(compose([*map(str, settings)]))
    return [line for line in describe_data(task, read_splits(task)[0]) if "unknown to the tokenizer" in line]


def test_every_text_task_warns_of_unknown_tokens_with_their_share(bert, gpt, tmp_path):
    table = write_table(tmp_path / "texts.csv", FOREIGN)
    tagged = tmp_path / "words.conll"
    tagged.write_text("".join(f"{word} B-X\nja O\nnein O\ndort O\n\n" for word in WORDS))
    for task, model, root in [
        ("text_classification", bert, table),
        ("token_classification", bert, tagged),
        ("causal_lm", gpt, table),
    ]:
        (line,) = warnings(f"task={task}", f"model.name={model}", f"data.root={root}")
        assert line.startswith(f"warning: 75% of the tokens of {root.name}") and f"model.name={model}" in line


def texts_of(tokenizer, texts, tmp_path):
    def encode(rows):
        return Encoded(tokenizer([text for (text,) in rows])["input_ids"])

    return Texts(list_source("rows", [[text] for text in texts]), encode, tokenizer, str(tmp_path), False)


def test_a_few_unknown_tokens_and_an_end_token_of_that_name_draw_no_warning(bert, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    assert unknown_tokens({"train": texts_of(tokenizer, [" ".join([*WORDS, "🙂"])], tmp_path)}, "m") == []
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_model(tmp_path / "lm", PLAIN), unk_token="</s>")
    assert unknown_tokens({"train": texts_of(tokenizer, ["a</s>"], tmp_path)}, "m") == []


def test_a_large_file_is_judged_by_blocks_from_all_of_it(bert, tmp_path):
    texts = texts_of(transformers.AutoTokenizer.from_pretrained(bert), ["w1"], tmp_path)
    texts.arrays["tokens"] = torch.tensor([7, 1]).repeat_interleave(torch.tensor([6, 4]) * 10**6).numpy()
    assert unknown_tokens({"train": texts}, "m")[0].startswith("warning: 40% of")


@pytest.mark.slow
def test_the_results_of_train_and_eval_keep_the_warning(bert, tmp_path):
    table = write_table(tmp_path / "texts.csv", FOREIGN)
    job = ["task=text_classification", f"model.name={bert}", f"data.root={table}", "trainer.max_steps=1"]
    run = train(tmp_path / "run", *job).ok()
    scored = forked("eval", f"ckpt_path={run.path}", path=tmp_path / "eval").ok()
    for each in (run, scored):
        assert any(text.startswith("75% of the tokens") for text in each.result["warnings"])


SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 1}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}


@pytest.mark.parametrize(
    ("kind", "fields", "limit"),
    [
        ("roberta", {}, 38),
        ("xlm-roberta", {}, 38),
        ("camembert", {}, 38),
        ("mpnet", {}, 38),
        ("longformer", {"attention_window": 4}, 38),
        ("opt", {"ffn_dim": 8, "word_embed_proj_dim": 16}, 40),
        ("bart", BART | {"eos_token_id": 3}, 40),
        ("gpt2", {}, 40),
    ],
)
@pytest.mark.parametrize("stated", [None, 64])
def test_a_text_is_cut_to_the_most_tokens_that_the_model_can_take(bert, tmp_path, kind, fields, limit, stated):
    """The model itself is the judge: it takes so many, and not one more."""
    transformers.AutoTokenizer.from_pretrained(bert, model_max_length=stated).save_pretrained(tmp_path)
    transformers.AutoConfig.for_model(kind, **SIZES | fields, max_position_embeddings=40).save_pretrained(tmp_path)
    table = write_table(tmp_path / "train.csv", [(" ".join(WORDS * 3), "a"), ("w1", "b")])
    settings = {"model.name": str(tmp_path), "data.root": str(table), "data.max_length": 1024}
    task = build_task(classification().replace(settings))
    samples = task.read("train")
    tokens, model = samples.collate([samples.load(0, False)])[0]["input_ids"], task.build_model(False)
    assert tokens.shape[1] == limit and model(input_ids=tokens).logits.isfinite().all()
    with pytest.raises((IndexError, RuntimeError)):
        model(input_ids=torch.cat([tokens[:, :1], tokens], 1))
